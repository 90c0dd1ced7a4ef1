"""Applies a run's `split` option to its data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.grouping import FEW_RECORDINGS, recurring
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.options import SplitOptions
from tracecrf.datasets.splits import (
    NEVER_HELD_OUT,
    Split,
    enough_groups,
    grouped_folds,
    grouped_holdout,
    make_split,
)
from tracecrf.errors import TracecrfError
from tracecrf.schemas import checked

_MOST_HELD_OUT = 0.4
"""Of the calls in few recordings. Past that, what is left to train on may be idle threads alone."""


def split_data(data: LabelledTraces, options: Mapping[str, Any]) -> tuple[LabelledTraces, Split]:
    """The split, and the data with the groups and notes that go with it."""
    chosen = checked(SplitOptions, options["split"], "split.")
    name, folds, seed = chosen.name, chosen.folds, options["seed"]
    if data.given_test.any() and name != "given" and not options["data"]["pool_test"]:
        raise TracecrfError(
            f"test data is given, but split={name} would train on it too: "
            "set split=given, or data.pool_test=true if that is meant"
        )
    if name == "given" and not data.given_test.any():
        raise TracecrfError("split=given needs test data: set data.test_normal and data.test_intrusion")
    if (data.labels[~data.given_test] if name == "given" else data.labels).all():
        raise TracecrfError("there are no normal traces to train on: set data.normal=PATH")
    if chosen.sample:
        data = _sample(data, chosen.sample, seed)

    if name == "given":
        split = _given(data)
    elif name == "leave_kind_out":
        data, split = _by_kind(data, seed)
    elif name == "paper":
        split = make_split(name, data.labels, data.groups, folds, seed)
    elif name == "holdout" and not data.labels.any() and len(np.unique(data.groups)) < FEW_RECORDINGS:
        data, split = _few_recordings(data, seed)
    else:
        data, split = _grouped(data, name, folds, seed)
        is_recorded = any(source.capture for source in data.traces.sources)
        if name == "holdout" and is_recorded and not data.labels.any():
            # A recording that is left out may be a whole service, or all that shows some rare task.
            note = "The saved detector is fitted on all the recordings, unlike the one tested here."
            split = replace(split, refit=True, notes=(*split.notes, note))
    if name in ("given", "paper"):
        data = replace(data.with_enough_groups(), notes=data.notes)
    return replace(data, notes=(*data.notes, *split.notes)), split


def validation_split(data: LabelledTraces, training: NDArray[np.int64], seed: int) -> tuple[NDArray, NDArray]:
    """The traces to fit on and those to validate on: a holdout split of a fold's training traces alone."""
    try:
        split = _grouped(data.take(training), "holdout", 2, seed)[1]
    except TracecrfError as error:
        raise TracecrfError(
            "the training part has too few traces to set some aside for validation"
        ) from error
    return training[split.training(0)], training[split.fold_of_trace == 0]


def _sample(data: LabelledTraces, size: int, seed: int) -> LabelledTraces:
    distinct = np.unique(data.copies, return_index=True)[1]
    return data.take(np.sort(np.random.default_rng(seed % 2**64).permutation(distinct)[:size]))


def _by_kind(data: LabelledTraces, seed: int) -> tuple[LabelledTraces, Split]:
    """Attacks of no named kind are only trained on."""
    data, kinds = data.with_enough_groups(), data.kinds
    tested = ~recurring(data.sequence_ids, data.labels, data.groups)
    named = kinds != ""
    names, kind_numbers = np.unique(kinds[named], return_inverse=True)
    if len(np.unique(kinds[named & tested])) < 2:
        raise TracecrfError(
            "split=leave_kind_out needs two kinds of attack or more: keep each kind in a folder of its own, "
            "name it in a table's label column, or set data.kind_pattern"
        )
    fold_of_group = np.full(data.groups.max() + 1, NEVER_HELD_OUT)
    apart = ~np.isin(data.groups, data.groups[data.labels == 1])
    fold_of_group[data.groups[apart]] = grouped_folds(
        data.labels[apart], data.groups[apart], len(names), seed
    )
    fold_of_group[data.groups[named]] = kind_numbers
    fold_of_trace = np.where(data.labels == 0, fold_of_group[data.groups], NEVER_HELD_OUT)
    fold_of_trace[named] = kind_numbers
    # A recurring trace of a kind is neither tested nor, in that kind's fold, trained on.
    withheld = np.where(named, fold_of_trace, NEVER_HELD_OUT)
    fold_of_trace[~tested] = NEVER_HELD_OUT
    notes = (f"The folds hold out, in turn: {', '.join(names)}.", *_untested_note(tested))
    return data, Split(fold_of_trace, notes, refit=True, copies=data.copies, withheld=withheld)


def _given(data: LabelledTraces) -> Split:
    test = data.given_test
    repeats = np.count_nonzero(np.isin(data.copies[test], data.copies[~test]))
    note = f"{repeats:,} of the {test.sum():,} test traces have the very same calls as a training trace."
    return Split(np.where(test, 0, NEVER_HELD_OUT), (note,) if repeats else (), is_given=True)


def _grouped(data: LabelledTraces, name: str, folds: int, seed: int) -> tuple[LabelledTraces, Split]:
    """Holds out whole groups, and tests no trace on a detector that was trained on a copy of it."""
    labels, by_copies = data.labels, data.grouped_by_copies()
    tested, classes = ~recurring(data.sequence_ids, labels, data.groups), set(labels)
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
    tested = ~recurring(data.sequence_ids, data.labels, data.groups)
    grouped, lengths = data.with_enough_groups(), data.traces.lengths
    held_out = grouped_holdout(data.labels, grouped.groups, seed) & tested
    held_out &= lengths[held_out].sum() <= _MOST_HELD_OUT * lengths.sum()
    data = grouped if held_out.any() else replace(grouped, notes=data.notes)
    note = "With so few recordings, the saved detector is fitted on all of them"
    note += ", unlike the one tested here." if held_out.any() else ", and nothing is left to test it on."
    return data, Split(np.where(held_out, 0, NEVER_HELD_OUT), (note, *_untested_note(tested)), refit=True)


def _untested_note(tested: NDArray[np.bool_]) -> tuple[str, ...]:
    if count := np.count_nonzero(~tested):
        return (f"{count:,} traces recur from run to run, so they are trained on and never tested.",)
    return ()
