"""Passes alerts on to syslog or an HTTP address, without holding up the judging."""

import json
import os
import socket
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from queue import PriorityQueue
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from tracecrf.errors import TracecrfError
from tracecrf.live.alerts import Event
from tracecrf.terminal import tell

PRIORITIES = ("Emergency", "Alert", "Critical", "Error", "Warning", "Notice", "Informational", "Debug")
"""Falco's, numbered as syslog's severities are."""
_MOST_QUEUED = 1000
"""Of each priority."""
_RETRY_SECONDS, _CLOSING_SECONDS, _TIMEOUT_SECONDS, _SUMMARY_SECONDS = 1.0, 5.0, 10.0, 10.0
_AUTHPRIV = 10
"""The facility whose log only root reads: alerts hold paths."""
_LONGEST_MESSAGE = 8000
"""rsyslog cuts a message at 8,096 bytes, its own header included."""
_BUSY = (408, 429, 502, 503, 504)


class RateLimit:
    """Counts each minute's alerts by priority, so that a flood of one hides none of another."""

    def __init__(self, per_minute: int) -> None:
        self.held_back = 0
        self._per_minute = per_minute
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
            self._summary_at = now + _SUMMARY_SECONDS
        self._untold[priority] += 1
        self.held_back += 1
        return False

    def summary(self, final: bool) -> Counter[str]:
        """How many of each priority were held back since the last one, if another is due."""
        if not final and time.monotonic() < self._summary_at:
            return Counter()
        untold, self._untold = self._untold, Counter()
        return untold


class Receiver(ABC):
    """Its thread sends the highest priority first, and tries again for as long as it is unavailable."""

    def __init__(self, name: str) -> None:
        self.name, self._numbers = name, count()
        self._queue: PriorityQueue[tuple[int, int, Event]] = PriorityQueue()
        # By priority. Each count has one thread that writes it, so none needs a lock.
        self._put, self._done = [0] * len(PRIORITIES), [0] * len(PRIORITIES)
        self._dropped = self._refused = 0
        self._is_closed, self.trouble = False, ""
        Thread(target=self._work, daemon=True).start()

    @abstractmethod
    def send(self, event: Event) -> None:
        """Raises ConnectionError if the alert may be taken later, and TracecrfError if it never will be."""

    @property
    def queued(self) -> int:
        return sum(self._put) - sum(self._done)

    @property
    def undelivered(self) -> int:
        return self._dropped + self._refused + self._is_closed * self.queued

    def put(self, event: Event) -> None:
        rank = PRIORITIES.index(event["priority"])
        if self._put[rank] - self._done[rank] < _MOST_QUEUED:
            self._put[rank] += 1
            self._queue.put((rank, next(self._numbers), event))
            return
        if not self._dropped:
            tell(f"error: the queue for {self.name} is full, so some alerts will not reach it")
        self._dropped += 1

    def close(self) -> None:
        self._is_closed = True
        if self.undelivered:
            tell(f"error: alerts not delivered to {self.name}: {self.undelivered:,}")

    def _work(self) -> None:
        while not self._is_closed:
            rank, _, event = item = self._queue.get()
            try:
                self.send(event)
                self._say("")
            except ConnectionError as error:
                self._say(f"warning: cannot send to {self.name}: {error}. Trying again")
                self._queue.put(item)
                time.sleep(_RETRY_SECONDS)
                continue
            except Exception as error:  # The text of others' errors may quote the address.
                reason = error if isinstance(error, TracecrfError) else type(error).__name__
                self._say(f"error: an alert was not delivered to {self.name}: {reason}")
                self._refused += 1
            self._done[rank] += 1

    def _say(self, trouble: str) -> None:
        if trouble != self.trouble and not self._is_closed:
            tell(trouble or f"Alerts reach {self.name} again.")
        self.trouble = trouble


def close_all(receivers: list[Receiver], in_a_hurry: Callable[[], bool]) -> None:
    """Waits while alerts get through, but in a hurry only briefly."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    while any(left := [receiver.queued for receiver in receivers]) and time.monotonic() < deadline:
        time.sleep(0.01)
        for receiver, queued in zip(receivers, left, strict=True):
            if receiver.queued < queued and not receiver.trouble and not in_a_hurry():
                deadline = time.monotonic() + _CLOSING_SECONDS
    for receiver in receivers:
        receiver.close()


class Syslog(Receiver):
    def __init__(self, path: Path, as_json: bool) -> None:
        super().__init__(f"syslog at {path}")
        self._path, self._as_json = path, as_json

    def send(self, event: Event) -> None:
        code = 8 * _AUTHPRIV + PRIORITIES.index(event["priority"])
        text, longest = json.dumps(event) if self._as_json else event["output"], _LONGEST_MESSAGE
        while self._as_json and len(text) > _LONGEST_MESSAGE:
            longest = longest * 3 // 4
            text = json.dumps(_shortened(event, longest))
        text = text.encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.settimeout(_TIMEOUT_SECONDS)
                connection.connect(str(self._path))
                connection.send(f"<{code}>tracecrf[{os.getpid()}]: {text}".encode())
        except OSError as error:
            raise ConnectionError(error.strerror or str(error)) from None


def _shortened(value: Any, longest: int) -> Any:
    """Cuts every text and list in an event. Its evidence goes whole, since a part could not be accepted."""
    if isinstance(value, dict):
        return {key: _shortened(item, longest) for key, item in value.items() if key != "tracecrf.evidence"}
    if isinstance(value, list):
        return [_shortened(item, longest) for item in value[: 1 + longest // 64]]
    return f"{value[:longest]}..." if isinstance(value, str) and len(value) > longest else value


class Http(Receiver):
    """Any part of an address may be a secret, so no message quotes it, or an error that might."""

    def __init__(self, url: str) -> None:
        import requests
        from requests.adapters import HTTPAdapter, Retry

        try:
            requests.Request("POST", url).prepare()
            is_valid = urlsplit(url).scheme in ("http", "https")
        except ValueError:
            is_valid = False
        if not is_valid:
            raise TracecrfError("--http takes an address such as http://localhost:2801/")
        super().__init__("the HTTP address")
        # A 5xx may be the fault of one alert, which must not hold up the others for ever.
        retry = Retry(
            total=4,
            connect=0,
            read=False,
            other=0,
            allowed_methods=None,
            status_forcelist=[*_BUSY, *range(500, 600)],
            backoff_factor=0.1,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self._url, self._session = url, requests.Session()
        self._session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(max_retries=retry))

    def send(self, event: Event) -> None:
        import requests

        try:  # A redirect would turn into a GET, and the answer's body could be endless.
            with self._session.post(
                self._url, json=event, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except requests.Timeout:
            raise ConnectionError("it does not answer") from None
        except requests.exceptions.SSLError:
            raise ConnectionError("TLS fails, as when its certificate is not trusted") from None
        except requests.ConnectionError:
            raise ConnectionError("the connection fails") from None
        if status >= 300:
            raise (ConnectionError if status in _BUSY else TracecrfError)(f"it answers with status {status}")
