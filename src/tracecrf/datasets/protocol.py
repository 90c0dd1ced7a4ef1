"""Applies a run's `split` option to its data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.grouping import recurring
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.splits import NEVER_HELD_OUT, Split, enough_groups, grouped_holdout, make_split
from tracecrf.errors import TracecrfError

_FEW_RECORDINGS = 5


def split_data(data: LabelledTraces, options: Mapping[str, Any]) -> tuple[LabelledTraces, Split]:
    """The split, and the data with the groups and notes that go with it."""
    name, folds, seed = options["split"]["name"], options["split"]["folds"], options["seed"]
    if data.given_test.any() and name != "given" and not options["data"]["pool_test"]:
        raise TracecrfError(
            f"test data is given, but split={name} would train on it too: "
            "set split=given, or data.pool_test=true if that is meant"
        )
    if name == "given" and not data.given_test.any():
        raise TracecrfError("split=given needs test data: set data.test_normal and data.test_intrusion")
    if (data.labels[~data.given_test] if name == "given" else data.labels).all():
        raise TracecrfError("there are no normal traces to train on: set data.normal=PATH")

    if name == "given":
        split = _given(data)
    elif name == "paper":
        split = make_split(name, data.labels, data.groups, folds, seed)
    elif name == "holdout" and not data.labels.any() and len(np.unique(data.groups)) < _FEW_RECORDINGS:
        data, split = _few_recordings(data, seed)
    else:
        data, split = _grouped(data, name, folds, seed)
    if name in ("given", "paper"):
        data = replace(data.with_enough_groups(), notes=data.notes)
    return replace(data, notes=(*data.notes, *split.notes)), split


def _given(data: LabelledTraces) -> Split:
    test = data.given_test
    repeats = np.count_nonzero(np.isin(data.copies[test], data.copies[~test]))
    note = f"{repeats:,} of the {test.sum():,} test traces have the very same calls as a training trace."
    return Split(np.where(test, 0, NEVER_HELD_OUT), (note,) if repeats else (), is_given=True)


def _grouped(data: LabelledTraces, name: str, folds: int, seed: int) -> tuple[LabelledTraces, Split]:
    """Holds out whole groups, and tests no trace on a detector that was trained on a copy of it."""
    labels, by_copies = data.labels, data.grouped_by_copies()
    tested, classes = ~recurring(data.traces.sequence_ids, labels, data.groups), set(labels)
    for grouped in (data, by_copies) if set(labels[tested]) == classes else ():
        if enough_groups(labels[tested], grouped.groups[tested], folds if name == "cv" else 2):
            part = make_split(name, labels[tested], grouped.groups[tested], folds, seed)
            fold_of_trace = np.full(len(labels), NEVER_HELD_OUT)
            fold_of_trace[tested] = part.fold_of_trace
            notes = (*part.notes, *_untested_note(tested))
            split = Split(fold_of_trace, notes, refit=name == "cv", copies=data.copies)
            if all(set(labels[split.training(fold)]) == classes for fold in range(split.fold_count)):
                return grouped, split
    # Recurring traces must be held out as well, and the detector to keep must not lack them.
    return by_copies, replace(make_split(name, labels, by_copies.groups, folds, seed), refit=not tested.all())


def _few_recordings(data: LabelledTraces, seed: int) -> tuple[LabelledTraces, Split]:
    """The held-out part may be the server itself, and a detector without it would raise endless alerts."""
    tested = ~recurring(data.traces.sequence_ids, data.labels, data.groups)
    data = data.with_enough_groups()
    held_out = grouped_holdout(data.labels, data.groups, seed) & tested
    note = "With so few recordings, the saved detector is fitted on all of them"
    note += ", unlike the one tested here." if held_out.any() else ", and nothing is left to test it on."
    return data, Split(np.where(held_out, 0, NEVER_HELD_OUT), (note, *_untested_note(tested)), refit=True)


def _untested_note(tested: NDArray[np.bool_]) -> tuple[str, ...]:
    count = np.count_nonzero(~tested)
    return (
        (f"{count:,} traces recur from run to run, so they are trained on and never tested.",)
        if count
        else ()
    )
