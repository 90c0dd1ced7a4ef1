"""What a feed gives, how a signal stops it, and the reading of a pipe."""

import fcntl
import os
import select
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

CHUNK = 1 << 20
POLL_SECONDS = 0.05
GRACE_SECONDS = 2.0
"""How long a command or a tracer gets to end."""

IDLE, NEW_FILE = object(), object()
"""Besides bytes, Gap and Gone, a feed gives IDLE when nothing is waiting, and NEW_FILE at a file's start."""

Chunks = Generator[object, None, None]


@dataclass(frozen=True)
class Gap:
    """Part of the input was not read."""

    reason: str
    certain: bool = True


@dataclass(frozen=True)
class Gone:
    """A target has no process left."""

    name: str
    cgroup: Path | None = None
    """It is traced again as soon as it is back. A process never comes back."""

    @property
    def message(self) -> str:
        if self.cgroup:
            return f"{self.name} has no process left, and is traced again when it is back"
        return f"{self.name} has ended. To follow a service through restarts, give --unit or --cgroup"


def is_backlog(chunk: object) -> bool:
    """Whether more is likely to be waiting behind it."""
    return isinstance(chunk, bytes) and len(chunk) >= CHUNK


@contextmanager
def set_by(event: Event, *signals: signal.Signals) -> Iterator[Event]:
    """Under nohup SIGHUP stays ignored, since a command inherits that from us."""
    handlers = {
        number: signal.signal(number, lambda *_: event.set())
        for number in signals
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
    }
    try:
        yield event
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def drain(descriptor: int, should_stop: Callable[[], bool]) -> Chunks:
    """A pipe gives little at a time, so this gathers all that is waiting into one chunk."""
    with suppress(OSError, AttributeError):  # It is no pipe, or this is not Linux.
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, CHUNK)
    parts, size, stopping = list[bytes](), 0, False
    while not stopping:
        stopping = should_stop()  # What is in the pipe by then is still read.
        if select.select([descriptor], [], [], 0.001 if parts or stopping else POLL_SECONDS)[0]:
            if not (data := os.read(descriptor, CHUNK)):
                break
            if not parts:
                deadline = time.monotonic() + POLL_SECONDS
            parts.append(data)
            if (size := size + len(data)) < CHUNK and time.monotonic() < deadline:
                continue
        yield b"".join(parts) or IDLE
        parts, size = [], 0
    yield b"".join(parts)
