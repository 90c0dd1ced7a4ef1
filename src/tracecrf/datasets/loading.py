"""Labelled data sets, from a `data` config."""

import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import yaml

from tracecrf.datasets.cache import cached
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.recipes import Recipe
from tracecrf.errors import TracecrfError

__all__ = ["LabelledTraces", "load_data", "load_dataset"]


def load_dataset(name: str, *, arguments: bool = True, **options: Any) -> LabelledTraces:
    """A data set from `conf/data`, as a grouped split sees it. `options` override its config."""
    conf = files("tracecrf.conf")
    config = conf / "data" / f"{name}.yaml"
    if not config.is_file():
        raise TracecrfError(f"there is no data set named {name!r}")
    defaults = yaml.safe_load((conf / "config.yaml").read_text())["data"]
    return load_data(defaults | yaml.safe_load(config.read_text()) | options, arguments).with_enough_groups()


def load_data(config: Mapping[str, Any], arguments: bool = True) -> LabelledTraces:
    data = cached(recipe := Recipe.from_config(config), arguments)
    pattern = recipe.group_pattern
    if pattern and not any(re.search(pattern, source.path) for source in data.traces.sources):
        raise TracecrfError("data.group_pattern matches no file, so it would keep no run together")
    return data
