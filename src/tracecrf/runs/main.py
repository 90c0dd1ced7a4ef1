"""The Hydra entry point of `train.py` and `tracecrf train`."""

import os
import secrets
import sys
from contextlib import chdir
from datetime import datetime
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from tracecrf.errors import FAILED, TracecrfError
from tracecrf.runs import sweeps
from tracecrf.runs.display import Place
from tracecrf.runs.failures import CarriedError, carried_past_hydra, describe_error, interrupts_as_such
from tracecrf.runs.jobs import Job
from tracecrf.runs.options import is_search, plan_run
from tracecrf.runs.overrides import for_hydra
from tracecrf.terminal import tell

_USERS_FAULTS = (TracecrfError, HydraException, OmegaConfBaseException, YAMLError, OSError, MemoryError)
_INTERRUPTED = 130


def main(arguments: list[str]) -> None:
    """Exits non-zero, after one line, on a fault in the options, data or environment."""
    try:
        _run_hydra(arguments)
    except _USERS_FAULTS as error:
        tell(f"error: {describe_error(error)}")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        tell("Interrupted.")
        sys.exit(_INTERRUPTED)


def _run_hydra(arguments: list[str]) -> None:
    launch_id = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    OmegaConf.register_new_resolver("launch_id", lambda: launch_id, replace=True)
    OmegaConf.register_new_resolver("run_name", lambda *, _root_: plan_run(_root_).name, replace=True)
    start = hydra.main("pkg://tracecrf.conf", "config", version_base="1.3")(_run_job)
    # Hydra reads its arguments from sys.argv, and prints errors itself unless told to raise them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    command_line, sys.argv = sys.argv, ["tracecrf train", *for_hydra(arguments)]
    try:
        with sweeps.reported_at_end():
            try:
                start()
            except CarriedError as carried:
                raise carried.__cause__ or carried from None
            except Exception as error:  # Our own are carried, so this is Hydra's word on the options.
                raise TracecrfError(describe_error(error)) from error
    finally:
        sys.argv = command_line


def _run_job(config: DictConfig) -> float | None:
    """Gives a search the objective; or, if the search minimises, how far that falls short of 1."""
    launch = HydraConfig.get()
    in_sweep = launch.mode == RunMode.MULTIRUN
    with carried_past_hydra():
        run = plan_run(config, launch.overrides.task)
    turn = launch.launcher.get("worker", launch.job.num) if in_sweep else 0
    job = Job(run, Path(launch.runtime.output_dir), Place(in_sweep, turn), plans_itself=is_search(launch))
    with chdir(launch.runtime.cwd), interrupts_as_such():
        objective = job.execute().objective
    minimises = "minimize" in str(launch.sweeper.get("direction"))
    return 1 - objective if objective is not None and minimises else objective
