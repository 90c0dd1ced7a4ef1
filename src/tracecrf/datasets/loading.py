"""Labelled data sets, from a `data` config."""

import re
from collections.abc import Mapping
from typing import Any

from tracecrf.datasets.cache import cached
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.recipes import Recipe
from tracecrf.errors import TracecrfError
from tracecrf.packaged import packaged_config


def load_dataset(name: str, *, arguments: bool = True, **options: Any) -> LabelledTraces:
    """A data set from `conf/data`, as a grouped split sees it. `options` override its config."""
    return load_data(data_config(packaged_config("data", name) | options), arguments).with_enough_groups()


def data_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """These `data` options, and the defaults of the others."""
    return {**packaged_config("config")["data"], **options}


def load_data(config: Mapping[str, Any], arguments: bool = True) -> LabelledTraces:
    data = cached(recipe := Recipe.from_config(config), arguments)
    pattern = recipe.group_pattern
    if pattern and not any(re.search(pattern, source.path) for source in data.traces.sources):
        raise TracecrfError("data.group_pattern matches no file, so it would keep no run together")
    return data
