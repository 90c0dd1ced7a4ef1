"""`python train.py` and `tracecrf train`: a command line, handed to Hydra."""

import secrets
import sys
import threading
from argparse import ArgumentParser
from datetime import datetime
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from tracecrf.errors import FAILED, TracecrfError
from tracecrf.runs.failures import describe_error
from tracecrf.runs.options import plan_run
from tracecrf.runs.overrides import for_hydra, search_path
from tracecrf.runs.ownership import check_hydra_folder
from tracecrf.runs.sweeps import run_sweep
from tracecrf.runs.task import run_task
from tracecrf.terminal import tell

_USERS_FAULTS = (TracecrfError, HydraException, OmegaConfBaseException, YAMLError, OSError, MemoryError)
_INTERRUPTED = 130


def main(arguments: list[str]) -> None:
    """Exits non-zero, after one line, on a fault in the options, data or environment."""
    threading.excepthook = _report_crash
    launch_id = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    OmegaConf.register_new_resolver("launch_id", lambda: launch_id, replace=True)
    OmegaConf.register_new_resolver("run_name", lambda *, _root_: plan_run(_root_).name, replace=True)
    try:
        with hydra.initialize_config_module("tracecrf.conf", "train", version_base="1.3"):
            _run_command(arguments)
    except _USERS_FAULTS as error:
        tell(f"error: {describe_error(error)}")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        tell("Interrupted.")
        sys.exit(_INTERRUPTED)


def _report_crash(crash: threading.ExceptHookArgs) -> None:
    """On a full disk, TensorBoard's thread would print the error that it also passes on to the run."""
    if not isinstance(crash.exc_value, OSError):
        threading.__excepthook__(crash)


def _flags() -> ArgumentParser:
    parser = ArgumentParser("tracecrf train", add_help=False)
    parser.add_argument("overrides", nargs="*", help="OPTION=VALUE")
    parser.add_argument("--help", "-h", action="store_true", help="Show this")
    parser.add_argument("--multirun", "-m", action="store_true", help="Make a run of each combination")
    parser.add_argument("--config-dir", "-cd", help="A folder of your own configs")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="Show the config, and stop")
    parser.add_argument("--package", "-p", help="With --cfg, the part to show")
    parser.add_argument("--resolve", action="store_true", help="With --cfg, fill in interpolations")
    parser.add_argument("--info", "-i", nargs="?", const="all", help="Show where the configs come from")
    return parser


def _run_command(arguments: list[str]) -> None:
    app, flags = GlobalHydra.instance().hydra, _flags().parse_intermixed_args(arguments)
    assert app
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides
    flags.overrides = overrides = [*search_path(flags.config_dir), *for_hydra(flags.overrides, sweeping)]
    if flags.help:
        return app.app_help("config", _flags(), flags)
    if flags.cfg:
        return app.show_cfg("config", overrides, flags.cfg, flags.package, flags.resolve)
    if flags.info:
        return app.show_info(flags.info, "config", overrides)
    config = app.compose_config("config", overrides, RunMode.MULTIRUN)
    if sweeping or config.hydra.mode == RunMode.MULTIRUN:
        return run_sweep(app, config, overrides)
    HydraConfig.instance().set_config(config)
    check_hydra_folder(Path(config.hydra.run.dir), config.hydra.output_subdir)
    if isinstance(outcome := app.run("config", run_task, overrides).return_value, Exception):
        raise outcome
    return None
