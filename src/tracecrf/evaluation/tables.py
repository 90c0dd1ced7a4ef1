"""The tables of a report, as plain text cells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean, stdev
from typing import Any, cast

from scipy.special import betaincinv

from tracecrf.evaluation.paper import paper_figures
from tracecrf.evaluation.sections import Row, Section, in_order

MISSING = "missing"
UNDEFINED = "n/a"
NONE_HELD_OUT = "none held out"
BASELINE = "everything is normal"
RATES = {"accuracy": "accuracy", "false_positive_rate": "false positives", "detection_rate": "detected"}
UNITS = {"per_distinct_sequence": "Per distinct sequence", "per_capture": "Per capture"}
"""The counts that metrics hold besides those per trace."""
RATE_HEADER = [*(f"{title} %" for title in RATES.values()), "false alarms", "misses"]
LEGEND = (
    "Figures are over the pooled held-out predictions. Brackets hold 95% confidence intervals, and several "
    "seeds give a mean ± standard deviation. AP is average precision. Paired tests resample whole groups."
)
_SCORES = {"f1": "F1", "average_precision": "average precision", "auroc": "AUROC"}
_KIND_HEADER = ["detected %", "misses", "AUROC"]
_LEAST_COLUMN = len("positives")

Counts = Sequence[Mapping[str, Any]]
"""One set of metrics per seed."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def narrowed_to(self, width: int) -> "Table":
        """Without its confidence intervals, totals and spaces, if the rows are wider than that."""
        needed = sum(max(*map(len, cells), _LEAST_COLUMN) + 2 for cells in zip(*self.rows, strict=True))
        if needed <= width:
            return self
        return replace(
            self,
            rows=[
                [name, *(re.sub(r" \[.*|/\d+$| (?=[+±])|(?<=[+±]) ", "", cell) for cell in rest)]
                for name, *rest in self.rows
            ],
        )


def fractions(counts: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The numerator and denominator of each of `RATES`."""
    hits, false_alarms, passes = (
        counts[key] for key in ("true_positives", "false_positives", "true_negatives")
    )
    return {
        "accuracy": (hits + passes, counts["traces"]),
        "false_positive_rate": (false_alarms, false_alarms + passes),
        "detection_rate": (hits, hits + counts["false_negatives"]),
    }


def confidence_interval(part: int, whole: int) -> tuple[float, float]:
    """Clopper and Pearson's, at 95%."""
    low = float(betaincinv(part, whole - part + 1, 0.025)) if part else 0.0
    high = float(betaincinv(part + 1, whole - part, 0.975)) if part < whole else 1.0
    return low, high


def all_normal(counts: Mapping[str, Any]) -> dict[str, int]:
    """The counts of a detector that never raises an alarm, on the same traces."""
    normals = counts["false_positives"] + counts["true_negatives"]
    return {
        "traces": counts["traces"],
        "true_positives": 0,
        "false_positives": 0,
        "true_negatives": normals,
        "false_negatives": counts["traces"] - normals,
    }


def mean_of(seeds: Counts, key: str) -> float | None:
    values = [counts.get(key) for counts in seeds]
    return None if None in values else fmean(cast(list[float], values))


def decimal(value: float | None, digits: int = 4) -> str:
    return UNDEFINED if value is None else f"{value:.{digits}f}"


def _spread(values: Sequence[Any], digits: int = 4) -> str:
    """One value, or the mean and the sample standard deviation."""
    if None in values:
        return UNDEFINED
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if values[1:] else "")


def _percent(seeds: Sequence[tuple[int, int]]) -> str:
    text = _spread([100 * part / whole if whole else None for part, whole in seeds], 2)
    if seeds[1:] or text == UNDEFINED:
        return text
    low, high = confidence_interval(*seeds[0])
    return f"{text} [{100 * low:.2f}, {100 * high:.2f}]"


def _count(seeds: Sequence[tuple[int, int]]) -> str:
    return _spread([part for part, _ in seeds], 1) if seeds[1:] else "{}/{}".format(*seeds[0])


def _rate_cells(seeds: Counts) -> list[str]:
    rates = {name: [fractions(counts)[name] for counts in seeds] for name in RATES}
    misses = [(whole - part, whole) for part, whole in rates["detection_rate"]]
    return [*map(_percent, rates.values()), _count(rates["false_positive_rate"]), _count(misses)]


def _score_cells(seeds: Counts) -> list[str]:
    return [_spread([counts.get(key) for counts in seeds]) for key in _SCORES]


def _lead(section: Section, row: Row | None = None, done: int | None = None) -> list[str]:
    """The first cells of a row, or with none their titles."""
    if row is None:
        return ["model", "n", *["seeds"] * section.has_seeds]
    done, planned = len(row.finished) if done is None else done, len(row.runs)
    seeds = str(done) if done == planned else f"{done} of {planned}"
    return [row.series, str(row.ngram), *[seeds] * section.has_seeds]


def overview(section: Section) -> Table:
    cells = {}
    for row in section.finished:
        means = (mean_of(row.metrics, key) for key in ("false_positives", "false_negatives"))
        cells[row.series, str(row.ngram)] = " + ".join(
            decimal(mean, int(section.has_seeds)) for mean in means
        )
    ngrams = list(dict.fromkeys(map(str, sorted((row.ngram for row in section.rows), key=in_order))))
    rows = [
        [series, *(cells.get((series, ngram), MISSING) for ngram in ngrams)]
        for series in dict.fromkeys(row.series for row in section.rows)
    ]
    return Table("False alarms + misses", ["model", *(f"n={ngram}" for ngram in ngrams)], rows)


def scores(section: Section, unit: str | None = None) -> Table:
    """Per trace, or per one of `UNITS`."""
    rows = []
    for row in section.rows:
        seeds = [metrics[unit] if unit else metrics for metrics in row.metrics]
        rows.append([*_lead(section, row), *(_score_cells(seeds) if seeds else [MISSING])])
    title = f"F1 and average precision {UNITS[unit].lower() if unit else 'per trace'}"
    return _padded(title, [*_lead(section), *_SCORES.values()], rows)


def details(section: Section, unit: str | None = None) -> Table:
    """Per trace, or per one of `UNITS`."""
    beside_paper = unit is None and section.beside_paper
    header = [*_lead(section), *RATE_HEADER, *["paper accuracy %", "paper false positives %"] * beside_paper]
    rows, baselines = [], dict[str, Mapping[str, Any]]()
    for row in section.rows:
        cells = [MISSING, *[""] * (len(RATE_HEADER) - 1)]
        if seeds := [metrics[unit] if unit else metrics for metrics in row.metrics]:
            cells = _rate_cells(seeds)
            baselines |= {
                str(run.config["seed"]): all_normal(each)
                for run, each in zip(row.finished, seeds, strict=True)
            }
        if beside_paper:
            cells += [decimal(figure, 2) for figure in paper_figures(row.runs[0]) or (None, None)]
        rows.append([*_lead(section, row), *cells])
    if baselines:
        rows.append([BASELINE, *[""] * (len(_lead(section)) - 1), *_rate_cells(list(baselines.values()))])
    return _padded(UNITS[unit] if unit else "Per trace", header, rows)


def by_kind(section: Section) -> list[Table]:
    """A seed that held out none of a kind does not count towards it."""
    kinds = sorted(
        {kind for row in section.rows for each in row.metrics for kind in each.get("per_kind") or ()}
    )
    rows = []
    for row, kind in product(section.finished, kinds):
        found = [(metrics.get("per_kind") or {}).get(kind) for metrics in row.metrics]
        seeds = [counts for counts in found if counts and counts["traces"]]
        rows.append([f"{row.series}: {kind}", *_lead(section, row, len(seeds))[1:], *_kind_cells(seeds)])
    return [_padded("Per kind of attack", [*_lead(section), *_KIND_HEADER], rows)] if rows else []


def _kind_cells(seeds: Counts) -> list[str]:
    if not seeds:
        return [NONE_HELD_OUT]
    misses = _count([(counts["false_negatives"], counts["traces"]) for counts in seeds])
    detected = _percent([(counts["true_positives"], counts["traces"]) for counts in seeds])
    return [detected, misses, _spread([counts["auroc"] for counts in seeds])]


def validation(section: Section) -> list[Table]:
    """Best first."""
    means = [
        ([run.objective for run in row.finished], row)
        for row in section.finished
        if row.finished[0].objective is not None
    ]
    rows = [
        [*_lead(section, row), row.finished[0].config["objective"], _spread(values)]
        for values, row in sorted(means, key=lambda pair: -fmean(cast(list[float], pair[0])))
    ]
    header = [*_lead(section), "objective", "value"]
    return [Table("Validation, within the training data", header, rows)] if rows else []


def _padded(title: str, header: list[str], rows: list[list[str]]) -> Table:
    return Table(title, header, [[*row, *[""] * (len(header) - len(row))] for row in rows])


def tables_of(section: Section) -> list[Table]:
    finished = [metrics for row in section.rows for metrics in row.metrics]
    units = [unit for unit in UNITS if finished and all(metrics[unit] for metrics in finished)]
    by_unit = [table(section, unit) for table in (scores, details) for unit in (None, *units)]
    return [*validation(section), overview(section), *by_unit, *by_kind(section)]


def summaries(metrics: Mapping[str, Any], title: str) -> list[Table]:
    """Of one run: a column for each unit, and then the kinds of attack. With one class, only its errors."""
    if not metrics["traces"]:
        return []
    columns = {"Per trace": metrics} | {UNITS[unit]: metrics[unit] for unit in UNITS if metrics[unit]}
    cells = [[*_rate_cells([counts]), *_score_cells([counts])] for counts in columns.values()]
    rows = [list(row) for row in zip([*RATE_HEADER, *_SCORES.values()], *cells, strict=True)]
    if not metrics["true_positives"] + metrics["false_negatives"]:
        rows = [row for row in rows if row[0] in ("false positives %", "false alarms")]
    elif not metrics["true_negatives"] + metrics["false_positives"]:
        rows = [row for row in rows if row[0] in ("detected %", "misses")]
    kinds = [
        [kind, *_kind_cells([counts] if counts["traces"] else [])]
        for kind, counts in (metrics["per_kind"] or {}).items()
    ]
    tables = [Table(title, ["", *(unit.lower() for unit in columns)], rows)]
    return [*tables, _padded("Per kind of attack", ["", *_KIND_HEADER], kinds)] if kinds else tables
