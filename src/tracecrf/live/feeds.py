"""Where `watch` gets its bytes: standard input, a growing log, or a command under strace."""

import os
import select
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from tracecrf.errors import TracecrfError

IDLE, NEW_FILE = object(), object()
"""Besides bytes, a feed gives IDLE when nothing is waiting, and NEW_FILE when the log has been replaced."""

Chunks = Generator[object, None, None]

CHUNK = 1 << 20
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0
_REMEMBERED = 256


@dataclass(frozen=True)
class Feed:
    name: str
    open: Callable[[Event], Chunks]
    """Gives chunks until the input ends or the event is set."""
    kind: str | None = None


def choose_feed(target: list[str], is_command: bool) -> Feed:
    if is_command:
        if not shutil.which("strace"):
            raise TracecrfError("watching a command needs strace, which is not on the PATH: install it")
        if not shutil.which(target[0]):
            raise TracecrfError(f"there is no command {target[0]}")
        return Feed(Path(target[0]).name, partial(_trace, target), "strace")
    if len(target) > 1:
        raise TracecrfError("watch follows one file; to run a command, put -- before it")
    if target == ["-"]:
        return Feed("<stdin>", lambda stop: _drain(sys.stdin.fileno(), stop.is_set))
    path = Path(target[0]).expanduser()
    if path.is_dir():
        raise TracecrfError(f"{path} is a folder: watch follows one file, and scan reads folders")
    return Feed(str(path), partial(_follow if stat.S_ISREG(path.stat().st_mode) else _read_pipe, path))


def _drain(descriptor: int, should_stop: Callable[[], bool]) -> Chunks:
    """A pipe gives little at a time, so this gathers all that is waiting into one chunk."""
    chunk = bytearray()
    while not should_stop():
        if select.select([descriptor], [], [], 0.001 if chunk else _POLL_SECONDS)[0]:
            if not (data := os.read(descriptor, CHUNK)):
                break
            if not chunk:
                deadline = time.monotonic() + _POLL_SECONDS
            chunk += data
            if len(chunk) < CHUNK and time.monotonic() < deadline:
                continue
        yield bytes(chunk) or IDLE
        chunk.clear()
    yield bytes(chunk)


def _read_pipe(path: Path, stop: Event) -> Chunks:
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        yield from _drain(pipe.fileno(), stop.is_set)


def _follow(path: Path, stop: Event) -> Chunks:
    while not stop.is_set():
        with path.open("rb", buffering=0) as log:
            position, last = 0, b""
            # A log that is cut and refilled between two looks may be no shorter, but its bytes differ.
            while os.pread(log.fileno(), len(last), position - len(last)) == last:
                leaving, size = stop.is_set() or _replaced(path, log.fileno()), os.fstat(log.fileno()).st_size
                while data := log.read(CHUNK if not leaving else min(CHUNK, max(size - position, 0))):
                    position, last = position + len(data), (last + data)[-_REMEMBERED:]
                    yield data
                    if not leaving:
                        break
                if leaving:
                    break
                if not data:
                    yield IDLE
                    time.sleep(_POLL_SECONDS)
        if not stop.is_set():
            yield NEW_FILE


def _replaced(path: Path, descriptor: int) -> bool:
    """The writer keeps the old file until it reopens, so the new one counts once it holds something."""
    with suppress(FileNotFoundError):
        current = path.stat()
        return current.st_size > 0 and not os.path.samestat(current, os.fstat(descriptor))
    return False


def _trace(command: list[str], stop: Event) -> Chunks:
    with ExitStack() as cleanup:
        fifo = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tracecrf-")), "calls")
        os.mkfifo(fifo)
        descriptor = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
        cleanup.callback(os.close, descriptor)
        # With -o, strace ignores SIGTERM unless -I 2 says otherwise. -s 0 keeps strings out of the pipe.
        tracer = subprocess.Popen(["strace", "-f", "-ttt", "-s", "0", "-I", "2", "-o", fifo, "--", *command])
        cleanup.callback(_end, tracer)
        give_up, traced = None, False

        def should_stop() -> bool:
            nonlocal give_up
            if stop.is_set() and give_up is None:
                tracer.terminate()
                give_up = time.monotonic() + _GRACE_SECONDS
            if give_up is not None and time.monotonic() > give_up:
                return True
            return tracer.poll() is not None and not select.select([descriptor], [], [], 0)[0]

        for chunk in _drain(descriptor, should_stop):
            traced = traced or (isinstance(chunk, bytes) and b"(" in chunk)
            yield chunk
        if not traced and not stop.is_set():
            raise TracecrfError(
                "strace traced nothing; its own message is above. If it is not allowed to trace: a container "
                "needs --cap-add=SYS_PTRACE, kernel.yama.ptrace_scope must be below 2, and a process "
                "can have only one tracer"
            )


def _end(tracer: subprocess.Popen[bytes]) -> None:
    """strace passes SIGTERM on to the command, and detaches."""
    tracer.terminate()
    with suppress(subprocess.TimeoutExpired):
        tracer.wait(_GRACE_SECONDS)
    tracer.kill()
    tracer.wait()
