"""Who did what to what: the evidence against a process, in words."""

from dataclasses import dataclass, replace
from functools import cached_property

from tracecrf.programs.events import Events
from tracecrf.programs.lineage import ancestors, is_launch, lineage_of
from tracecrf.programs.profile import SCORES
from tracecrf.traces import ACTIONS, NO_OBJECT, Object, Process

SEQUENCE = "sequence"
"""The kind of the model's own evidence. The others are the profile's actions and counts."""

_VERBS = {
    "read": ("read", "read"),
    "write": ("wrote", "write"),
    "remove": ("removed", "remove"),
    "rename": ("renamed", "rename"),
    "change": ("changed", "change"),
    "run": ("started", "start"),
    "connect": ("connected to", "connect to"),
    "bind": ("bound", "bind"),
}
_PHRASES = {
    SEQUENCE: "made a suspicious sequence of calls",
    "order": "made calls in an order that it never does",
    "call": "called {call}, which it never does",
    "probing": "failed on one object after another, such as {name}",
    "failures": "had a burst of failed calls, such as {call}",
}


@dataclass(frozen=True)
class Reason:
    kind: str
    process: Process
    """As it was before the call."""
    call: str
    object: Object = NO_OBJECT
    failed: bool = False

    @classmethod
    def at(cls, kind: str, events: Events, position: int) -> "Reason":
        traces = events.traces
        item = traces.object_table[events.objects[position]] if kind in (*ACTIONS, "probing") else NO_OBJECT
        error = "" if traces.errors is None else traces.error_names[traces.errors[position]]
        call = traces.vocabulary[traces.calls[position]]
        return cls(kind, events.stints.process_at(position), call, item, error not in ("", "EINPROGRESS"))

    @property
    def rank(self) -> float:
        return rank_of(self.kind)

    @property
    def priority(self) -> str:
        """Falco's, for a detector that knows each program's objects."""
        if self.rank >= SCORES["run"]:
            return "Critical"
        return "Error" if self.rank >= SCORES["write"] or self.kind == SEQUENCE else "Warning"

    @cached_property
    def outcome(self) -> Process:
        """The process after the call."""
        started = self.kind == "run" and not self.failed
        return replace(self.process, program=self.object.name) if started else self.process

    @property
    def parents(self) -> list[Process]:
        return list(ancestors(self.process))

    @property
    def text(self) -> str:
        who, item = file_name(self.process.program) or "the process", self.object
        if self.kind not in _VERBS:
            kind = "failures" if self.kind == "probing" and not item.name else self.kind
            return f"{who} {_PHRASES[kind].format(call=self.call, name=item.name)}"
        if self.kind == "run" and is_launch(lineage_of(self.process)):
            return f"{item.name} was started, which is no program that the detector knows"
        did, do = _VERBS[self.kind]
        what = f"{item.old_name} to {item.name}" if item.old_name else item.name
        return f"{who} {f'tried to {do}' if self.failed else did} {what}, which it never does"


def rank_of(kind: str) -> float:
    """Of two reasons, the higher says more."""
    return SCORES.get(kind, {"probing": 0.8, "failures": 0.8, "call": 0.6}.get(kind, 0.0))


def file_name(path: str) -> str:
    return path.rpartition("/")[2]
