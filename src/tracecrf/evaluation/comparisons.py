"""The table of paired tests: which of a section's models differ."""

from collections.abc import Callable, Iterator
from itertools import combinations, product

from tracecrf.evaluation.formats import Table
from tracecrf.evaluation.results import Run
from tracecrf.evaluation.sections import Row, Section
from tracecrf.evaluation.significance import Bootstrap, Difference, HeldOut, on_same_folds, per_sequence

_ALL_PAIRS_UP_TO = 4
_LEVEL = 0.05


def paired_tests(section: Section, load: Callable[[Run], HeldOut | None]) -> list[Table]:
    """Tests the rows that share their n, a seed and its folds. The trials of a search are not compared."""
    row_pairs = list(_row_pairs([row for row in section.finished if row.finished[0].objective is None]))
    runs = {run.name: run for pair in row_pairs for row in pair for run in row.finished if run.curve}
    per_trace = {name: found for name, run in runs.items() if (found := load(run))}
    distinct = {name: per_sequence(each) for name, each in per_trace.items() if "sequence" in each}
    units = {"per distinct sequence": distinct, "per trace": per_trace}
    if all(
        len(each["score"]) == len(distinct.get(name, {}).get("score", ())) for name, each in per_trace.items()
    ):
        units = {"per distinct sequence and per trace": per_trace}
    header = ["models", "n", "F1 difference", "p", "AP difference", "p", "differ"]
    tested = {unit: list(_rows(row_pairs, held_out)) for unit, held_out in units.items() if held_out}
    return [Table(f"Paired tests {unit}", header, rows) for unit, rows in tested.items() if rows]


def _rows(row_pairs: list[tuple[Row, Row]], held_out: dict[str, HeldOut]) -> Iterator[list[str]]:
    bootstrap = Bootstrap(held_out)
    for first, second in row_pairs:
        pairs = [
            (one.name, other.name)
            for one, other in product(first.finished, second.finished)
            if one.config["seed"] == other.config["seed"]
            and {one.name, other.name} <= held_out.keys()
            and on_same_folds(held_out[one.name], held_out[other.name])
        ]
        if pairs:
            f1, ranking = bootstrap.compare(pairs).values()
            differing = [name for name, found in (("F1", f1), ("AP", ranking)) if found.p < _LEVEL]
            cells = [*_cells(f1), *_cells(ranking), ", ".join(differing) or "no"]
            yield [f"{first.series} - {second.series}", str(first.ngram), *cells]


def _row_pairs(rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    """At each n, every pair; or, among many, the one labelled `default` or else the best against each."""
    for ngram in sorted({row.ngram for row in rows}):
        candidates = [row for row in rows if row.ngram == ngram]
        if len(candidates) <= _ALL_PAIRS_UP_TO:
            yield from combinations(candidates, 2)
        else:
            best = max(
                candidates, key=lambda row: (row.runs[0].config.get("label") == "default", row.score())
            )
            yield from ((best, row) for row in candidates if row is not best)


def _cells(found: Difference) -> list[str]:
    return [f"{found.value:+.4f} [{found.low:+.4f}, {found.high:+.4f}]", f"{found.p:.3f}"]
