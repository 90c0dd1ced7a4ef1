"""Forrest's stide: a database of normal windows, and a count of recent mismatches."""

from functools import cached_property
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.jit import kernel
from tracecrf.models.base import INCIDENTAL_CALLS, Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.ngram_model import NgramModel
from tracecrf.schemas import Positive, up_to

_UNIT = 255
"""Mismatches are counted in whole 255ths, so that a running count never drifts."""


class Stide(NgramModel):
    """The index is the database. A mismatch counts sqrt(k / n), if k of its n suffixes are unknown.

    The score is the highest count in any locality frame. Mismatches spread thinly through a process never
    fill a frame, so the score is at least what `spread_frames` would hold at the process's overall rate.
    """

    supervised = False
    incidental = INCIDENTAL_CALLS
    monotone = True
    actions = ("run",)

    def __init__(
        self, index: NgramIndex, frame: Annotated[int, up_to(4096)] = 128, spread_frames: Positive = 4
    ) -> None:
        super().__init__(index)
        self.frame, self.spread_frames = frame, spread_frames

    @property
    def window_state_type(self) -> np.dtype:
        counters = [(name, np.int64) for name in ("calls", "count", "peak", "total")]
        return np.dtype([*counters, ("recent", np.uint8, (self.frame,))])

    @cached_property
    def _mismatch_of_row(self) -> NDArray[np.uint8]:
        unknown = np.rint(_UNIT * np.sqrt(1 - self.index.orders / self.index.n)).astype(np.uint8)
        return np.concatenate([np.zeros_like(unknown), unknown])

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        solver.report(0.0)

    def advance_windows(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        return _count_mismatches(states, windows.rows, windows.offsets, self._mismatch_of_row)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        rates = states["total"] / np.maximum(states["calls"], self.frame)
        return np.maximum(states["peak"], self.spread_frames * self.frame * rates) / _UNIT

    def window_evidence(self, windows: Windows) -> NDArray[np.float64]:
        mismatches = self._mismatch_of_row[windows.rows]
        return np.where(mismatches, mismatches / _UNIT, -0.5 / self.index.n)

    def window_tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        """The mismatches of every frame that has too many."""
        alarms = np.flatnonzero(
            self.advance_windows(np.zeros(len(windows), self.state_type), windows) > threshold
        )
        tags = windows.rows >= self.index.size
        positions = np.flatnonzero(tags)
        next_alarm = np.append(alarms, len(tags))[np.searchsorted(alarms, positions)]
        trace_end = windows.offsets[np.searchsorted(windows.offsets, positions, side="right")]
        tags[positions] = next_alarm < np.minimum(positions + self.frame, trace_end)
        return tags

    def with_headroom(self, threshold: float) -> float:
        return threshold + min(threshold, self.frame / 4)

    def highest_score(self) -> float:
        return self.frame * max(self.spread_frames, 1.0)

    def cautious_threshold(self) -> float:
        # One stray call spoils n windows.
        return float(min(self.index.n, self.frame / 2))


@kernel
def _count_mismatches(states: NDArray, rows: NDArray, offsets: NDArray, mismatch_of_row: NDArray) -> NDArray:
    levels = np.empty(len(rows))
    for trace in range(len(states)):
        state = states[trace]
        recent, count, peak, total = state.recent, state.count, state.peak, state.total
        place = state.calls % len(recent)
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            mismatch = np.int64(mismatch_of_row[np.uint32(rows[position])])
            count += mismatch - np.int64(recent[place])
            recent[place] = mismatch
            place = place + 1 if place + 1 < len(recent) else 0
            levels[position] = count / _UNIT
            peak, total = max(peak, count), total + mismatch
        state.count, state.peak, state.total = count, peak, total
        state.calls += offsets[trace + 1] - offsets[trace]
    return levels
