"""Tables for the terminal, Markdown, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import Any, cast

import rich.table
from rich import box
from rich.text import Text

from tracecrf.escaping import printable, spreadsheet_cell
from tracecrf.evaluation.paper import follows_paper, paper_figures
from tracecrf.evaluation.results import Run
from tracecrf.evaluation.sections import Row, Section
from tracecrf.evaluation.tables import (
    BASELINE,
    MISSING,
    Table,
    all_normal,
    confidence_interval,
    fractions,
)

_PARTS = ("per_distinct_sequence", "per_capture", "per_call", "delay", "kinds", "validation")
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After \\, LaTeX would read these as its arguments.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def for_terminal(table: Table) -> rich.table.Table:
    shown = rich.table.Table(
        title=Text(printable(table.title)),
        title_justify="left",
        min_width=min(len(table.title), 80),  # Or the title is folded.
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        pad_edge=False,
        show_edge=False,
    )
    for column, title in enumerate(table.header):
        figures = max(len(row[column]) for row in table.rows) if column else None  # Never folded.
        shown.add_column(title, justify="right" if column else "left", overflow="fold", min_width=figures)
    for row in table.rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    return shown


def markdown_text(text: str) -> str:
    # Underscores within a word and brackets round numbers mean nothing to Markdown, and read better bare.
    special = r"[\\`*|&<>~$#!(@]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=//)"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", printable(text)).replace(" &#40;", " (")


def markdown_table(table: Table) -> str:
    lines = [[markdown_text(cell) for cell in row] for row in (table.header, *table.rows)]
    lines.insert(1, [":--", *["--:"] * (len(table.header) - 1)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex_table(table: Table, caption: str) -> str:
    def text(cell: str) -> str:
        return printable(cell).translate(_LATEX_ESCAPES)

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{text(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def csv_text(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """Cells that hold users' text must have passed through `spreadsheet_cell`."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(chain([header], rows))
    return text.getvalue()


def csv_report(sections: Sequence[Section]) -> str:
    """One row per run and baseline, with rates as fractions."""
    return _csv_of([record for section in sections for record in _records(section)])


def csv_means(sections: Sequence[Section]) -> str:
    """One row for the runs that differ only in their seed."""
    records = []
    for row in (row for section in sections for row in section.finished):
        record = _about(row, seeds=len(row.finished)) | _place(row.finished[0])
        seeds = [_figures(run) for run in row.finished]
        for key in seeds[0]:
            if None not in (values := [figures.get(key) for figures in seeds]):
                numbers = cast(list[float], values)
                record |= {key: fmean(numbers), f"{key}_sd": stdev(numbers) if numbers[1:] else None}
        records.append(record)
    return _csv_of(records) if records else "model,options,ngram,seeds,data,data_hash,split\n"


def _csv_of(records: Sequence[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = ([record.get(column) for column in columns] for record in records)
    safe = ([spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return csv_text(list(map(spreadsheet_cell, columns)), safe)


def _about(row: Row, **seed: Any) -> dict[str, Any]:
    return {"model": row.runs[0].model, "options": row.options, "ngram": row.ngram, **seed}


def _place(run: Run) -> dict[str, Any]:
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
    for row, run in [(each, own) for each in section.rows for own in each.runs]:
        record = _about(row, seed=run.config["seed"]) | _place(run)
        record |= {"status": "finished" if run.metrics else MISSING, "run": run.name}
        if run.metrics:
            record |= _figures(run) | _rates(run.metrics)
            counts = all_normal(run.metrics)
            baselines[str(counts)] = (
                {"model": BASELINE, "status": "baseline"} | _place(run) | counts | _rates(counts)
            )
        if run.metrics and follows_paper(run) and (figures := paper_figures(run)):
            record["paper_accuracy"], record["paper_false_positive_rate"] = (
                round(f / 100, 4) for f in figures
            )
        records.append(record)
    return [*records, *baselines.values()]


def _rates(counts: dict[str, Any]) -> dict[str, float]:
    rates = {}
    for name, (part, whole) in fractions(counts).items():
        if whole:
            rates[name] = part / whole
            rates[f"{name}_low"], rates[f"{name}_high"] = confidence_interval(part, whole)
    return rates
