"""Turns the rows of a table into events, whichever container they came in."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.formats.tables.cells import MISSING, Cells, Column
from tracecrf.readers.formats.tables.meanings import INTRUSION, NO_LABEL, label_of
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.words import MAX_WORDS

Lines = NDArray[np.int64]


class Rows:
    """What the two kinds of table share: one with a call per row, and one with a trace per row."""

    def __init__(self, parser: Parser, schema: Schema) -> None:
        self.parser = parser
        self.schema = schema
        self.names: dict[int, str] = {}
        """Of the processes that have not ended."""

    @property
    def form(self) -> str:
        raise NotImplementedError

    def wanted(self) -> dict[str, int]:
        """The column of each role that `convert` needs now."""
        return self.schema.columns

    def convert(self, cells: dict[str, Cells], lines: Lines) -> Iterator[Events]:
        raise NotImplementedError

    def release(self, final: bool) -> Iterator[Events]:
        return iter(())

    def labels(self, cells: dict[str, Cells]) -> NDArray[np.int64] | None:
        """A label for each row; from 2 on, that of a named attack."""
        if "label" not in cells or "kind" not in cells:
            roles = [role for role in ("label", "kind", "tag") if role in cells]
            return Column(cells[roles[0]]).map(self._label) if roles else None
        labels, kinds = (Column(cells[role]).map(self._label) for role in ("label", "kind"))
        return np.where((labels >= INTRUSION) & (kinds > INTRUSION), kinds, labels)

    def _label(self, text: str) -> int:
        label = NO_LABEL if text.lower() in MISSING else label_of(text)
        if isinstance(label, int):
            return label
        kinds = self.parser.context.kinds
        if len(kinds) >= MAX_WORDS:
            raise TracecrfError(
                f"more than {MAX_WORDS:,} different labels; name the right column with --columns"
            )
        return kinds.setdefault(label, len(kinds) + INTRUSION + 1)
