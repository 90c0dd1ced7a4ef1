"""A sweep's jobs on this machine's cores. Each worker is a process that takes one job after another."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import cloudpickle
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.types import HydraContext, TaskFunction
from joblib import cpu_count
from omegaconf import DictConfig

from tracecrf.errors import TracecrfError
from tracecrf.evaluation.terminal import progress_bar
from tracecrf.runs.display import tell_once
from tracecrf.runs.failures import failed_job
from tracecrf.terminal import tell

_Ending = tuple[int, Any, str | None]
"""A job's number, its value, and why it failed if it did."""

_KILLED = "was killed"
_BEFORE_FORKING = {
    "PYTHONSAFEPATH": "1",  # No module comes from the working directory.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Any other check leaves CUDA of no use after a fork.
}
_BYTES_PER_JOB = 2 << 30
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def start_early() -> None:
    """One clean process imports torch, while this one reads the configs. The workers are forked from it."""
    multiprocessing.set_forkserver_preload(["tracecrf.runs.preload"])
    with env_override(_BEFORE_FORKING):
        forkserver.ensure_running()


def run_jobs(
    context: HydraContext,
    task: TaskFunction,
    config: DictConfig,
    overrides: Mapping[int, Sequence[str]],
    n_jobs: int,
) -> list[JobReturn]:
    """A job that is killed, or runs out of memory, gets one more try once the others are done."""
    if type(n_jobs) is not int or n_jobs == 0 or n_jobs < -1:
        raise TracecrfError(f"hydra.launcher.n_jobs must be 1 or more, or -1 for all cores, not {n_jobs!r}")
    start_early()
    for module in ("report", "against_n"):  # There is time for these while the workers' own imports run.
        import_module(f"tracecrf.evaluation.{module}")
    sweep = cloudpickle.dumps((context, task, config, Singleton.get_state()))
    results: dict[int, JobReturn] = {}
    with progress_bar("Sweep", len(overrides)) as draw:
        for width, may_retry in ((_room() if n_jobs == -1 else n_jobs, True), (1, False)):
            left = {number: own for number, own in overrides.items() if number not in results}
            for number, value, failure in _run(sweep, left, width):
                job = f"job {number} ({' '.join(left[number])})"
                if failure is None:
                    results[number] = JobReturn(overrides=left[number], status=JobStatus.COMPLETED)
                    results[number].return_value = value
                elif may_retry and (failure == _KILLED or "out of memory" in failure):
                    tell(f"The {job} was stopped. It will go on by itself, after the others.")
                else:
                    results[number] = failed_job(
                        left[number], f"{job} {failure}" if failure == _KILLED else failure
                    )
                draw(len(results), f"{len(results)} of {len(overrides)} runs")
    return [results[number] for number in sorted(results)]


def _room() -> int:
    """How many jobs the cores and the memory allow."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int(_MEMORY_LIMIT.read_text()))
    return max(min(cpu_count(), memory // _BYTES_PER_JOB), 1)


def _run(sweep: bytes, overrides: Mapping[int, Sequence[str]], width: int) -> Iterator[_Ending]:
    waiting, width = deque(overrides), min(width, len(overrides))
    workers = [_Worker(sweep, place, max(cpu_count() // width, 1)) for place in range(width)]
    try:
        while True:
            for worker in workers:
                if worker.job is None and waiting:
                    worker.give(number := waiting.popleft(), overrides[number])
                elif worker.job is None:
                    worker.stop()
            if not (busy := {worker.pipe: worker for worker in workers if worker.job is not None}):
                return
            yield from (busy[cast(Connection, pipe)].collect() for pipe in wait(list(busy)))
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, sweep: bytes, place: int, threads: int) -> None:
        self._setting = sweep, place, threads, dict(os.environ)
        self._process: Any = None
        self.job: int | None = None

    def give(self, number: int, overrides: Sequence[str]) -> None:
        if self._process is None:
            self.pipe, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("forkserver").Process(target=_serve, args=[theirs])
            process.start()
            self._process = process
            theirs.close()
            self._send(self._setting)
        self.job = number
        self._send((number, list(overrides)))

    def collect(self) -> _Ending:
        number, self.job = cast(int, self.job), None
        try:
            value, failure, messages = self.pipe.recv()
        except (EOFError, OSError):
            self.stop()
            return number, None, _KILLED
        for line in messages.splitlines():
            tell_once(line)
        return number, value, failure

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.pipe.close()
            self._process = None

    def _send(self, message: object) -> None:
        with suppress(OSError):  # It has been killed, as `collect` will find.
            self.pipe.send(message)


def _serve(pipe: Connection) -> None:
    from tracecrf.runs.worker import serve

    serve(pipe)
