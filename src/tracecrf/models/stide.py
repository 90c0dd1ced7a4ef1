"""Forrest's stide: a database of normal windows, and a count of recent mismatches."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.jit import kernel
from tracecrf.models.base import Model, Solver
from tracecrf.models.corpus import Corpus
from tracecrf.ngrams import NgramIndex, Windows

_MAX_FRAME = 4096


class Stide(Model):
    """The score is the most mismatches in any locality frame. The index itself is the database."""

    supervised = False
    monotone = True

    def __init__(self, index: NgramIndex, frame: int = 128) -> None:
        super().__init__(index)
        if not isinstance(frame, int) or not 1 <= frame <= _MAX_FRAME:
            raise TracecrfError(f"model.frame must be a whole number from 1 to {_MAX_FRAME}, not {frame!r}")
        self.frame = frame

    @property
    def state_type(self) -> np.dtype:
        return np.dtype(
            [
                ("recent", np.uint8, (self.frame,)),
                ("place", np.int32),
                ("count", np.int32),
                ("peak", np.int32),
            ]
        )

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        solver.report(0.0)

    def advance(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        return _count_mismatches(states, windows.rows, windows.offsets, self.index.size)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        return states["peak"].astype(np.float64)

    def evidence(self, windows: Windows) -> NDArray[np.float64]:
        return np.where(windows.rows >= self.index.size, 1.0, -1 / self.index.n)

    def tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        """The mismatches of every frame that has too many."""
        alarms = np.flatnonzero(self.advance(np.zeros(len(windows), self.state_type), windows) > threshold)
        mismatches = windows.rows >= self.index.size
        positions = np.flatnonzero(mismatches)
        next_alarm = np.append(alarms, len(mismatches))[np.searchsorted(alarms, positions)]
        trace_end = windows.offsets[np.searchsorted(windows.offsets, positions, side="right")]
        mismatches[positions] = next_alarm < np.minimum(positions + self.frame, trace_end)
        return mismatches

    def lowest_threshold(self) -> float:
        # One stray call spoils n windows.
        return float(min(self.index.n, self.frame - 1))


@kernel
def _count_mismatches(states: NDArray, rows: NDArray, offsets: NDArray, known_rows: int) -> NDArray:
    levels = np.empty(len(rows))
    for trace in range(len(states)):
        state = states[trace]
        recent, place, count, peak = state.recent, state.place, state.count, state.peak
        for position in range(offsets[trace], offsets[trace + 1]):
            mismatch = np.int32(rows[position] >= known_rows)
            count += mismatch - np.int32(recent[place])
            recent[place] = mismatch
            place = place + 1 if place + 1 < len(recent) else 0
            levels[position] = count
            peak = max(peak, count)
        state.place, state.count, state.peak = place, count, peak
    return levels
