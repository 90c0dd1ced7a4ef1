"""Runs a command under strace. Only the user's stop ends the command: if we fail, it runs on."""

import os
import select
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event

from tracecrf.errors import TracecrfError
from tracecrf.live.chunks import Chunks, drain

_GRACE_SECONDS = 2.0


def trace(target: list[str], stop: Event, only_objects: bool = False) -> Chunks:
    if only_objects:
        target = ["-e", "trace=%file,%process,connect,bind", *target]
    with ExitStack() as cleanup:
        folder = tempfile.TemporaryDirectory()  # With our name in it, `pkill -HUP -f` would hit strace too.
        fifo = Path(cleanup.enter_context(folder), "calls")
        os.mkfifo(fifo)
        descriptor = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
        cleanup.callback(os.close, descriptor)
        # With -o, strace ignores SIGTERM unless -I 2 says otherwise. -s 0 keeps strings out of the pipe.
        tracer = subprocess.Popen(["strace", "-f", "-ttt", "-s", "0", "-I", "2", "-o", fifo, *target])
        cleanup.callback(_end, tracer, stop)
        cleanup.callback(cleanup.enter_context(_guard(tracer, descriptor)).kill)
        give_up, traced = None, False

        def should_stop() -> bool:
            nonlocal give_up
            if stop.is_set() and give_up is None:
                tracer.terminate()
                give_up = time.monotonic() + _GRACE_SECONDS
            if give_up is not None and time.monotonic() > give_up:
                return True
            return tracer.poll() is not None and not select.select([descriptor], [], [], 0)[0]

        for chunk in drain(descriptor, should_stop):
            if not traced and isinstance(chunk, bytes) and b"(" in chunk:
                traced = True
                folder.cleanup()
            yield chunk
        if not traced and not stop.is_set():
            raise TracecrfError(
                "strace traced nothing; its own message is above. If it is not allowed to trace: a container "
                "needs --cap-add=SYS_PTRACE, kernel.yama.ptrace_scope must be below 2, and a process "
                "can have only one tracer"
            )


def _guard(tracer: subprocess.Popen[bytes], descriptor: int) -> subprocess.Popen[bytes]:
    """Kills strace if we are killed, and keeps its pipe open till then: it would pass SIGPIPE on."""
    return subprocess.Popen(
        ["/bin/sh", "-c", f"read -r nothing; kill -KILL {tracer.pid}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,
    )


def _end(tracer: subprocess.Popen[bytes], stop: Event) -> None:
    """strace passes SIGTERM on to the command. When it is killed, the kernel lets the command go."""
    if stop.is_set():
        tracer.terminate()
        with suppress(subprocess.TimeoutExpired):
            tracer.wait(_GRACE_SECONDS)
    tracer.kill()
    tracer.wait()
