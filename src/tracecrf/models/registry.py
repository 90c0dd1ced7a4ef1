"""Finds models and their parts by the names under which packages registered them."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pkgutil import resolve_name
from typing import Any

from torch import nn

from tracecrf.errors import TracecrfError
from tracecrf.models.base import Model
from tracecrf.schemas import check_options

MODELS, ENCODERS = "tracecrf.models", "tracecrf.encoders"
CONTEXTS, POOLINGS = "tracecrf.contexts", "tracecrf.poolings"
NO_PART = "none"


@cache
def _registered(group: str) -> EntryPoints:
    return entry_points(group=group)


def find(group: str, name: str) -> Any:
    if name not in (registered := _registered(group)).names:
        kind = group.removeprefix("tracecrf.").removesuffix("s")
        raise TracecrfError(
            f"no installed package registers a{'n' * (kind[0] == 'e')} {kind} named {name!r} under the entry "
            f"point group {group}; there are {', '.join(sorted(registered.names))}"
        )
    return registered[name].load()


def find_model(name: str) -> type[Model]:
    return find(MODELS, name)


def class_of_part(group: str, option: str, config: Mapping[str, Any]) -> Any:
    """`config` has an entry point's `name` or, in training, a class as its `_target_`."""
    if not config.keys() & {"name", "_target_"}:
        raise TracecrfError(f"{option} needs a _target_")
    return config.get("_target_") or find(group, config["name"])


def build_part(group: str, option: str, config: Mapping[str, Any], *arguments: Any) -> nn.Module:
    options = {key: value for key, value in config.items() if key not in ("name", "_target_")}
    part = class_of_part(group, option, config)
    check_options(option, part, options, len(arguments))
    try:
        return part(*arguments, **options)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise TracecrfError(f"the options of {option} are wrong: {error}") from error


def portable_part(group: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """A part's config for a detector file. A class that is not registered yet goes by its own name."""
    config = dict(config)
    if part := config.pop("_target_", None):
        own = f"{part.__module__}:{part.__qualname__}"
        names = (entry.name for entry in _registered(group) if entry.value == own)
        config["name"] = next(names, config.get("name", part.__name__))
    return config


def is_registered(group: str, config: Mapping[str, Any]) -> bool:
    return portable_part(group, config)["name"] in _registered(group).names


def with_classes(config: Any) -> Any:
    """Imports each `_target_`. Only a training config goes through this, never a detector file."""
    if not isinstance(config, Mapping):
        return config
    imported = {key: with_classes(value) for key, value in config.items()}
    if isinstance(target := config.get("_target_"), str):
        try:
            imported["_target_"] = resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise TracecrfError(f"cannot import the _target_ {target}: {error}") from error
    return imported
