"""Builds Lightning's Trainer from the config, and runs it."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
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
from tracecrf.models.registry import check_names, check_options, with_classes
from tracecrf.training.context import FitContext
from tracecrf.training.datamodule import TraceDataModule

_QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class ReportEpochs(Callback):
    def __init__(self, report: Callable[[str], None]) -> None:
        self.report = report

    def __reduce__(self) -> tuple[type[Callback], tuple[()]]:
        """The processes of DDP have no terminal of their own to report to."""
        return Callback, ()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        losses = [f"{name} {float(metrics[name]):.3g}" for name in sorted(metrics) if name.endswith("/loss")]
        self.report(", ".join([f"epoch {trainer.current_epoch + 1}", *losses]))


def run_trainer(module: LightningModule, data: TraceDataModule, context: FitContext, **limits: Any) -> None:
    """Leaves the module on the CPU."""
    with _quietly():
        trainer = build_trainer(context, bool(data.validation), **limits)
        try:
            trainer.fit(module, datamodule=data, ckpt_path=context.checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise TracecrfError(f"the trainer or callbacks options are wrong: {error}") from error
    # The trainer is full of cycles, and would hold the batches and the optimiser's state until a collection.
    data.release()
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
        optimizer.param_groups.clear()


def check_trainer(context: FitContext) -> None:
    with _quietly():
        build_trainer(context, validates=True)


def build_trainer(context: FitContext, validates: bool, **limits: Any) -> Trainer:
    options = _QUIET | {key: value for key, value in context.trainer.items() if key != "_target_"} | limits
    check_options("trainer", Trainer, options, 0)
    if str(options["precision"]) in ("16-true", "bf16-true"):
        raise TracecrfError("the CRF needs its weights in 32 bits: set trainer.precision=bf16-mixed")
    if options.get("num_nodes", 1) != 1:
        raise TracecrfError("a run uses one machine: to use several, sweep with hydra/launcher=slurm")
    device, devices = context.device, options["devices"]
    if devices == 1 and device.type == "cuda":
        devices = [device.index or 0]
    strategy = options.get("strategy", "auto")
    # Lightning's plain `ddp` would run the whole command again in each process, outputs and all.
    if (strategy == "auto" and _count(devices, device.type) > 1) or strategy == "ddp":
        strategy = "ddp_spawn"

    folder = context.folder or Path()
    places = {"save_dir": str(folder), "dirpath": str(folder / "checkpoints")}
    try:
        callbacks = [
            callback
            for callback in _build_each("callbacks", context.callbacks, places, context)
            if validates or not str(getattr(callback, "monitor", "")).startswith("val/")
        ]
        return Trainer(
            **{
                "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
                "default_root_dir": folder,
                # Under Slurm each job is a run of its own, not a rank of one.
                "plugins": [LightningEnvironment()],
                **instantiate(options, _convert_="all"),
                "accelerator": device.type,
                "devices": devices,
                "strategy": strategy,
                "callbacks": [*callbacks, ReportEpochs(context.on_epoch)],
                "logger": list(_build_each("logger", context.loggers, places, context)) or False,
            }
        )
    except (MisconfigurationException, InstantiationException, ValueError, TypeError) as error:
        raise TracecrfError(f"the trainer, callbacks or logger options are wrong: {error}") from error


def _count(devices: Any, accelerator: str) -> int:
    if devices in ("auto", -1):
        return torch.cuda.device_count() if accelerator == "cuda" else 1
    return devices if isinstance(devices, int) else len(devices)


def _build_each(
    group: str, configs: Mapping[str, Any], places: Mapping[str, str], context: FitContext
) -> Iterator[Any]:
    """A folder that a config leaves as null is the fit's own."""
    for name, config in configs.items():
        if config is None:
            continue
        if not isinstance(config, Mapping) or "_target_" not in config:
            complete = [
                key for key, other in configs.items() if isinstance(other, Mapping) and "_target_" in other
            ]
            check_names(group, [name], complete)
        target = with_classes({"_target_": config["_target_"]})["_target_"]
        check_options(f"{group}.{name}", target, [key for key in config if not key.startswith("_")], 0)
        filled = {key: place for key, place in places.items() if key in config and config[key] is None}
        if target.__name__ == "TensorBoardLogger":
            filled["filename_suffix"] = context.event_suffix
        yield instantiate({**config, **filled}, _convert_="all")


@contextmanager
def _quietly() -> Iterator[None]:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric|torchmetrics")
        yield
