"""Applies a run's `split` option to its data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.grouping import FEW_RECORDINGS, recurring
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.options import SplitOptions
from tracecrf.datasets.splits import (
    NEVER_HELD_OUT,
    assign_folds,
    enough_groups,
    grouped_folds,
    grouped_holdout,
    without_copies,
)
from tracecrf.errors import TracecrfError
from tracecrf.schemas import checked
from tracecrf.traces import sorted_unique

_MOST_HELD_OUT = 0.4
"""The share of calls that may be held out of a few recordings. With more, only idle threads may be left."""
_REGROUPED = (
    "Keeping each capture or attack run whole leaves too few groups, so only identical traces are "
    "grouped. Results may look better than they will on new captures."
)


class Fold(NamedTuple):
    """Indices of traces."""

    train: NDArray[np.int64]
    test: NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    data: LabelledTraces
    """With the groups that the folds keep whole."""
    folds: list[Fold]
    notes: tuple[str, ...] = ()
    refit: bool = False
    """Whether the detector to save is fitted on all the data. Otherwise it is that of the only fold."""


def split_data(data: LabelledTraces, options: Mapping[str, Any]) -> Split:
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
        distinct = np.unique(data.copies, return_index=True)[1]
        data = data.take(np.sort(np.random.default_rng(seed % 2**64).permutation(distinct)[: chosen.sample]))

    if name == "given":
        return _given(data)
    if name == "paper":
        fold_of_trace, notes = assign_folds(name, data.labels, data.groups, folds, seed)
        return Split(data.with_enough_groups(), _folds(fold_of_trace), notes, refit=True)
    if name == "leave_kind_out":
        split = _by_kind(data.with_enough_groups(), seed)
    elif name == "holdout" and not data.labels.any():
        split = _holdout_of_normal(data, seed)
    else:
        split = _grouped(data, name, folds, seed)
    is_regrouped = split.folds and not np.array_equal(split.data.groups, data.groups)
    return replace(split, notes=(_REGROUPED, *split.notes)) if is_regrouped else split


def validation_fold(data: LabelledTraces, training: NDArray[np.int64], seed: int) -> Fold:
    """A holdout split of a fold's training traces alone."""
    try:
        [inner] = _grouped(data.take(training), "holdout", 2, seed).folds
    except TracecrfError as error:
        raise TracecrfError("the training part has too few traces to validate on some of them") from error
    return Fold(training[inner.train], training[inner.test])


def _folds(fold_of_trace: NDArray[np.int64], copies: NDArray[np.int64] | None = None) -> list[Fold]:
    """With `copies`, no fold is trained on a copy of a trace that it holds out."""
    folds = []
    for number in range(fold_of_trace.max() + 1):
        train, test = np.flatnonzero(fold_of_trace != number), np.flatnonzero(fold_of_trace == number)
        folds.append(Fold(train if copies is None else without_copies(train, test, copies), test))
    return folds


def _given(data: LabelledTraces) -> Split:
    fold = Fold(np.flatnonzero(~data.given_test), np.flatnonzero(data.given_test))
    repeats = np.count_nonzero(np.isin(data.copies[fold.test], data.copies[fold.train]))
    note = f"{repeats:,} of the {len(fold.test):,} test traces have the very same calls as a training trace."
    return Split(data.with_enough_groups(), [fold], (note,) if repeats else ())


def _by_kind(data: LabelledTraces, seed: int) -> Split:
    """Attacks of no named kind are only trained on."""
    kinds, tested = data.kinds, ~recurring(data.sequence_ids, data.labels, data.groups)
    named = kinds != ""
    names, kind_numbers = np.unique(kinds[named], return_inverse=True)
    if len(np.unique(kinds[named & tested])) < 2:
        raise TracecrfError(
            "split=leave_kind_out needs two kinds of attack or more: keep each kind in a folder of its own, "
            "name it in a table's label column, or set data.kind_pattern"
        )
    fold_of_group = np.full(data.groups.max() + 1, NEVER_HELD_OUT)
    normal = ~np.isin(data.groups, data.groups[data.labels == 1])
    normal_groups = data.groups[normal]
    fold_of_group[normal_groups] = grouped_folds(data.labels[normal], normal_groups, len(names), seed)
    fold_of_group[data.groups[named]] = kind_numbers
    fold_of_trace = np.where(data.labels == 0, fold_of_group[data.groups], NEVER_HELD_OUT)
    fold_of_trace[named] = kind_numbers
    folds = []
    for number, name in enumerate(names):
        held_out = tested & (fold_of_trace == number)
        # A recurring trace of this kind is not tested, and must not be trained on either.
        train, test = np.flatnonzero(~held_out & (kinds != name)), np.flatnonzero(held_out)
        folds.append(Fold(without_copies(train, test, data.copies), test))
    notes = (f"The folds hold out, in turn: {', '.join(names)}.", *_untested_note(tested))
    return Split(data, folds, notes, refit=True)


def _grouped(data: LabelledTraces, name: str, count: int, seed: int) -> Split:
    """Holds out whole groups, and tests no trace on a detector that was trained on a copy of it."""
    labels, by_copies = data.labels, replace(data, groups=data.sequence_ids)
    tested, classes = ~recurring(data.sequence_ids, labels, data.groups), set(labels)
    for grouped in (data, by_copies) if set(labels[tested]) == classes else ():
        if enough_groups(labels[tested], grouped.groups[tested], count if name == "cv" else 2):
            fold_of_trace = np.full(len(labels), NEVER_HELD_OUT)
            fold_of_trace[tested], notes = assign_folds(
                name, labels[tested], grouped.groups[tested], count, seed
            )
            folds = _folds(fold_of_trace, data.copies)
            if all(set(labels[fold.train]) == classes for fold in folds):
                return Split(grouped, folds, (*notes, *_untested_note(tested)), refit=name == "cv")
    # As a last resort, recurring traces are held out too. The detector to save must not lack them.
    fold_of_trace, notes = assign_folds(name, labels, by_copies.groups, count, seed)
    return Split(by_copies, _folds(fold_of_trace), notes, refit=name == "cv" or not tested.all())


def _holdout_of_normal(data: LabelledTraces, seed: int) -> Split:
    """A held-out recording may be a whole service, on which a detector without it would alert without end."""
    if len(sorted_unique(data.groups)) >= FEW_RECORDINGS:
        split = _grouped(data, "holdout", 2, seed)
        if not any(source.capture for source in data.traces.sources):
            return split
        note = "The saved detector is fitted on all the recordings, unlike the one tested here."
        return replace(split, refit=True, notes=(*split.notes, note))
    tested = ~recurring(data.sequence_ids, data.labels, data.groups)
    data, lengths = data.with_enough_groups(), data.traces.lengths
    held_out = grouped_holdout(data.labels, data.groups, seed) & tested
    held_out &= lengths[held_out].sum() <= _MOST_HELD_OUT * lengths.sum()
    note = "With so few recordings, the saved detector is fitted on all of them"
    note += ", unlike the one tested here." if held_out.any() else ", and nothing is left to test it on."
    return Split(
        data, _folds(np.where(held_out, 0, NEVER_HELD_OUT)), (note, *_untested_note(tested)), refit=True
    )


def _untested_note(tested: NDArray[np.bool_]) -> tuple[str, ...]:
    if count := np.count_nonzero(~tested):
        return (f"{count:,} traces recur from run to run, so they are trained on and never tested.",)
    return ()
