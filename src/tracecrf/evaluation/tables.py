"""The tables of a report, as plain text cells."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean, stdev
from typing import Any

from tracecrf.evaluation.formats import Table
from tracecrf.evaluation.metrics import all_normal, confidence_interval, fractions
from tracecrf.evaluation.paper import paper_figures
from tracecrf.evaluation.sections import Row, Section, in_order

MISSING = "missing"
UNDEFINED = "n/a"
NONE_HELD_OUT = "none held out"
BASELINE = "everything is normal"
RATES = {"detection_rate": "detected", "false_positive_rate": "false positives", "accuracy": "accuracy"}
UNITS = {"per_distinct_sequence": "Per distinct sequence", "": "Per trace", "per_capture": "Per capture"}
"""By their keys in `metrics.json`. The figures per trace are at its top level."""
LEGEND = (
    "Figures are over the pooled held-out predictions. Brackets hold 95% confidence intervals, and several "
    "seeds give a mean ± standard deviation. AP is average precision. Paired tests resample whole groups."
)
_SCORES = {"f1": "F1", "average_precision": "average precision", "auroc": "AUROC"}
_HEADER = [*_SCORES.values(), "false alarms", "misses", *(f"{title} %" for title in RATES.values())]
_EXTRAS = {
    "Per call": {
        "precision": ("per_call", "precision", 4),
        "recall": ("per_call", "recall", 4),
        "F1": ("per_call", "f1", 4),
    },
    "Delay to the first alert": {
        "attacks": ("delay", "traces", 0),
        "alerted": ("delay", "alerted", 0),
        "median calls": ("delay", "median_calls", 1),
        "median seconds": ("delay", "median_seconds", 3),
    },
    "Naming the kind of attack": {"accuracy": ("kinds", "accuracy", 4), "macro F1": ("kinds", "macro_f1", 4)},
}
"""Tables that only some runs have. A column has its place in the metrics, and its decimals."""
_KIND_HEADER = ["detected %", "misses", "AUROC"]

Counts = Sequence[Mapping[str, Any]]
"""One set of metrics per seed."""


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


def _cells(seeds: Counts) -> list[str]:
    """A cell for each column of `_HEADER`."""
    rates = {name: [fractions(counts)[name] for counts in seeds] for name in RATES}
    misses = [(whole - part, whole) for part, whole in rates["detection_rate"]]
    scores = [_spread([counts.get(key) for counts in seeds]) for key in _SCORES]
    return [*scores, _count(rates["false_positive_rate"]), _count(misses), *map(_percent, rates.values())]


def _row_name(section: Section, row: Row | None = None, done: int | None = None) -> list[str]:
    """The cells that name a row: model, n and seeds. With no row, the titles of those columns."""
    if row is None:
        return ["model", "n", *["seeds"] * section.has_seeds]
    done, planned = len(row.finished) if done is None else done, len(row.runs)
    seeds = str(done) if done == planned else f"{done} of {planned}"
    return [row.series, str(row.ngram), *[seeds] * section.has_seeds]


def overview(section: Section) -> list[Table]:
    """The errors of each model at each n, if the sweep has several."""
    cells = {}
    for row in section.rows:
        means = (row.mean(key) for key in ("false_positives", "false_negatives"))
        errors = " + ".join(_spread([mean], int(section.has_seeds)) for mean in means)
        cells[row.series, f"n={row.ngram}"] = errors if row.finished else MISSING
    ngrams = [f"n={ngram}" for ngram in sorted({row.ngram for row in section.rows}, key=in_order)]
    names = dict.fromkeys(row.series for row in section.rows)
    rows = [[series, *(cells.get((series, ngram), "") for ngram in ngrams)] for series in names]
    return [Table("False alarms + misses", ["model", *ngrams], rows)] if len(cells) > len(names) else []


def by_unit(section: Section) -> list[Table]:
    """A table per distinct sequence, per trace and per capture. Equal ones are merged."""
    tables: list[Table] = []
    for unit, title in UNITS.items():
        counts = [[metrics[unit] if unit else metrics for metrics in row.metrics] for row in section.rows]
        if not all(each for seeds in counts for each in seeds):
            continue
        rows, baselines = [], dict[str, Mapping[str, Any]]()
        for row, seeds in zip(section.rows, counts, strict=True):
            rows.append([*_row_name(section, row), *(_cells(seeds) if seeds else [MISSING])])
            baselines |= {
                str(run.config["seed"]): all_normal(each)
                for run, each in zip(row.finished, seeds, strict=True)
            }
        if baselines:
            blanks = len(_row_name(section)) - 1 + len(_SCORES)
            rows.append([BASELINE, *[""] * blanks, *_cells(list(baselines.values()))[len(_SCORES) :]])
        table = Table(title, [*_row_name(section), *_HEADER], rows, ("AUROC", *_HEADER[-len(RATES) :]))
        if tables and tables[-1].rows == table.rows:
            table = replace(table, title=f"{tables.pop().title.replace(' and ', ', ')} and {title.lower()}")
        tables.append(table)
    return tables


def beside_paper(section: Section) -> list[Table]:
    rows = []
    for row in section.finished:
        if figures := paper_figures(row.finished[0]):
            ours = (_spread([100 * each[key] for each in row.metrics], 2) for key in figures)
            rows.append([*_row_name(section, row), *ours, *(f"{figure:.2f}" for figure in figures.values())])
    header = ["accuracy %", "false positives %", "paper accuracy %", "paper false positives %"]
    return [Table("Beside the paper, per trace", [*_row_name(section), *header], rows)] if rows else []


def extras(section: Section) -> Iterator[Table]:
    for title, columns in _EXTRAS.items():
        rows = [
            [*_row_name(section, row), *cells]
            for row in section.finished
            if (cells := _extra_cells(row.metrics, columns))
        ]
        if rows:
            yield Table(title, [*_row_name(section), *columns], rows)


def _extra_cells(seeds: Counts, columns: Mapping[str, tuple[str, str, int]]) -> list[str]:
    if not all(metrics.get(part) for metrics in seeds for part, _, _ in columns.values()):
        return []
    return [
        _spread([metrics[part][key] for metrics in seeds], digits) for part, key, digits in columns.values()
    ]


def confusion(seeds: Counts, name: str) -> list[Table]:
    """Summed over the seeds."""
    counts = Counter[tuple[str, str]]()
    for matrix in (metrics["kinds"]["confusion"] for metrics in seeds if metrics.get("kinds")):
        counts.update({(kind, named): count for kind, row in matrix.items() for named, count in row.items()})
    kinds = sorted({kind for kind, _ in counts})
    # Columns are numbered, so that the matrix fits a page.
    rows = [
        [f"{at}. {kind}", *(str(counts[kind, named]) for named in kinds)] for at, kind in enumerate(kinds, 1)
    ]
    header = ["true kind, named as:", *map(str, range(1, len(kinds) + 1))]
    return [Table(f"Confusion matrix of {name}", header, rows)] if rows else []


def by_kind(section: Section) -> list[Table]:
    """A seed that held out none of a kind does not count towards it."""
    kinds = sorted(
        {kind for row in section.rows for each in row.metrics for kind in each.get("per_kind") or ()}
    )
    rows = []
    for row, kind in product(section.finished, kinds):
        found = [(metrics.get("per_kind") or {}).get(kind) for metrics in row.metrics]
        seeds = [counts for counts in found if counts and counts["traces"]]
        rows.append([f"{row.series}: {kind}", *_row_name(section, row, len(seeds))[1:], *_kind_cells(seeds)])
    return [Table("Per kind of attack", [*_row_name(section), *_KIND_HEADER], rows)] if rows else []


def _kind_cells(seeds: Counts) -> list[str]:
    if not seeds:
        return [NONE_HELD_OUT]
    misses = _count([(counts["false_negatives"], counts["traces"]) for counts in seeds])
    detected = _percent([(counts["true_positives"], counts["traces"]) for counts in seeds])
    return [detected, misses, _spread([counts["auroc"] for counts in seeds])]


def trials(section: Section) -> Table:
    """Best first. Their held-out results are in the CSV files alone, so that nobody picks by them."""
    rows = [
        [*_row_name(section, row), _spread([run.objective for run in row.finished])] for row in section.trials
    ]
    rows += [[*_row_name(section, row), MISSING] for row in section.rows if not row.finished]
    objective = section.trials[0].finished[0].config["objective"].replace("_", " ")
    return Table("Validation, within the training data", [*_row_name(section), objective], rows)


def tables_of(section: Section) -> list[Table]:
    """A search shows the held-out results of its best trial alone."""
    tables = []
    if section.trials:
        tables = [trials(section)]
        others = [row for row in section.finished if row.finished[0].objective is None]
        section = replace(section, rows=[section.trials[0], *others])
    tables += [
        *overview(section),
        *by_unit(section),
        *beside_paper(section),
        *extras(section),
        *by_kind(section),
    ]
    return tables + [
        each for row in section.finished for each in confusion(row.metrics, f"{row.series}, n={row.ngram}")
    ]


def summaries(metrics: Mapping[str, Any], title: str) -> list[Table]:
    """The tables that a single run prints. If only one class was tested, they show only its errors."""
    if not metrics["traces"]:
        return []
    columns = {
        name.lower(): counts for unit, name in UNITS.items() if (counts := metrics[unit] if unit else metrics)
    }
    rows = [
        list(row) for row in zip(_HEADER, *(_cells([counts]) for counts in columns.values()), strict=True)
    ]
    if not metrics["true_positives"] + metrics["false_negatives"]:
        rows = [row for row in rows if row[0] in ("false positives %", "false alarms")]
    elif not metrics["true_negatives"] + metrics["false_positives"]:
        rows = [row for row in rows if row[0] in ("detected %", "misses")]
    tables = [Table(title, ["", *columns], rows)]
    tables += [
        Table(name, list(own), [cells])
        for name, own in _EXTRAS.items()
        if (cells := _extra_cells([metrics], own))
    ]
    if kinds := metrics["per_kind"]:
        rows = [[kind, *_kind_cells([counts] if counts["traces"] else [])] for kind, counts in kinds.items()]
        tables.append(Table("Per kind of attack", ["", *_KIND_HEADER], rows))
    return tables + confusion([metrics], "the kinds of attack")
