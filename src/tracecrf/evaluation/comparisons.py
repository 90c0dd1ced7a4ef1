"""The table of paired tests: which of a section's models differ."""

from collections.abc import Callable, Iterator
from itertools import combinations

from tracecrf.evaluation.results import Run
from tracecrf.evaluation.sections import Row, Section
from tracecrf.evaluation.significance import Bootstrap, Difference, HeldOut, on_same_folds
from tracecrf.evaluation.tables import Table, mean_of

_ALL_PAIRS_UP_TO = 4
_LEVEL = 0.05


def paired_tests(section: Section, load: Callable[[Run], HeldOut | None]) -> list[Table]:
    """Of the rows that share their n, a seed and its folds. The trials of a search are not compared."""
    contests = list(_contests([row for row in section.finished if row.finished[0].objective is None]))
    runs = {run.name: run for contest in contests for row in contest for run in row.finished if run.curve}
    held_out = {name: found for name, run in runs.items() if (found := load(run))}
    if not held_out:
        return []
    bootstrap, rows = Bootstrap(held_out), []
    for first, second in contests:
        pairs = [
            (one.name, other.name)
            for one in first.finished
            for other in second.finished
            if one.config["seed"] == other.config["seed"]
            and {one.name, other.name} <= held_out.keys()
            and on_same_folds(held_out[one.name], held_out[other.name])
        ]
        if pairs:
            f1, ranking = bootstrap.compare(pairs).values()
            differing = [name for name, found in (("F1", f1), ("AP", ranking)) if found.p < _LEVEL]
            cells = [*_cells(f1), *_cells(ranking), ", ".join(differing) or "no"]
            rows.append([f"{first.series} - {second.series}", str(first.ngram), *cells])
    header = ["models", "n", "F1 difference", "p", "AP difference", "p", "differ"]
    return [Table("Paired tests", header, rows)] if rows else []


def _contests(rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    """At each n, every pair; or, among many, the one labelled `default` or else the best against each."""
    for ngram in sorted({row.ngram for row in rows}):
        rivals = [row for row in rows if row.ngram == ngram]
        if len(rivals) <= _ALL_PAIRS_UP_TO:
            yield from combinations(rivals, 2)
        else:
            best = max(rivals, key=_standing)
            yield from ((best, row) for row in rivals if row is not best)


def _standing(row: Row) -> tuple[bool, float]:
    return row.runs[0].config.get("label") == "default", mean_of(row.metrics, "f1") or 0


def _cells(found: Difference) -> list[str]:
    return [f"{found.value:+.4f} [{found.low:+.4f}, {found.high:+.4f}]", f"{found.p:.3f}"]
