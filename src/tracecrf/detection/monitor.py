"""Scores many live processes, with a fixed amount of state for each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.compatibility import is_mostly_unknown, unknown_calls
from tracecrf.detection.detector import Detector
from tracecrf.detection.episodes import QUOTED_WINDOWS, after_calls, episode_starts, last_calls, state_type
from tracecrf.detection.incidents import Alert, Incidents, Signal
from tracecrf.detection.reasons import KINDS, SEQUENCE, Reason
from tracecrf.detection.spans import WeightedNgram, heaviest_ngrams, scored_positions
from tracecrf.rules.base import Evidence
from tracecrf.rules.calls import Calls, History
from tracecrf.rules.exceptions import Scope
from tracecrf.rules.judge import Observation
from tracecrf.rules.keys import as_text
from tracecrf.rules.profile import Profile
from tracecrf.rules.states import States
from tracecrf.rules.workloads import Workload
from tracecrf.traces import Object, Process, Traces

_CALLS_BEFORE_WARNING = 256
_RECENT_OBJECTS = 8
_ALARM_SCORE = 0.5
_WARNINGS, _WARNING_SECONDS = 20, 60.0


@dataclass(frozen=True)
class Advanced:
    alerts: list[Alert]
    unfamiliar: list[str]
    """The processes that have now made many calls, most of them unknown, and have raised no alert."""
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
        self.detector, self._judge = detector, detector.new_judge()
        self._incidents = Incidents(first_incident, judges_files="read" in self._judge.profile.actions)
        self._model_states = States(detector.scorer.state_type)
        self._states = States(state_type(detector.vocabulary))
        self._names: dict[int, str] = {}
        """Of every live process, the idlest first."""
        self._processes: dict[int, Process] = {}
        self._serial_of_pid: dict[str, int] = {}
        self._warned_until: dict[str, float] = {}
        self._latest = Traces.from_calls([])

    def __len__(self) -> int:
        return len(self._names)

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

    def idlest(self, count: int) -> list[int]:
        return list(islice(self._names, count))

    def advance(self, traces: Traces, serials: NDArray[np.int64]) -> Advanced:
        """Takes the new calls of each process. Calls with no time are timed by their arrival."""
        detector, ids = self.detector, serials.tolist()
        self._latest = traces = detector.selected(traces)
        seen = self._judge.advance(traces, ids)
        for serial, name in zip(ids, traces.processes, strict=True):
            self._names[serial] = self._names.pop(serial, name)
        if detector.arguments:
            for serial, process in zip(ids, seen.calls.segments.latest(), strict=True):
                self._processes[serial], self._serial_of_pid[process.pid] = process, serial

        model_states, before = self._model_states[ids], self._states[ids]
        levels = detector.scorer.advance(model_states, detector.tokenised(seen.for_model))
        starts = episode_starts(before, traces, levels, detector.threshold + detector.alert_margin)
        states = after_calls(before, traces, traces.offsets)
        signals = list(self._signals(seen, before, starts, levels))
        for _, signal in sorted(signals, key=lambda pair: seen.calls.lines[pair[0]]):
            self._incidents.add(signal)

        states["has_evidence"][seen.calls.owners(np.array([at for at, _ in signals], int))] = True
        states["is_unjudged"][list(seen.unjudged)] = True
        states["unknown_calls"] += unknown_calls(detector, traces)
        unfamiliar = is_mostly_unknown(states["unknown_calls"], states["calls"]) & ~states["has_evidence"]
        unfamiliar &= (states["calls"] >= _CALLS_BEFORE_WARNING) & ~states["was_mostly_unknown"]
        states["was_mostly_unknown"] |= unfamiliar
        self._model_states[ids], self._states[ids] = model_states, states
        names = [traces.processes[trace] for trace in np.flatnonzero(unfamiliar).tolist()]
        return Advanced(self.release(), names, self._new_warnings(seen))

    def end(self, serials: list[int]) -> Ended:
        ids = [serial for serial in serials if serial in self._names]
        states, margins = self._states[ids], self.detector.scorer.score(self._model_states[ids])
        scores = self._judge.scores(margins - self.detector.threshold, ids)[1]
        for at in np.flatnonzero((scores > 0) & ~states["has_evidence"]).tolist():
            self._incidents.add(self._final_signal(ids[at], states[at], scores[at]))
        names = [self._names.pop(serial) for serial in ids]
        for serial in ids:
            process = self._processes.pop(serial, None)
            if process and self._serial_of_pid.get(process.pid) == serial:
                del self._serial_of_pid[process.pid]
        for holder in (self._judge, self._model_states, self._states):
            holder.forget(ids)
        blind = (scores <= 0) & is_mostly_unknown(states["unknown_calls"], states["calls"])
        alerts = self.release(everything=not self._names)
        return Ended(names, states["calls"], scores, blind, (scores <= 0) & states["is_unjudged"], alerts)

    def _signals(
        self, seen: Observation, before: NDArray, starts: dict[int, int], levels: NDArray
    ) -> Iterator[tuple[int, Signal]]:
        """The model's and the rules', each with its position. `before` has the states before this batch."""
        calls, traces = seen.calls, seen.calls.traces
        trace_of = {serial: trace for trace, serial in enumerate(calls.ids)}

        def state_at(position: int) -> np.void:
            trace = calls.owner(position)
            offsets = np.array([traces.offsets[trace], position + 1])
            return after_calls(before[trace : trace + 1], traces, offsets)[0]

        def calls_before(position: int, pid: str) -> int:
            if (trace := trace_of.get(self._serial_of_pid.get(pid, -1))) is None:
                return self._calls_of(pid)
            own = calls.lines[traces.offsets[trace] : traces.offsets[trace + 1]]
            return int(before["calls"][trace] + own.searchsorted(calls.lines[position]))

        def alert_at(position: int, score: float, windows: int = QUOTED_WINDOWS) -> Alert:
            name, recent = traces.processes[calls.owner(position)], calls.recent_objects(position)
            return self._alert(name, state_at(position), score, recent, windows)

        times = np.full(len(levels), np.nan) if traces.times is None else traces.times
        for at, new_calls in starts.items():
            reason = Reason.at(calls, at) if self.detector.arguments else None
            scope = Scope(calls.workload_at(at) if reason else Workload(), "model")
            keys = self._blamed_windows(state_at(at))
            alert = partial(alert_at, at, levels[at] - self.detector.threshold, new_calls)
            yield at, Signal(scope, keys, reason, times.item(at), alert, partial(calls_before, at))
        for evidence in seen.evidence:
            score = KINDS[evidence.kind].rank if evidence.rule == "new_object" else _ALARM_SCORE
            for at, name, uses in _without_repeats(calls, evidence):
                scope = Scope(calls.workload_at(at), evidence.rule, evidence.action)
                names = evidence.names_at(at, name)
                reason, alert = Reason.at(calls, at, evidence, name), partial(alert_at, at, score)
                yield at, Signal(scope, names, reason, times.item(at), alert, partial(calls_before, at), uses)

    def _final_signal(self, serial: int, state: np.void, score: float) -> Signal:
        """For a process that only its final score flags."""
        history, process = self._judge.history, self._processes.get(serial)
        alert = self._alert(self._names[serial], state, score, history.objects.get(serial, ()))
        reason = Reason(SEQUENCE, process, alert.last_call) if process else None
        scope, keys = Scope(Workload(), "model_verdict"), as_text(history.states[[serial]]["whole"])
        final = partial(replace, alert, at_end=True)
        return Signal(scope, keys, reason, float(state["time"]), final, self._calls_of)

    def _calls_of(self, pid: str) -> int:
        return int(self._states[[self._serial_of_pid[pid]]]["calls"][0]) if pid in self._serial_of_pid else 0

    def _alert(
        self, name: str, state: np.void, score: float, recent: Sequence[Object], windows: int = QUOTED_WINDOWS
    ) -> Alert:
        """At the last call of the state. It quotes from no more than so many `windows`."""
        vocabulary, model = self.detector.vocabulary, self.detector.scorer
        last = last_calls(state, self._latest, vocabulary)
        tokens, last_call = self.detector.tokenised(last), last.vocabulary[last.calls[-1]]
        ngrams = [WeightedNgram(ngram=last_call, weight=0.0)]
        if len(scored := scored_positions(last.calls, last.vocabulary, vocabulary)):
            whole_windows = scored[min(vocabulary.ngram, len(scored)) - 1 :]
            ends = whole_windows[-windows:][0], scored[-1]
            ngrams = heaviest_ngrams(tokens, model.evidence(tokens), scored, *ends, vocabulary.ngram)
        return Alert(
            process=name,
            score=float(score),
            call=int(state["calls"]) - 1,
            line=int(state["line"]) or None,
            time=None if np.isnan(state["time"]) else float(state["time"]),
            last_call=last_call,
            ngrams=ngrams,
            recent=tuple(recent[-_RECENT_OBJECTS:]),
            kind=next(iter(model.kinds(tokens) or ()), None),
        )

    def _blamed_windows(self, state: np.void) -> list[str]:
        """Their keys, by which `accept` can hide them from the model. The last window always counts."""
        last, model = last_calls(state, self._latest, self.detector.vocabulary), self.detector.scorer
        is_blamed = model.evidence(self.detector.tokenised(last)) > 0
        is_blamed[scored_positions(last.calls, last.vocabulary, model.vocabulary)[-1:]] = True
        calls = History(Profile()).begin(last, [0])
        return as_text(np.unique(calls.keys_to_accept(np.flatnonzero(is_blamed), model.vocabulary.calls)))

    def _new_warnings(self, seen: Observation) -> list[tuple[str, str]]:
        """A log without objects would otherwise give a warning for each of its processes."""
        self._warned_until = {why: until for why, until in self._warned_until.items() if until > monotonic()}
        warnings = []
        for trace, why in seen.unjudged.items():
            if why not in self._warned_until and len(self._warned_until) < _WARNINGS:
                self._warned_until[why] = monotonic() + _WARNING_SECONDS
                warnings.append((seen.calls.traces.processes[trace], why))
        return warnings


def _without_repeats(calls: Calls, evidence: Evidence) -> list[tuple[int, str, int]]:
    """Of a process's uses of one name within a second: the first one's position, the name, and how many."""
    positions, times = evidence.positions, calls.traces.times
    if not evidence.action or evidence.kind == "run":
        return list(zip(positions.tolist(), evidence.names, [1] * len(positions), strict=True))
    seconds = np.zeros(len(positions)) if times is None else np.nan_to_num(times[positions]) // 1
    keys = list(zip(calls.owners(positions).tolist(), seconds.tolist(), evidence.names, strict=True))
    firsts = dict(zip(reversed(keys), reversed(positions.tolist()), strict=True))
    return [(firsts[key], key[2], uses) for key, uses in Counter(keys).items()]
