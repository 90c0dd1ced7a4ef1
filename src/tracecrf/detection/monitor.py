"""Scores many live processes, with a fixed amount of state for each."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.compatibility import is_blind
from tracecrf.detection.detector import Detector
from tracecrf.detection.incidents import QUIET_CALLS, QUIET_SECONDS, Alert, Charge, Incidents
from tracecrf.detection.reasons import KINDS, SEQUENCE, Reason
from tracecrf.detection.spans import (
    WeightedNgram,
    heaviest_ngrams,
    is_incidental,
    passes_over,
    place,
    scored_positions,
)
from tracecrf.jit import kernel
from tracecrf.rules.base import Evidence
from tracecrf.rules.calls import History
from tracecrf.rules.judge import Judge, Observation
from tracecrf.rules.keys import as_text
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Workload
from tracecrf.traces import Process, Traces

_RECALLED_WINDOWS = 32
_UNFAMILIAR_CALLS = 256
_RECENT_OBJECTS = 8
_ALARM_SCORE = 0.5
_WARNINGS, _WARNING_SECONDS = 20, 60.0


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
            ("unjudged", np.bool_),
        ]
    )


@dataclass(frozen=True)
class Advanced:
    alerts: list[Alert]
    unfamiliar: list[str]
    """The processes that, for the first time, could not be judged if they ended here."""
    unjudged: list[tuple[str, str]]
    """Processes that made a call which the rules could not judge, and why. Each cause comes once a minute."""


@dataclass(frozen=True)
class Ended:
    processes: list[str]
    calls: NDArray[np.int64]
    scores: NDArray[np.float64]
    blind: NDArray[np.bool_]
    """Whether the score is no verdict, since most of the calls are unknown."""
    unjudged: NDArray[np.bool_]
    """The same, since a call could not be judged."""
    alerts: list[Alert]
    """Among them, those of the intrusions that only showed at the end."""


class Monitor:
    """Processes are known by the reader's serial numbers."""

    def __init__(self, detector: Detector, first_incident: int = 1) -> None:
        self.detector = detector
        self._vocabulary = detector.vocabulary
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._processes: list[str] = []
        self._programs: list[Process | None] = []
        self._slot_of_pid: dict[str, int] = {}
        self._incidents = Incidents(first_incident)
        self._judge = Judge(detector.profile or Profile())
        self._states = np.zeros(0, detector.scorer.state_type)
        self._ledger = np.zeros(0, _ledger_type(self._vocabulary.ngram))
        self._clock = 0
        self._warned: dict[str, float] = {}
        self._names = Traces.from_calls([])
        self._incidental = np.zeros(0, bool)

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def holding(self) -> bool:
        """Whether some alerts are waiting for better reasons."""
        return bool(self._incidents.held)

    @property
    def next_incident(self) -> int:
        return self._incidents.next_number

    def unreported_repeats(self) -> list[str]:
        return self._incidents.unreported_repeats()

    def release(self, everything: bool = False) -> list[Alert]:
        """Call it a few times a second, even if no calls come."""
        return self._incidents.release(everything)

    def advance(self, traces: Traces, serials: NDArray[np.int64]) -> Advanced:
        """Takes the new calls of each process. Calls with no time are timed by their arrival."""
        detector, slots = self.detector, self._slots_of(serials.tolist(), traces)
        states, ledger = self._states[slots], self._ledger[slots]
        seen = self._judge.advance(traces, slots)
        tokens = detector.tokenised(seen.shown)
        levels = detector.scorer.advance(states, tokens)
        if traces.vocabulary != self._names.vocabulary:
            self._incidental = is_incidental(traces.vocabulary, self._vocabulary)
        self._states[slots], self._names = states, traces

        errors = np.zeros_like(traces.calls) if traces.errors is None else traces.errors
        times = np.full(len(levels), np.nan) if traces.times is None else traces.times
        columns = traces.calls, errors, self._incidental, self._vocabulary.longest_skip
        alarming = detector.threshold + detector.alert_margin
        starts, new_calls = _episode_starts(ledger, levels, times, monotonic(), traces.offsets, alarming)
        owner_of = partial(np.searchsorted, traces.offsets[1:], side="right")
        ledger["suspect"][owner_of(starts)] = True

        def entry_at(position: int) -> np.void:
            trace = owner_of(position)
            then = ledger[trace : trace + 1].copy()
            _record(then, np.array([traces.offsets[trace], position + 1]), *columns)
            return then[0]

        def alert_at(position: int, score: float, new_calls: int = _RECALLED_WINDOWS) -> Alert:
            alert = self._alert(
                slots[owner_of(position)], entry_at(position), score, new_calls, *place(traces, position)
            )
            return replace(alert, recent=seen.calls.recent_objects(position)[-_RECENT_OBJECTS:])

        episodes = [
            (
                start,
                self._recent_windows(entry_at(start)),
                partial(alert_at, start, levels[start] - detector.threshold, new),
            )
            for start, new in zip(starts.tolist(), new_calls, strict=True)
        ]
        if detector.arguments:
            alerts = self._join_incidents(seen, slots, ledger, episodes, alert_at)
        else:
            alerts = [
                self._incidents.alone(write(), Charge(Workload(), "model", None, keys))
                for _, keys, write in episodes
            ]
        unjudged = self._newly_unjudged(seen, ledger)

        _record(ledger, traces.offsets, *columns)
        self._clock += 1
        ledger["active_at"] = self._clock
        ledger["line"] = 0 if traces.lines is None else traces.lines[traces.offsets[1:] - 1]
        ledger["time"] = times[traces.offsets[1:] - 1]
        unfamiliar = self._count_unknown(ledger, traces)
        self._ledger[slots] = ledger
        return Advanced(
            alerts, [traces.processes[trace] for trace in np.flatnonzero(unfamiliar).tolist()], unjudged
        )

    def end(self, serials: list[int]) -> Ended:
        slots = [self._slots.pop(serial) for serial in serials if serial in self._slots]
        self._free += slots
        ledger = self._ledger[slots]
        model_scores = self.detector.scorer.score(self._states[slots])
        scores, alerts = self.detector.margins(model_scores, self._judge, slots)[1], []
        for at in np.flatnonzero((scores > 0) & ~ledger["suspect"]):
            line, time = int(ledger["line"][at]), float(ledger["time"][at])
            where = line or None, None if np.isnan(time) else time
            final = self._alert(slots[at], ledger[at], scores[at], _RECALLED_WINDOWS, *where)
            history, process = self._judge.history, self._programs[slots[at]]
            alert = partial(
                replace, final, at_end=True, recent=history.objects.get(slots[at], ())[-_RECENT_OBJECTS:]
            )
            charge = Charge(Workload(), "model_verdict", None, as_text(history.whole_keys([slots[at]])))
            if process:
                reason = Reason(SEQUENCE, process, self._names.vocabulary[ledger["last_call"][at]])
                self._suspect(reason, charge, time, 1, self._calls_of, alert)
            else:
                alerts.append(self._incidents.alone(alert(), charge))
        for slot in slots:
            if process := self._programs[slot]:
                self._programs[slot] = None
                if self._slot_of_pid.get(process.pid) == slot:
                    del self._slot_of_pid[process.pid]
        alerts += self.release(everything=not self._slots)
        self._judge.forget(slots)
        for table in (self._states, self._ledger):
            table[slots] = np.zeros((), table.dtype)
        blind = (scores <= 0) & is_blind(ledger["unknown"], ledger["outward"], ledger["calls"])
        processes = [self._processes[slot] for slot in slots]
        return Ended(processes, ledger["calls"], scores, blind, (scores <= 0) & ledger["unjudged"], alerts)

    def idlest(self, count: int) -> list[int]:
        serials = np.array(list(self._slots), np.int64)
        order = np.argsort(self._ledger["active_at"][list(self._slots.values())], kind="stable")
        return serials[order[:count]].tolist()

    def _join_incidents(
        self,
        seen: Observation,
        slots: list[int],
        ledger: NDArray,
        episodes: Sequence[tuple[int, list[str], Callable[[], Alert]]],
        alert_at: Callable[..., Alert],
    ) -> list[Alert]:
        calls, traces = seen.calls, seen.calls.traces
        latest = calls.segments.latest()
        for slot, process in zip(slots, latest, strict=True):
            self._programs[slot], self._slot_of_pid[process.pid] = process, slot
        found = [
            (
                position,
                Reason.at(calls, position),
                Charge(calls.workload_at(position), "model", None, keys),
                1,
                write,
            )
            for position, keys, write in episodes
        ]
        for evidence in seen.evidence:
            ledger["suspect"][calls.owners(evidence.positions)] = True
            score = max(KINDS[evidence.kind].rank, 1.0) if evidence.rule == "new_object" else _ALARM_SCORE
            for position, name, uses in _without_repeats(seen, evidence):
                charge = Charge(
                    calls.workload_at(position),
                    evidence.rule,
                    evidence.action,
                    evidence.names_at(position, name),
                )
                found.append(
                    (
                        position,
                        Reason.at(calls, position, evidence, name),
                        charge,
                        uses,
                        partial(alert_at, position, score),
                    )
                )

        lines = np.arange(len(traces.calls)) if traces.lines is None else traces.lines
        trace_of_pid = {process.pid: trace for trace, process in enumerate(latest)} if found else {}

        def calls_of(line: int, pid: str) -> int:
            if (trace := trace_of_pid.get(pid)) is None:
                return self._calls_of(pid)
            return self._calls_of(pid) + int(
                lines[traces.offsets[trace] : traces.offsets[trace + 1]].searchsorted(line)
            )

        for position, reason, charge, uses, write in sorted(found, key=lambda suspect: lines[suspect[0]]):
            time = np.nan if traces.times is None else float(traces.times[position])
            self._suspect(reason, charge, time, uses, partial(calls_of, lines[position]), write)
        return self.release()

    def _suspect(
        self,
        reason: Reason,
        charge: Charge,
        time: float,
        uses: int,
        calls_of: Callable[[str], int],
        alert: Callable[[], Alert],
    ) -> None:
        priority = KINDS[reason.kind].priority if "read" in self._judge.profile.actions else "Critical"
        time = monotonic() if np.isnan(time) else time
        self._incidents.add(
            reason, charge, time, uses, calls_of, lambda: replace(alert(), reason=reason, priority=priority)
        )

    def _calls_of(self, pid: str) -> int:
        return int(self._ledger["calls"][self._slot_of_pid[pid]]) if pid in self._slot_of_pid else 0

    def _slots_of(self, serials: list[int], traces: Traces) -> list[int]:
        newcomers = [at for at, serial in enumerate(serials) if serial not in self._slots]
        if (lacking := len(newcomers) - len(self._free)) > 0:
            size, added = len(self._states), max(lacking, len(self._states) // 2)
            self._states, self._ledger = (
                np.append(table, np.zeros(added, table.dtype)) for table in (self._states, self._ledger)
            )
            self._processes += [""] * added
            self._programs += [None] * added
            self._free += range(size, size + added)
        fresh = [self._free.pop() for _ in newcomers]
        for at, slot in zip(newcomers, fresh, strict=True):
            self._slots[serials[at]], self._processes[slot] = slot, traces.processes[at]
        return [self._slots[serial] for serial in serials]

    def _newly_unjudged(self, seen: Observation, ledger: NDArray) -> list[tuple[str, str]]:
        """A log without objects would otherwise give a warning for each of its processes."""
        ledger["unjudged"][list(seen.unjudged)] = True
        self._warned = {why: until for why, until in self._warned.items() if until > monotonic()}
        news = []
        for trace, why in seen.unjudged.items():
            if why not in self._warned and len(self._warned) < _WARNINGS:
                self._warned[why] = monotonic() + _WARNING_SECONDS
                news.append((seen.calls.traces.processes[trace], why))
        return news

    def _count_unknown(self, ledger: NDArray, traces: Traces) -> NDArray[np.bool_]:
        """Gives the processes that have now made many calls, most of them unknown, and raised no alert."""
        unknown, outward = self.detector.unknown_calls(traces)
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
        recalled = self._recalled(entry)
        ngrams = self._recent_ngrams(recalled, min(new_calls, _RECALLED_WINDOWS)) if entry["scored"] else []
        ngrams = ngrams or [WeightedNgram(ngram=last_call, weight=0.0)]
        [kind] = self.detector.scorer.kinds(self.detector.tokenised(recalled)) or [None]  # type: ignore[list-item]
        return Alert(
            self._processes[slot],
            float(score),
            int(entry["calls"]) - 1,
            line,
            time,
            last_call,
            ngrams,
            kind=kind,
        )

    def _recalled(self, entry: np.void) -> Traces:
        """A process's last calls."""
        count, size, names = int(entry["scored"]), len(entry["last_calls"]), self._names
        longest_skip = self._vocabulary.longest_skip
        order = np.arange(max(count - size, 0), count) % size
        # An incidental call was scored only after those that were passed over, so these are put back.
        incidental = self._incidental[entry["last_calls"][order]]
        order = np.repeat(order, 1 + longest_skip * (incidental & np.diff(incidental, prepend=False)))
        calls = entry["last_calls"][order]
        return Traces(
            calls,
            np.array([0, len(order)]),
            names.vocabulary,
            names.sources,
            np.zeros(1, np.int32),
            [""],
            errors=entry["last_errors"][order],
            error_names=names.error_names,
        )

    def _recent_windows(self, entry: np.void) -> list[str]:
        """The keys of those that the model blames. A call that it does not know stands for itself."""
        recalled, model = self._recalled(entry), self.detector.scorer
        calls = History().begin(recalled, [0])
        is_known = np.array([name in model.vocabulary.calls for name in recalled.vocabulary])[recalled.calls]
        keys, weights = (
            np.where(is_known, calls.window_keys, calls.call_keys),
            model.evidence(self.detector.tokenised(recalled)),
        )
        return as_text(np.unique(np.append(keys[weights > 0], keys[-1:])))

    def _recent_ngrams(self, recalled: Traces, windows: int) -> list[WeightedNgram]:
        tokens, n = self.detector.tokenised(recalled), self._vocabulary.ngram
        weights = self.detector.scorer.evidence(tokens)
        scored = scored_positions(recalled.calls, self._incidental, self._vocabulary.longest_skip)
        first = scored[max(len(scored) - windows, min(n, len(scored)) - 1)]
        return heaviest_ngrams(
            tokens.calls, weights, scored, first, len(tokens.calls) - 1, n, tokens.vocabulary
        )


def _without_repeats(seen: Observation, evidence: Evidence) -> list[tuple[int, str, int]]:
    """Of a process's uses of one name within a second: the first one's position, the name, and how many."""
    positions, times = evidence.positions, seen.calls.traces.times
    if not evidence.action or evidence.kind == "run":
        return list(zip(positions.tolist(), evidence.names, [1] * len(positions), strict=True))
    seconds = np.zeros(len(positions)) if times is None else np.nan_to_num(times[positions]) // 1
    keys = list(zip(seen.calls.owners(positions).tolist(), seconds.tolist(), evidence.names, strict=True))
    firsts = dict(zip(reversed(keys), reversed(positions.tolist()), strict=True))
    return [(firsts[key], key[2], uses) for key, uses in Counter(keys).items()]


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
