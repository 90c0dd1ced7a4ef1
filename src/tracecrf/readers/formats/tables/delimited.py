"""CSV and its kin. Arrow splits long stretches of regular rows; `csv` splits the rest, and finds damage."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tracecrf.readers.formats.tables import headers
from tracecrf.readers.formats.tables.cells import Cells, Row, is_comment, text_of
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import MAX_LINE_LENGTH, Vocabulary, decode

DELIMITERS = {"\t": "TSV", ",": "CSV", ";": "CSV", "|": "CSV", " ": "text"}
MAX_ROW_LINES = 100
NOT_A_ROW: Row = ["\0"]

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))


def split_rows(lines: list[str], delimiter: str, width: int, final: bool) -> tuple[list[Row], list[int]]:
    """The complete rows, and the index of each one's first line, with that of the lines left over at the end.

    A stray quote damages one line only.
    """
    if not any('"' in line for line in lines):
        return [line.split(None if delimiter == " " else delimiter) for line in lines], list(
            range(len(lines) + 1)
        )
    with suppress(csv.Error):
        rows = list(csv.reader([*lines, ""], delimiter=delimiter, skipinitialspace=True))
        if len(rows) == len(lines) + 1 and delimiter != " ":
            return rows[:-1], list(range(len(rows)))
    rows, starts = [], [0]
    while (at := starts[-1]) < len(lines):
        row, used = _split_row(lines, at, delimiter, width, final)
        if not used:
            break
        rows.append(row)
        starts.append(at + used)
    return rows, starts


def split_sample(lines: list[str], delimiter: str, width: int = 0) -> list[Row]:
    """The rows that are whole, with tidy cells."""
    tidy = text_of if any(".0" in line or not line.isascii() for line in lines) else str.strip
    rows = split_rows(lines, delimiter, width, final=True)[0]
    return [list(map(tidy, row)) for row in rows if row and row != [""] and row is not NOT_A_ROW]


def _split_row(lines: list[str], at: int, delimiter: str, width: int, final: bool) -> tuple[Row, int]:
    """The row that starts here and its number of lines, which is 0 if more are needed."""
    if '"' not in lines[at]:
        return lines[at].split(None if delimiter == " " else delimiter), 1
    window = [f"{line.strip(' ')}\n" for line in lines[at : at + MAX_ROW_LINES]]
    with suppress(csv.Error):
        reader = csv.reader([*window, ""], delimiter=delimiter, skipinitialspace=True)
        row = next(reader)
        if reader.line_num == 1:
            return row, 1
        if reader.line_num > len(window):
            return NOT_A_ROW, int(final or len(window) == MAX_ROW_LINES)
        if len(next(csv.reader(window, delimiter=delimiter, skipinitialspace=True, strict=True))) == width:
            return row, reader.line_num
    return NOT_A_ROW, 1


class Delimited(TableParser):
    patience = 200_000
    """Arrow is loaded only once tables have come to this many bytes."""
    smallest_stretch = 1 << 13

    def __init__(self, vocabulary: Vocabulary, schema: Schema, delimiter: str, positions: bool) -> None:
        super().__init__(vocabulary, schema, DELIMITERS[delimiter], positions)
        self._delimiter = delimiter
        self._skips_header = bool(schema.names)
        widths = list(map(len, schema.sample))
        self._width = len(schema.names) or max(set(widths), key=widths.count)
        self._is_ragged = schema.span is not None and (schema.span.stop or -1) < 0
        self._irregular = re.compile(b'(^|[\n%b]) +"' % re.escape(delimiter.encode()))
        self._lines: list[str] = []
        # Arguments that hold the delimiter are often not quoted, and run on over several cells.
        arguments = headers.find(list(map(headers.key_of, schema.names)), headers.ARGUMENTS)
        self._runs_on = next((index for index in arguments if index not in schema.columns.values()), None)

    def blocks(self, text: bytes) -> Iterator[Events]:
        if self._skips_header:
            text, self._skips_header = text[text.index(b"\n") + 1 :], False
            self.state[ev.LINES_READ] += 1
        self.vocabulary.table_bytes += len(text)
        if cells := self._split_with_arrow(text):
            first = self.state[ev.LINES_READ] + 1
            self.state[ev.LINES_READ] += len(cells["call"])
            return self.rows.convert(cells, np.arange(first, self.state[ev.LINES_READ] + 1))
        self._lines += decode(text).split("\n")[:-1]
        return self._split(final=False)

    def released_blocks(self, final: bool) -> Iterator[Events]:
        if final:
            yield from self._split(final=True)
        yield from super().released_blocks(final)

    def _split_with_arrow(self, text: bytes) -> dict[str, Cells] | None:
        is_worth_loading = self.vocabulary.table_bytes >= self.patience
        if not is_worth_loading or len(text) < max(1, self.smallest_stretch):
            return None
        if self._lines or self.schema.trace_per_row or self._delimiter == " " or self.state[ev.UNTERMINATED]:
            return None
        has_quotes = b'"' in text
        if (b"#" in text and (text.startswith(b"#") or b"\n#" in text)) or (
            has_quotes and b' "' in text and self._irregular.search(text)
        ):
            return None
        import pyarrow as pa
        from pyarrow import csv as arrow_csv

        wanted = {role: str(index % self._width) for role, index in self.rows.wanted().items()}
        words = pa.dictionary(pa.int32(), pa.binary())
        types = {name: pa.binary() if role == "time" else words for role, name in wanted.items()}
        # An open quote at the end would swallow this last row.
        padded = text + self._delimiter.encode() * (self._width - 1) + b"\n" if has_quotes else text
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(padded),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=len(padded) + 1,
                    column_names=list(map(str, range(self._width))),
                ),
                arrow_csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(include_columns=list(types), column_types=types),
            )
        except pa.ArrowInvalid:
            return None
        if has_quotes and len(table) != padded.count(b"\n"):
            return None
        return {
            role: table[name].combine_chunks()[: len(table) - has_quotes] for role, name in wanted.items()
        }

    def _split(self, final: bool) -> Iterator[Events]:
        lines, first = self._lines, int(self.state[ev.LINES_READ]) + 1
        rows, starts = split_rows(lines, self._delimiter, self._width, final)
        used = starts.pop()
        self._lines = lines[used:]
        self.state[ev.LINES_READ] += used
        reasons: dict[int, int] = {}
        if (
            set(map(len, rows)) != {self._width}
            or self.schema.span
            or any(line.startswith("#") for line in lines)
        ):
            kept = []
            for row, start in zip(rows, starts, strict=True):
                if row == self.schema.names or not any(map(str.strip, row)):
                    continue
                if is_comment(lines[start]):
                    reasons[first + start] = ev.COMMENT
                elif fitted := self._fit(row):
                    kept.append((fitted, start))
                else:
                    reasons[first + start] = ev.DAMAGED
            rows, starts = [row for row, _ in kept], [start for _, start in kept]
        if reasons:
            yield ev.skips(self.state, reasons)
        if rows:
            wanted = self.rows.wanted()
            cells = {role: [row[at] for row in rows] for role, at in wanted.items() if role != "error"}
            if (at := wanted.get("error")) is not None:  # A row with no error may end before that column.
                cells["error"] = [row[at] if at < len(row) else "" for row in rows]
            if self.schema.span:
                cells["call"] = [" ".join(row[self.schema.span]) for row in rows]
            yield from self.rows.convert(cells, np.array(starts, np.int64) + first)

    def _fit(self, row: Row) -> Row | None:
        """The row with its cells in place, or None if cells that matter are missing or shifted."""
        width, columns = self._width, self.schema.columns
        if row is NOT_A_ROW:
            return None
        if self._is_ragged or not self.schema.names:
            while not row[-1].strip():
                row.pop()
            return row if all(-len(row) <= index < len(row) for index in columns.values()) else None
        if len(row) > width and self._runs_on is not None:
            return row[: self._runs_on] + row[self._runs_on + len(row) - width :]
        needed = max((index for role, index in columns.items() if role != "error"), default=0)
        if (
            len(row) <= needed
            or any(map(str.strip, row[width:]))
            or (self.state[ev.UNTERMINATED] and len(row) < width)
        ):
            return None
        return row
