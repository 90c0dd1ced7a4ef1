"""Deals groups of traces into folds, with each class spread evenly."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.traces import sorted_unique

CLASS_NAMES = ("normal", "intrusion")
NEVER_HELD_OUT = -1
_HOLDOUT_PARTS = 5


def without_copies(training: NDArray, held_out: NDArray, copies: NDArray[np.int64]) -> NDArray[np.int64]:
    """The training traces that share no number in `copies` with a held-out one."""
    return training[~np.isin(copies[training], copies[held_out])]


def grouped_folds(labels: NDArray, groups: NDArray, folds: int, seed: int) -> NDArray[np.int64]:
    """Each trace's fold. Groups stay whole, and each class is spread as evenly as they allow.

    With fewer groups than folds, some folds are empty.
    """
    generator = np.random.default_rng(seed % 2**64)
    _, group_of_trace = np.unique(groups, return_inverse=True)
    group_count = int(group_of_trace.max(initial=-1)) + 1
    contents = np.bincount(2 * group_of_trace + labels, minlength=2 * group_count).reshape(-1, 2)
    shares = contents / np.maximum(contents.sum(axis=0), 1)

    # Largest groups first; those with the same contents are dealt in one step, in random order.
    order = np.lexsort((generator.permutation(group_count), *contents.T, -shares.max(axis=1)))
    changes = np.flatnonzero(np.diff(contents[order], axis=0).any(axis=1)) + 1
    loads = np.zeros((folds, 2))
    fold_of_group = np.zeros(group_count, np.int64)
    for alike in np.split(order, changes) if group_count else ():
        share = shares[alike[0]]
        dealt = _fill_evenly(loads @ share / (share @ share), loads.sum(axis=1), len(alike))
        fold_of_group[alike] = np.repeat(np.arange(folds), dealt)
        loads += np.outer(dealt, share)
    return generator.permutation(folds)[fold_of_group[group_of_trace]]


def _fill_evenly(heights: NDArray, tie_breaks: NDArray, units: int) -> NDArray[np.int64]:
    """How many units each column gets, if every unit in turn goes on the lowest column."""
    level = np.min((units + np.cumsum(np.sort(heights))) / np.arange(1, len(heights) + 1))
    dealt = np.floor(np.maximum(level - heights, 0)).astype(np.int64)
    lowest = np.lexsort((tie_breaks, np.round(heights + dealt, 9)))
    dealt[lowest[: units - dealt.sum()]] += 1
    return dealt


def grouped_holdout(labels: NDArray, groups: NDArray, seed: int) -> NDArray[np.bool_]:
    """Whether each trace is held out: whole groups, as near a fifth of each class as they allow."""
    held_out = np.zeros(len(labels), bool)
    near_intrusion = np.isin(groups, groups[labels == 1])
    for members in (near_intrusion, ~near_intrusion):
        part = grouped_folds(labels[members], groups[members], _HOLDOUT_PARTS, seed)
        parts, trace_counts = np.unique(part, return_counts=True)
        if len(parts) > 1:
            # Counting groups too avoids a part that is the right size but mostly copies of one trace.
            first_of_groups = np.unique(groups[members], return_index=True)[1]
            group_counts = np.bincount(part[first_of_groups])[parts]
            shares = np.array([counts / counts.sum() for counts in (trace_counts, group_counts)])
            held_out[members] = part == parts[np.abs(shares - 1 / _HOLDOUT_PARTS).sum(axis=0).argmin()]
    return held_out


def _groups_per_class(labels: NDArray, groups: NDArray) -> dict[str, int]:
    """Leaves out a class that has no traces."""
    counts = {name: len(sorted_unique(groups[labels == label])) for label, name in enumerate(CLASS_NAMES)}
    return {name: count for name, count in counts.items() if count}


def enough_groups(labels: NDArray, groups: NDArray, folds: int) -> bool:
    return min(_groups_per_class(labels, groups).values()) >= 2 and len(sorted_unique(groups)) >= folds


def assign_folds(
    name: str, labels: NDArray, groups: NDArray, folds: int, seed: int
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Each trace's fold under `holdout`, `cv` or `paper`, and notes; or an error that says what to change."""
    if name == "paper":
        groups = np.arange(len(labels))
    units = "traces" if name == "paper" else "groups"
    scarce, fewest = min(_groups_per_class(labels, groups).items(), key=lambda item: item[1])
    if fewest < 2:
        raise TracecrfError(
            f"split={name} needs at least two different {scarce} traces, one to train on and one to "
            "hold out: add more, or name the test data yourself with split=given"
        )

    notes = []
    if name == "holdout":
        fold_of_trace = np.where(grouped_holdout(labels, groups, seed), 0, NEVER_HELD_OUT)
    elif (available := len(sorted_unique(groups))) < folds:
        raise TracecrfError(
            f"{available} {units} are too few for {folds} folds: set split.folds={fewest}, or add traces"
        )
    else:
        _, fold_of_trace = np.unique(grouped_folds(labels, groups, folds, seed), return_inverse=True)
        if fewest < folds:
            notes.append(
                f"The {scarce} class has only {fewest} {units}, so some of the {folds} folds hold none of "
                f"it. To have it in every fold, set split.folds={fewest}."
            )

    for label in np.unique(labels):
        folds_of_class = np.unique(fold_of_trace[labels == label])
        if len(folds_of_class) == 1 and folds_of_class[0] != NEVER_HELD_OUT:
            raise TracecrfError(
                f"split={name} leaves no {CLASS_NAMES[label]} trace to train on, since most share a group "
                "with the other class: add more, or use split=paper"
            )
    return fold_of_trace, tuple(notes)
