"""Passes alerts on without holding up the judging: a rate limit, and a queue and a thread per receiver."""

import time
from collections import Counter, deque
from collections.abc import Callable
from threading import Condition, Thread

from tracecrf.live.events import Event, held_back_alert
from tracecrf.live.receivers import PRIORITIES, Receiver, RefusedError, UnavailableError
from tracecrf.terminal import tell

_QUEUED = 1000
"""Of each priority."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
_PATIENCE_SECONDS = 5.0
_SUMMARY_SECONDS = 10.0


class RateLimit:
    """A token bucket per priority, so that a flood of one hides none of another."""

    def __init__(self, per_minute: int, source: str) -> None:
        self.held_back = 0
        self._per_minute, self._source = per_minute, source
        self._buckets: dict[str, tuple[float, float]] = {}
        self._untold: Counter[str] = Counter()
        self._summary_at = 0.0

    def admits(self, event: Event) -> bool:
        now, priority, size = time.monotonic(), event["priority"], self._per_minute
        tokens, then = self._buckets.get(priority, (size, now))
        tokens = min(size, tokens + (now - then) * size / 60)
        admitted = tokens >= 1 or not size
        self._buckets[priority] = tokens - admitted, now
        if not admitted:
            if not self._untold:
                self._summary_at = now + _SUMMARY_SECONDS
            self._untold[priority] += 1
            self.held_back += 1
        return admitted

    def summaries(self, final: bool) -> list[Event]:
        if not final and time.monotonic() < self._summary_at:
            return []
        untold, self._untold = self._untold, Counter()
        return [held_back_alert(count, priority, self._source) for priority, count in untold.items()]


class Forwarder:
    """Sends the highest priority first, and tries again for as long as the receiver is unavailable."""

    def __init__(self, receiver: Receiver) -> None:
        self.undelivered = 0
        self._receiver = receiver
        self._queues: dict[str, deque[Event]] = {priority: deque() for priority in PRIORITIES}
        self._changed = Condition()
        self._done = 0
        self._closing = self._closed = self._overflowing = False
        self._trouble = ""
        Thread(target=self._work, daemon=True).start()

    @property
    def queued(self) -> int:
        return sum(map(len, self._queues.values()))

    def put(self, event: Event) -> None:
        with self._changed:
            if len(queue := self._queues[event["priority"]]) < _QUEUED:
                queue.append(event)
                self._changed.notify_all()
                return
            self.undelivered += 1
            if not self._overflowing:
                tell(f"error: the queue for {self._receiver.name} is full, so some alerts will not reach it")
            self._overflowing = True

    def close(self, in_a_hurry: Callable[[], bool]) -> None:
        """Waits while alerts get through, but in a hurry only briefly."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            while self.queued and (left := deadline - time.monotonic()) > 0:
                done = self._done
                self._changed.wait(left)
                if self._done > done and not in_a_hurry():
                    deadline = time.monotonic() + _PATIENCE_SECONDS
            self.undelivered += self.queued
            self._closed = True
            self._changed.notify_all()
        if self.undelivered:
            tell(f"error: alerts not delivered to {self._receiver.name}: {self.undelivered:,}")

    def _work(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while (queue := self._next_queue()) is not None:
            trouble = ""
            try:
                self._receiver.send(queue[0])
            except UnavailableError as error:
                self._say(f"warning: cannot send to {self._receiver.name}: {error}. Trying again")
                with self._changed:
                    if self._closing:
                        self._changed.wait_for(lambda: self._closed, _FIRST_PAUSE_SECONDS)
                    else:
                        self._changed.wait_for(lambda: self._closing, pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            except Exception as error:  # The text of others' errors may quote the address.
                reason = error if isinstance(error, RefusedError) else type(error).__name__
                trouble = f"error: an alert was not delivered to {self._receiver.name}: {reason}"
            self._say(trouble)
            pause = _FIRST_PAUSE_SECONDS
            with self._changed:
                queue.popleft()
                self._done += not trouble
                self.undelivered += bool(trouble) and not self._closed
                self._overflowing &= self.queued > 0
                self._changed.notify_all()

    def _next_queue(self) -> deque[Event] | None:
        with self._changed:
            self._changed.wait_for(lambda: self.queued or self._closed)
            return None if self._closed else next(filter(None, self._queues.values()))

    def _say(self, trouble: str) -> None:
        if trouble != self._trouble and not self._closed:
            tell(trouble or f"Alerts reach {self._receiver.name} again.")
        self._trouble = trouble
