"""Passes alerts on without holding up the judging: a rate limit, and a queue and a thread per receiver."""

import time
from collections import Counter
from collections.abc import Callable
from itertools import count
from queue import PriorityQueue
from threading import Thread

from tracecrf.live.alerts import Event, held_back_alert
from tracecrf.live.receivers import PRIORITIES, Receiver, RefusedError, UnavailableError
from tracecrf.terminal import tell

QUEUED = 1000
"""Of each priority."""
PAUSE_SECONDS, PATIENCE_SECONDS, SUMMARY_SECONDS = 1.0, 5.0, 10.0


class RateLimit:
    """Counts each minute's alerts by priority, so that a flood of one hides none of another."""

    def __init__(self, per_minute: int, source: str) -> None:
        self.held_back = 0
        self._per_minute, self._source = per_minute, source
        self._counts: Counter[str] = Counter()
        self._untold: Counter[str] = Counter()
        self._minute_ends_at = self._summary_at = 0.0

    def admits(self, event: Event) -> bool:
        now, priority = time.monotonic(), event["priority"]
        if now >= self._minute_ends_at:
            self._counts, self._minute_ends_at = Counter(), now + 60
        self._counts[priority] += 1
        if not self._per_minute or self._counts[priority] <= self._per_minute:
            return True
        if not self._untold:
            self._summary_at = now + SUMMARY_SECONDS
        self._untold[priority] += 1
        self.held_back += 1
        return False

    def summaries(self, final: bool) -> list[Event]:
        if not final and time.monotonic() < self._summary_at:
            return []
        untold, self._untold = self._untold, Counter()
        return [held_back_alert(count, priority, self._source) for priority, count in untold.items()]


class Forwarder:
    """Sends the highest priority first, and tries again for as long as the receiver is unavailable."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver, self._numbers = receiver, count()
        self._queue: PriorityQueue[tuple[int, int, Event]] = PriorityQueue()
        # By priority. Each count has one thread that writes it, so none needs a lock.
        self._put, self._done = [0] * len(PRIORITIES), [0] * len(PRIORITIES)
        self._dropped = self._refused = 0
        self._is_closed, self._trouble = False, ""
        Thread(target=self._work, daemon=True).start()

    @property
    def queued(self) -> int:
        return sum(self._put) - sum(self._done)

    @property
    def undelivered(self) -> int:
        return self._dropped + self._refused + self._is_closed * self.queued

    def put(self, event: Event) -> None:
        rank = PRIORITIES.index(event["priority"])
        if self._put[rank] - self._done[rank] < QUEUED:
            self._put[rank] += 1
            self._queue.put((rank, next(self._numbers), event))
            return
        if not self._dropped:
            tell(f"error: the queue for {self._receiver.name} is full, so some alerts will not reach it")
        self._dropped += 1

    def close(self, in_a_hurry: Callable[[], bool]) -> None:
        """Waits while alerts get through, but in a hurry only briefly."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (left := self.queued) and time.monotonic() < deadline:
            time.sleep(0.01)
            if self.queued < left and not self._trouble and not in_a_hurry():
                deadline = time.monotonic() + PATIENCE_SECONDS
        self._is_closed = True
        if self.undelivered:
            tell(f"error: alerts not delivered to {self._receiver.name}: {self.undelivered:,}")

    def _work(self) -> None:
        while not self._is_closed:
            rank, _, event = item = self._queue.get()
            try:
                self._receiver.send(event)
                self._say("")
            except UnavailableError as error:
                self._say(f"warning: cannot send to {self._receiver.name}: {error}. Trying again")
                self._queue.put(item)
                time.sleep(PAUSE_SECONDS)
                continue
            except Exception as error:  # The text of others' errors may quote the address.
                reason = error if isinstance(error, RefusedError) else type(error).__name__
                self._say(f"error: an alert was not delivered to {self._receiver.name}: {reason}")
                self._refused += 1
            self._done[rank] += 1

    def _say(self, trouble: str) -> None:
        if trouble != self._trouble and not self._is_closed:
            tell(trouble or f"Alerts reach {self._receiver.name} again.")
        self._trouble = trouble
