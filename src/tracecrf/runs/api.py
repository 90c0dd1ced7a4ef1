"""`tracecrf.train`: a run from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import numpy as np
import torch
from filelock import FileLock
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import HydraException
from numpy.typing import ArrayLike
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tracecrf.datasets.memory import TracesLike, from_memory
from tracecrf.datasets.options import ROLE_LABELS
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.results import Run
from tracecrf.packaged import packaged_config
from tracecrf.readers.files.finding import PathLike
from tracecrf.runs.experiment import run_experiment
from tracecrf.runs.failures import describe_error, exits_as_interrupts
from tracecrf.runs.job import Job, prepare
from tracecrf.runs.options import plan_run
from tracecrf.runs.outputs import Result
from tracecrf.runs.overrides import for_hydra, search_path
from tracecrf.runs.ownership import LOCK_FILE, check_run_folder


def train(
    traces: TracesLike | None = None,
    labels: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    kinds: ArrayLike | None = None,
    overrides: Sequence[str] = (),
    config_dir: PathLike | None = None,
    output: PathLike | None = None,
    verbose: bool = False,
    **options: Any,
) -> Result:
    """Trains a detector, and tests it on held-out traces, as `tracecrf train` does.

    `options` are the command's: `model="svm"`, `model={"name": "svm", "C": 10}` or `**{"model.C": 10}`.
    `overrides` takes them as they are typed. The data is `traces` with their `labels` (by default
    `traces.labels`), `groups` and `kinds` of attack; or else what the `data` option names.
    A run's files are written only if `output` names a folder for them.
    """
    output = options.pop("hydra.run.dir", output)
    options |= {"groups": groups, "kinds": kinds, "overrides": overrides, "config_dir": config_dir}
    job = replace(prepare_job(traces, labels, **options), quiet=not verbose)
    with exits_as_interrupts(), torch.random.fork_rng(devices=[]):
        if output is None:
            return run_experiment(job)
        folder = Path(output).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TracecrfError(f"cannot write {folder}: {error.strerror}") from error
        check_run_folder(folder, in_sweep=False)
        with FileLock(folder / LOCK_FILE):
            return run_experiment(replace(job, folder=folder))


def prepare_job(traces: TracesLike | None = None, labels: ArrayLike | None = None, **options: Any) -> Job:
    """The job that `train` would run with these arguments."""
    groups, kinds = options.pop("groups", None), options.pop("kinds", None)
    if traces is None and any(given is not None for given in (labels, groups, kinds)):
        raise TracecrfError("labels, groups and kinds go with traces, and there are none")
    run = compose_run(in_memory=traces is not None, **options)
    return prepare(
        run, None if traces is None else from_memory(traces, labels, groups, kinds, run.config["arguments"])
    )


def compose_run(
    in_memory: bool = False, overrides: Sequence[str] = (), config_dir: PathLike | None = None, **options: Any
) -> Run:
    """A run with all its options, from those that are given."""
    settings, overrides = dict(_flattened(options)), [overrides] if isinstance(overrides, str) else overrides
    keys = {*settings, *(override.partition("=")[0].lstrip("+") for override in overrides)}
    names_data, has_paths = keys & {"data", "data.name"}, keys & {f"data.{role}" for role in ROLE_LABELS}
    if in_memory and (names_data or has_paths):
        raise TracecrfError("give traces or the data option, not both")
    if in_memory or (has_paths and not names_data):
        settings = {"data": "files"} | settings
    folders = search_path(config_dir)
    try:
        with _own_hydra():
            choices = _take_choices(settings, folders)
            config = hydra.compose("config", [*folders, *choices, *for_hydra(overrides)], True)
            if in_memory:
                config.data.name = "memory"
            for key, value in settings.items():  # A key that nothing reads is refused later, by name.
                OmegaConf.update(config, key, _plain(value), force_add=True)
            HydraConfig.instance().set_config(config)
            run = plan_run(config, [*choices, *overrides, *settings])
    except (HydraException, OmegaConfBaseException) as error:
        raise TracecrfError(describe_error(error)) from error
    return replace(run, overridden=[key for key in run.overridden if key != "data" or not in_memory])


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested options under dotted keys, as in `model.encoder`."""
    for name, value in options.items():
        key = f"{prefix}{name}".lstrip("+").replace("/", ".")
        if isinstance(value, type) and not key.endswith("._target_"):  # A user's own part.
            yield f"{key}._target_", value
        elif isinstance(value, Mapping) and key != "data.columns":
            yield from _flattened(value, f"{key}.")
        else:
            yield key, value


def _take_choices(settings: dict[str, Any], folders: list[str]) -> list[str]:
    """Takes the choices of config groups out of `settings`, as overrides. Hydra knows which groups exist."""
    if folders:
        hydra.compose("config", folders)  # Hydra learns of them as it composes.
    loader, defaults, choices = GlobalHydra.instance().config_loader(), packaged_config("config"), []
    for key in (given := list(settings)):
        section = key.removesuffix(".name")
        group = (key if section in given else section).replace(".", "/")
        if loader.get_group_options(group):
            if not isinstance(choice := settings.pop(key), str | None):
                raise TracecrfError(f"{group} takes a name, or a dict of its options, and not {choice!r}")
            is_added = group not in defaults and "/" not in group  # Such as an experiment.
            choices.append(f"{'+' * is_added}{group}={choice or 'none'}")
    return choices


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value).replace("${", r"\${") if isinstance(value, os.PathLike) else value


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra program itself, and gets its state back."""
    Plugins.instance()  # Registers Hydra's own configs, which must outlast this block.
    callers = Singleton.get_state()
    try:
        GlobalHydra.instance().clear()
        hydra.initialize_config_module("tracecrf.conf", "train", version_base="1.3")
        yield
    finally:
        Singleton.set_state(callers)
