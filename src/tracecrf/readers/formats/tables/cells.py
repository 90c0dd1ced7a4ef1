"""A column's cells, which come as a list or, in bulk, as an Arrow array."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.formats.tables.times import Clock, nanoseconds
from tracecrf.readers.pipeline.parser import decode

Row = list[str]
Cells = Any
"""A list, or a `pyarrow.Array`."""

MISSING = frozenset(["", "nan", "n/a", "na", "null", "#n/a", "<na>", "nat"])
FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
"""The forms of ASCII that East Asian keyboards type."""
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|[A-Z]{3,5}[!?])")


def text_of(value: Any) -> str:
    """A cell as CSV would hold it, without blanks or the `.0` that data frames give whole numbers."""
    if isinstance(value, list):
        return " ".join("?" if isinstance(item, list | dict) else text_of(item) for item in value)
    if isinstance(value, dict):  # Protocol buffers wrap numbers and times.
        if "seconds" in value:
            return f"{value['seconds']}.{value.get('nanos', 0)!s:0>9}"
        return str(value.get("value", "?"))
    text = "" if value is None else (decode(value) if isinstance(value, bytes) else str(value)).strip()
    text = text if text.isascii() else text.translate(FULL_WIDTH)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def is_comment(line: str) -> bool:
    """A header may start with `#` too, and so may a cell that a spreadsheet could not compute."""
    return line.startswith("#") and line[1:2] not in (",", ";", "\t") and not SPREADSHEET_ERROR.match(line)


def trimmed(row: Row) -> Row:
    """Takes the empty cells off its end."""
    while row and not row[-1]:
        row.pop()
    return row


def column_of(rows: list[Row], index: int) -> list[str]:
    """The cells that are there."""
    cells = [row[index] for row in rows if -len(row) <= index < len(row)]
    return [cell for cell in cells if cell.lower() not in MISSING]


class Distinct:
    """Row `i` holds `values[codes[i]]`, so that Python looks at each distinct value once."""

    def __init__(self, cells: Cells) -> None:
        values, self.codes = _encode_list(cells) if isinstance(cells, list) else _encode_array(cells)
        self.values = list(map(text_of, values))

    def map(self, meaning: Callable[[str], Any], dtype: type = np.int64) -> NDArray[Any]:
        return np.array(list(map(meaning, self.values)), dtype).take(self.codes)


def _encode_list(cells: list[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    try:
        codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    except TypeError:  # Lists and objects, from JSON.
        return _encode_list(list(map(text_of, cells)))
    return list(codes), np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells))


def _encode_array(cells: Any) -> tuple[list[Any], NDArray[np.intp]]:
    if cells.type.num_fields:
        return _encode_list(cells.to_pylist())
    encoded = cells.dictionary_encode()
    values, indices = encoded.dictionary, encoded.indices
    codes = np.from_dlpack(indices.fill_null(len(values)) if indices.null_count else indices).astype(np.intp)
    # A Parquet file's dictionary may hold far more than these rows do.
    if len(values) > len(codes) // 8:
        used, codes = np.unique(codes, return_inverse=True)
        return [*values.take(used[used < len(values)]).to_pylist(), *[None] * bool(indices.null_count)], codes
    return [*values.to_pylist(), *[None] * bool(indices.null_count)], codes


def read_times(cells: Cells, clock: Clock) -> NDArray[np.int64]:
    seconds = _numbers_of_list(cells) if isinstance(cells, list) else _numbers_of_array(cells)
    return nanoseconds(Distinct(cells).map(clock.seconds, np.float64) if seconds is None else seconds)


def _numbers_of_list(cells: list[Any]) -> NDArray[np.float64] | None:
    with suppress(ValueError, TypeError, OverflowError):
        return np.fromiter(map(float, cells), np.float64, len(cells))
    return None


def _numbers_of_array(cells: Any) -> NDArray[np.float64] | None:
    import pyarrow as pa

    def floats(numbers: Any) -> NDArray[Any]:
        numbers = numbers.cast(pa.float64(), safe=False)
        return np.from_dlpack(numbers.fill_null(np.nan) if numbers.null_count else numbers)

    if pa.types.is_binary(cells.type):
        cells = cells.view(pa.string())
    # A cast fails slowly, so the first cell tries it.
    with suppress(pa.ArrowException):
        floats(cells[:1])
        return floats(cells)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowException):
            cells[:1].cast(pa.timestamp("ns", zone))
            moments = cells.cast(pa.timestamp("ns", zone)).cast(pa.timestamp("us", zone), safe=False)
            return floats(moments.cast(pa.int64())) / 1e6
    return None
