"""A scan as one self-contained HTML page."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tracecrf.detection.detector import Detector, Finding
from tracecrf.detection.outcome import Outcome
from tracecrf.detection.wording import describe_span
from tracecrf.escaping import printable
from tracecrf.traces import Traces

_BARS = 160
_HEIGHT = 40
_OPEN_ROWS = 5


def render_page(detector: Detector, flagged: Traces, findings: list[Finding], outcome: Outcome) -> str:
    """`findings` come worst first, so the first of them are those of `flagged`."""
    environment = Environment(
        loader=PackageLoader("tracecrf.detection", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html.jinja").render(
        detector=detector,
        outcome=outcome,
        flagged=zip(findings, _timelines(detector, flagged), strict=False),
        normal=findings[len(flagged) :],
        describe_span=describe_span,
        width=_BARS,
        height=_HEIGHT,
        open_rows=_OPEN_ROWS,
    )


def _timelines(detector: Detector, traces: Traces) -> Iterator[str]:
    """Per trace, an SVG path of the strongest evidence in each stretch of calls."""
    for batch in detector.in_batches(traces):
        evidence = detector.model.evidence(batch).clip(min=0)
        for start, stop in pairwise(batch.offsets.tolist()):
            bars = np.maximum.reduceat(evidence[start:stop], np.arange(_BARS) * (stop - start) // _BARS)
            tops = np.rint((_HEIGHT - 1) - (_HEIGHT - 4) * bars / (bars.max() or 1)).astype(int)
            ends = np.append(np.flatnonzero(np.diff(tops)), _BARS - 1)
            steps = "".join(
                f"V{top}H{end + 1}" for top, end in zip(tops[ends].tolist(), ends.tolist(), strict=True)
            )
            yield f"M0 {_HEIGHT}{steps}V{_HEIGHT}Z"
