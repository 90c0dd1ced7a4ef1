"""Fits the programs' profile, and mutes the evidence that normal recordings keep giving."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.splits import grouped_folds
from tracecrf.programs.learning import learn_profile
from tracecrf.programs.profile import STATE, STRANGERS, Profile
from tracecrf.traces import Traces

_FOLDS = 5
_LEAST_RECORDINGS = 10
_LEAST_ALARMS = 3


def fit_profile(
    traces: Traces,
    recordings: NDArray[np.int64],
    actions: tuple[str, ...],
    tolerated: float,
    note: Callable[[str], None],
) -> Profile:
    """`tolerated` is the share of held-out recordings that one kind of evidence may flag.

    Captures of ever new programs, or of one that roams the disk, are told apart by the model alone.
    """
    profile, count = learn_profile(traces, actions), len(np.unique(recordings))
    if count < _LEAST_RECORDINGS:
        return profile
    flagged: dict[str, set[int]] = defaultdict(set)
    folds = grouped_folds(np.zeros(len(recordings), np.int8), recordings, _FOLDS, 0)
    for fold in np.unique(folds):
        held_out, rest = traces.take(folds == fold), learn_profile(traces.take(folds != fold), actions)
        seen = rest.advance(np.zeros(len(held_out), STATE), held_out)
        own_recordings, by_strangers = recordings[folds == fold], rest.by_strangers(seen.events)
        for kind, positions in seen.suspect_calls():
            owners, is_stranger = own_recordings[seen.events.owners(positions)], by_strangers[positions]
            flagged[kind].update(owners[~is_stranger].tolist())
            flagged[STRANGERS].update(owners[is_stranger].tolist())
    muted = sorted(
        kind for kind, found in flagged.items() if len(found) >= max(_LEAST_ALARMS, tolerated * count)
    )
    if muted:
        note(f"These kinds of evidence flag too many normal recordings, and are ignored: {', '.join(muted)}.")
    return replace(profile, muted=tuple(muted))
