"""The tables of a report, as plain text cells."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from scipy.special import betaincinv

from tracecrf.evaluation.paper import paper_figures
from tracecrf.evaluation.results import Run
from tracecrf.evaluation.sections import Section, describe_split, in_order

MISSING = "missing"
UNDEFINED = "n/a"
BASELINE = "everything is normal"
RATES = {"accuracy": "accuracy", "false_positive_rate": "false positives", "detection_rate": "detected"}
UNITS = {"per_distinct_sequence": "Per distinct sequence", "per_capture": "Per capture"}
"""The counts that metrics hold besides those per trace."""
RATE_HEADER = [*(f"{title} %" for title in RATES.values()), "false alarms", "misses"]
LEGEND = "Rates are over the pooled held-out predictions, with exact 95% confidence intervals in brackets."
_LEAST_COLUMN = len("positives")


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
                [name, *(re.sub(r" \[.*|/\d+$| ", "", cell) for cell in rest)] for name, *rest in self.rows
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


def rate_cells(counts: Mapping[str, Any]) -> list[str]:
    rates = fractions(counts)
    errors = [
        f"{counts['false_positives']}/{rates['false_positive_rate'][1]}",
        f"{counts['false_negatives']}/{rates['detection_rate'][1]}",
    ]
    return [*(_with_interval(*fraction) for fraction in rates.values()), *errors]


def decimal(value: float | None, digits: int = 4) -> str:
    return UNDEFINED if value is None else f"{value:.{digits}f}"


def _with_interval(part: int, whole: int) -> str:
    if not whole:
        return UNDEFINED
    low, high = confidence_interval(part, whole)
    return f"{100 * part / whole:.2f} [{100 * low:.2f}, {100 * high:.2f}]"


def overview(section: Section) -> Table:
    cells = {
        (row.series, str(row.ngram)): "{false_positives} + {false_negatives}".format(**row.run.metrics)
        for row in section.finished
    }
    ngrams = list(dict.fromkeys(map(str, sorted((row.ngram for row in section.rows), key=in_order))))
    rows = [
        [series, *(cells.get((series, ngram), MISSING) for ngram in ngrams)]
        for series in dict.fromkeys(row.series for row in section.rows)
    ]
    return Table("False alarms + misses", ["model", *(f"n={ngram}" for ngram in ngrams)], rows)


def details(section: Section, unit: str | None = None) -> Table:
    """Per trace, or per one of `UNITS`."""
    header = ["model", "n", *RATE_HEADER]
    beside_paper = unit is None and section.beside_paper
    header += [] if unit else ["AUROC"]
    header += ["paper accuracy %", "paper false positives %"] if beside_paper else []
    rows, baselines = [], set()
    for row in section.rows:
        cells = [MISSING]
        if metrics := row.run.metrics:
            counts = metrics[unit] if unit else metrics
            baselines.add(tuple(rate_cells(all_normal(counts))))
            cells = rate_cells(counts) + ([] if unit else [decimal(metrics["auroc"])])
        cells += [""] * (len(RATE_HEADER) + (unit is None) - len(cells))
        if beside_paper:
            cells += [decimal(figure, 2) for figure in paper_figures(row.run) or (None, None)]
        rows.append([row.series, str(row.ngram), *cells])
    # Seeds of a holdout split hold out different traces, so each may have its own baseline.
    rows += [[BASELINE, "", *cells, *[""] * (len(header) - 2 - len(cells))] for cells in sorted(baselines)]
    return Table(UNITS[unit] if unit else "Per trace", header, rows)


def tables_of(section: Section) -> list[Table]:
    finished = section.finished
    units = [unit for unit in UNITS if finished and all(row.run.metrics[unit] for row in finished)]
    return [overview(section), details(section), *(details(section, unit) for unit in units)]


def summary(run: Run) -> Table:
    """Of one run, with a column for each unit."""
    columns = {"Per trace": run.metrics} | {
        UNITS[unit]: run.metrics[unit] for unit in UNITS if run.metrics[unit]
    }
    cells = [
        [*rate_cells(counts), decimal(counts["f1"]), decimal(counts["auroc"])] for counts in columns.values()
    ]
    title = "{model}, n={ngram}, on held-out traces of {data}, ".format(**run.metrics)
    return Table(
        title + describe_split(run.config["split"]),
        ["", *(unit.lower() for unit in columns)],
        [list(row) for row in zip([*RATE_HEADER, "F1", "AUROC"], *cells, strict=True)],
    )
