"""The plots of a report, as SVG and PDF."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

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
_WIDTH_INCHES = 11
_PANELS_PER_ROW = 3
_MARKERS = "osD^vPX"
_DASHES = ("-", "--", ":")


class Plot(NamedTuple):
    svg: bytes
    pdf: bytes


def plots_of(section: Section) -> dict[str, Plot]:
    """By title."""
    rows = section.finished
    with_curves = [row for row in rows if any(run.curve for run in row.runs)]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A browser draws the text with its own fonts.
        figures = {"Errors against n": _errors_against_n(section)} if rows else {}
        if with_curves:
            figures["ROC"] = _curves(with_curves, _draw_roc, "false positives %", "detected %")
            figures["Precision and recall"] = _curves(
                with_curves, _draw_precision, "detected %", "precision %"
            )
        return {
            title: Plot(_saved(figure, "svg", Date=None), _saved(figure, "pdf", CreationDate=None))
            for title, figure in figures.items()
        }


def _errors_against_n(section: Section) -> Figure:
    ngrams = sorted({row.ngram for row in section.finished})
    metrics = {(row.series, row.ngram): row.metrics for row in section.finished}
    all_series = list(dict.fromkeys(row.series for row in section.finished))
    figure, panels = _panels(2, columns=2, legend_lines=math.ceil(len(all_series) / _PANELS_PER_ROW))
    for axes, key, title in zip(
        panels, ("false_positives", "false_negatives"), ("false alarms", "misses"), strict=True
    ):
        for number, series in enumerate(all_series):
            seeds = [[each[key] for each in metrics.get((series, n), [{key: np.nan}])] for n in ngrams]
            counts = np.array([np.mean(values) for values in seeds])
            marker = _MARKERS[number % len(_MARKERS)]
            # Side by side, where their spreads or their lone markers would hide each other.
            shift = 0.3 * ((number + 0.5) / len(all_series) - 0.5) * (section.has_seeds or len(ngrams) == 1)
            places = np.add(ngrams, shift)
            [line] = axes.plot(places, counts, marker=marker, fillstyle="none", clip_on=False)
            if section.has_seeds:
                spread = np.array([np.std(values, ddof=min(len(values) - 1, 1)) for values in seeds])
                axes.vlines(places, counts - spread, counts + spread, color=line.get_color(), alpha=0.6)
        errors = [each[key] for seeds in metrics.values() for each in seeds]
        most = max(1, *errors)
        if most > 20 * max(min(errors), 1):
            ticks = [0] + [step * 10**power for power in range(len(str(most))) for step in (1, 3)]
            axes.set_yscale("function", functions=(np.arcsinh, np.sinh))
            axes.set_yticks(ticks)
        else:
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="n", title=title, xticks=ngrams, ylim=(0, 1.2 * most))
    figure.legend(panels[0].lines, map(printable, all_series), loc="lower center", ncols=_PANELS_PER_ROW)
    return figure


def _curves(
    rows: Sequence[Row], draw: Callable[[Axes, NDArray, NDArray, dict], None], xlabel: str, ylabel: str
) -> Figure:
    """A panel per model and a colour per n; or, with one n, one panel and a colour per model."""
    ngrams = sorted({row.ngram for row in rows})
    panel_rows, styles = defaultdict(list), dict[str, dict]()
    for row in sorted(rows, key=lambda row: row.ngram):
        if len(ngrams) > 1:
            title, name = row.series, f"n={row.ngram}"
            shade = 0.9 * ngrams.index(row.ngram) / (len(ngrams) - 1)
            styles[name] = {"color": matplotlib.colormaps["viridis"](shade)}
        else:
            title, name = f"n={row.ngram}", printable(row.series)
            styles[name] = {"color": f"C{len(styles) % 10}", "linestyle": _DASHES[len(styles) // 10 % 3]}
        panel_rows[title].append((row, styles[name]))
    per_line = 10 if len(ngrams) > 1 else _PANELS_PER_ROW
    figure, panels = _panels(
        len(panel_rows), min(len(panel_rows), _PANELS_PER_ROW), math.ceil(len(styles) / per_line)
    )
    for axes, (title, members) in zip(panels, sorted(panel_rows.items()), strict=True):
        for row, style in members:
            for curve in filter(None, (run.curve for run in row.runs)):
                false_alarms, hits = np.array(curve["false_positives"]), np.array(curve["true_positives"])
                draw(axes, false_alarms, hits, style | {"linewidth": 1.2, "clip_on": False})
        axes.set(title=printable(title), xlabel=xlabel, ylabel=ylabel, ylim=(0, 102))
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, list(styles), loc="lower center", ncols=per_line)
    return figure


def _draw_roc(axes: Axes, false_alarms: NDArray, hits: NDArray, style: dict) -> None:
    if not axes.lines:  # Logarithmic, but with room for 0, since a detector is used at few false alarms.
        least_power = min(1, math.floor(math.log10(200 / false_alarms[-1])))
        unit = 10.0**least_power / 2
        axes.set_xscale("function", functions=(lambda x: np.arcsinh(x / unit), lambda x: np.sinh(x) * unit))
        ticks = [0, *(10.0**power for power in range(least_power, 3))]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xlim(-unit / 8, 100)
    axes.plot(100 * false_alarms / false_alarms[-1], 100 * hits / hits[-1], **style)


def _draw_precision(axes: Axes, false_alarms: NDArray, hits: NDArray, style: dict) -> None:
    precision = 100 * hits[1:] / (hits + false_alarms)[1:]
    axes.step(100 * hits / hits[-1], [precision[0], *precision], where="pre", **style)
    axes.set_xlim(0, 102)


def _panels(count: int, columns: int, legend_lines: int) -> tuple[Figure, list[Axes]]:
    """Placed by arithmetic, since matplotlib's own layout draws every figure twice."""
    rows = math.ceil(count / columns)
    below = 0.65 + 0.2 * legend_lines
    height = 3.2 * rows - 0.45 + below
    figure = Figure(figsize=(_WIDTH_INCHES, height))
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.06,
        right=0.98,
        top=1 - 0.35 / height,
        bottom=below / height,
        wspace=0.22,
        hspace=0.35,
    )
    return figure, [figure.add_subplot(grid[panel]) for panel in range(count)]


def _saved(figure: Figure, format: str, **metadata: None) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=format, metadata=metadata)
    return picture.getvalue()
