"""The sheets of a workbook."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO, Any

import numpy as np
import openpyxl

from tracecrf.errors import TracecrfError
from tracecrf.readers.formats.tables.cells import Row, is_comment
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events

ROWS_AT_ONCE = 1024
MAX_ROWS = 1 << 20
"""No spreadsheet has more."""


class Damaged(TracecrfError):
    pass


@contextmanager
def _as_damage() -> Iterator[None]:
    """openpyxl lets through whatever its parts raise, and warns of each feature that it leaves out."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except TracecrfError:
            raise
        except Exception:
            raise Damaged("the workbook is damaged or cut off") from None


def read_sheets(file: IO[bytes], charge: Callable[[int], None]) -> Iterator[tuple[str, Iterator[list[Row]]]]:
    """Each sheet's name, or "" if it is the only one, and its rows in batches."""
    with _as_damage():
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        with _as_damage():
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones.
            sheets = [sheet for sheet in book.worksheets if any(_rows(sheet, charge))]
        for sheet in sheets or book.worksheets[:1]:
            yield sheet.title if len(sheets) > 1 else "", _batches(_rows(sheet, charge))


def _rows(sheet: Any, charge: Callable[[int], None]) -> Iterator[Row]:
    """Without the empty cells at their ends."""
    for number, values in enumerate(sheet.iter_rows(values_only=True)):
        if number >= MAX_ROWS:
            raise ValueError("too many rows")
        row = ["" if value is None else " ".join(str(value).split()) for value in values]
        charge(sum(map(len, row), len(row)))
        while row and not row[-1]:
            row.pop()
        yield row


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while True:
        with _as_damage():
            batch = list(islice(rows, ROWS_AT_ONCE))
        if not batch:
            return
        yield batch


class Sheet(TableParser):
    def convert(self, rows: list[Row]) -> Iterator[Events]:
        """A row's number is its line."""
        first = self.state.item(ev.LINES_READ) + 1
        self.state[ev.LINES_READ] += len(rows)
        names = "".join(self.schema.names)
        kept = {line: row for line, row in enumerate(rows, first) if row and "".join(row) != names}
        comments = [line for line, row in kept.items() if is_comment("\t".join(row[:2]))]
        yield ev.skips(self.state, dict.fromkeys(comments, ev.COMMENT))
        for line in comments:
            del kept[line]
        cells = {
            role: [row[at] if -len(row) <= at < len(row) else "" for row in kept.values()]
            for role, at in self.rows.wanted().items()
        }
        if self.schema.span:
            cells["call"] = [" ".join(row[self.schema.span]) for row in kept.values()]
        if kept:
            yield from self.rows.convert(cells, np.array(list(kept)))
