"""What `scan` says of whole traces."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.reasons import KINDS, Reason
from tracecrf.detection.spans import Span, SpanReason, find_spans, place
from tracecrf.rules.judge import Observation
from tracecrf.rules.workloads import ancestors
from tracecrf.traces import Process, Traces, batches, offsets_of

if TYPE_CHECKING:
    from tracecrf.models.base import Model

_REASONS_SHOWN = 10
_RULE_WEIGHT = 10.0
"""Times the rank of a rule's evidence, this is its weight beside the model's."""
_KIND_CONTEXT = 100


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
    kind: NotRequired[str]
    workload: NotRequired[str]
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
    if process.workload:
        found["workload"] = process.workload


@dataclass(frozen=True, eq=False)
class Verdicts:
    """The rules see all the traces together, since a workload's threads count together."""

    model: "Model"
    threshold: float
    tokenised: Callable[[Traces], Traces]
    traces: Traces
    by_model: NDArray[np.float64]
    scores: NDArray[np.float64]
    seen: Observation | None

    def details(self, chosen: NDArray[np.int64]) -> Iterator["Details"]:
        for part in batches(offsets_of(self.traces.lengths[chosen])):
            yield Details(self, chosen[part])

    @cached_property
    def rule_weights(self) -> NDArray[np.float64]:
        """Per call; 0 where no rule blames it."""
        weights = np.zeros(len(self.traces.calls))
        for evidence in self.seen.evidence if self.seen else ():
            weights[evidence.support] += KINDS[evidence.kind].rank
            weights[evidence.positions] += _RULE_WEIGHT * KINDS[evidence.kind].rank
        return weights

    def findings(self) -> list[Finding]:
        """One per trace, in their order."""
        traces = self.traces
        findings = list(map(finding, traces.names, traces.lengths.tolist(), self.scores.tolist()))
        if self.seen and traces.process_table is not None:
            for found, process in zip(findings, self.seen.calls.segments.latest(), strict=True):
                name_process(found, process)
        for details in self.details(np.flatnonzero((self.scores > 0) & (traces.lengths > 0))):
            for trace, spans in zip(details.chosen.tolist(), details.spans(), strict=True):
                findings[trace]["spans"] = spans
            for trace, kind in zip(
                details.chosen.tolist(), self.model.kinds(details.tokens) or (), strict=False
            ):
                findings[trace]["kind"] = kind
        return findings


@dataclass(frozen=True, eq=False)
class Details:
    """Of a batch of the traces. The arrays have an entry per call of theirs."""

    verdicts: Verdicts
    chosen: NDArray[np.int64]

    @cached_property
    def tokens(self) -> Traces:
        """What the model was shown."""
        seen = self.verdicts.seen
        return self.verdicts.tokenised((seen.shown if seen else self.verdicts.traces).take(self.chosen))

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Among the calls of all the traces."""
        shifts = self.verdicts.traces.offsets[self.chosen] - self.tokens.offsets[:-1]
        return np.arange(len(self.tokens.calls)) + np.repeat(shifts, self.tokens.lengths)

    @cached_property
    def model_evidence(self) -> NDArray[np.float64]:
        return self.verdicts.model.evidence(self.tokens)

    @cached_property
    def model_tags(self) -> NDArray[np.bool_]:
        is_flagged = np.repeat(self.verdicts.by_model[self.chosen] > 0, self.tokens.lengths)
        return self.verdicts.model.tags(self.tokens, self.verdicts.threshold) & is_flagged

    @cached_property
    def rule_weights(self) -> NDArray[np.float64]:
        return self.verdicts.rule_weights[self.positions]

    def evidence(self) -> NDArray[np.float64]:
        by_model = self.model_evidence
        return np.where(self.rule_weights > 0, by_model.clip(min=0) + self.rule_weights, by_model)

    def spans(self) -> list[list[Span]]:
        verdicts, tags = self.verdicts, self.model_tags | (self.rule_weights > 0)
        named = verdicts.tokenised(
            verdicts.traces.take(self.chosen)
        )  # With the calls that were excused, too.
        spans = list(find_spans(named, self.evidence(), tags, verdicts.model.vocabulary))
        has_kinds = verdicts.model.kinds(named.part(slice(0, 1))) is not None
        for number, own in enumerate(spans):
            for span in own:
                if verdicts.seen:
                    span["reasons"] = _reasons(
                        verdicts.seen, int(verdicts.traces.offsets[self.chosen[number]]), span
                    )
                if has_kinds:
                    around = span["first_call"] - _KIND_CONTEXT, span["last_call"] + 1 + _KIND_CONTEXT
                    [span["kind"]] = verdicts.model.kinds(stretch_of(self.tokens, number, *around)) or [""]
        return spans


def stretch_of(traces: Traces, trace: int, first: int, stop: int) -> Traces:
    """Some calls of one trace, as a trace of their own."""
    own = traces.part(slice(trace, trace + 1))
    return replace(own, offsets=np.array([first, stop]).clip(0, len(own.calls))).part(slice(0, 1))


def _reasons(seen: Observation, start: int, span: Span) -> list[SpanReason]:
    """The first of each kind and object in a span, best first."""
    found = []
    for evidence in seen.evidence:
        first, stop = evidence.positions.searchsorted(
            [start + span["first_call"], start + span["last_call"] + 1]
        )
        firsts: dict[str, int] = {}
        for at in range(first, stop):
            firsts.setdefault(evidence.names[at] if evidence.action else "", int(evidence.positions[at]))
            if len(firsts) == _REASONS_SHOWN:
                break
        found += [
            (Reason.at(seen.calls, position, evidence, name), position) for name, position in firsts.items()
        ]
    return [
        SpanReason(
            kind=reason.kind,
            text=reason.text,
            object=reason.object.name or None,
            call=position - start,
            line=place(seen.calls.traces, position)[0],
        )
        for reason, position in sorted(dict.fromkeys(found), key=lambda pair: (-pair[0].rank, pair[1]))[
            :_REASONS_SHOWN
        ]
    ]
