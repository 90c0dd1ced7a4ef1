"""Builds Lightning's Trainer from the config, and runs it."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from tracecrf.errors import TracecrfError
from tracecrf.models.registry import with_classes
from tracecrf.schemas import check_options
from tracecrf.training.datamodule import CorpusDataModule
from tracecrf.training.loggers import build_each
from tracecrf.training.setup import FitSetup

_LOGS = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
_QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class ReportEpochs(Callback):
    def __init__(self, report: Callable[[str], None]) -> None:
        self.report = report

    def __reduce__(self) -> tuple[Callable[[], Callback], tuple[()]]:
        return _in_a_process_of_ddp, ()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        losses = [f"{name} {float(metrics[name]):.3g}" for name in sorted(metrics) if name.endswith("/loss")]
        self.report(", ".join([f"epoch {trainer.current_epoch + 1}", *losses]))


def _in_a_process_of_ddp() -> Callback:
    """It has no terminal of its own to report to, and starts with Lightning's usual warnings."""
    _silence_lightning()
    return Callback()


class StayStopped(Callback):
    """From the checkpoint of a fit that stopped early, Lightning would train for another epoch."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stoppers = trainer.early_stopping_callbacks
        trainer.should_stop |= any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in stoppers)


def run_trainer(module: LightningModule, data: CorpusDataModule, setup: FitSetup, **limits: Any) -> None:
    """Leaves the module on the CPU, at its best epoch if a checkpoint monitors a metric."""
    with _quietly():
        trainer = build_trainer(setup, bool(data.validation), **limits)
        try:
            trainer.fit(module, datamodule=data, ckpt_path=setup.checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise TracecrfError(f"the trainer or callbacks options are wrong: {error}") from error
        except RuntimeError as error:
            if "Early stopping conditioned on metric" not in str(error):
                raise
            raise TracecrfError(f"the callbacks options are wrong: {error}") from error
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint) and saver.monitor and saver.best_model_path:
            module.load_state_dict(torch.load(saver.best_model_path, "cpu", weights_only=True)["state_dict"])
    # The trainer is full of cycles, and would hold the optimiser's state until a collection.
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
        optimizer.param_groups.clear()


def check_trainer(setup: FitSetup) -> None:
    with _quietly():
        build_trainer(setup, validates=True)


def build_trainer(setup: FitSetup, validates: bool, **limits: Any) -> Trainer:
    options = _QUIET | {key: value for key, value in setup.trainer.items() if key != "_target_"} | limits
    kind = with_classes({"_target_": setup.trainer.get("_target_", Trainer)})["_target_"]
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise TracecrfError("trainer._target_ must be pytorch_lightning.Trainer, or a subclass of it")
    check_options("trainer", kind, options, 0)
    if str(options["precision"]) in ("16-true", "bf16-true"):
        raise TracecrfError("the CRF needs its weights in 32 bits: set trainer.precision=bf16-mixed")
    if options.get("num_nodes", 1) != 1:
        raise TracecrfError("a run uses one machine: to use several, sweep with hydra/launcher=slurm")
    device, devices = setup.device, options["devices"]
    if devices == 1 and device.type == "cuda":
        devices = [device.index or 0]
    strategy = options.get("strategy", "auto")
    # Lightning's plain `ddp` would run the whole command again in each process, outputs and all.
    if (strategy == "auto" and _count(devices, device.type) > 1) or strategy == "ddp":
        strategy = "ddp_spawn"

    folder = setup.folder or Path()
    try:
        callbacks = [
            callback
            for callback in build_each("callbacks", setup.callbacks, {"dirpath": str(folder / "checkpoints")})
            if (validates or not str(getattr(callback, "monitor", "")).startswith("val/"))
            and (setup.folder or not isinstance(callback, ModelCheckpoint))
        ]
        return kind(
            **{
                "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
                "default_root_dir": folder,
                # Under Slurm each job is a run of its own, not a rank of one.
                "plugins": [LightningEnvironment()],
                **instantiate(options, _convert_="all"),
                "accelerator": device.type,
                "devices": devices,
                "strategy": strategy,
                "callbacks": [*callbacks, StayStopped(), ReportEpochs(setup.on_epoch)],
                "logger": list(setup.loggers) or False,
            }
        )
    except (MisconfigurationException, InstantiationException, ValueError, TypeError) as error:
        raise TracecrfError(f"the trainer or callbacks options are wrong: {error}") from error


def _count(devices: Any, accelerator: str) -> int:
    if devices in ("auto", -1):
        return torch.cuda.device_count() if accelerator == "cuda" else 1
    return devices if isinstance(devices, int) else len(devices)


def _silence_lightning() -> None:
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric|torchmetrics")
    for log in _LOGS:
        log.setLevel(logging.ERROR)


@contextmanager
def _quietly() -> Iterator[None]:
    """Also undoes Lightning's answer to Ctrl-C, which is to ignore the next."""
    levels = {log: log.level for log in _LOGS}
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with warnings.catch_warnings():
            _silence_lightning()
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
        if signal.getsignal(signal.SIGINT) != on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)
