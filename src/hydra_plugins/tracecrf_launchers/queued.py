"""Hydra's submitit launchers, but they wait for every job, and report one that ends with no result."""

import os
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra_plugins.hydra_submitit_launcher import submitit_launcher


class SlurmLauncher(submitit_launcher.SlurmLauncher):
    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from tracecrf.runs.queues import run_jobs

        return run_jobs(self, "slurm", dict(enumerate(job_overrides, initial_job_idx)))


class LocalLauncher(submitit_launcher.LocalLauncher):
    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from tracecrf.runs.queues import run_jobs

        self.visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        return run_jobs(self, "local", dict(enumerate(job_overrides, initial_job_idx)))

    def __call__(self, *arguments: Any, **options: Any) -> JobReturn:
        """Runs in the job. Unless it is asked for a number of GPUs, submitit hides them all."""
        if not self.params["gpus_per_node"]:
            del os.environ["CUDA_VISIBLE_DEVICES"]
            if self.visible_gpus is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus
        return super().__call__(*arguments, **options)
