"""Where `watch` gets its bytes: standard input, a pipe, a growing log, or targets that we trace."""

import os
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from tracecrf.capture.chunks import Chunks, Gap, drain
from tracecrf.capture.targets import Targets
from tracecrf.capture.tracer import trace
from tracecrf.errors import TracecrfError
from tracecrf.live.following import Follower


@dataclass(frozen=True)
class Feed:
    name: str
    open: Callable[[Event, frozenset[str] | None], Chunks]
    """Gives chunks until the input ends or the event is set. A tracer keeps to the given calls, if any."""
    inputs: tuple[str, ...] = ()
    """What may name a file that the feed needs."""
    is_traced: bool = False
    """By ourselves. Then it is in strace's syntax, and shows the end of every process."""
    is_running: bool = False
    """Whether it traces what runs already, and so misses every call until it is opened."""
    is_log: bool = False
    """Then its writer never notices that we have gone."""


def traced(targets: Targets) -> Feed:
    return Feed(
        targets.name, partial(trace, targets), targets.inputs, is_traced=True, is_running=not targets.command
    )


def from_file(name: str) -> Feed:
    if name == "-":
        if not sys.stdin:
            raise TracecrfError("standard input is closed")
        return Feed("<stdin>", lambda stop, _: _read_stdin(stop), ("/dev/stdin",))
    path = Path(name).expanduser()
    if path.is_dir():
        raise TracecrfError(f"{path} is a folder: watch follows one file, and scan reads folders")
    is_log = stat.S_ISREG(path.stat().st_mode)
    read = Follower(path).chunks if is_log else partial(_read_pipe, path)
    return Feed(str(path), lambda stop, _: read(stop), (str(path),), is_log=is_log)


def _read_stdin(stop: Event) -> Chunks:
    yield from drain(descriptor := sys.stdin.fileno(), stop.is_set)
    status = os.fstat(descriptor)
    if (
        stop.is_set()
        and stat.S_ISREG(status.st_mode)
        and os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    ):
        yield Gap("stopped before the end of the file on standard input")


def _read_pipe(path: Path, stop: Event) -> Chunks:
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        yield from drain(pipe.fileno(), stop.is_set)
