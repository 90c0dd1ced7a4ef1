"""The events of a table with a trace per row. Its cells are scanned as the lines of a plain file are."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tracecrf.readers.formats.plain import Sequence, scan_sequence
from tracecrf.readers.formats.tables.cells import text_of
from tracecrf.readers.formats.tables.meanings import is_call_name
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.parser import Parser

SEPARATOR = re.compile(b"[%s]" % re.escape(Sequence.separators))
SPREADSHEET_CELL = 32_767
"""A spreadsheet cuts longer text to this length."""


def scan_traces(
    parser: Parser, schema: Schema, cells: Iterable[Any], lines: list[int]
) -> Iterator[ev.Events]:
    """The LINE of each event is the place of its row among these, from 1."""
    state, text = np.zeros_like(parser.state), bytearray()
    header = schema.names[schema.columns["call"]] if schema.names and not schema.span else None
    for row, (cell, line) in enumerate(zip(cells, lines, strict=True), 1):
        calls = text_of(cell).strip("()")
        if len(calls) == SPREADSHEET_CELL and not schema.span:
            parser.skip(ev.CUT_OFF, line)
        is_heading = len(calls) < 20 and calls.isalpha() and calls[0].isupper() and not is_call_name(calls)
        if is_heading and calls != header:
            parser.skip(ev.NOT_A_CALL, line)  # Such as a row of totals.
        text += b"" if is_heading or calls == header else calls.replace("\n", " ").encode(errors="replace")
        text += b"\n"
        while len(text) > parser.block_size or (text and row == len(lines)):
            stop = match.end() if (match := SEPARATOR.search(text, parser.block_size)) else len(text)
            yield parser.scan(scan_sequence, bytes(text[:stop]), state, parser.block_size, True)[0]
            del text[:stop]
