"""Scores many live processes, with a fixed amount of state for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.compatibility import is_blind, unknown_calls
from tracecrf.detection.detector import Detector
from tracecrf.detection.incidents import QUIET_CALLS, QUIET_SECONDS, Alert, Incidents
from tracecrf.detection.reasons import SEQUENCE, Reason
from tracecrf.detection.spans import (
    WeightedNgram,
    heaviest_ngrams,
    is_incidental,
    passes_over,
    place,
    scored_positions,
)
from tracecrf.jit import kernel
from tracecrf.programs.profile import SCORES, STATE, Observation, alarm_score
from tracecrf.traces import Process, Traces

_RECALLED_WINDOWS = 32
_UNFAMILIAR_CALLS = 256
_SAMPLED_CALLS = 64
"""Of a flood of evidence, one call in so many is enough to keep its incident open."""


def _ledger_type(ngram: int) -> np.dtype:
    recalled = _RECALLED_WINDOWS + ngram - 1
    return np.dtype(
        [
            ("calls", np.int64),
            ("unknown", np.int64),
            ("outward", np.int64),
            ("active_at", np.int64),
            # The episode: the call at which it is over, and when the level last rose in it.
            ("quiet_at", np.int64),
            ("level", np.float64),
            ("rise_time", np.float64),
            ("rise_calls", np.int64),
            # A ring of the last calls that were part of windows.
            ("scored", np.int64),
            ("run", np.int64),
            ("last_calls", np.uint16, recalled),
            ("last_errors", np.uint16, recalled),
            ("last_call", np.uint16),
            ("line", np.uint32),
            ("time", np.float64),
            ("unfamiliar", np.bool_),
            ("suspect", np.bool_),
        ]
    )


@dataclass(frozen=True)
class Advanced:
    alerts: list[Alert]
    unfamiliar: list[str]
    """The processes that, for the first time, could not be judged if they ended here."""


@dataclass(frozen=True)
class Ended:
    processes: list[str]
    calls: NDArray[np.int64]
    scores: NDArray[np.float64]
    blind: NDArray[np.bool_]
    """Whether the score is no verdict."""
    alerts: list[Alert]
    """Among them, those of the intrusions that only showed at the end."""


class Monitor:
    """Processes are known by the reader's serial numbers."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._vocabulary = detector.vocabulary
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._processes: list[str] = []
        self._programs: list[Process | None] = []
        self._slot_of_pid: dict[str, int] = {}
        self._incidents = Incidents()
        self._states, self._profiles = np.zeros(0, detector.model.state_type), np.zeros(0, STATE)
        self._ledger = np.zeros(0, _ledger_type(self._vocabulary.ngram))
        self._clock = 0
        self._names = Traces.from_calls([])
        self._incidental = np.zeros(0, bool)

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def holding(self) -> bool:
        """Whether some alerts are waiting for better reasons."""
        return bool(self._incidents.held)

    def release(self, everything: bool = False) -> list[Alert]:
        """Call it a few times a second, even if no calls come."""
        return self._incidents.release(everything)

    def advance(self, traces: Traces, serials: NDArray[np.int64]) -> Advanced:
        """Takes the new calls of each process. Calls with no time are timed by their arrival."""
        detector, slots = self.detector, self._slots_of(serials.tolist(), traces)
        states, profiles, ledger = self._states[slots], self._profiles[slots], self._ledger[slots]
        tokens, seen = detector.observe(profiles, traces)
        levels = detector.model.advance(states, tokens)
        if traces.vocabulary != self._names.vocabulary:
            self._incidental = is_incidental(traces.vocabulary, self._vocabulary)
        self._states[slots], self._profiles[slots], self._names = states, profiles, traces

        errors = np.zeros_like(traces.calls) if traces.errors is None else traces.errors
        times = np.full(len(levels), np.nan) if traces.times is None else traces.times
        columns = traces.calls, errors, self._incidental, self._vocabulary.longest_skip
        alarming = detector.threshold + detector.alert_margin
        starts, new_calls = _episode_starts(ledger, levels, times, monotonic(), traces.offsets, alarming)
        owner_of = partial(np.searchsorted, traces.offsets[1:], side="right")
        ledger["suspect"][owner_of(starts)] = True

        def alert_at(position: int, score: float, new_calls: int = _RECALLED_WINDOWS) -> Alert:
            trace = owner_of(position)
            then = ledger[trace : trace + 1].copy()
            _record(then, np.array([traces.offsets[trace], position + 1]), *columns)
            return self._alert(slots[trace], then[0], score, new_calls, *place(traces, position))

        episodes = list(zip(starts.tolist(), levels[starts] - detector.threshold, new_calls, strict=True))
        if seen and detector.arguments:
            alerts = self._join_incidents(seen, slots, ledger, episodes, alert_at)
        else:
            alerts = [self._incidents.alone(alert_at(*episode)) for episode in episodes]

        _record(ledger, traces.offsets, *columns)
        self._clock += 1
        ledger["active_at"] = self._clock
        ledger["line"] = 0 if traces.lines is None else traces.lines[traces.offsets[1:] - 1]
        ledger["time"] = times[traces.offsets[1:] - 1]
        unfamiliar = self._count_unknown(ledger, traces)
        self._ledger[slots] = ledger
        return Advanced(alerts, [self._processes[slots[trace]] for trace in np.flatnonzero(unfamiliar)])

    def end(self, serials: list[int]) -> Ended:
        slots = [self._slots.pop(serial) for serial in serials if serial in self._slots]
        self._free += slots
        ledger = self._ledger[slots]
        model_scores = self.detector.model.score(self._states[slots])
        scores, alerts = self.detector.margins(model_scores, self._profiles[slots])[1], []
        for at in np.flatnonzero((scores > 0) & ~ledger["suspect"]):
            line, time = int(ledger["line"][at]), float(ledger["time"][at])
            where = line or None, None if np.isnan(time) else time
            final = self._alert(slots[at], ledger[at], scores[at], _RECALLED_WINDOWS, *where)
            alert = partial(replace, final, at_end=True)
            if process := self._programs[slots[at]]:
                reason = Reason(SEQUENCE, process, self._names.vocabulary[ledger["last_call"][at]])
                self._suspect(reason, time, self._calls_of, alert)
            else:
                alerts.append(self._incidents.alone(alert()))
        for slot in slots:
            if process := self._programs[slot]:
                self._programs[slot] = None
                if self._slot_of_pid.get(process.pid) == slot:
                    del self._slot_of_pid[process.pid]
        alerts += self.release(everything=not self._slots)
        for table in (self._states, self._profiles, self._ledger):
            table[slots] = np.zeros((), table.dtype)
        blind = (scores <= 0) & is_blind(ledger["unknown"], ledger["outward"], ledger["calls"])
        return Ended([self._processes[slot] for slot in slots], ledger["calls"], scores, blind, alerts)

    def idlest(self, count: int) -> list[int]:
        serials = np.array(list(self._slots), np.int64)
        order = np.argsort(self._ledger["active_at"][list(self._slots.values())], kind="stable")
        return serials[order[:count]].tolist()

    def _join_incidents(
        self,
        seen: Observation,
        slots: list[int],
        ledger: NDArray,
        episodes: list[tuple[int, float, int]],
        alert_at: Callable[..., Alert],
    ) -> list[Alert]:
        events, traces = seen.events, seen.events.traces
        latest = events.stints.latest()
        for slot, process in zip(slots, latest, strict=True):
            self._programs[slot], self._slot_of_pid[process.pid] = process, slot
        found: list[tuple[str, tuple]] = [(SEQUENCE, episode) for episode in episodes]
        for kind, positions in seen.suspect_calls():
            owners = events.owners(positions)
            ledger["suspect"][owners] = True
            if kind != "run":
                seconds = np.zeros(len(owners)) if traces.times is None else traces.times[positions] // 1
                marks = np.stack([owners, positions // _SAMPLED_CALLS, np.nan_to_num(seconds)])
                kept = np.count_nonzero(np.diff(marks, prepend=-1), axis=0) > 0
                kept[np.sort(np.unique(events.objects[positions], return_index=True)[1])[:_SAMPLED_CALLS]] = (
                    True
                )
                positions = positions[kept]
            found += [(kind, (position, SCORES.get(kind, alarm_score(1)))) for position in positions.tolist()]

        lines = np.arange(len(traces.calls)) if traces.lines is None else traces.lines
        trace_of_pid = {process.pid: trace for trace, process in enumerate(latest)} if found else {}

        def calls_of(line: int, pid: str) -> int:
            if (trace := trace_of_pid.get(pid)) is None:
                return self._calls_of(pid)
            own = lines[traces.offsets[trace] : traces.offsets[trace + 1]]
            return self._calls_of(pid) + int(np.searchsorted(own, line))

        for kind, (position, *rest) in sorted(found, key=lambda suspect: lines[suspect[1][0]]):
            time = np.nan if traces.times is None else float(traces.times[position])
            reason, alert = Reason.at(kind, events, position), partial(alert_at, position, *rest)
            self._suspect(reason, time, partial(calls_of, lines[position]), alert)
        return self.release()

    def _suspect(
        self, reason: Reason, time: float, calls_of: Callable[[str], int], alert: Callable[[], Alert]
    ) -> None:
        assert self.detector.profile
        priority = reason.priority if "read" in self.detector.profile.actions else "Critical"
        time = monotonic() if np.isnan(time) else time
        self._incidents.add(
            reason, time, calls_of, lambda: replace(alert(), reason=reason, priority=priority)
        )

    def _calls_of(self, pid: str) -> int:
        return int(self._ledger["calls"][self._slot_of_pid[pid]]) if pid in self._slot_of_pid else 0

    def _slots_of(self, serials: list[int], traces: Traces) -> list[int]:
        newcomers = [at for at, serial in enumerate(serials) if serial not in self._slots]
        if (lacking := len(newcomers) - len(self._free)) > 0:
            size, added = len(self._states), max(lacking, len(self._states) // 2)
            tables = (self._states, self._profiles, self._ledger)
            self._states, self._profiles, self._ledger = (
                np.append(t, np.zeros(added, t.dtype)) for t in tables
            )
            self._processes += [""] * added
            self._programs += [None] * added
            self._free += range(size, size + added)
        fresh = [self._free.pop() for _ in newcomers]
        for at, slot in zip(newcomers, fresh, strict=True):
            self._slots[serials[at]], self._processes[slot] = slot, traces.processes[at]
        return [self._slots[serial] for serial in serials]

    def _count_unknown(self, ledger: NDArray, traces: Traces) -> NDArray[np.bool_]:
        """Gives the processes that have now made many calls, most of them unknown, and raised no alert."""
        unknown, outward = unknown_calls(traces, self._vocabulary)
        ledger["unknown"] += unknown
        ledger["outward"] += outward
        unfamiliar = is_blind(ledger["unknown"], ledger["outward"], ledger["calls"]) & ~ledger["unfamiliar"]
        unfamiliar &= (ledger["calls"] >= _UNFAMILIAR_CALLS) & ~ledger["suspect"]
        ledger["unfamiliar"] |= unfamiliar
        return unfamiliar

    def _alert(
        self, slot: int, entry: np.void, score: float, new_calls: int, line: int | None, time: float | None
    ) -> Alert:
        last_call = self._names.vocabulary[entry["last_call"]]
        ngrams = self._recent_ngrams(entry, min(new_calls, _RECALLED_WINDOWS)) if entry["scored"] else []
        ngrams = ngrams or [WeightedNgram(ngram=last_call, weight=0.0)]
        return Alert(
            self._processes[slot], float(score), int(entry["calls"]) - 1, line, time, last_call, ngrams
        )

    def _recent_ngrams(self, entry: np.void, windows: int) -> list[WeightedNgram]:
        count, size, names = int(entry["scored"]), len(entry["last_calls"]), self._names
        n, longest_skip = self._vocabulary.ngram, self._vocabulary.longest_skip
        order = np.arange(max(count - size, 0), count) % size
        # An incidental call was scored only after those that were passed over, so these are put back.
        incidental = self._incidental[entry["last_calls"][order]]
        order = np.repeat(order, 1 + longest_skip * (incidental & np.diff(incidental, prepend=False)))
        calls = entry["last_calls"][order]
        recalled = Traces(
            calls,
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
        scored = scored_positions(calls, self._incidental, longest_skip)
        first = scored[max(len(scored) - windows, min(n, len(scored)) - 1)]
        return heaviest_ngrams(tokens.calls, weights, scored, first, len(order) - 1, n, tokens.vocabulary)


@kernel
def _episode_starts(
    ledger: NDArray, levels: NDArray, times: NDArray, now: float, offsets: NDArray, threshold: float
) -> tuple[NDArray, NDArray]:
    """Where episodes start, and how many calls have come there since the level rose in the one before."""
    starts, new_calls, found = np.empty(len(levels), np.int64), np.empty(len(levels), np.int64), 0
    for trace in range(len(ledger)):
        entry = ledger[trace]
        for position in range(offsets[trace], offsets[trace + 1]):
            if levels[position] > threshold:
                calls = entry.calls + position - offsets[trace] + 1
                is_over = calls > entry.quiet_at
                if is_over or levels[position] > entry.level:
                    time = now if np.isnan(times[position]) else times[position]
                    if is_over or abs(time - entry.rise_time) > QUIET_SECONDS:
                        starts[found], new_calls[found] = position, calls - entry.rise_calls
                        found += 1
                    entry.rise_time, entry.rise_calls = time, calls
                entry.quiet_at = calls + QUIET_CALLS
            entry.level = levels[position]
    return starts[:found], new_calls[:found]


@kernel
def _record(
    ledger: NDArray, offsets: NDArray, calls: NDArray, errors: NDArray, incidental: NDArray, longest_skip: int
) -> None:
    for trace in range(len(ledger)):
        entry = ledger[trace]
        size = len(entry.last_calls)
        at = entry.scored % size
        for position in range(offsets[trace], offsets[trace + 1]):
            entry.last_call = calls[position]
            skipped, entry.run = passes_over(incidental[calls[position]], entry.run, longest_skip)
            if not skipped:
                entry.last_calls[at], entry.last_errors[at] = calls[position], errors[position]
                entry.scored += 1
                at = at + 1 if at + 1 < size else 0
        entry.calls += offsets[trace + 1] - offsets[trace]
