"""Applies a run's `split` option to its data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.splits import NEVER_HELD_OUT, Split, grouped_holdout, make_split
from tracecrf.errors import TracecrfError

_FEW_RECORDINGS = 5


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
        split = Split(np.where(data.given_test, 0, NEVER_HELD_OUT), is_given=True)
    elif name == "holdout" and not data.labels.any() and len(np.unique(data.groups)) < _FEW_RECORDINGS:
        split = _few_recordings(data.labels, grouped.groups, options["seed"])
    else:
        split = make_split(name, data.labels, grouped.groups, folds, options["seed"])
        if name == "holdout" and grouped is not data:
            split = _by_capture(data, options["seed"]) or split
    notes = grouped.notes if name in ("holdout", "cv") else data.notes
    return replace(grouped, notes=(*notes, *split.notes)), split


def _by_capture(data: LabelledTraces, seed: int) -> Split | None:
    """Holds out captures, less the traces that have copies in the others.

    Holding out a process that every capture has would leave the detector to flag it in every new one.
    """
    sequences = data.traces.sequence_ids
    held_out = grouped_holdout(data.labels, data.captures, seed)
    held_out &= ~np.isin(sequences, sequences[~held_out])
    if set(data.labels[held_out]) != set(data.labels):
        return None
    return Split(np.where(held_out, 0, NEVER_HELD_OUT))


def _few_recordings(labels: NDArray[np.int8], groups: NDArray[np.int64], seed: int) -> Split:
    """The held-out part may be the server itself, and a detector without it would raise endless alerts."""
    held_out = grouped_holdout(labels, groups, seed)
    note = "With so few recordings, the saved detector is fitted on all of them"
    note += ", unlike the one tested here." if held_out.any() else ", and nothing is left to test it on."
    return Split(np.where(held_out, 0, NEVER_HELD_OUT), (note,), refit=True)
