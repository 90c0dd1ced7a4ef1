"""What `watch` does from time to time: the status line, and saving its place."""

import time

from tracecrf.capture.chunks import IDLE, is_backlog
from tracecrf.live.alerts import status_event
from tracecrf.live.delivery import Delivery
from tracecrf.live.following import Follower
from tracecrf.live.reporting import Reporter
from tracecrf.live.watcher import Watcher
from tracecrf.terminal import tell

_SAVE_SECONDS = 5.0
_WAIT_SECONDS, _WAITING_LINES = 0.3, 10_000
"""Saving cuts short the wait for late records and for the rest of an incident, so lines may wait a little."""
_SILENT_SECONDS = 1.0


class StatusLine:
    """It comes from the loop that judges, so a watcher that hangs falls silent."""

    def __init__(
        self, seconds: float, source: str, watcher: Watcher, reporter: Reporter, delivery: Delivery
    ) -> None:
        self._seconds, self._source = seconds, source
        self._watcher, self._reporter, self._delivery = watcher, reporter, delivery
        self._said_at = self._drained_at = self._fed_at = time.monotonic()
        self._lag = 0.0

    def tick(self, chunk: object) -> None:
        now, watcher = time.monotonic(), self._watcher
        if not is_backlog(chunk):
            self._drained_at = now
        if isinstance(chunk, bytes):
            self._fed_at = now
            self._lag = max(now - self._drained_at, watcher.age)
        elif chunk is IDLE and now > self._fed_at + _SILENT_SECONDS:
            self._lag = 0.0
        if self._seconds and now >= self._said_at + self._seconds:
            self._said_at = now
            tell(self._delivery.line(status_event(self._source, **self.figures())))

    def figures(self) -> dict[str, float]:
        counts = {
            "calls": self._watcher.calls,
            "processes": len(self._watcher),
            "drops": self._reporter.drops,
        }
        return {"lag": self._lag, **counts, **self._delivery.counts}


class Checkpoints:
    """Saves the place whenever there is something to write, and otherwise now and then."""

    def __init__(self, follower: Follower, watcher: Watcher, reporter: Reporter, delivery: Delivery) -> None:
        self._follower = follower
        self._watcher, self._reporter, self._delivery = watcher, reporter, delivery
        self._saved_at, self._has_moved = -_SAVE_SECONDS, True
        self._waiting_since: float | None = None

    def tick(self, chunk: object) -> None:
        self._has_moved |= chunk is not IDLE
        now, is_calm = time.monotonic(), not is_backlog(chunk) and not self._watcher.is_holding
        if waiting := self._delivery.waiting:
            self._waiting_since = self._waiting_since or now
            is_due = is_calm or waiting > _WAITING_LINES or now > self._waiting_since + _WAIT_SECONDS
        else:
            is_due = is_calm and self._has_moved and now > self._saved_at + _SAVE_SECONDS
        if is_due and not self._reporter.is_quiet:
            self._watcher.settle()  # The next run keeps quiet about all that lies before the place.
            self.save(advance=True)

    def save(self, advance: bool) -> None:
        self._delivery.commit(self._follower.bookmarks if advance else None, self._reporter.raised_early)
        self._saved_at, self._has_moved, self._waiting_since = time.monotonic(), False, None
