"""Who did what to what: the evidence against a process, in words."""

from dataclasses import dataclass
from functools import cached_property

from tracecrf.rules import judge
from tracecrf.rules.base import Evidence, Kind
from tracecrf.rules.calls import Calls
from tracecrf.traces import NO_OBJECT, Object, Process

SEQUENCE = "sequence"
"""The kind of the model's own evidence."""
KINDS = judge.KINDS | {SEQUENCE: Kind(0.0, "Warning", "made a suspicious sequence of calls")}


@dataclass(frozen=True)
class Reason:
    kind: str
    process: Process
    """As it was before the call."""
    call: str
    object: Object = NO_OBJECT
    failed: bool = False

    @classmethod
    def at(cls, calls: Calls, position: int, evidence: Evidence | None = None, name: str = "") -> "Reason":
        """With no evidence, it is the model's."""
        traces, kind = calls.traces, evidence.kind if evidence else SEQUENCE
        item = traces.object_table[calls.objects[position]]
        if evidence and evidence.action and kind != "rename":
            # The name may be a folder, a link's source, or the file that was really opened.
            item = Object(item.action, name)
        elif kind not in ("rename", "probing"):
            item = NO_OBJECT
        error = "" if traces.errors is None else traces.error_names[traces.errors[position]]
        call = traces.vocabulary[traces.calls[position]]
        kind = "read" if evidence and evidence.action == "link" else kind
        process = calls.segments.processes[calls.segments.at(position)]
        return cls(kind, process, call, item, error not in ("", "EINPROGRESS"))

    @property
    def rank(self) -> float:
        return KINDS[self.kind].rank

    @cached_property
    def outcome(self) -> Process:
        """The process after the call."""
        has_run = self.kind == "run" and not self.failed
        return self.process.running(self.object.name) if has_run else self.process

    @property
    def text(self) -> str:
        item = self.object
        if self.kind == "run" and self.process.is_launch:
            return f"{item.name} was started from outside, which it never is"
        kind = KINDS["failures" if self.kind == "probing" and not item.name else self.kind]
        name = f"{item.old_name} to {item.name}" if item.old_name else item.name
        phrase = ((self.failed and kind.failed_text) or kind.text).format(call=self.call, name=name)
        return f"{file_name(self.process.program) or 'the process'} {phrase}"


def file_name(path: str) -> str:
    return path.rpartition("/")[2]
