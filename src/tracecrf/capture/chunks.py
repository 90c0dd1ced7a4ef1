"""What a feed gives, and the reading of a pipe."""

import os
import select
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

CHUNK = 1 << 20
POLL_SECONDS = 0.05
GRACE_SECONDS = 2.0
"""How long a command or a tracer gets to end."""

IDLE, NEW_FILE = object(), object()
"""Besides bytes and gaps, a feed gives IDLE when nothing is waiting, and NEW_FILE where a file starts."""

Chunks = Generator[object, None, None]


@dataclass(frozen=True)
class Gap:
    """Part of the input was not read."""

    reason: str
    certain: bool = True


def is_backlog(chunk: object) -> bool:
    """Whether more is likely to be waiting behind it."""
    return isinstance(chunk, bytes) and len(chunk) >= CHUNK


def drain(descriptor: int, should_stop: Callable[[], bool]) -> Chunks:
    """A pipe gives little at a time, so this gathers all that is waiting into one chunk."""
    chunk, stopping = bytearray(), False
    while not stopping:
        stopping = should_stop()  # What is in the pipe by then is still read.
        if select.select([descriptor], [], [], 0.001 if chunk or stopping else POLL_SECONDS)[0]:
            if not (data := os.read(descriptor, CHUNK)):
                break
            if not chunk:
                deadline = time.monotonic() + POLL_SECONDS
            chunk += data
            if len(chunk) < CHUNK and time.monotonic() < deadline:
                continue
        yield bytes(chunk) or IDLE
        chunk.clear()
    yield bytes(chunk)
