"""The easy way to add a format: turn each line into plain records, and leave the rest to `RecordParser`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser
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

    def parse(self, text: bytes) -> Iterator[Events]:
        rows = []
        for number, line in self.numbered_lines(text):
            for process, call, error, seconds, action in self.records(line.strip()) if line.strip() else ():
                time = NO_TIME if seconds is None else round(seconds * SECOND)
                words = self.calls.number(call), self.errors.number(error)
                rows.append((action, process, *words, number, time, 0, 0))
        yield np.array(rows, np.int64).reshape(-1, ev.COLUMNS)

    def process_name(self, process: int) -> str:
        return str(process or "")
