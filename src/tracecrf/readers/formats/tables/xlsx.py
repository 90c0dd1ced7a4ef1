"""The sheets of a workbook."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import openpyxl

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.files.unpacking import Broken, Stream
from tracecrf.readers.formats.tables.cells import Row, is_comment, trimmed
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events

ROWS_AT_ONCE = 1024
MAX_ROWS = 1 << 20
"""No spreadsheet has more."""


@contextmanager
def _as_damage(path: str) -> Iterator[None]:
    """openpyxl lets through whatever its parts raise, and warns of each feature that it leaves out."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except TracecrfError:
            raise
        except Exception:
            raise Broken(f"{printable(path)}: the workbook is damaged or cut off") from None


def read_sheets(stream: Stream) -> Iterator[tuple[str, Iterator[list[Row]]]]:
    """Each sheet's name, or "" if it is the only one, and its rows in batches."""
    with _as_damage(stream.path):
        book = openpyxl.load_workbook(stream.file, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        sheets = [sheet for sheet in book.worksheets if any(map(any, _batches(sheet, stream)))]
        for sheet in sheets or book.worksheets[:1]:
            yield sheet.title if len(sheets) > 1 else "", _batches(sheet, stream)


def _batches(sheet: Any, stream: Stream) -> Iterator[list[Row]]:
    def tidy(values: tuple[Any, ...]) -> Row:
        row = ["" if value is None else " ".join(str(value).split()) for value in values]
        stream.charge(sum(map(len, row), len(row)))
        return trimmed(row)

    sheet.reset_dimensions()  # Some programs write wrong ones.
    rows = map(tidy, sheet.iter_rows(values_only=True))
    for count in range(0, MAX_ROWS + 1, ROWS_AT_ONCE):
        with _as_damage(stream.path):
            if (batch := list(islice(rows, ROWS_AT_ONCE))) and count == MAX_ROWS:
                raise ValueError("too many rows")
        if not batch:
            return
        yield batch


def as_lines(rows: list[Row], width: int) -> bytes:
    return "".join("\t".join(row + [""] * (width - len(row))) + "\n" for row in rows).encode(errors="replace")


class Sheet(TableParser):
    def read(self, rows: list[Row]) -> Iterator[Events]:
        """A row's number is its line."""
        names, kept = "".join(self.schema.names), {}
        for line, row in zip(self.number_rows(len(rows)), rows, strict=True):
            if "".join(row) in ("", names):
                continue
            if is_comment("\t".join(row[:2])):
                self.skip(ev.COMMENT, line)
            else:
                kept[line] = row
        cells = {
            role: [row[at] if -len(row) <= at < len(row) else "" for row in kept.values()]
            for role, at in self.wanted().items()
        }
        if self.schema.span:
            cells["call"] = [" ".join(row[self.schema.span]) for row in kept.values()]
        if kept:
            yield from self.convert(cells, np.array(list(kept)))
