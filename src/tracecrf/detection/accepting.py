"""The `accept` command: adds exceptions for some alerts or captures, and for nothing else."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from tracecrf.detection.alert_files import is_alert_file, names_in
from tracecrf.detection.detector import Detector
from tracecrf.detection.learning import check_output, read_normal
from tracecrf.detection.no_model import NO_MODEL
from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.rules.arrivals import Arrivals
from tracecrf.rules.exceptions import RuleException, Scope
from tracecrf.rules.judge import Observation
from tracecrf.rules.keys import as_text
from tracecrf.rules.patterns import literal
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Actor, Workload
from tracecrf.terminal import tell, write_lines
from tracecrf.traces import Traces

_ROUNDS = 8
_WORDING = {
    "new_object": "{action} {pattern}",
    "new_call": "call {pattern}",
    "new_order": "make the window of calls {pattern}",
    "failures": "fail on {pattern}",
    "bulk": "{action} any number of files in {pattern}",
    "model": "make the window of calls {pattern} unseen by the model",
    "model_verdict": "make the very same calls again ({pattern}), which the model flagged as a whole",
}

Allowed = dict[Scope, set[str]]
"""The patterns of the exceptions to be added."""


def accept(
    detector_path: Path, paths: Sequence[str], output: Path | None, incidents: Sequence[int], **reading: Any
) -> None:
    """With no `output`, it only prints."""
    if output:
        check_output(output, [detector_path, *paths])
    detector, are_alerts = Detector.load(detector_path), list(map(is_alert_file, paths))
    if all(are_alerts):
        allowed: Allowed = defaultdict(set)
        for scope, name in names_in(paths, incidents, detector.checksum):
            if _is_unsettled(detector, scope, name):
                allowed[scope].add(literal(name))  # A name in an alert is data, and never a pattern.
        taught = _allowing(detector, allowed)
    elif any(are_alerts) or incidents:
        raise TracecrfError(f"{paths[are_alerts.index(False)]} holds no alerts of watch --json")
    else:
        taught, allowed = accepted(detector, read_normal(paths, arguments=detector.arguments, **reading))
    write_lines(map(printable, _describe(allowed)))
    if not allowed:
        tell("Nothing more becomes allowed.")
    if output:
        taught.save(output)
    tell(f"Wrote {output}." if output else "Nothing was written.")


def accepted(detector: Detector, traces: Traces) -> tuple[Detector, Allowed]:
    """A detector for which these traces are normal. The model's weights stay, and it is shown less."""
    allowed: Allowed = defaultdict(set)
    detector.require_fit(traces)
    if seen := detector.judge(traces).seen:
        _add_evidence(allowed, detector, seen)
    calls = {traces.vocabulary[call] for call in np.unique(traces.calls)} - detector.vocabulary.calls
    detector = replace(detector, accepted_calls=(*detector.accepted_calls, *sorted(calls)))
    if detector.rules_alone or detector.name == NO_MODEL:
        return _allowing(detector, allowed), allowed
    # Near misses too, since the next run will differ a little.
    strictest = replace(detector, threshold=min(detector.threshold, 0.0))
    for _ in range(_ROUNDS):
        if not _add_blamed_windows(allowed, _allowing(strictest, allowed), traces):
            break
    verdicts = _allowing(detector, allowed).judge(traces)
    assert verdicts.seen
    for key in as_text(verdicts.seen.calls.states["whole"][verdicts.by_model > 0]):
        allowed[Scope(Workload(), "model_verdict")].add(key)
    detector = _allowing(detector, allowed)
    detector.alert_margin = max(detector.alert_margin, detector.highest_on_the_way(traces))
    return detector, allowed


def _is_unsettled(detector: Detector, scope: Scope, name: str) -> bool:
    """Whether no exception allows or forbids it yet."""
    workload, rule, action = scope
    exceptions = (detector.profile or Profile()).baseline_for(Actor(workload)).exceptions(rule, action)
    if is_forbidden := exceptions.forbid(name):
        tell(f"warning: {workload} may still not {action} {name}, which the profile marks as never allowed")
    return not is_forbidden and not exceptions.excuse(name)


def _add_evidence(allowed: Allowed, detector: Detector, seen: Observation) -> None:
    """New objects become patterns as they do in training, so that the next such run passes too."""
    calls, traces = seen.calls, seen.calls.traces
    ranges = dict.fromkeys(range(len(traces.sources)), (0.0, float(calls.lines.max(initial=0))))
    objects: dict[Scope, Arrivals] = {}
    for evidence in seen.evidence:
        sources = traces.source_ids[calls.owners(evidence.positions)].tolist()
        for position, name, source in zip(evidence.positions.tolist(), evidence.names, sources, strict=True):
            scope = Scope(calls.workload_at(position), evidence.rule, evidence.action)
            if scope.rule != "new_object" or not scope.action:
                allowed[scope].update(map(literal, evidence.names_at(position, name)))
            elif _is_unsettled(detector, scope, name):
                arrivals = objects.setdefault(scope, Arrivals(scope.action, ranges))
                arrivals.add(name, source, float(calls.lines[position]))
    for scope, arrivals in objects.items():
        allowed[scope].update(arrivals.patterns(with_folders=True))


def _add_blamed_windows(allowed: Allowed, detector: Detector, traces: Traces) -> bool:
    """Says whether there were any."""
    verdicts, found = detector.judge(traces), False
    assert verdicts.seen
    calls, known = verdicts.seen.calls, detector.model.vocabulary.calls
    for details in verdicts.details(np.flatnonzero(verdicts.by_model > 0)):
        blamed = details.positions[details.model_tags & (details.model_evidence > 0)]
        for position, key in zip(blamed.tolist(), as_text(calls.keys_to_accept(blamed, known)), strict=True):
            allowed[Scope(calls.workload_at(position), "model")].add(key)
            found = True
    return found


def _allowing(detector: Detector, allowed: Allowed) -> Detector:
    now = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    added = [RuleException.of(scope, patterns=sorted(own), accepted=now) for scope, own in allowed.items()]
    return replace(detector, profile=(detector.profile or Profile()).with_exceptions(added))


def _describe(allowed: Allowed) -> Iterator[str]:
    for workload in sorted({workload for workload, *_ in allowed}):
        yield f"{workload} may now:"
        for (own, rule, action), patterns in allowed.items():
            for pattern in sorted(patterns) if own == workload else ():
                yield "  " + _WORDING[rule].format(action=action, pattern=pattern)
