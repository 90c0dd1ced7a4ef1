"""Hydra's task function: makes one run, unless the sweep's folder has it already."""

import traceback
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tracecrf.atomic import write_atomically
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import FAILURE_FILE, Run, has_failed, load_finished, to_json, write_plan
from tracecrf.runs import display
from tracecrf.runs.failures import describe_error, exits_as_interrupts
from tracecrf.runs.job import Job, prepare
from tracecrf.runs.options import is_search, plan_run
from tracecrf.runs.ownership import LOCK_FILE, TRACEBACK_FILE, check_run_folder
from tracecrf.terminal import tell


def run_task(config: DictConfig) -> float | Exception | None:
    """Gives a search the objective; or, if that minimises, how far it falls short of 1.

    An error is returned, since Hydra would print a line of its own for one that is raised.
    """
    launch = HydraConfig.get()
    in_sweep, folder = launch.mode == RunMode.MULTIRUN, Path(launch.runtime.output_dir)
    worker = launch.launcher.get("worker", launch.job.num) if in_sweep else 0
    run = plan_run(config, launch.overrides.task)
    is_ours = in_sweep and folder.name == run.name  # Then so is all that lies in it, however damaged.
    try:
        with chdir(launch.runtime.cwd), exits_as_interrupts():
            if not is_ours:
                check_run_folder(folder, in_sweep)
                is_ours = True
            if is_search(launch):  # It cannot list its runs before it starts.
                write_plan(folder, [run])
            job = replace(prepare(run), folder=folder, in_sweep=in_sweep, worker=worker, may_fork=True)
            objective = _reused_or_made(job, folder).objective
    except Exception as error:
        if not in_sweep:
            return error
        tell(f"{run.name} failed: {describe_error(error)}")
        if is_ours:
            with suppress(TracecrfError):
                write_atomically(folder / FAILURE_FILE, to_json({run.name: describe_error(error)}))
                if not isinstance(error, TracecrfError):
                    write_atomically(folder / TRACEBACK_FILE, traceback.format_exc())
        return TracecrfError(describe_error(error))
    minimises = "minimize" in str(launch.sweeper.get("direction"))
    return 1 - objective if objective is not None and minimises else objective


def _reused_or_made(job: Job, folder: Path) -> Run:
    with FileLock(folder / LOCK_FILE):
        run = earlier = load_finished(folder) if job.in_sweep else None
        if not run or run.fingerprint != job.run.fingerprint:
            if earlier:
                outdated = {job.run.name: "its data or code has changed, and it was stopped while redone"}
                write_atomically(folder / FAILURE_FILE, to_json(outdated))
            # Imported late, so that a fault in the options is told without loading torch.
            from tracecrf.runs.experiment import run_experiment

            run = run_experiment(job).run
        if has_failed(folder, run.name):
            for name in (TRACEBACK_FILE, FAILURE_FILE):
                (folder / name).unlink(missing_ok=True)
    if job.in_sweep:
        display.show_job(run, reused=run is earlier)
    else:
        display.show_results(run, folder)
    return run
