"""CSV and its kin. One scanner finds the cells, and only those of the wanted columns are copied out."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.formats.tables import headers
from tracecrf.readers.formats.tables.cells import Cells, Row, is_comment, text_of
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import MAX_LINE_LENGTH, decode
from tracecrf.readers.pipeline.words import copy_of, texts_of

DELIMITERS = {"\t": "TSV", ",": "CSV", ";": "CSV", "|": "CSV", " ": "text"}
MAX_ROW_LINES = 100
QUOTE = ord('"')
# What is known of a row: its first cell, how many it has, how many up to the last that is not empty, its
# line, and where it starts. A row that a stray quote has damaged has no cells.
FIRST, SIZE, FILLED, LINE, START = range(5)
Table = NDArray[np.signedinteger]


@sc.helper
def closing_quote(text: bytes, at: int, lines: int) -> tuple[int, int]:
    """Where a quoted cell ends, or -1, and how many lines its row has by then."""
    while at < len(text) and lines <= MAX_ROW_LINES:
        if text[at] == QUOTE and text[at + 1] != QUOTE:
            return at, lines
        lines += text[at] == sc.NEWLINE
        at += 1 + (text[at] == QUOTE)
    return -1, lines


@sc.Scanner
def find_cells(text: bytes, ends_cell: bytes, width: int, final: bool, cells: Table, rows: Table) -> int:
    """Returns the number of whole rows. The row after them says where the rest of the text starts.

    A row may span lines only if it is well quoted and has `width` cells, so a stray quote damages one line.
    """
    by_blanks = ends_cell[sc.SPACE]
    at = count = total = line = 0
    while True:
        row, first, lines, is_tidy, stop = rows[count], total, 1, True, 0
        row[FIRST], row[FILLED], row[LINE], row[START] = first, 0, line, at
        if at == len(text):
            return count
        while stop >= 0:
            while sc.byte_at(text, at) == sc.SPACE or (by_blanks and text[at] == sc.TAB):
                at += 1
            start, is_quoted = at, sc.byte_at(text, at) == QUOTE
            if is_quoted:
                stop, lines = closing_quote(text, at + 1, lines)
                at = max(at, stop + 1)
            while not ends_cell[sc.byte_at(text, at)]:
                at += 1
            end = sc.trim(text, start, at)
            is_tidy &= not is_quoted or end == stop + 1
            if end > start or total == first or not by_blanks:
                cells[total, 0], cells[total, 1] = start + is_quoted, end - (is_quoted and end == stop + 1)
                total += 1
                row[FILLED] = total - first if cells[total - 1, 1] > cells[total - 1, 0] else row[FILLED]
            at += 1
            if sc.byte_at(text, at - 1) == sc.NEWLINE:
                break
        if stop < 0 and lines <= MAX_ROW_LINES and not final:
            return count
        if stop < 0 or (lines > 1 and not (is_tidy and total - first == width)):
            at, total, lines = sc.line_end(text, row[START]) + 1, first, 1
        row[SIZE], count, line = total - first, count + 1, line + lines


@cache
def _cell_ends(delimiter: str) -> bytes:
    return bytes(chr(byte) in (delimiter, "\n", "\t" * (delimiter == " ")) for byte in range(256))


def split(text: bytes, delimiter: str, width: int, final: bool) -> tuple[Table, Table]:
    """The start and stop of each cell; and the rows, with one more for the text that is left over."""
    cells, rows = np.empty((len(text) + 1, 2), np.int32), np.empty((len(text) + 1, START + 1), np.int64)
    return cells, rows[: find_cells(text, _cell_ends(delimiter), width, final, cells, rows) + 1]


def split_sample(lines: list[str], delimiter: str, width: int = 0) -> list[Row]:
    """The rows that are whole, with tidy cells."""
    tidy = text_of if any(".0" in line or not line.isascii() for line in lines) else str.strip
    if any('"' in line for line in lines):
        cells, found = split(text := "\n".join([*lines, ""]).encode(), delimiter, width, final=True)
        texts = [decode(cell).replace('""', '"') for cell in texts_of(text, cells[: found[-1, FIRST]])]
        rows = [texts[first : first + size] for first, size in found[:-1, [FIRST, SIZE]].tolist()]
    else:
        rows = [line.split(None if delimiter == " " else delimiter) for line in lines]
    return [list(map(tidy, row)) for row in rows if row and row != [""]]


class Delimited(TableParser):
    def __init__(self, context: ParserContext, schema: Schema, delimiter: str) -> None:
        super().__init__(context, schema, DELIMITERS[delimiter])
        self.delimiter = delimiter
        widths = list(map(len, schema.sample))
        self._width = len(schema.names) or max(set(widths), key=widths.count)
        self._header: bytes | None = None if schema.names else b"\0"
        self._rest = b""
        # Arguments that hold the delimiter are often not quoted, and run on over several cells.
        arguments = headers.find(list(map(headers.key_of, schema.names)), headers.ARGUMENTS)
        self._runs_on = next((index for index in arguments if index not in schema.columns.values()), None)

    def parse(self, text: bytes, final: bool = False) -> Iterator[Events]:
        if self._header is None:
            self._header, text = text[: text.index(b"\n") + 1], text.partition(b"\n")[2]
            self.state[ev.LINES_READ] += 1
        text, final = self._rest + text, final or len(self._rest) > MAX_LINE_LENGTH
        cells, rows = split(text, self.delimiter, self._width, final)
        self._rest = text[rows[-1, START] :]
        lines = rows[:-1, LINE] + self.number_rows(rows.item(-1, LINE)).start
        first, size, filled, _, starts = rows[:-1].T
        size, extra, fits = self._fit(size, filled)
        is_row = (filled > 0) | (rows[:-1, SIZE] == 0)
        if self.schema.span:
            is_row &= np.array([not text.startswith(self._header, start) for start in starts.tolist()], bool)
        for row in np.flatnonzero(is_row & (np.frombuffer(text, np.uint8)[starts] == sc.HASH)).tolist():
            if is_comment(decode(text[starts[row] : starts[row] + 16])):
                self.skip(ev.COMMENT, lines.item(row))
                is_row[row] = False
        self.skip(ev.DAMAGED, *lines[is_row & ~fits].tolist())
        if not (kept := is_row & fits).any():
            return
        first, size, extra = first[kept], size[kept], extra[kept]

        def place(index: int) -> Table:
            return size + index if index < 0 else index + extra * (index > (self._runs_on or 0))

        def column(at: Table) -> Table:
            spans = cells.take(first + at, axis=0, mode="clip")
            spans[at >= size] = 0
            return spans

        columns = {role: column(place(index)) for role, index in self.wanted().items()}
        if span := self.schema.span:
            start, stop = place(span.start).clip(0), np.minimum(place(span.stop) if span.stop else size, size)
            columns["call"] = np.column_stack([column(start)[:, 0], column(stop - 1)[:, 1] * (start < stop)])
        copies = {role: self._copy(text, spans) for role, spans in columns.items()}
        yield from self.convert(copies, lines[kept])

    def _fit(self, size: Table, filled: Table) -> tuple[Table, Table, NDArray[np.bool_]]:
        """Each row's size, the cells that its arguments add, and whether those that matter are in place."""
        width, columns, span = self._width, self.schema.columns, self.schema.span
        needed = max((max(at + 1, -at) for role, at in columns.items() if role != "error"), default=1)
        if (span and (span.stop or -1) < 0) or not self.schema.names:
            size = filled * (size > 0) if span or min(columns.values()) < 0 else size
            return size, 0 * size, size >= needed
        extra = (size - width).clip(0) * (self._runs_on is not None)
        is_whole = size >= (width if self.state[ev.UNTERMINATED] else needed)
        return size, extra, is_whole & (filled - extra <= width)

    def _copy(self, text: bytes, spans: Table) -> Cells:
        """A list; or an Arrow array, once there has been enough input to repay loading pyarrow."""
        if not find_cells.is_compiled or self.schema.trace_per_row:
            return [cell.replace(b'""', b'"') for cell in texts_of(text, spans)]
        import pyarrow as pa
        import pyarrow.compute as pc

        content, offsets = copy_of(text, spans, as_lines=False)
        cells = pa.Array.from_buffers(pa.binary(), len(spans), [None, *map(pa.py_buffer, (offsets, content))])
        return pc.replace_substring(cells, '""', '"') if b'"' in content else cells

    def release(self, final: bool) -> Iterator[Events]:
        if final and self._rest:
            yield from self.parse(b"", final=True)
        yield from super().release(final)
