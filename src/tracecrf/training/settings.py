"""The options of `model=crf` that only training reads. `conf/model/crf.yaml` explains them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from omegaconf import OmegaConf

from tracecrf.errors import TracecrfError
from tracecrf.models.base import require_positive
from tracecrf.models.registry import check_options
from tracecrf.packaged import packaged_config


@dataclass(frozen=True)
class Validation:
    folds: int
    refit: bool
    sharpness: float
    tolerated_errors: float
    normal_margin: float
    price: float


@dataclass(frozen=True)
class Settings:
    lr: float
    weight_decay: float
    activity_penalty: float
    warmup: float
    batch_size: int
    min_batches: int
    max_frames: int
    balance: float
    loss_knee: float
    validation: Validation

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Settings":
        """Removes its own from the model's options."""
        own = {field.name: options.pop(field.name) for field in fields(cls)}
        validation = own.pop("validation")
        check_options("model.validation", Validation, validation, 0)
        for name in ("batch_size", "min_batches", "max_frames"):
            require_positive(name, own[name], int)
        for name in ("lr", "loss_knee"):
            require_positive(name, own[name])
        require_positive("validation.normal_margin", validation["normal_margin"])
        require_positive("validation.folds", validation["folds"], int)
        flat = own | {f"validation.{name}": value for name, value in validation.items()}
        for name in (
            "weight_decay",
            "activity_penalty",
            "warmup",
            "balance",
            "validation.tolerated_errors",
            "validation.price",
            "validation.sharpness",
        ):
            if not isinstance(flat[name], int | float) or not flat[name] >= 0:
                raise TracecrfError(f"model.{name} must be a number, 0 or more, not {flat[name]!r}")
        if not isinstance(validation["refit"], bool):
            raise TracecrfError(f"model.validation.refit must be true or false, not {validation['refit']!r}")
        return cls(**own, validation=Validation(**validation))


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """An encoder or pooling that is given replaces the default one; other options are merged into it."""
    defaults = packaged_config("model", "crf")
    del defaults["name"]
    parts = {key: options[key] for key in ("encoder", "pooling") if key in options}
    merged = OmegaConf.to_container(
        OmegaConf.merge(defaults, {k: options[k] for k in options.keys() - parts})
    )
    assert isinstance(merged, dict)
    return {str(key): value for key, value in merged.items()} | parts
