"""The `scan` command."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tracecrf.atomic import require_no_input, require_ours, write_atomically
from tracecrf.detection.compatibility import blind_reason, is_blind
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


def scan(
    detector_path: Path,
    paths: Sequence[str],
    *,
    architecture: str | None,
    format: str | None,
    columns: str | None,
    as_json: bool,
    html: Path | None,
) -> int:
    """Returns the exit status."""
    if html:
        require_no_input(html, [detector_path, *paths])
        require_ours(html, _PAGE_SIGNATURE)
    detector, outcome = Detector.load(detector_path), Outcome()
    traces = read_traces(
        *paths,
        architecture=architecture,
        format=format,
        columns=columns,
        arguments=detector.arguments,
        on_error=lambda error: outcome.fail(str(error)),
    )
    outcome.note_skipped(traces.skipped)
    if reasons := detector.incompatibilities(traces):
        for reason in reasons.values():
            outcome.fail(reason)
        traces = traces.take(~np.isin(traces.source_ids, list(reasons)))
    verdicts = detector.judge(traces)
    findings, scores = verdicts.findings(), verdicts.scores
    blind = (scores <= 0) & is_blind(*detector.unknown_calls(traces), traces.lengths)
    for trace in np.flatnonzero(blind).tolist():
        outcome.fail(blind_reason(findings[trace]["trace"]))
    unjudged = verdicts.seen.unjudged if verdicts.seen else {}
    for trace, why in list(unjudged.items())[:_UNJUDGED_SHOWN]:
        outcome.doubt(f"cannot judge all of {traces.names[trace]}: {why}")
    # An intrusion is one whatever else the process did.
    blind[list(unjudged)] = scores[list(unjudged)] <= 0
    outcome.count(scores[~blind])
    order = [trace for trace in np.argsort(-scores, kind="stable").tolist() if not blind[trace]]
    findings = [findings[trace] for trace in order]

    if as_json:
        write_lines(map(json.dumps, findings))
    elif findings and not html:
        write_lines(_table(findings, outcome.flagged))
    if html:
        from tracecrf.detection.page import render_page

        page = render_page(detector, verdicts, np.array(order[: outcome.flagged], int), findings, outcome)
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
