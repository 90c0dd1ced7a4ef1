"""Chooses how to trace a command or a running process, and says so."""

import shutil
from contextlib import ExitStack, closing
from threading import Event

from tracecrf.capture import kernel, strace, tree
from tracecrf.capture.chunks import Chunks
from tracecrf.capture.selection import ONLY_OBJECTS
from tracecrf.capture.syntax import note
from tracecrf.errors import TracecrfError
from tracecrf.terminal import tell


def trace(target: list[str] | int, capture: str, stop: Event, only_objects: bool = False) -> Chunks:
    """Gives whole lines in strace's syntax. The message comes once a running process is being traced."""
    with ExitStack() as cleanup:
        chunks, message = _start(target, capture, stop, only_objects, cleanup)
        if stop.is_set():
            return
        if isinstance(target, list):
            tell(message)
        is_first = True
        for chunk in cleanup.enter_context(closing(chunks)):
            if is_first and isinstance(chunk, bytes) and chunk:
                is_first, (pid, time, _) = False, chunk.split(maxsplit=2)
                if isinstance(target, list):
                    chunk = note(int(pid), tree.launched(), float(time)) + chunk
                else:
                    tell(message)
                chunk = note(int(pid), ONLY_OBJECTS, float(time)) * only_objects + chunk
            yield chunk


def _start(
    target: list[str] | int, capture: str, stop: Event, only_objects: bool, cleanup: ExitStack
) -> tuple[Chunks, str]:
    reason = "you asked for it"
    if capture != "strace":
        try:
            bpftrace = cleanup.enter_context(kernel.started(only_objects, stop))
        except kernel.Unavailable as error:
            reason = f"the kernel's capture is not available: {error}"
            if capture == "kernel":
                raise TracecrfError(reason) from None
        else:
            message = "Tracing through the kernel, with bpftrace, as that costs the program least."
            if isinstance(target, list):
                return kernel.run(bpftrace, target, stop), message
            return kernel.attach(bpftrace, target, stop), message
    if not shutil.which("strace"):
        also = "" if capture == "strace" else f". And {reason}"
        raise TracecrfError(f"tracing needs strace, which is not on the PATH: install it{also}")
    message = f"Tracing with strace, which slows a busy program, as {reason}."
    if isinstance(target, list):
        return strace.run(target, stop, only_objects), message
    return strace.attach(target, stop, only_objects), message
