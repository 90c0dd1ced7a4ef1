"""The plots of a report, as SVG and PDF."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tracecrf.escaping import printable
from tracecrf.evaluation.sections import Row, Section

_STYLE: dict = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "tracecrf",
    "text.parse_math": False,
}
_TRIALS_SHOWN = 5
_MARKERS = "osD^vPX"
_DASHES = ("-", "--", ":")


class Plot(NamedTuple):
    svg: bytes
    pdf: bytes


def plots_of(section: Section) -> dict[str, Plot]:
    """By title. A model has the same colour in each."""
    by_series: dict[str, list[Row]] = {}
    for row in section.trials[:_TRIALS_SHOWN] or section.finished:
        by_series.setdefault(row.series, []).append(row)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A browser draws the text with its own fonts.
        figures = {}
        if any(run.curve for row in section.finished for run in row.runs):
            figures["ROC and precision-recall"] = _curves(
                [max(rows, key=Row.score) for rows in by_series.values()]
            )
        if not section.trials and any(rows[1:] for rows in by_series.values()):
            figures["Errors against n"] = _errors_against_n(list(by_series.values()))
        return {
            title: Plot(_saved(figure, "svg", Date=None), _saved(figure, "pdf", CreationDate=None))
            for title, figure in figures.items()
        }


def _curves(rows: Sequence[Row]) -> Figure:
    """A line for each seed."""
    figure, roc, precision = _two_panels(len(rows))
    handles, normals = {}, 1
    for number, row in enumerate(rows):
        style: dict = {
            "color": f"C{number % 10}",
            "linestyle": _DASHES[number // 10 % 3],
            "linewidth": 1.2,
            "clip_on": False,
        }
        for curve in filter(None, (run.curve for run in row.runs)):
            false_alarms, hits = np.array(curve["false_positives"]), np.array(curve["true_positives"])
            detected, right = 100 * hits / hits[-1], 100 * hits[1:] / (hits + false_alarms)[1:]
            precision.step(detected, [right[0], *right], where="pre", **style)
            name, normals = printable(f"{row.series}, n={row.ngram}"), false_alarms[-1]
            [handles[name]] = roc.plot(100 * false_alarms / normals, detected, **style)
    # Logarithmic, but with room for 0, since a detector is used at few false alarms.
    least_power = min(1, math.floor(math.log10(200 / normals)))
    unit, ticks = 10.0**least_power / 2, [0, *(10.0**power for power in range(least_power, 3))]
    roc.set_xscale("function", functions=(lambda x: np.arcsinh(x / unit), lambda x: np.sinh(x) * unit))
    roc.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    roc.set(xlabel="false positives, % of traces", ylabel="detected %", xlim=(-unit / 8, 100), ylim=(0, 102))
    precision.set(xlabel="detected %", ylabel="precision %", xlim=(0, 102), ylim=(0, 102))
    figure.legend(handles.values(), handles, loc="lower center", ncols=3)
    return figure


def _errors_against_n(series: Sequence[Sequence[Row]]) -> Figure:
    """The mean over the seeds, with their range."""
    figure, *panels = _two_panels(len(series))
    for axes, key, title in zip(
        panels, ("false_positives", "false_negatives"), ("false alarms", "misses"), strict=True
    ):
        for number, rows in enumerate(series):
            ngrams, seeds = [row.ngram for row in rows], [[each[key] for each in row.metrics] for row in rows]
            style: dict = {
                "color": f"C{number % 10}",
                "marker": _MARKERS[number % len(_MARKERS)],
                "fillstyle": "none",
            }
            axes.plot(ngrams, list(map(np.mean, seeds)), clip_on=False, **style)
            axes.vlines(ngrams, list(map(min, seeds)), list(map(max, seeds)), color=style["color"], alpha=0.6)
        least, most = (max(1, round(errors)) for errors in axes.dataLim.intervaly)
        if most > 20 * least:
            axes.set_yscale("function", functions=(np.arcsinh, np.sinh))
            axes.set_yticks([0] + [step * 10**power for power in range(len(str(most))) for step in (1, 3)])
        else:
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="n", title=title, ylim=(0, 1.2 * most))
    figure.legend(
        panels[0].lines, [printable(rows[0].series) for rows in series], loc="lower center", ncols=3
    )
    return figure


def _two_panels(legend_entries: int) -> tuple[Figure, Axes, Axes]:
    """Placed by arithmetic, since matplotlib's own layout draws every figure twice."""
    below = 0.65 + 0.2 * math.ceil(legend_entries / 3)
    figure = Figure(figsize=(11, height := 3.3 + below))
    margins = {"left": 0.06, "right": 0.98, "top": 1 - 0.35 / height, "bottom": below / height}
    left, right = figure.subplots(1, 2, gridspec_kw=margins)
    return figure, left, right


def _saved(figure: Figure, format: str, **metadata: None) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=format, metadata=metadata)
    return picture.getvalue()
