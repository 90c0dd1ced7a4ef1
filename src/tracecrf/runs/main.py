"""The Hydra entry point of `train.py` and `tracecrf train`."""

import os
import secrets
import sys
import traceback
from argparse import ArgumentParser
from contextlib import chdir
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from tracecrf.errors import FAILED, TracecrfError
from tracecrf.runs import sweeps
from tracecrf.runs.failures import CarriedError, describe_error
from tracecrf.runs.jobs import Job
from tracecrf.runs.options import plan_run
from tracecrf.runs.overrides import quote_paths
from tracecrf.terminal import tell

_USERS_FAULTS = (TracecrfError, OmegaConfBaseException, YAMLError, OSError, MemoryError)
_INTERRUPTED = 130


def main(arguments: list[str]) -> None:
    """Exits non-zero, after one line, on a fault in the options, data or environment."""
    try:
        _run_hydra(arguments)
    except Exception as error:
        if not isinstance(error, _USERS_FAULTS) and not _raised_by_hydra(error):
            raise
        tell(f"error: {describe_error(error)}")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        tell("Interrupted.")
        sys.exit(_INTERRUPTED)


def _raised_by_hydra(error: Exception) -> bool:
    """Hydra rejects some options with a plain `ValueError`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, HydraException) or frame.f_globals.get("__name__", "").startswith("hydra.")


def _run_hydra(arguments: list[str]) -> None:
    launch_id = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    OmegaConf.register_new_resolver("launch_id", lambda: launch_id, replace=True)
    OmegaConf.register_new_resolver("run_name", lambda *, _root_: plan_run(_root_).name, replace=True)
    start = hydra.main("pkg://tracecrf.conf", "config", version_base="1.3")(_run_job)
    # Hydra reads its arguments from sys.argv, and prints errors itself unless told to raise them.
    with (
        patch.object(sys, "argv", ["tracecrf train", *quote_paths(arguments)]),
        # Otherwise it refuses options on both sides of a flag, as in `model=nb -m ngram=1,2`.
        patch.object(ArgumentParser, "parse_args", ArgumentParser.parse_intermixed_args),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        # PlanSweep has composed the jobs already, and composing is most of a short job's overhead.
        patch.object(Sweeper, "validate_batch_is_legal", lambda *_: None),
        sweeps.reported_at_end(),
    ):
        try:
            start()
        except CarriedError as carried:
            raise carried.__cause__ or carried from None


def _run_job(config: DictConfig) -> None:
    launch = HydraConfig.get()
    in_sweep = launch.mode == RunMode.MULTIRUN
    job = Job(
        run=plan_run(config, launch.overrides.task),
        folder=Path(launch.runtime.output_dir),
        number=launch.job.num if in_sweep else None,
        owns_terminal=not in_sweep or launch.runtime.choices["hydra/launcher"] == "basic",
    )
    with chdir(launch.runtime.cwd):
        try:
            job.execute()
        except SystemExit as stop:  # Lightning's answer to a signal, with status 0 after SIGTERM.
            raise KeyboardInterrupt from stop
