"""One job: from its options to a finished folder, unless a sweep has that already."""

import traceback
from contextlib import chdir, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tracecrf.atomic import write_atomically
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import load_data
from tracecrf.datasets.protocol import split_data
from tracecrf.datasets.splits import Split
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import FAILURE_FILE, Run, has_failed, load_finished, to_json, write_plan
from tracecrf.hashing import hash_code, hash_file, hash_values
from tracecrf.runs import display
from tracecrf.runs.failures import describe_error, interrupts_as_such
from tracecrf.runs.options import check_options, is_search, plan_run
from tracecrf.runs.ownership import LOCK_FILE, TRACEBACK_FILE, check_run_folder
from tracecrf.terminal import tell


def run_job(config: DictConfig) -> float | Exception | None:
    """Hydra's task. It gives a search the objective; or, if that minimises, how far it falls short of 1.

    An error is returned, since Hydra would print a line of its own for one that is raised.
    """
    launch = HydraConfig.get()
    in_sweep, folder = launch.mode == RunMode.MULTIRUN, Path(launch.runtime.output_dir)
    place = display.Placement(
        in_sweep, launch.launcher.get("worker", launch.job.num) if in_sweep else 0, may_fork=True
    )
    run = plan_run(config, launch.overrides.task)
    is_ours = in_sweep and folder.name == run.name  # Then so is all that lies in it, however damaged.
    try:
        with chdir(launch.runtime.cwd), interrupts_as_such():
            if not is_ours:
                check_run_folder(folder, in_sweep)
                is_ours = True
            if is_search(launch):  # It cannot list its runs before it starts.
                write_plan(folder, [run])
            objective = _train(run, folder, place).objective
    except Exception as error:
        if not in_sweep:
            return error
        tell(f"{run.name} failed: {describe_error(error)}")
        with suppress(TracecrfError):
            if is_ours:
                write_atomically(folder / FAILURE_FILE, to_json({run.name: describe_error(error)}))
            if is_ours and not isinstance(error, TracecrfError):
                write_atomically(folder / TRACEBACK_FILE, traceback.format_exc())
        return TracecrfError(describe_error(error))
    minimises = "minimize" in str(launch.sweeper.get("direction"))
    return 1 - objective if objective is not None and minimises else objective


def _train(run: Run, folder: Path, place: display.Placement) -> Run:
    run, data, split = prepare(run)
    with FileLock(folder / LOCK_FILE):
        earlier = load_finished(folder) if place.in_sweep else None
        if earlier and earlier.fingerprint == run.fingerprint:
            run = earlier
        else:
            if earlier:
                outdated = {run.name: "its data or code has changed, and it was stopped while redone"}
                write_atomically(folder / FAILURE_FILE, to_json(outdated))
            from tracecrf.runs.experiment import run_experiment

            run = run_experiment(run, data, split, folder, place).run
        if has_failed(folder, run.name):
            for name in (TRACEBACK_FILE, FAILURE_FILE):
                (folder / name).unlink(missing_ok=True)
    if place.in_sweep:
        display.show_job(run, reused=run is earlier)
    else:
        display.show_results(run, folder)
    return run


def prepare(run: Run, data: LabelledTraces | None = None) -> tuple[Run, LabelledTraces, Split]:
    """Checks the options, and splits `data`, or the data that they name."""
    options = run.config
    check_options(options)
    whole = data or load_data(options["data"], options["arguments"])
    data, split = split_data(whole, options)
    code = hash_code("**/*.py"), _hash_model_code(run.model), _hash_targets(options["model"])
    paths = [source.path for source in data.traces.sources]
    fingerprint = hash_values(options, data.digest, paths, code)
    return replace(run, fingerprint=fingerprint, data_hash=whole.digest, notes=list(data.notes)), data, split


def _hash_targets(config: object) -> list[str]:
    """For a user's own encoder or pooling."""
    if not isinstance(config, dict):
        return []
    hashes = [digest for value in config.values() for digest in _hash_targets(value)]
    with suppress(ImportError, ValueError):  # Training says what is wrong with it.
        hashes += _hash_modules([str(config.get("_target_", "")).rpartition(".")[0]])
    return hashes


@cache
def _hash_model_code(model: str) -> list[str]:
    """For a user's own model, which lies outside this package."""
    return _hash_modules([entry.module for entry in entry_points(group="tracecrf.models", name=model)])


def _hash_modules(names: list[str]) -> list[str]:
    return [hash_file(Path(spec.origin)) for spec in map(find_spec, names) if spec and spec.origin]
