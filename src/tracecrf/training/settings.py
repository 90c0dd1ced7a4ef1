"""The options of `model=crf` that only training reads. `conf/model/crf.yaml` explains them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from omegaconf import OmegaConf

from tracecrf.errors import TracecrfError
from tracecrf.models.base import require_positive
from tracecrf.models.registry import (
    ENCODERS,
    POOLINGS,
    check_names,
    check_options,
    is_registered,
    portable_part,
    with_classes,
)
from tracecrf.packaged import packaged_config

_NEVER_ZERO = ("lr", "loss_knee", "normal_margin", "splices")


@dataclass(frozen=True)
class Validation:
    folds: int
    refit: bool
    chain_first: bool
    sharpness: float
    tolerated_errors: float
    normal_margin: float
    price: float


@dataclass(frozen=True)
class NormalOnly:
    splices: float
    min_splices: int
    shortest: int
    longest: int
    irregular: float
    headroom: float
    margin: float


@dataclass(frozen=True)
class Settings:
    lr: float
    weight_decay: float
    activity_penalty: float
    warmup: float
    batch_size: int
    min_batches: int
    max_frames: int
    max_examples: int
    balance: float
    loss_knee: float
    validation: Validation
    normal_only: NormalOnly


def read_tagger_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], Settings]:
    """The options of the tagger's constructor, with their classes imported, and those of its training."""
    options, known = with_classes(with_defaults(given)), with_defaults({})
    check_names("model", options, known)
    for section in ("priors", "guard"):
        check_names(f"model.{section}", options[section], known[section])
    for name, part in options["pooling"].items():
        if not isinstance(part, Mapping) or type(part.get("weight")) not in (int, float):
            raise TracecrfError(f"model.pooling.{name} needs a _target_, and a number as its weight")
    for name in ("fade", "headroom"):
        require_positive(f"guard.{name}", options["guard"][name])
    settings = _checked(Settings, {field.name: options.pop(field.name) for field in fields(Settings)}, "")
    if settings.normal_only.shortest > settings.normal_only.longest:
        raise TracecrfError("model.normal_only.shortest must not be above model.normal_only.longest")
    return options, settings


def unregistered_parts(options: Mapping[str, Any]) -> Iterator[str]:
    """A note for each encoder or pooling that a detector file could not yet name."""
    for group, parts in ((ENCODERS, [options["encoder"]]), (POOLINGS, options["pooling"].values())):
        for part in parts:
            if "_target_" in part and not is_registered(group, part):
                name, target = portable_part(group, part)["name"], part["_target_"]
                yield (
                    "The saved detector opens only where a package has the entry point "
                    f'{name} = "{target.__module__}:{target.__qualname__}" in the group {group}.'
                )


def _checked(kind: Any, given: Mapping[str, Any], prefix: str) -> Any:
    check_options(f"model.{prefix}".rstrip("."), kind, given, 0)
    values = {}
    for field in fields(kind):
        name, value = prefix + field.name, given[field.name]
        if is_dataclass(field.type):
            value = _checked(field.type, value, f"{name}.")
        elif field.type is bool:
            if not isinstance(value, bool):
                raise TracecrfError(f"model.{name} must be true or false, not {value!r}")
        elif value != 0 or field.type is int or field.name in _NEVER_ZERO:
            require_positive(name, value, int if field.type is int else float)
        values[field.name] = value
    return kind(**values)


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
