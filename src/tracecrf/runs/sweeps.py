"""The start and end of a sweep: its plan, and its report."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import Sweep, write_plan
from tracecrf.runs import pool
from tracecrf.runs.display import told_in_sweep
from tracecrf.runs.failures import describe_error
from tracecrf.runs.options import is_search, plan_run
from tracecrf.runs.ownership import check_sweep_folder
from tracecrf.runs.task import run_task
from tracecrf.terminal import tell

_PLUGINS = "hydra_plugins.tracecrf_launchers"
_SUBMITIT = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
_SUBCLASSES = {
    "hydra._internal.core_plugins.basic_sweeper.BasicSweeper": f"{_PLUGINS}.local.BasicSweeper",
    f"{_SUBMITIT}.SlurmLauncher": f"{_PLUGINS}.queued.SlurmLauncher",
    f"{_SUBMITIT}.LocalLauncher": f"{_PLUGINS}.queued.LocalLauncher",
}
"""Whichever config names one of Hydra's plugins gets our subclass of it."""


def run_sweep(app: Any, config: DictConfig, overrides: list[str]) -> None:
    """Reports on whatever finished, and then raises if anything did not."""
    folder, error = Path(config.hydra.sweep.dir), None
    config.hydra.mode, overrides = RunMode.MULTIRUN, [*overrides, "hydra.mode=MULTIRUN"]
    check_sweep_folder(folder)
    if config.hydra.launcher._target_ == f"{_PLUGINS}.local.LocalLauncher":
        pool.start_imports()
    for part in ("sweeper", "launcher"):
        if subclass := _SUBCLASSES.get(config.hydra[part]._target_):
            overrides = [*overrides, f"hydra.{part}._target_={subclass}"]
    told_in_sweep.clear()
    pool.composed.clear()
    if is_search(config.hydra):
        overrides = [*overrides, *_inclusive_ranges(config)]
        # A trial that fails says why. The sweeper would add that the error is no number.
        logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.CRITICAL)
        tell(f"Search. {_how_to_resume(folder)}")
    try:
        batches = app.multirun("config", run_task, overrides) or ()
        outcomes = (job.return_value for batch in batches for job in batch)
        error = next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None)
    except Exception as raised:
        if not pool.composed and not is_search(config.hydra):  # No job has started.
            raise
        error = raised
    finally:
        pool.stop()

    sweep = Sweep.load(folder)
    if sweep.finished or sweep.missing:
        from tracecrf.evaluation.against_n import write_curves
        from tracecrf.evaluation.report import write_report

        write_curves(write_report(sweep, folder), folder)
    if sweep.missing or error:
        names = ", ".join(run.name for run in sweep.missing)
        failed = f"Runs that did not finish: {names}. " if names else ""
        if error is None or (names and is_search(config.hydra)):  # Optuna does not pass on a trial's error.
            error = TracecrfError(sweep.reasons[sweep.missing[0].name])
        cause = describe_error(error)
        raise TracecrfError(
            f"the sweep failed. {failed}First error: {cause.rstrip('.')}. {_how_to_resume(folder)}"
        )


def plan(sweep: DictConfig, jobs: Sequence[Sequence[str]], loader: Any) -> None:
    """Lists the runs before any starts, so that a report can tell which are missing even after a kill."""
    configs, runs = {tuple(job): loader.load_sweep_config(sweep, list(job)) for job in jobs}, []
    for job, config in configs.items():
        HydraConfig.instance().set_config(config)
        runs.append(plan_run(config, job))
    write_plan(folder := Path(sweep.hydra.sweep.dir), runs)
    pool.composed.update(configs)
    tell(f"Sweep of {len(runs)} runs. {_how_to_resume(folder)}")
    import_module("tracecrf.evaluation.report")  # There is time for it while the workers' own imports run.


def _inclusive_ranges(config: DictConfig) -> Iterator[str]:
    """Overrides that end each range at its last value. Optuna's samplers, but the grid, include the end."""
    sweeper = config.hydra.sweeper
    if "optuna" not in sweeper._target_ or sweeper.sampler._target_.endswith("GridSampler"):
        return
    typed = [
        *(f"{key}={value}" for key, value in (sweeper.params or {}).items()),
        *config.hydra.overrides.task,
    ]
    parsed = {each.get_key_element(): each for each in OverridesParser.create().parse_overrides(typed)}
    for key, override in parsed.items():
        span: Any = override.value()
        if override.is_range_sweep() and not span.shuffle and (values := list(span.range())):
            yield f"{key}=range({min(values)},{max(values)},{abs(span.step)})"


def _how_to_resume(folder: Path) -> str:
    return f"To resume it, repeat the command with hydra.sweep.dir={shlex.quote(str(folder))}"
