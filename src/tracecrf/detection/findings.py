"""What `scan` says of whole traces."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.compatibility import MOSTLY_UNKNOWN, is_mostly_unknown, unknown_calls
from tracecrf.detection.reasons import KINDS, Reason
from tracecrf.detection.spans import Span, SpanReason, find_spans, place
from tracecrf.rules.judge import Observation
from tracecrf.rules.workloads import ancestors
from tracecrf.traces import Traces, batches, offsets_of

if TYPE_CHECKING:
    from tracecrf.detection.detector import Detector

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
    verdict: Literal["normal", "intrusion", "not judged"]
    spans: list[Span]
    not_judged: NotRequired[str]
    """Why some of its calls could not be judged."""
    kind: NotRequired[str]
    workload: NotRequired[str]
    program: NotRequired[str]
    user: NotRequired[str]
    parents: NotRequired[list[Parent]]


def finding(trace: str, calls: int, score: float) -> Finding:
    verdict: Literal["normal", "intrusion"] = "intrusion" if score > 0 else "normal"
    return Finding(trace=trace, calls=calls, score=score, verdict=verdict, spans=[])


@dataclass(frozen=True, eq=False)
class Verdicts:
    """The rules see all the traces together, since a workload's threads count together."""

    detector: "Detector"
    traces: Traces
    by_model: NDArray[np.float64]
    scores: NDArray[np.float64]
    seen: Observation | None
    """None if the detector has no profile."""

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
                found["program"], found["user"] = process.program, process.user
                found["parents"] = [Parent(pid=one.pid, program=one.program) for one in ancestors(process)]
                if process.workload:
                    found["workload"] = process.workload
        for details in self.details(np.flatnonzero((self.scores > 0) & (traces.lengths > 0))):
            own = [findings[trace] for trace in details.chosen.tolist()]
            for found, spans in zip(own, details.spans(), strict=True):
                found["spans"] = spans
            details.name_kinds(own)
        unknown = (self.scores <= 0) & is_mostly_unknown(unknown_calls(self.detector, traces), traces.lengths)
        unjudged = dict.fromkeys(np.flatnonzero(unknown).tolist(), MOSTLY_UNKNOWN)
        for trace, why in ((self.seen.unjudged if self.seen else {}) | unjudged).items():
            findings[trace]["not_judged"] = why
            if self.scores[trace] <= 0:  # An intrusion is one whatever else the process did.
                findings[trace]["verdict"] = "not judged"
        return findings


@dataclass(frozen=True, eq=False)
class Details:
    """Of a batch of the traces. The arrays have an entry per call of theirs."""

    verdicts: Verdicts
    chosen: NDArray[np.int64]

    @cached_property
    def tokens(self) -> Traces:
        """What the model was shown."""
        shown = self.verdicts.seen.for_model if self.verdicts.seen else self.verdicts.traces
        return self.verdicts.detector.tokenised(shown.take(self.chosen))

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Among the calls of all the traces."""
        shifts = self.verdicts.traces.offsets[self.chosen] - self.tokens.offsets[:-1]
        return np.arange(len(self.tokens.calls)) + np.repeat(shifts, self.tokens.lengths)

    @cached_property
    def model_evidence(self) -> NDArray[np.float64]:
        return self.verdicts.detector.scorer.evidence(self.tokens)

    @cached_property
    def model_tags(self) -> NDArray[np.bool_]:
        detector = self.verdicts.detector
        is_flagged = np.repeat(self.verdicts.by_model[self.chosen] > 0, self.tokens.lengths)
        return detector.scorer.tags(self.tokens, detector.threshold) & is_flagged

    @cached_property
    def rule_weights(self) -> NDArray[np.float64]:
        return self.verdicts.rule_weights[self.positions]

    def evidence(self) -> NDArray[np.float64]:
        by_model = self.model_evidence
        return np.where(self.rule_weights > 0, by_model.clip(min=0) + self.rule_weights, by_model)

    def spans(self) -> Iterator[list[Span]]:
        """For each trace."""
        detector, seen = self.verdicts.detector, self.verdicts.seen
        weights, tags = self.evidence(), self.model_tags | (self.rule_weights > 0)
        named = detector.tokenised(self.verdicts.traces.take(self.chosen))  # With the accepted calls, too.
        for at, (start, stop) in enumerate(pairwise(named.offsets.tolist())):
            own = slice(start, stop)
            spans = find_spans(named.part(slice(at, at + 1)), weights[own], tags[own], detector.vocabulary)
            if seen:
                for span in spans:
                    span["reasons"] = _reasons(seen, int(self.positions[start]), span)
            yield spans

    def name_kinds(self, findings: list[Finding]) -> None:
        """Of each trace, and of each of its spans with some calls around it, if the model knows any kinds."""
        model, tokens = self.verdicts.detector.scorer, self.tokens
        if not (kinds := model.kinds(tokens)):
            return
        spans = [span for found in findings for span in found["spans"]]
        owners = np.repeat(np.arange(len(findings)), [len(found["spans"]) for found in findings])
        firsts, lasts = np.array([(span["first_call"], span["last_call"]) for span in spans]).T
        around = tokens.stretches(owners, firsts - _KIND_CONTEXT, lasts + 1 + _KIND_CONTEXT)
        for found, kind in zip(findings, kinds, strict=True):
            found["kind"] = kind
        for span, kind in zip(spans, model.kinds(around) or (), strict=True):
            span["kind"] = kind


def _reasons(seen: Observation, start: int, span: Span) -> list[SpanReason]:
    """The first of each kind and object in a span, best first."""
    found, bounds = [], [start + span["first_call"], start + span["last_call"] + 1]
    for evidence in seen.evidence:
        firsts: dict[str, int] = {}
        for at in range(*evidence.positions.searchsorted(bounds)):
            firsts.setdefault(evidence.names[at] if evidence.action else "", int(evidence.positions[at]))
            if len(firsts) == _REASONS_SHOWN:
                break
        found += [(Reason.at(seen.calls, at, evidence, name), at) for name, at in firsts.items()]
    best = sorted(dict.fromkeys(found), key=lambda pair: (-pair[0].rank, pair[1]))[:_REASONS_SHOWN]
    return [
        SpanReason(
            kind=reason.kind,
            text=reason.text,
            object=reason.object.name or None,
            call=position - start,
            line=place(seen.calls.traces, position)[0],
        )
        for reason, position in best
    ]
