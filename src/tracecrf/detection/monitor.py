"""Scores many live processes, with a fixed amount of state for each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.compatibility import unknown_calls
from tracecrf.detection.detector import Detector
from tracecrf.detection.spans import WeightedNgram, heaviest_ngrams, place
from tracecrf.jit import kernel
from tracecrf.traces import Traces

QUIET_CALLS = 256
"""An episode is over once the level has stayed below the threshold for this many calls."""
_RECALLED = 32

_LEDGER = np.dtype(
    [
        ("calls", np.int64),
        ("unknown", np.int64),
        ("quiet_at", np.int64),
        ("active_at", np.int64),
        ("last_calls", np.uint16, _RECALLED),
        ("last_errors", np.uint16, _RECALLED),
        ("line", np.uint32),
        ("time", np.float64),
    ]
)


@dataclass(frozen=True)
class Alert:
    process: str
    score: float
    call: int
    line: int | None
    time: float | None
    last_call: str
    ngrams: list[WeightedNgram]


@dataclass(frozen=True)
class Ended:
    processes: list[str]
    calls: NDArray[np.int64]
    unknown: NDArray[np.int64]
    scores: NDArray[np.float64]
    alerts: list[Alert]
    """For the intrusions that only showed at the end."""


class Monitor:
    """Processes are known by the reader's serial numbers."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._processes: list[str] = []
        self._states = np.zeros(0, detector.model.state_type)
        self._ledger = np.zeros(0, _LEDGER)
        self._clock = 0
        self._names = Traces.from_calls([])

    def __len__(self) -> int:
        return len(self._slots)

    def advance(self, traces: Traces, serials: NDArray[np.int64]) -> list[Alert]:
        """Takes the new calls of each process, and gives an alert for each episode that starts in them."""
        detector, slots = self.detector, self._slots_of(serials.tolist(), traces)
        states, ledger = self._states[slots], self._ledger[slots]
        levels = detector.model.advance(states, detector.tokenised(traces))
        self._states[slots], self._names = states, traces

        errors = np.zeros_like(traces.calls) if traces.errors is None else traces.errors
        starts = _episode_starts(ledger, levels, traces.offsets, detector.threshold + detector.alert_margin)
        alerts = []
        for position, trace in zip(
            starts, np.searchsorted(traces.offsets, starts, side="right") - 1, strict=True
        ):
            then = ledger[trace : trace + 1].copy()
            _record(then, traces.calls, errors, np.array([traces.offsets[trace], position + 1]))
            score = levels[position] - detector.threshold
            alerts.append(self._alert(slots[trace], then[0], score, *place(traces, position)))

        _record(ledger, traces.calls, errors, traces.offsets)
        self._clock += 1
        ledger["active_at"] = self._clock
        ledger["unknown"] += unknown_calls(traces, detector.model.vocabulary)
        ledger["line"] = 0 if traces.lines is None else traces.lines[traces.offsets[1:] - 1]
        ledger["time"] = np.nan if traces.times is None else traces.times[traces.offsets[1:] - 1]
        self._ledger[slots] = ledger
        return alerts

    def end(self, serials: list[int]) -> Ended:
        slots = [self._slots.pop(serial) for serial in serials if serial in self._slots]
        self._free += slots
        ledger = self._ledger[slots]
        scores = self.detector.model.score(self._states[slots]) - self.detector.threshold
        alerts = []
        for at in np.flatnonzero((scores > 0) & (ledger["quiet_at"] == 0)):
            line, time = int(ledger["line"][at]), float(ledger["time"][at])
            alerts.append(
                self._alert(slots[at], ledger[at], scores[at], line or None, None if np.isnan(time) else time)
            )
        for table in (self._states, self._ledger):
            table[slots] = np.zeros((), table.dtype)
        return Ended(
            [self._processes[slot] for slot in slots], ledger["calls"], ledger["unknown"], scores, alerts
        )

    def idlest(self, count: int) -> list[int]:
        serials = np.array(list(self._slots), np.int64)
        order = np.argsort(self._ledger["active_at"][list(self._slots.values())], kind="stable")
        return serials[order[:count]].tolist()

    def _slots_of(self, serials: list[int], traces: Traces) -> list[int]:
        newcomers = [at for at, serial in enumerate(serials) if serial not in self._slots]
        if (lacking := len(newcomers) - len(self._free)) > 0:
            size, added = len(self._states), max(lacking, len(self._states) // 2)
            tables = (self._states, self._ledger)
            self._states, self._ledger = (np.append(t, np.zeros(added, t.dtype)) for t in tables)
            self._processes += [""] * added
            self._free += range(size, size + added)
        fresh = [self._free.pop() for _ in newcomers]
        for at, slot in zip(newcomers, fresh, strict=True):
            self._slots[serials[at]], self._processes[slot] = slot, traces.processes[at]
        return [self._slots[serial] for serial in serials]

    def _alert(self, slot: int, entry: np.void, score: float, line: int | None, time: float | None) -> Alert:
        count, n, names = int(entry["calls"]), self.detector.model.vocabulary.ngram, self._names
        order = np.arange(max(count - _RECALLED, 0), count) % _RECALLED
        recalled = Traces(
            entry["last_calls"][order],
            np.array([0, len(order)]),
            names.vocabulary,
            names.sources,
            np.zeros(1, np.int32),
            [""],
            errors=entry["last_errors"][order],
            error_names=names.error_names,
        )
        tokens = self.detector.tokenised(recalled)
        weights = self.detector.model.evidence(tokens)
        first = min(n, len(order)) - 1
        ngrams = heaviest_ngrams(tokens.calls, weights, first, len(order) - 1, n, tokens.vocabulary)
        return Alert(self._processes[slot], float(score), count - 1, line, time, recalled[0][-1], ngrams)


@kernel
def _episode_starts(ledger: NDArray, levels: NDArray, offsets: NDArray, threshold: float) -> NDArray:
    starts, found = np.empty(len(ledger) + len(levels) // QUIET_CALLS, np.int64), 0
    for trace in range(len(ledger)):
        entry = ledger[trace]
        for position in range(offsets[trace], offsets[trace + 1]):
            if levels[position] > threshold:
                call = entry.calls + position - offsets[trace]
                if call >= entry.quiet_at:
                    starts[found] = position
                    found += 1
                entry.quiet_at = call + 1 + QUIET_CALLS
    return starts[:found]


@kernel
def _record(ledger: NDArray, calls: NDArray, errors: NDArray, offsets: NDArray) -> None:
    for trace in range(len(ledger)):
        entry, first, stop = ledger[trace], offsets[trace], offsets[trace + 1]
        for position in range(max(first, stop - _RECALLED), stop):
            at = (entry.calls + position - first) % _RECALLED
            entry.last_calls[at], entry.last_errors[at] = calls[position], errors[position]
        entry.calls += stop - first
