"""The start and end of a sweep: its plan, and its report."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, read_write

from tracecrf.atomic import write_atomically
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import PLAN_FILE, Run, Sweep, to_json
from tracecrf.evaluation.terminal import show
from tracecrf.runs.display import told_in_sweep
from tracecrf.runs.failures import carried_past_hydra, describe_error
from tracecrf.runs.options import is_search, plan_run
from tracecrf.terminal import tell

_started: list[Path] = []
"""Hydra builds the callback itself, so this is how `reported_at_end` learns the sweep's folder."""


class PlanSweep(Callback):
    """Lists the runs before any starts, so that a report can tell which are missing even after a kill."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with carried_past_hydra():
            _choose_launcher(config.hydra.launcher)
            searching = is_search(config.hydra)
            runs = [] if searching else list(_plan(config, kwargs["config_name"]))
            folder = Path(config.hydra.sweep.dir)
            folder.mkdir(parents=True, exist_ok=True)
            if not searching:
                write_plan(folder, runs)
        tell(f"{'Search' if searching else f'Sweep of {len(runs)} runs'}. {_how_to_resume(folder)}")
        told_in_sweep.clear()
        _started.append(folder)


def _choose_launcher(launcher: DictConfig) -> None:
    """Whichever config names one of Hydra's submitit launchers gets our subclass of it."""
    module, _, name = launcher._target_.rpartition(".")
    if module == "hydra_plugins.hydra_submitit_launcher.submitit_launcher":
        with read_write(launcher):
            launcher._target_ = f"hydra_plugins.tracecrf_launchers.queued.{name}"
    elif module == "hydra_plugins.tracecrf_launchers.local":
        from tracecrf.runs.pool import start_early

        start_early()


def write_plan(folder: Path, runs: list[Run]) -> None:
    plan = [{"name": run.name, "config": run.config, "overridden": run.overridden} for run in runs]
    write_atomically(folder / PLAN_FILE, to_json(plan))


def _plan(config: DictConfig, config_name: str) -> Iterator[Run]:
    sweeper_options = config.hydra.sweeper.get("params") or {}
    arguments = [*(f"{key}={value}" for key, value in sweeper_options.items()), *config.hydra.overrides.task]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    choices = {}  # A later override of a key replaces an earlier one, as in Hydra's own sweeper.
    for override in parser.parse_overrides(arguments):
        key = override.get_key_element()
        values = (
            override.sweep_string_iterator()
            if override.is_sweep_override()
            else [override.get_value_element_as_str()]
        )
        choices[key] = [f"{key}={value}" for value in values]
    # Composing is slow, so jobs that differ only in n or seed share one composition.
    composed: dict[tuple[str, ...], DictConfig] = {}
    for overrides in product(*choices.values()):
        numbers = {text: text.split("=") for text in overrides if re.fullmatch(r"(ngram|seed)=-?\d+", text)}
        others = tuple(text for text in overrides if text not in numbers)
        if others not in composed:
            composed[others] = hydra.compose(config_name, list(others), return_hydra_config=True)
        job = composed[others]
        for key, number in numbers.values():
            job[key] = int(number)
        HydraConfig.instance().set_config(job)
        try:
            yield plan_run(job, overrides)
        finally:
            HydraConfig.instance().cfg = None


@contextmanager
def reported_at_end() -> Iterator[None]:
    """Reports on a sweep that starts within. Hydra skips `on_multirun_end` once a job has failed."""
    _started.clear()
    try:
        yield
    except Exception as error:
        if not _started:
            raise
        _finish(_started.pop(), error)
    if _started:
        _finish(_started.pop(), None)


def _finish(folder: Path, error: Exception | None) -> None:
    from tracecrf.evaluation.against_n import write_curves
    from tracecrf.evaluation.report import write_report

    sweep = Sweep.load(folder)
    if sweep.finished or sweep.missing:
        write_curves(write_report(sweep, folder), folder)
    if validated := [run for run in sweep.finished if run.objective is not None]:
        best = max(validated, key=lambda run: run.objective or 0)
        equals = sum(run.objective == best.objective for run in validated)
        tie = f", one of {equals} that tie" * (equals > 1)
        show(f"Best on validation: {sweep.folders[best.name, best.data_hash]}{tie}")
    if sweep.missing or error:
        names = ", ".join(run.name for run in sweep.missing)
        failed = f"Runs that did not finish: {names}. " if names else ""
        cause = f"First error: {describe_error(error).rstrip('.')}. " if error else ""
        raise TracecrfError(f"the sweep failed. {failed}{cause}{_how_to_resume(folder)}")


def _how_to_resume(folder: Path) -> str:
    return f"To resume it, repeat the command with hydra.sweep.dir={shlex.quote(str(folder))}"
