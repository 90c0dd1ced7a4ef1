"""Joins the evidence of one intrusion, across a process and its children, into one incident."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic

from tracecrf.detection.reasons import Reason
from tracecrf.detection.spans import WeightedNgram
from tracecrf.programs.lineage import ancestors, is_launch, lineage_of
from tracecrf.traces import Process

QUIET_CALLS = 256
"""An episode is over once the level has stayed below the threshold for this many calls."""
QUIET_SECONDS = 2.0
"""Or once it has not risen for this long: a quiet process makes no calls that would bring it down."""
_ONE_ACT = 64
"""After so many calls, a new program or another kind of object is an incident of its own."""
_LONGEST_SECONDS = 60.0
"""Then it is raised anew, so that one that never ends cannot hide the next."""
_HOLD_SECONDS = 0.25
"""A parent's unusual calls come just before the program that it starts, which says more."""
_OBJECTS_NAMED = 10
_REMEMBERED = 1 << 14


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
    """The incident's first few unfamiliar ones."""
    at_end: bool = False
    """Whether only the final score of a process raised it."""


@dataclass(eq=False)
class _Incident:
    number: int
    began: float
    latest: float
    rank: float = -1.0
    kinds: set[str] = field(default_factory=set)
    names: dict[bool, list[str]] = field(default_factory=lambda: {True: [], False: []})

    @property
    def objects(self) -> tuple[str, ...]:
        """Those of foreign programs come last."""
        return tuple(dict.fromkeys(self.names[True] + self.names[False]))[:_OBJECTS_NAMED]

    def name(self, name: str, is_own: bool) -> None:
        if len(names := self.names[is_own]) < _OBJECTS_NAMED and name not in names:
            names.append(name)


class Incidents:
    """An incident raises one alert, for its best reason. Only another kind of object raises a further one."""

    def __init__(self) -> None:
        self._count = 0
        self._links: dict[str, tuple[_Incident, int]] = {}
        """By PID: its incident, and how many calls it had made at its last part in that."""
        self._foreign: dict[tuple[str, ...], _Incident] = {}
        """The programs that should never have been started. All that they and their children do belongs."""
        self.held: dict[_Incident, float] = {}
        """When each alert is due."""
        self._unwritten: dict[_Incident, Callable[[], Alert]] = {}
        self._alerts: dict[_Incident, Alert] = {}

    def alone(self, alert: Alert) -> Alert:
        self._count += 1
        return replace(alert, incident=self._count)

    def add(
        self, reason: Reason, time: float, calls_of: Callable[[str], int], alert: Callable[[], Alert]
    ) -> None:
        """`calls_of` gives how many calls a process had made by then."""
        process, starts = reason.process, reason.kind == "run"
        foreign = self._foreign_incident(process, time)
        # A child's first steps belong with its parent's, and one scan may be shared among workers.
        pids = [
            process.pid,
            *([process.parent.pid] if process.parent and (starts or reason.rank < 1) else []),
        ]
        incident = foreign or next(
            filter(None, (self._open(pid, reason, time, calls_of) for pid in pids)), None
        )
        if not incident:
            self._count += 1
            incident = _Incident(self._count, time, time)
        incident.latest = time
        # Weak evidence may be the start of the next act, which it must not tie to the last.
        if reason.rank >= 1 or incident.rank < 1:
            for pid in pids if reason.kind in ("run", "probing", "failures") else pids[:1]:
                _remember(self._links, pid, (incident, calls_of(pid)))
        if starts and not reason.failed and not is_launch(lineage_of(process)):
            _remember(self._foreign, _identity(reason.outcome), incident)

        is_news = reason.rank >= max(incident.rank, 1) and reason.kind not in incident.kinds and not foreign
        if incident.rank < 0 or (reason.rank > incident.rank if incident in self.held else is_news):
            self.held.setdefault(incident, monotonic() + _HOLD_SECONDS)
            self._unwritten[incident], incident.rank = alert, reason.rank
        if not foreign:
            incident.kinds.add(reason.kind)
        # A foreign program's every library is unfamiliar.
        if reason.rank > 1 or (reason.rank == 1 and not foreign):
            incident.name(reason.object.name, is_own=not foreign)

    def release(self, everything: bool) -> list[Alert]:
        """Call it after each batch of `add`, while the calls are still at hand."""
        self._alerts |= {incident: write() for incident, write in self._unwritten.items()}
        self._unwritten, now = {}, monotonic()
        ready = [incident for incident, due in self.held.items() if everything or due <= now]
        for incident in ready:
            del self.held[incident]
        return [replace(self._alerts.pop(one), incident=one.number, objects=one.objects) for one in ready]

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


def _identity(process: Process) -> tuple[str, ...]:
    return process.pid, process.program, process.parent.pid if process.parent else ""


def _remember(table: dict, key: object, value: object) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
