"""The sheets of a workbook, each as CSV with a line for every row."""

import csv
import io
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO, Any

import openpyxl

ROWS_AT_ONCE = 64
MAX_ROWS = 1 << 20
"""No spreadsheet has more."""


@contextmanager
def _as_damage() -> Iterator[None]:
    """openpyxl lets through whatever its parts raise, and warns of each feature that it leaves out."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except Exception as error:
            raise ValueError("damaged workbook") from error


def read_sheets(file: IO[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each sheet's name, or "" if it is the only one, and its text. Damage raises `ValueError`."""
    with _as_damage():
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        with _as_damage():
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones.
            sheets = [
                sheet for sheet in book.worksheets if any(row.count(None) < len(row) for row in _rows(sheet))
            ]
        for sheet in sheets or book.worksheets[:1]:
            yield sheet.title if len(sheets) > 1 else "", _as_csv(_rows(sheet))


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    for number, row in enumerate(sheet.iter_rows(values_only=True)):
        if number >= MAX_ROWS:
            raise ValueError("too many rows")
        yield row


def _as_csv(rows: Iterator[tuple[Any, ...]]) -> Iterator[bytes]:
    while True:
        text = io.StringIO()
        with _as_damage():
            csv.writer(text, lineterminator="\n").writerows(
                [" ".join(cell.splitlines()) if isinstance(cell, str) else cell for cell in row]
                for row in islice(rows, ROWS_AT_ONCE)
            )
        if not text.tell():
            return
        yield text.getvalue().encode(errors="replace")
