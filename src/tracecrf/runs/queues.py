"""A sweep's jobs under submitit: on Slurm, or all at once on this machine."""

import getpass
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import submitit
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

from tracecrf.errors import TracecrfError
from tracecrf.runs.pool import job_return

_LONGEST_PAUSE = 30
_GRACE = 5
"""Seconds for the result of a job that has left the queue to show on a shared file system."""


def run_jobs(launcher: Any, cluster: str, overrides: Mapping[int, Sequence[str]]) -> list[JobReturn]:
    common = {field.name for field in fields(BaseQueueConf)}
    options = {key if key in common else f"{cluster}_{key}": value for key, value in launcher.params.items()}
    requeues = {key: options.pop(key) for key in options.keys() & {"slurm_max_num_timeout"}}
    executor = submitit.AutoExecutor(options.pop("submitit_folder"), cluster, **requeues)
    executor.update_parameters(**options)
    state = Singleton.get_state()
    with executor.batch():
        jobs = [
            executor.submit(launcher, list(own), "hydra.sweep.dir", number, f"job_id_for_{number}", state)
            for number, own in overrides.items()
        ]
    if cluster == "slurm":
        _wait_for_slurm(jobs)
    else:
        for job in jobs:
            job.wait()
    return [_result(job, own) for job, own in zip(jobs, overrides.values(), strict=True)]


def _wait_for_slurm(jobs: Sequence[submitit.Job]) -> None:
    """submitit asks `sacct`, which knows nothing on a cluster with no accounting."""
    started = last_seen = time.monotonic()
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    while waiting := {job.job_id for job in jobs if not _has_result(job)}:
        queue = subprocess.run(command, capture_output=True, text=True, env=environment)
        now = time.monotonic()
        is_unanswered = queue.returncode != 0  # As by a busy controller.
        if is_unanswered or waiting.intersection(queue.stdout.split()):
            last_seen = now
        elif now - last_seen > _GRACE:
            return
        time.sleep(min(1 + (now - started) / 30, _LONGEST_PAUSE))


def _has_result(job: submitit.Job) -> bool:
    """Listing the folder, unlike asking for the file, gets past the cache of NFS."""
    return job.paths.result_pickle in job.paths.folder.glob("*_result.pkl")


def _result(job: submitit.Job, overrides: Sequence[str]) -> JobReturn:
    if _has_result(job) and not job.exception():
        return job.results()[0]
    reason = f"job {job.job_id} was cancelled or killed; its log is in {job.paths.folder}"
    return job_return(overrides, TracecrfError(reason))
