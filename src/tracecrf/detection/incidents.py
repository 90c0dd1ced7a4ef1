"""Joins the evidence of one intrusion, across a process and its children, into one incident."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from time import monotonic
from typing import Any

from tracecrf.detection.episodes import QUIET_CALLS, QUIET_SECONDS
from tracecrf.detection.reasons import KINDS, Reason
from tracecrf.detection.spans import WeightedNgram
from tracecrf.rules.exceptions import Scope
from tracecrf.rules.folders import is_code
from tracecrf.rules.workloads import ancestors, workload_of
from tracecrf.traces import Object, Process

_ONE_ACT = 64
"""After so many calls, a new program or another kind of object is an incident of its own."""
_LONGEST_SECONDS = 60.0
_HOLD_SECONDS = 0.25
"""A parent's unusual calls come just before the program that it starts, which says more.
The log's own clock counts too, since a log may be read faster than it was written."""
_FIRST_REMINDER, _LAST_REMINDER = 10.0, 3600.0
_NAMES_PER_ALERT = 256
_REMEMBERED = 1 << 16


@dataclass(frozen=True)
class Alert:
    process: str
    score: float
    call: int
    line: int | None
    time: float | None
    last_call: str
    ngrams: list[WeightedNgram]
    reason: Reason | None = None
    """Where the program is known."""
    priority: str = "Critical"
    incident: int = 0
    objects: tuple[str, ...] = ()
    """The unfamiliar ones that this alert is the first to name, gravest first."""
    at_end: bool = False
    """Whether only the final score of a process raised it."""
    recent: tuple[Object, ...] = ()
    """The process's last objects, oldest first."""
    repeats: int = 0
    """How often the incident's objects have been used again since they were named."""
    evidence: list[dict[str, Any]] = field(default_factory=list)
    """All that `accept` needs."""
    kind: str | None = None
    """The kind of attack that it is like, or "" for none, if the model knows any."""

    @property
    def workload(self) -> str:
        if not self.reason:
            return ""
        workload = workload_of(self.reason.process)
        return workload.name or str(workload)


@dataclass(frozen=True)
class Signal:
    """One piece of evidence against a process, from a rule or from the model."""

    scope: Scope
    names: list[str]
    """What an exception would have to match. The last is that of the call itself."""
    reason: Reason | None
    """None if the detector knows nothing of programs."""
    time: float
    """NaN if the log has none."""
    alert: Callable[[], Alert]
    """That takes a while, so it is called only for the best signal of an alert."""
    calls_of: Callable[[str], int]
    """How many calls the process with some PID had made by then."""
    uses: int = 1


@dataclass(eq=False)
class _Draft:
    """An alert that is waiting for better reasons."""

    due: float
    began: float
    reason: Reason
    alert: Callable[[], Alert]
    objects: dict[str, tuple[bool, float]] = field(default_factory=dict)
    """For each name, whether a foreign program used it, and the rank of that use."""
    evidence: dict[Scope, dict[str, None]] = field(default_factory=dict)
    size: int = 0


@dataclass(eq=False)
class _Incident:
    number: int
    began: float
    latest: float
    rank: float = -1.0
    kinds: set[str] = field(default_factory=set)
    repeats: int = 0
    told_repeats: int = 0
    told_at: float = 0.0
    pause: float = _FIRST_REMINDER


class Incidents:
    """Each new object is named in one alert. Its repeats are counted, and told at ever longer intervals."""

    def __init__(self, first_number: int, judges_files: bool) -> None:
        self.next_number, self._judges_files = first_number, judges_files
        self._links: OrderedDict[str, tuple[_Incident, int]] = OrderedDict()
        """By PID: its incident, and how many calls it had made at its last part in that."""
        self._foreign: OrderedDict[tuple[str, ...], _Incident] = OrderedDict()
        """The programs that should never have been started. What they and their children do joins in."""
        self._named: OrderedDict[tuple, _Incident] = OrderedDict()
        """By each name that was reported, and also by that name with each instance that has used it."""
        self.held: dict[_Incident, _Draft] = {}
        self._ready: list[Alert] = []

    def add(self, signal: Signal) -> None:
        if not (reason := signal.reason):
            evidence = [_as_json(signal.scope, signal.names)]
            self._ready.append(replace(signal.alert(), incident=self._new(0.0).number, evidence=evidence))
            return
        time = monotonic() if math.isnan(signal.time) else signal.time
        overdue = list(takewhile(lambda one: abs(time - self.held[one].began) > _HOLD_SECONDS, self.held))
        self._ready += map(self._finished, overdue)
        foreign = self._foreign_incident(reason.process, time)
        incident, is_news = self._incident_of(signal, reason, time, foreign)
        if incident in self.held and self.held[incident].size >= _NAMES_PER_ALERT:
            self._ready.append(self._finished(incident))
        if is_news and incident not in self.held:
            self.held[incident] = _Draft(monotonic() + _HOLD_SECONDS, time, reason, signal.alert)
            incident.told_at = time
        if draft := self.held.get(incident):
            if reason.rank > draft.reason.rank:
                draft.reason, draft.alert = reason, signal.alert
            if reason.rank >= 1:
                draft.objects.setdefault(reason.object.name, (bool(foreign), reason.rank))
            draft.evidence.setdefault(signal.scope, {}).update(dict.fromkeys(signal.names))
            draft.size += is_news

    def release(self, everything: bool) -> list[Alert]:
        due = [incident for incident, draft in self.held.items() if everything or draft.due <= monotonic()]
        ready, self._ready = self._ready + [self._finished(incident) for incident in due], []
        return ready

    def unreported_repeats(self) -> list[str]:
        incidents = dict.fromkeys(self._named.values())
        return [
            f"Incident {one.number}: its objects were used again {one.repeats:,} times in all."
            for one in incidents
            if one.repeats > one.told_repeats
        ]

    def _new(self, time: float) -> _Incident:
        self.next_number += 1
        return _Incident(self.next_number - 1, time, time)

    def _incident_of(
        self, signal: Signal, reason: Reason, time: float, foreign: _Incident | None
    ) -> tuple[_Incident, bool]:
        """And whether the signal is worth an alert: it has a new name or kind, or a reminder is due."""
        key, instance = (signal.scope, signal.names[-1], foreign), _instance(reason.process)
        has_name = signal.scope.rule in ("new_object", "new_call", "bulk")
        # Each start of a program is an act of its own.
        if key in self._named and (foreign or reason.kind != "run"):
            incident, has_restarted = self._named[key], (key, instance) not in self._named
            incident.repeats += signal.uses
            is_news = not foreign and (has_restarted or abs(time - incident.told_at) >= incident.pause)
            if is_news and not has_restarted:
                incident.pause = min(4 * incident.pause, _LAST_REMINDER)
        else:
            incident = foreign or self._joined(reason, time, signal.calls_of)
            incident.repeats += signal.uses - 1
            is_news = has_name or (reason.kind not in incident.kinds and not foreign)
            if not foreign:
                incident.kinds.add(reason.kind)
            if reason.kind == "run" and not reason.failed:
                _remember(self._foreign, _identity(reason.outcome), incident)
        if has_name:
            _remember(self._named, key, incident)
            _remember(self._named, (key, instance), incident)
        return incident, is_news

    def _joined(self, reason: Reason, time: float, calls_of: Callable[[str], int]) -> _Incident:
        # A child's first steps belong with its parent's, and one scan may be shared among workers.
        process, is_shared = reason.process, reason.kind in ("run", "probing", "failures", "bulk")
        pids = [process.pid]
        if process.parent and (is_shared or reason.rank < 1):
            pids.append(process.parent.pid)
        found = (self._open(pid, reason, time, calls_of) for pid in pids)
        incident = next(filter(None, found), None) or self._new(time)
        # Weak evidence may be the start of the next act, which it must not tie to the last.
        if reason.rank >= 1 or incident.rank < 1:
            for pid in pids if is_shared else pids[:1]:
                _remember(self._links, pid, (incident, calls_of(pid)))
        incident.latest, incident.rank = time, max(incident.rank, reason.rank)
        return incident

    def _finished(self, incident: _Incident) -> Alert:
        draft, incident.told_repeats = self.held.pop(incident), incident.repeats
        # A foreign program's every library is unfamiliar, so only the evidence lists those.
        ranked = sorted(draft.objects, key=lambda name: (draft.objects[name][0], -draft.objects[name][1]))
        names = [name for name in ranked if draft.objects[name] != (True, 1) or not is_code(name)] or ranked
        return replace(
            draft.alert(),
            reason=draft.reason,
            priority=KINDS[draft.reason.kind].priority if self._judges_files else "Critical",
            incident=incident.number,
            objects=tuple(names),
            repeats=incident.repeats,
            evidence=[_as_json(scope, list(own)) for scope, own in draft.evidence.items()],
        )

    def _foreign_incident(self, process: Process, time: float) -> _Incident | None:
        found = (self._foreign.get(_identity(member)) for member in (process, *ancestors(process)))
        return next((one for one in found if one and abs(time - one.began) <= _LONGEST_SECONDS), None)

    def _open(
        self, pid: str, reason: Reason, time: float, calls_of: Callable[[str], int]
    ) -> _Incident | None:
        incident, calls = self._links.get(pid, (None, 0))
        if not incident or abs(time - incident.latest) > QUIET_SECONDS:
            return None
        is_another_act = reason.rank >= 1 and (reason.kind == "run" or reason.kind not in incident.kinds)
        if calls_of(pid) - calls > (_ONE_ACT if is_another_act else QUIET_CALLS):
            return None
        return incident if abs(time - incident.began) <= _LONGEST_SECONDS else None


def _as_json(scope: Scope, names: list[str]) -> dict[str, Any]:
    who = dict(zip(("workload", "program", "user"), scope.workload, strict=True))
    return who | {"rule": scope.rule, "action": scope.action, "names": names}


def _identity(process: Process) -> tuple[str, ...]:
    return process.pid, process.program, process.parent.pid if process.parent else ""


def _instance(process: Process) -> str:
    """The PID of a service's main process, which changes when it is restarted."""
    return [member.pid for member in (process, *ancestors(process)) if member.program == process.program][-1]


def _remember(table: OrderedDict, key: object, value: object) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)
