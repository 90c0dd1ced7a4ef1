"""The `scan` command."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracecrf.atomic import require_no_input, require_ours, write_atomically
from tracecrf.detection.compatibility import MOSTLY_UNKNOWN, blind_reason
from tracecrf.detection.detector import Detector
from tracecrf.detection.findings import Finding
from tracecrf.detection.outcome import Outcome
from tracecrf.detection.reasons import file_name
from tracecrf.detection.wording import describe_evidence, describe_span, strongest_span
from tracecrf.escaping import printable
from tracecrf.readers.reading import read_traces
from tracecrf.terminal import write_lines

_NORMAL_ROWS = 10
_UNJUDGED_SHOWN = 20
_PAGE_SIGNATURE = rb"<!doctype html>\n.*<title>tracecrf scan: "


def scan(detector_path: Path, paths: Sequence[str], as_json: bool, html: Path | None, **reading: Any) -> int:
    """Returns the exit status."""
    if html:
        require_no_input(html, [detector_path, *paths])
        require_ours(html, _PAGE_SIGNATURE)
    detector, outcome = Detector.load(detector_path, only_to_judge=True), Outcome()
    traces = read_traces(
        *paths, arguments=detector.arguments, on_error=lambda error: outcome.fail(str(error)), **reading
    )
    outcome.note_skipped(traces.skipped)
    if reasons := detector.incompatibilities(traces):
        for reason in reasons.values():
            outcome.fail(reason)
        traces = traces.take(~np.isin(traces.source_ids, list(reasons)))
    verdicts = detector.judge(traces)
    findings, scores = verdicts.findings(), verdicts.scores
    for found in findings:
        if (why := found.get("not_judged")) == MOSTLY_UNKNOWN:
            outcome.fail(blind_reason(found["trace"]))
        elif why and outcome.doubts < _UNJUDGED_SHOWN:
            outcome.doubt(f"cannot judge all of {found['trace']}: {why}")
    worst_first = np.argsort(-scores, kind="stable").tolist()
    order = [trace for trace in worst_first if findings[trace]["verdict"] != "not judged"]
    outcome.count(scores[order])
    findings = [findings[trace] for trace in order]

    if as_json:
        write_lines(map(json.dumps, findings))
    elif findings and not html:
        write_lines(_table(findings, outcome.flagged))
    if html:
        from tracecrf.detection.page import render_page

        page = render_page(verdicts, np.array(order[: outcome.flagged], int), findings, outcome)
        write_atomically(html, page, private=detector.arguments)
    return outcome.finish()


def _table(findings: list[Finding], flagged: int) -> list[str]:
    lines = [f"{'VERDICT':<10}{'SCORE':>10}{'CALLS':>12}  TRACE"]
    for finding in findings[: flagged + _NORMAL_ROWS]:
        numbers = f"{finding['score']:>10.2f}{finding['calls']:>12,}"
        lines.append(f"{finding['verdict']:<10}{numbers}  {printable(finding['trace'])}")
        if program := finding.get("program"):
            lines[-1] += f" ({printable(file_name(program))})"
        if finding["spans"]:
            span, others = strongest_span(finding), len(finding["spans"]) - 1
            where = describe_span(span) + (f" (and {others} more)" if others else "")
            lines.append(f"{'':<34}{where}: {printable(describe_evidence(span))}")
    if (left_out := len(findings) - flagged - _NORMAL_ROWS) > 0:
        lines.append(f"... and {left_out:,} more normal traces; --json lists them all.")
    return lines
