"""Notices rows that are not listed oldest first."""

import numpy as np

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.scanning import DAY, SECOND

STEPS = 32
MAX_ROWS = 100_000
"""The order is told by the first STEPS changes of time within a process, among this many rows."""
EARLIEST_DATE = 10**8 * SECOND
AS_LISTED, NEWEST_FIRST, SHUFFLED = "", "listed newest first", "sorted by time"


class RowOrder:
    """Holds rows until their order is known, and to the end if it is not that of time."""

    def __init__(self, may_be_durations: bool) -> None:
        self.found: str | None = None
        self._may_be_durations = may_be_durations
        self._held: list[Events] = []

    def add(self, events: Events) -> Events:
        if self.found == AS_LISTED:
            return events
        self._held.append(events)
        if self.found is None:
            self._judge(must=False, least=3)
        return self._take() if self.found == AS_LISTED else ev.NO_EVENTS

    def release(self, final: bool) -> Events:
        if self.found is None and self._held:
            self._judge(must=True, least=3 if final else 8)
        if self.found == AS_LISTED or not final:
            return self._take() if self.found == AS_LISTED else ev.NO_EVENTS
        events = self._take()
        if self.found == SHUFFLED:
            return events[np.argsort(np.maximum(events[:, ev.TIME], 0), kind="stable")]
        return events[::-1].copy()

    def _take(self) -> Events:
        held, self._held = self._held, []
        return held[0] if len(held) == 1 else np.concatenate([ev.NO_EVENTS, *held])

    def _judge(self, must: bool, least: int) -> None:
        """Durations may fall a few times by chance: it takes `least` steps back to tell them from times."""
        self._held = [self._take()]
        events = self._held[0][:MAX_ROWS]
        rows = np.flatnonzero((events[:, ev.ACTION] < ev.ENDED) & (events[:, ev.TIME] >= 0))
        rows = rows[np.argsort(events[rows, ev.PROCESS], kind="stable")]
        steps = np.diff(events[rows, ev.TIME])
        moves = (steps != 0) & (np.diff(events[rows, ev.PROCESS]) == 0)
        later = rows[1:][moves]
        firsts = np.argsort(later)[:STEPS]
        steps, times = steps[moves][firsts], events[later[firsts], ev.TIME]
        if len(steps) < STEPS and len(events) < MAX_ROWS and not must:
            return
        are_dates = bool(np.all(times >= EARLIEST_DATE))
        if np.all(times < DAY):  # A time of day starts afresh at midnight.
            steps = np.where(abs(steps) > DAY // 2, -steps, steps)
        back, forth = int(np.sum(steps < 0)), int(np.sum(steps > 0))
        if back > 3 * forth and (back >= least or are_dates or not self._may_be_durations):
            self.found = NEWEST_FIRST
        else:
            self.found = SHUFFLED if are_dates and back >= 4 and 3 * back > forth else AS_LISTED
