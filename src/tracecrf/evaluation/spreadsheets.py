"""A report's CSV files, which have every metric."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import Any, cast

from tracecrf.escaping import spreadsheet_cell
from tracecrf.evaluation.metrics import all_normal, confidence_interval, fractions
from tracecrf.evaluation.paper import paper_figures
from tracecrf.evaluation.results import Run
from tracecrf.evaluation.sections import Row, Section
from tracecrf.evaluation.tables import BASELINE, MISSING

_PARTS = ("per_distinct_sequence", "per_capture", "per_call", "delay", "kinds", "validation")


def csv_text(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """No cell is left that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row]
        for row in chain([header], rows)
    )
    return text.getvalue()


def csv_report(sections: Sequence[Section]) -> str:
    """One row per run and baseline, with rates as fractions."""
    return _csv_of([record for section in sections for record in _records(section)])


def csv_means(sections: Sequence[Section]) -> str:
    """One row for the runs that differ only in their seed."""
    records = []
    for row in (row for section in sections for row in section.finished):
        record = _about(row, seeds=len(row.finished)) | _data_and_split(row.finished[0])
        seeds = [_figures(run) for run in row.finished]
        for key in seeds[0]:
            if None not in (values := [figures.get(key) for figures in seeds]):
                numbers = cast(list[float], values)
                record |= {key: fmean(numbers), f"{key}_sd": stdev(numbers) if numbers[1:] else None}
        records.append(record)
    return _csv_of(records) if records else "model,options,ngram,seeds,data,data_hash,split\n"


def _csv_of(records: Sequence[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for record in records for column in record))
    return csv_text(columns, (map(record.get, columns) for record in records))


def _about(row: Row, **seed: Any) -> dict[str, Any]:
    return {"model": row.runs[0].model, "options": row.options, "ngram": row.ngram, **seed}


def _data_and_split(run: Run) -> dict[str, Any]:
    split = run.config["split"]
    place = {"data": run.config["data"]["name"], "data_hash": run.data_hash, "split": split["name"]}
    folds = split["folds"] if split["name"] in ("cv", "paper") else None
    return place | {"folds": folds, "sample": split.get("sample"), "padding": split.get("padding", 0)}


def _figures(run: Run) -> dict[str, float | None]:
    """The run's numbers, flat."""
    metrics = run.metrics
    parts = {f"{unit}_": metrics.get(unit) or {} for unit in _PARTS}
    parts |= {f"kind_{kind}_": counts for kind, counts in (metrics.get("per_kind") or {}).items()}
    return {
        f"{prefix}{key}": value
        for prefix, part in ({"": metrics} | parts).items()
        for key, value in part.items()
        if isinstance(value, int | float | None)
        and key not in ("ngram", "seed", "padding", "per_kind", *_PARTS)
    }


def _records(section: Section) -> list[dict[str, Any]]:
    records, baselines = [], {}
    for row, run in ((each, own) for each in section.rows for own in each.runs):
        record = _about(row, seed=run.config["seed"]) | _data_and_split(run)
        record |= {"status": "finished" if run.metrics else MISSING, "run": run.name}
        if run.metrics:
            record |= _figures(run) | _rates(run.metrics)
            counts, baseline = all_normal(run.metrics), {"model": BASELINE, "status": "baseline"}
            baselines[str(counts)] = baseline | _data_and_split(run) | counts | _rates(counts)
            record |= {f"paper_{key}": round(percent / 100, 4) for key, percent in paper_figures(run).items()}
        records.append(record)
    return [*records, *baselines.values()]


def _rates(counts: dict[str, Any]) -> dict[str, float]:
    rates = {}
    for name, (part, whole) in fractions(counts).items():
        if whole:
            rates[name] = part / whole
            rates[f"{name}_low"], rates[f"{name}_high"] = confidence_interval(part, whole)
    return rates
