"""The easy way to add a format: turn each line into plain records, and leave the rest to `RecordParser`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser, decode
from tracecrf.readers.pipeline.scanning import NO_TIME, SECOND


class Record(NamedTuple):
    """A call; or with another action, a half of one, the end of a process, or the reason to skip a line."""

    process: int = 0
    """A PID, or 0 for the one process of a log that names none."""
    call: str = ""
    error: str = ""
    """A name or a number."""
    seconds: float | None = None
    action: int = ev.CALLED


class RecordParser(Parser):
    def records(self, line: str) -> Iterator[Record]:
        """What a line says. It is not blank, and is stripped of blanks."""
        raise NotImplementedError

    def parse(self, text: bytes) -> Events:
        rows = []
        lines = decode(text).split("\n")[:-1]
        for number, line in enumerate(lines, int(self.state[ev.LINES_READ]) + 1):
            for process, call, error, seconds, action in self.records(line.strip()) if line.strip() else ():
                if action == ev.DAMAGED and self.state[ev.UNTERMINATED]:
                    action = ev.CUT_OFF
                time = NO_TIME if seconds is None else round(seconds * SECOND)
                words = self.calls.number(call), self.errors.number(error)
                rows.append((action, process, *words, number, time, 0, 0))
        self.state[ev.LINES_READ] += len(lines)
        return np.array(rows, np.int64).reshape(-1, ev.COLUMNS)

    def process_name(self, process: int) -> str:
        return str(process or "")
