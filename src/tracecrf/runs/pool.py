"""A sweep's jobs, or a run's folds, on this machine's cores. When a worker is killed, the others go on."""

import gc
import io
import multiprocessing
import os
import pickle
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager, redirect_stderr, suppress
from multiprocessing import forkserver
from pathlib import Path
from threading import Thread
from typing import Any

import cloudpickle
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, env_override, run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict, read_write
from pebble import ProcessExpired, ProcessFuture, ProcessPool

from tracecrf.errors import TracecrfError
from tracecrf.runs.display import progress_bar, tell_once
from tracecrf.terminal import tell

_BEFORE_FORKING = {
    "PYTHONSAFEPATH": "1",  # No module comes from the working directory.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Any other way to look for a GPU breaks CUDA in a fork.
}
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # The second is from cuBLAS or cuDNN.
_BYTES_PER_JOB = 2 << 30
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")

composed: dict[tuple[str, ...], DictConfig] = {}
"""The configs of the jobs that are planned, by their overrides. Composing one is slow."""
_pools: list[ProcessPool] = []
"""The running pool, if any. A search launches batch after batch on it."""
_in_worker: dict[str, Any] = {}


def start_imports() -> None:
    """One clean process imports torch, while this one reads the configs. The workers are forked from it."""
    multiprocessing.set_forkserver_preload(["tracecrf.runs.preload"])
    with env_override(_BEFORE_FORKING):
        forkserver.ensure_running()


def stop() -> None:
    while _pools:
        _pools[0].stop()
        _pools.pop().join()


def run_jobs(
    context: HydraContext,
    task: TaskFunction,
    sweep: DictConfig,
    jobs: Mapping[int, Sequence[str]],
    n_jobs: int,
) -> list[JobReturn]:
    """A job that is killed, or runs out of memory, gets one more try once the others are done."""
    if type(n_jobs) is not int or n_jobs == 0 or n_jobs < -1:
        raise TracecrfError(f"hydra.launcher.n_jobs must be 1 or more, or -1 for all cores, not {n_jobs!r}")
    outcomes: dict[int, Any] = {}
    with progress_bar("Sweep", len(jobs)) as draw:
        for width, may_retry in ((most_workers() if n_jobs == -1 else n_jobs, True), (1, False)):
            if not (left := [number for number in jobs if number not in outcomes]):
                break
            if not may_retry:
                stop()
            _pools[:] = _pools or [_start_pool(min(width, len(left)), context, task, sweep)]
            futures: dict[Future, int] = {}
            for number in left:
                arguments = [number, list(jobs[number]), composed.get(tuple(jobs[number]))]
                futures[_pools[0].schedule(_work, arguments)] = number
            for future in as_completed(futures):
                job = f"job {futures[future]} ({' '.join(jobs[futures[future]])})"
                killed = isinstance(future.exception(), ProcessExpired)
                outcome, messages = (TracecrfError(f"{job} was killed"), "") if killed else future.result()
                for line in messages.splitlines():
                    tell_once(line)
                if may_retry and (killed or _OUT_OF_MEMORY.search(str(outcome))):
                    tell(f"The {job} was stopped. It will go on by itself, after the others.")
                else:
                    outcomes[futures[future]] = outcome
                draw(len(outcomes), f"{len(outcomes)} of {len(jobs)} runs")
    return [job_return(jobs[number], outcomes[number]) for number in jobs]


def job_return(overrides: Sequence[str], outcome: Any) -> JobReturn:
    result = JobReturn(overrides=list(overrides), status=JobStatus.COMPLETED)
    result.return_value = outcome
    return result


def _cores() -> int:
    from joblib import cpu_count  # It knows a container's quota. A worker is spared the import.

    return cpu_count()


def most_workers() -> int:
    """How many worker processes the cores and the memory allow."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int(_MEMORY_LIMIT.read_text()))
    return max(min(_cores(), memory // _BYTES_PER_JOB), 1)


@contextmanager
def forked(work: Callable[[Any], Any], items: Sequence[Any], width: int) -> Iterator[list[ProcessFuture]]:
    """Works on each item in a fork of this process, with one thread and no GPU."""
    gc.freeze()  # Or a collection in a fork would touch, and so copy, all the memory that they share.
    pool = ProcessPool(min(width, len(items)), 0, _start_fork, [work], multiprocessing.get_context("fork"))
    try:
        yield [pool.schedule(_work_in_fork, [item]) for item in items]
    finally:
        pool.stop()
        pool.join()
        gc.unfreeze()


def _start_fork(work: Callable[[Any], Any]) -> None:
    import torch

    Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # The parent answers Slurm's warning of a time-out.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Lightning would start CUDA, even for a fit on the CPU.
    torch.set_num_threads(1)
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()  # A thread that is not copied may hold their locks.
    _in_worker["work"] = work


def _work_in_fork(item: Any) -> Any:
    return _in_worker["work"](item)


def _start_pool(width: int, *launch: Any) -> ProcessPool:
    forking = multiprocessing.get_context("forkserver")
    pickled = cloudpickle.dumps((launch, Singleton.get_state()))
    setting = [pickled, dict(os.environ), max(_cores() // width, 1), forking.Value("i")]
    return ProcessPool(width, initializer=_start_worker, initargs=setting, context=forking)


def _start_worker(pickled: bytes, environment: dict[str, str], threads: int, started: Any) -> None:
    import torch

    Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    _in_worker["launch"], state = pickle.loads(pickled)
    Singleton.set_state(state)
    with started.get_lock():
        _in_worker["number"], started.value = started.value, started.value + 1


def _work(number: int, overrides: list[str], config: DictConfig | None) -> tuple[Any, str]:
    """A job's outcome, and what it had to say."""
    import torch

    context, task, sweep = _in_worker["launch"]
    config = config or context.config_loader.load_sweep_config(sweep, overrides)
    with open_dict(config), read_write(config.hydra):
        config.hydra.job.id = config.hydra.job.num = number
        config.hydra.launcher.worker = _in_worker["number"]
    with redirect_stderr(io.StringIO()) as messages:
        outcome = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context).return_value
    try:
        torch.cuda.empty_cache()  # Other workers may share the GPU.
    except RuntimeError:
        os._exit(1)  # After a kernel's fault, CUDA would fail every later job. The pool starts a new worker.
    return outcome, messages.getvalue()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
