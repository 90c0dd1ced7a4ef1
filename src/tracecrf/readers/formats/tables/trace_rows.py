"""A table with a trace per row."""

import re
from collections.abc import Iterator

import numpy as np

from tracecrf.readers.formats.plain import Sequence, scan_sequence
from tracecrf.readers.formats.tables.cells import Cells, Column, text_of
from tracecrf.readers.formats.tables.meanings import ODD, is_call_name
from tracecrf.readers.formats.tables.rows import Lines, Rows
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser

SEPARATOR = re.compile(b"[%s]" % re.escape(Sequence.separators))
SPREADSHEET_CELL = 32_767
"""A spreadsheet cuts longer text to this length."""


class TraceRows(Rows):
    def __init__(self, parser: Parser, schema: Schema) -> None:
        super().__init__(parser, schema)
        self._rows = 0
        self._header = schema.names[schema.columns["call"]] if schema.names and not schema.span else None

    @property
    def form(self) -> str:
        return "a trace per row"

    def convert(self, cells: dict[str, Cells], lines: Lines) -> Iterator[Events]:
        processes = np.arange(self._rows, self._rows + len(lines))
        self._rows += len(lines)
        ids = [Column(cells[role]).map(str, object) for role in ("host", "run", "process") if role in cells]
        names = (
            ["/".join(filter(None, parts)) for parts in zip(*ids, strict=True)] if ids else [""] * len(lines)
        )
        labels = self.labels(cells)
        if labels is not None:
            self.parser.skip(ev.ODD_LABEL, *set(lines[labels == ODD].tolist()))
        state = np.zeros_like(self.parser.state)
        texts: list[str] = []
        size = 0
        for row, cell in enumerate(cells["call"]):
            text = text_of(cell).strip("()")
            if len(text) == SPREADSHEET_CELL and not self.schema.span:
                self.parser.skip(ev.CUT_OFF, lines.item(row))
            if text == self._header:
                text = ""
            elif len(text) < 20 and text.isalpha() and text[0].isupper() and not is_call_name(text):
                self.parser.skip(ev.NOT_A_CALL, lines.item(row))  # Such as a row of totals.
                text = ""
            if text:
                self.names[int(processes[row])] = names[row] or str(lines[row])
            texts.append(text.replace("\n", " "))
            size += len(text) + 1
            if size >= self.parser.block_size or row == len(lines) - 1:
                for events in self._scan("\n".join([*texts, ""]).encode(errors="replace"), state):
                    rows = events[:, ev.LINE] - 1
                    events[:, ev.PROCESS], events[:, ev.LINE] = processes.take(rows), lines.take(rows)
                    if labels is not None:
                        events[:, ev.EXTRA] = labels.take(rows) << ev.TAG_BITS
                    yield events
                texts, size = [], 0

    def _scan(self, text: bytes, state: np.ndarray) -> Iterator[Events]:
        start = 0
        while start < len(text):
            separator = SEPARATOR.search(text, start + self.parser.block_size // 2)
            stop = separator.end() if separator else len(text)
            yield self.parser.scan(scan_sequence, text[start:stop], state, self.parser.block_size, True)[0]
            start = stop
