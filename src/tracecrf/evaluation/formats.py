"""Tables for the terminal, Markdown, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import rich.table
from rich import box
from rich.text import Text

from tracecrf.escaping import printable, spreadsheet_cell
from tracecrf.evaluation.paper import paper_figures
from tracecrf.evaluation.sections import Section
from tracecrf.evaluation.tables import (
    BASELINE,
    MISSING,
    UNITS,
    Table,
    all_normal,
    confidence_interval,
    fractions,
)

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
    }
)


def for_terminal(table: Table) -> rich.table.Table:
    shown = rich.table.Table(
        title=Text(printable(table.title)),
        title_justify="left",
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
    records = [record for section in sections for record in _records(section)]
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = ([record.get(column) for column in columns] for record in records)
    safe = ([spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return csv_text(columns, safe)


def _records(section: Section) -> list[dict[str, Any]]:
    records, baselines = [], {}
    beside_paper = section.beside_paper
    for row in section.rows:
        run, split = row.run, row.run.config["split"]
        place = {"data": run.config["data"]["name"], "data_hash": run.data_hash, "split": split["name"]}
        place["folds"] = split["folds"] if split["name"] in ("cv", "paper") else None
        record = {"model": run.model, "options": row.options, "ngram": row.ngram, "seed": run.config["seed"]}
        record |= place | {"status": "finished" if run.metrics else MISSING, "run": run.name}
        if run.metrics:
            record |= {key: value for key, value in run.metrics.items() if key not in UNITS}
            record |= _rates(run.metrics)
            for unit in UNITS:
                record |= {f"{unit}_{key}": value for key, value in (run.metrics[unit] or {}).items()}
            counts = all_normal(run.metrics)
            baselines[str(counts)] = (
                {"model": BASELINE, "status": "baseline"} | place | counts | _rates(counts)
            )
        if beside_paper and (figures := paper_figures(run)):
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
