"""Finds a model by the name under which a package registered it."""

from functools import cache
from importlib.metadata import entry_points
from inspect import signature
from typing import Any

from tracecrf.errors import TracecrfError
from tracecrf.models.base import Model

ENTRY_POINT_GROUP = "tracecrf.models"


@cache
def find_model(name: str) -> type[Model]:
    registered = entry_points(group=ENTRY_POINT_GROUP)
    if name not in registered.names:
        raise TracecrfError(
            f"no installed package registers a model named {name!r} under the entry point group "
            f"{ENTRY_POINT_GROUP}; there are {', '.join(sorted(registered.names))}"
        )
    return registered[name].load()


def check_options(name: str, options: dict[str, Any]) -> None:
    try:
        signature(find_model(name)).bind(None, **options)
    except TypeError as error:
        raise TracecrfError(f"the options of model {name} are wrong: {error}") from error
