"""Where `watch` gets its bytes: standard input, a pipe, a growing log, or a process tree that we trace."""

import os
import shutil
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from tracecrf.capture import tree
from tracecrf.capture.chunks import Chunks, Gap, drain
from tracecrf.capture.tracer import trace
from tracecrf.errors import TracecrfError
from tracecrf.live.following import follow


@dataclass(frozen=True)
class Feed:
    name: str
    open: Callable[..., Chunks]
    """Gives chunks until the input ends or its argument, an event, is set.

    With `only_objects`, a feed that we trace ourselves leaves out the calls that name no object.
    """
    inputs: tuple[str, ...] = ()
    """What may name a file that the feed needs."""
    is_traced: bool = False
    """By ourselves. Then it is in strace's syntax, and shows the end of every process."""
    is_log: bool = False
    """Then its writer never notices that we have gone."""


def choose_feed(target: list[str], is_command: bool, pid: int | None = None, capture: str = "auto") -> Feed:
    if (pid is None) == (not target):
        raise TracecrfError(
            "give either -p PID or what to trace or follow" + (", not both" if target else "")
        )
    if pid is not None:
        pid = tree.leader(pid)
        return Feed(tree.status(pid).get("Name", str(pid)), partial(trace, pid, capture), is_traced=True)
    if is_command:
        if not (program := shutil.which(target[0])):
            raise TracecrfError(f"there is no command {target[0]}")
        inputs = program, *target[1:]
        return Feed(Path(target[0]).name, partial(trace, target, capture), inputs, is_traced=True)
    if capture != "auto":
        raise TracecrfError("--capture is for a command or -p, and a file is read as it is")
    if len(target) > 1:
        raise TracecrfError("watch follows one file; to run a command, put -- before it")
    if target == ["-"]:
        if not sys.stdin:
            raise TracecrfError("standard input is closed")
        return Feed("<stdin>", _as_it_is(_read_stdin), ("/dev/stdin",))
    path = Path(target[0]).expanduser()
    if path.is_dir():
        raise TracecrfError(f"{path} is a folder: watch follows one file, and scan reads folders")
    is_log = stat.S_ISREG(path.stat().st_mode)
    read = partial(follow if is_log else _read_pipe, path)
    return Feed(str(path), _as_it_is(read), (str(path),), is_log=is_log)


def _as_it_is(read: Callable[[Event], Chunks]) -> Callable[..., Chunks]:
    return lambda stop, only_objects=False: read(stop)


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
