"""Applies a run's `split` option to its data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.training.labelled import LabelledTraces
from tracecrf.training.splits import NEVER_HELD_OUT, Split, make_split


def split_data(data: LabelledTraces, options: Mapping[str, Any]) -> tuple[LabelledTraces, Split]:
    """The split, and the data with the groups and notes that go with it."""
    name, folds = options["split"]["name"], options["split"]["folds"]
    if data.given_test.any() and name != "given" and not options["data"]["pool_test"]:
        raise TracecrfError(
            f"test data is given, but split={name} would train on it too: "
            "set split=given, or data.pool_test=true if that is meant"
        )
    if name == "given" and not data.given_test.any():
        raise TracecrfError("split=given needs test data: set data.test_normal and data.test_intrusion")
    if (data.labels[~data.given_test] if name == "given" else data.labels).all():
        raise TracecrfError("there are no normal traces to train on: set data.normal=PATH")

    grouped = data.with_enough_groups(folds if name == "cv" else 2)
    if name == "given":
        split = Split(np.where(data.given_test, 0, NEVER_HELD_OUT))
    else:
        split = make_split(name, data.labels, grouped.groups, folds, options["seed"])
    notes = grouped.notes if name in ("holdout", "cv") else data.notes
    return replace(grouped, notes=(*notes, *split.notes)), split
