"""What `scan` says of a batch of whole traces."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.reasons import Reason
from tracecrf.detection.spans import Span, SpanReason, find_spans, place
from tracecrf.models.base import Model
from tracecrf.programs.lineage import ancestors
from tracecrf.programs.profile import Observation
from tracecrf.traces import Process, Traces

_REASONS_SHOWN = 10
_OBJECT_WEIGHT = 10.0
"""Times an object's score, this is its weight beside the model's evidence."""


class Parent(TypedDict):
    pid: str
    program: str


class Finding(TypedDict):
    """One line of `scan --json`."""

    trace: str
    calls: int
    score: float
    verdict: Literal["normal", "intrusion"]
    spans: list[Span]
    program: NotRequired[str]
    user: NotRequired[str]
    parents: NotRequired[list[Parent]]


def finding(trace: str, calls: int, score: float) -> Finding:
    return Finding(
        trace=trace, calls=calls, score=score, verdict="intrusion" if score > 0 else "normal", spans=[]
    )


def name_process(found: Finding, process: Process) -> None:
    found["program"], found["user"] = process.program, process.user
    found["parents"] = [Parent(pid=older.pid, program=older.program) for older in ancestors(process)]


@dataclass(frozen=True, eq=False)
class Judgement:
    model: Model
    threshold: float
    tokens: Traces
    """What the model was shown."""
    by_model: NDArray[np.float64]
    scores: NDArray[np.float64]
    seen: Observation | None = None

    @cached_property
    def model_evidence(self) -> NDArray[np.float64]:
        return self.model.evidence(self.tokens)

    @cached_property
    def model_tags(self) -> NDArray[np.bool_]:
        return self.model.tags(self.tokens, self.threshold) & np.repeat(
            self.by_model > 0, self.tokens.lengths
        )

    @cached_property
    def profile_tags(self) -> NDArray[np.bool_]:
        tags = np.zeros(len(self.tokens.calls), bool)
        if self.seen:
            tags = np.any([tags, *self.seen.tags().values()], axis=0)
            tags[self.seen.strange] = True
        return tags

    def evidence(self) -> NDArray[np.float64]:
        if not self.seen:
            return self.model_evidence
        added = sum(
            (gains.clip(min=0) for gains in self.seen.gains.values()), np.zeros(len(self.tokens.calls))
        )
        added[self.seen.strange] += _OBJECT_WEIGHT * self.seen.strange_scores
        return np.where(self.profile_tags, self.model_evidence.clip(min=0) + added, self.model_evidence)

    def spans(self, named: Traces) -> list[list[Span]]:
        """`named` are the traces with the calls that were excused, too."""
        tags = self.model_tags | self.profile_tags
        spans = list(find_spans(named, self.evidence(), tags, self.model.vocabulary))
        if self.seen and (suspects := list(self.seen.suspect_calls())):
            for start, own in zip(named.offsets.tolist(), spans, strict=False):
                for span in own:
                    span["reasons"] = _reasons(self.seen, suspects, start, span)
        return spans


def _reasons(
    seen: Observation, suspects: list[tuple[str, NDArray]], start: int, span: Span
) -> list[SpanReason]:
    """The first of each kind and object in a span, best first."""
    found = []
    for kind, positions in suspects:
        first, stop = np.searchsorted(positions, [start + span["first_call"], start + span["last_call"] + 1])
        inside = positions[first:stop]
        firsts = [0] if kind in seen.alarms else np.sort(np.unique(seen.events.objects[inside], True)[1])
        for position in inside[firsts[:_REASONS_SHOWN]].tolist() if len(inside) else ():
            found.append((Reason.at(kind, seen.events, position), position))
    found.sort(key=lambda pair: (-pair[0].rank, pair[1]))
    return [
        SpanReason(
            kind=reason.kind,
            text=reason.text,
            object=reason.object.name or None,
            call=position - start,
            line=place(seen.events.traces, position)[0],
        )
        for reason, position in found[:_REASONS_SHOWN]
    ]
