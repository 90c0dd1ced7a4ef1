"""A table of text, and how it looks on the terminal, in Markdown and in LaTeX. Users' text stays text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from tracecrf.escaping import printable
from tracecrf.terminal import silence, write_lines

_UNLIMITED_WIDTH = 1000
_NARROWEST_COLUMN = len("positives")
_DETAIL = r" \[.*|/\d+$| (?=[+±])|(?<=[+±]) "
"""What a cell can do without: a confidence interval, a total, and the spaces around a sign."""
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


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    """A row may stop short."""
    optional: tuple[str, ...] = ()
    """The columns that a narrow terminal can do without."""

    def __post_init__(self) -> None:
        for row in self.rows:
            row += [""] * (len(self.header) - len(row))

    def narrowed_to(self, width: int) -> "Table":
        """Drops the details in its cells, and then its optional columns, until it fits."""
        if self._width() <= width:
            return self
        brief = [[name, *(re.sub(_DETAIL, "", cell) for cell in rest)] for name, *rest in self.rows]
        if (table := replace(self, rows=brief))._width() <= width:
            return table
        kept = [title not in self.optional for title in self.header]
        return Table(
            self.title, list(compress(self.header, kept)), [list(compress(row, kept)) for row in brief]
        )

    def _width(self) -> int:
        return sum(max(*map(len, cells), _NARROWEST_COLUMN) + 2 for cells in zip(*self.rows, strict=True))


class Terminal(Console):
    """Prints text as it is, with no markup."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self.is_terminal:
            self.width = _UNLIMITED_WIDTH

    def on_broken_pipe(self) -> None:
        silence(self.file)


def show(text: str = "") -> None:
    """Prints a line of results on standard output."""
    write_lines([printable(text)])


def show_table(table: Table) -> None:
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
    Terminal().print(shown, crop=False)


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
