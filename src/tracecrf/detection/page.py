"""A scan as one self-contained HTML page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tracecrf.detection.findings import Finding, Verdicts
from tracecrf.detection.outcome import Outcome
from tracecrf.detection.wording import describe_evidence, describe_span, strongest_span
from tracecrf.escaping import printable
from tracecrf.rules.calls import recording_of
from tracecrf.traces import Traces

_BARS = 160
_HEIGHT = 40
_OPEN_ROWS = 5


@dataclass
class _Node:
    name: str
    program: str = ""
    rank: int = 0
    """Its place among the flagged traces, from 1; 0 for a capture, or an ancestor that is not flagged."""
    evidence: str = ""
    children: dict[str, "_Node"] = field(default_factory=dict)


def render_page(verdicts: Verdicts, chosen: np.ndarray, findings: list[Finding], outcome: Outcome) -> str:
    """`findings` come worst first, so the first of them are those of the `chosen` traces."""
    flagged = verdicts.traces.take(chosen)
    environment = Environment(
        loader=PackageLoader("tracecrf.detection", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html.jinja").render(
        detector=verdicts.detector,
        outcome=outcome,
        flagged=zip(findings, _timelines(verdicts, chosen), strict=False),
        normal=findings[len(flagged) :],
        trees=_trees(flagged, findings),
        describe_span=describe_span,
        width=_BARS,
        height=_HEIGHT,
        open_rows=_OPEN_ROWS,
    )


def _trees(flagged: Traces, findings: list[Finding]) -> list[_Node]:
    """For each capture, its flagged processes under their ancestors."""
    captures: dict[str, _Node] = {}
    for trace, process in enumerate(flagged.process_table or ()):
        found, source = findings[trace], flagged.sources[flagged.source_ids[trace]]
        capture = recording_of(source)
        node = captures.setdefault(capture, _Node(capture))
        for parent in reversed(found.get("parents", [])):
            node = node.children.setdefault(parent["pid"], _Node(parent["pid"], parent["program"]))
        node = node.children.setdefault(process.pid, _Node(process.pid))
        if not node.rank:
            node.program, node.rank = found.get("program", ""), trace + 1
            node.evidence = describe_evidence(strongest_span(found)) if found["spans"] else ""
    return list(captures.values())


def _timelines(verdicts: Verdicts, chosen: np.ndarray) -> Iterator[str]:
    """Per trace, an SVG path of the strongest evidence in each stretch of calls."""
    for judged in verdicts.details(chosen):
        evidence = judged.evidence().clip(min=0)
        for start, stop in pairwise(judged.tokens.offsets.tolist()):
            bars = np.maximum.reduceat(evidence[start:stop], np.arange(_BARS) * (stop - start) // _BARS)
            tops = np.rint((_HEIGHT - 1) - (_HEIGHT - 4) * bars / (bars.max() or 1)).astype(int)
            ends = np.append(np.flatnonzero(np.diff(tops)), _BARS - 1)
            steps = "".join(
                f"V{top}H{end + 1}" for top, end in zip(tops[ends].tolist(), ends.tolist(), strict=True)
            )
            yield f"M0 {_HEIGHT}{steps}V{_HEIGHT}Z"
