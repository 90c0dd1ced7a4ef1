"""Where `watch` gets its bytes: standard input, a pipe, a growing log, or targets that we trace."""

import os
import stat
import sys
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from tracecrf.capture.chunks import Chunks, Gap, drain
from tracecrf.capture.selection import selection_for
from tracecrf.capture.targets import Targets
from tracecrf.capture.tracer import trace
from tracecrf.detection import storage
from tracecrf.errors import TracecrfError
from tracecrf.live.following import Follower


@dataclass(frozen=True)
class Feed:
    name: str
    chunks: Chunks
    """They come until the input ends or `stop` is set."""
    stop: Event
    inputs: tuple[str, ...] = ()
    """What may name a file that the feed needs."""
    follower: Follower | None = None
    """Of a log file."""
    targets: Targets | None = None
    """If we trace them ourselves. The chunks are then strace's lines, and show every process's end."""
    selected: frozenset[str] | None = None
    """The calls that we trace, if not all."""


def traced(targets: Targets, detector: Path) -> Feed:
    """Starts bpftrace, so that it compiles while the rest of `watch` is imported."""
    description, stop = storage.read(detector.expanduser())[0], Event()
    selected = selection_for(description.get("only_objects", False), description.get("first_format", 0))
    next(chunks := trace(targets, stop, selected))
    return Feed(targets.name, chunks, stop, targets.inputs, targets=targets, selected=selected)


def from_file(name: str) -> Feed:
    path, stop = Path(name).expanduser(), Event()
    if name == "-":
        if not sys.stdin:
            raise TracecrfError("standard input is closed")
        return Feed("<stdin>", _read_stdin(stop), stop, ("/dev/stdin",))
    if path.is_dir():
        raise TracecrfError(f"{path} is a folder: watch follows one file, and scan reads folders")
    follower = Follower(path) if stat.S_ISREG(path.stat().st_mode) else None
    chunks = follower.chunks(stop) if follower else _read_pipe(path, stop)
    return Feed(str(path), chunks, stop, (str(path),), follower)


def _read_stdin(stop: Event) -> Chunks:
    yield from drain(descriptor := sys.stdin.fileno(), stop.is_set)
    status = os.fstat(descriptor)
    is_file = stat.S_ISREG(status.st_mode)
    if stop.is_set() and is_file and os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size:
        yield Gap("stopped before the end of the file on standard input")


def _read_pipe(path: Path, stop: Event) -> Chunks:
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        yield from drain(pipe.fileno(), stop.is_set)
