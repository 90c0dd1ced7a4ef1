"""Labelled data sets, from a `data` config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from tracecrf.datasets.cache import cached
from tracecrf.datasets.downloads import with_files_found
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.options import DataOptions
from tracecrf.datasets.protocol import Fold, Split, split_data
from tracecrf.errors import TracecrfError
from tracecrf.packaged import packaged_config
from tracecrf.schemas import checked


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(LabelledTraces):
    """`traces`, with a value for each in `labels`, `groups` and `kinds`."""

    _split: Callable[[], Split] = field(kw_only=True)

    @cached_property
    def folds(self) -> list[Fold]:
        """The indices of each fold's training and test traces, as `train` has them for the same options."""
        return self._split().folds

    def __repr__(self) -> str:
        return f"<Dataset of {len(self.labels):,} traces, {self.labels.sum():,} of them intrusions>"


def load_dataset(
    name: str = "files",
    *,
    split: str = "cv",
    folds: int = 10,
    seed: int = 0,
    arguments: bool = True,
    **options: Any,
) -> Dataset:
    """A named data set, or your own files. `options` are those of `data`, as in `normal=PATH`."""
    try:
        config = data_config(packaged_config("data", name) | options)
    except FileNotFoundError:
        raise TracecrfError(f"no data set is named {name!r}: for your own files, pass normal=PATH") from None
    for unknown in options.keys() - DataOptions.model_fields.keys():
        raise TracecrfError(f"there is no option data.{unknown}")
    data = load_data(config, arguments)
    splitting = {"data": config, "split": {"name": split, "folds": folds}, "seed": seed}
    return Dataset(**vars(data.with_enough_groups()), _split=partial(split_data, data, splitting))


def data_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """These `data` options, and the defaults of the others."""
    return {**packaged_config("config")["data"], **options}


def load_data(config: Mapping[str, Any], arguments: bool = True) -> LabelledTraces:
    options = with_files_found(checked(DataOptions, config, "data."))
    if not options.paths:
        raise TracecrfError(
            "no traces to train on: set data.normal=PATH and data.intrusion=PATH, "
            "or data.labelled=PATH for a table with a label column"
        )
    return cached(options, arguments)
