"""What the parsers of one reading share: the user's options, and the numbering of calls and objects."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.calls import architecture_name, error_name
from tracecrf.readers.objects import ObjectTable
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.words import MAX_WORDS, Words, too_many_words

ROLES = ("call", "process", "run", "host", "time", "error", "result", "direction", "label", "kind", "tag")

Columns = str | Mapping[str, str] | None


class ParserContext:
    """The options are those of `read_traces`."""

    def __init__(
        self, architecture: str | None, format: str | None, columns: Columns, positions: bool, arguments: bool
    ) -> None:
        self.format, self.positions, self.arguments = format, positions, arguments
        self.columns = parse_columns(columns)
        """For each role, a column's name or number, or "" for no column."""
        self.architecture = architecture_name(architecture) if architecture else None
        self.serials = count()
        """Numbers the traces, in order of appearance."""
        self.objects = ObjectTable()
        self.calls: dict[str, int] = {}
        self.errors: dict[str, int] = {"": 0}
        self.kinds: dict[str, int] = {}
        """The names of attacks. As a label, the first is 2."""
        self.error_words = Words(partial(_identify, self.errors, error_name))
        self._buffers = ev.NO_EVENTS, ev.NO_EVENTS
        self._call_words: dict[Callable[..., str], Words] = {}

    def buffers(self, rows: int) -> tuple[ev.Events, ev.Spans]:
        """Room for so many events and spans. Fresh memory is slow, so every scan uses the same."""
        if len(self._buffers[0]) < rows:
            self._buffers = np.empty((2 * rows, ev.COLUMNS), np.int64), np.empty((2 * rows, 4), np.int64)
        return self._buffers

    def call_words(self, call_name: Callable[..., str]) -> Words:
        """The words of the formats that spell calls in this way."""
        if call_name not in self._call_words:
            name = partial(call_name, architecture=self.architecture)
            self._call_words[call_name] = Words(partial(_identify, self.calls, name))
        return self._call_words[call_name]


def _identify(ids: dict[str, int], name: Callable[[str], str], word: str) -> int:
    if len(ids) >= MAX_WORDS:
        raise too_many_words()
    return ids.setdefault(name(word), len(ids))


def parse_columns(columns: Columns) -> dict[str, str]:
    """From a mapping, or from `call=NAME,process=NAME,...`."""
    if isinstance(columns, str):
        pairs = [part.split("=", 1) for part in columns.split(",") if part.strip()]
        if any(len(pair) < 2 for pair in pairs):
            raise TracecrfError(f"columns '{printable(columns)}': write them as call=NAME,process=NAME")
    else:
        pairs = [[str(role), "" if name is None else str(name)] for role, name in (columns or {}).items()]
    chosen: dict[str, str] = {}
    for spelling, name in pairs:
        if (role := spelling.strip().lower()) not in ROLES:
            raise TracecrfError(f"columns: unknown role '{printable(role)}': choose from {', '.join(ROLES)}")
        if role in chosen:
            raise TracecrfError(f"columns: '{role}' is given twice")
        chosen[role] = name.strip()
    if chosen.get("call") == "":
        raise TracecrfError("columns: 'call' needs the name or number of a column")
    return chosen
