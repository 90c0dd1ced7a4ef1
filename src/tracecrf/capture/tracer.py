"""Chooses how to trace some targets, says so, and tells when one of them is gone."""

import math
import os
import re
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from threading import Event

from tracecrf.capture import kernel, probes, strace, tree
from tracecrf.capture.chunks import IDLE, Chunks, Gone
from tracecrf.capture.selection import ONLY_OBJECTS
from tracecrf.capture.syntax import note
from tracecrf.capture.targets import Targets
from tracecrf.errors import TracecrfError
from tracecrf.terminal import tell

_LOOK_SECONDS, _RESTART_SECONDS = 0.5, 3.0
"""A cgroup that is empty for longer is not merely being restarted."""


def trace(
    targets: Targets, stop: Event, selected: frozenset[str] | None = None, seconds: float | None = None
) -> Chunks:
    """Gives whole lines in strace's syntax. After so many `seconds` of tracing, it sets `stop`.

    First comes IDLE, at once: bpftrace is then compiling, and nothing is traced yet. Running targets are
    traced once the next chunk has come.
    """
    with ExitStack() as cleanup:
        bpftrace = obstacle = None
        needs_host_pids = bool(targets.pids or targets.command)
        if targets.capture != "strace" and not (obstacle := kernel.what_is_missing(needs_host_pids)):
            bpftrace = cleanup.enter_context(closing(kernel.Bpftrace(targets, selected)))
        yield IDLE
        notes = [ONLY_OBJECTS] * bool(selected)
        if bpftrace and not (obstacle := bpftrace.check(stop)):
            message = "Tracing through the kernel, with bpftrace, as that costs the program least."
            chunks = bpftrace.run(stop) if targets.command else bpftrace.attach(stop)
            notes += ["io_uring followed"] * probes.has_ring()
        else:
            cleanup.close()
            message = f"Tracing with strace, which slows a busy program, as {_why_strace(targets, obstacle)}."
            chunks = (strace.run if targets.command else strace.attach)(targets, stop, selected)
        if stop.is_set():
            return
        if targets.command:
            tell(message)
            notes.append(tree.launched())
        presence, is_first, stop_at = _Presence(targets), True, time.monotonic() + (seconds or math.inf)
        for chunk in cleanup.enter_context(closing(chunks)):
            if is_first and isinstance(chunk, bytes) and (chunk or targets.cgroups):
                is_first, (pid, stamp) = False, chunk.split(maxsplit=2)[:2] or (os.getpid(), 0)
                chunk = b"".join(note(int(pid), text, float(stamp)) for text in notes) + chunk
                if not targets.command:
                    tell(message)
                    _tell_systemd()
            yield chunk
            yield from presence.look()
            if time.monotonic() > stop_at:
                stop.set()
        if not stop.is_set():
            yield from presence.look(at_once=True)


def _why_strace(targets: Targets, obstacle: str | None) -> str:
    """Raises an error if strace cannot stand in for the kernel's capture."""
    reason = f"the kernel's capture is not available: {obstacle}" if obstacle else "you asked for it"
    if targets.capture == "kernel" or targets.cgroups:
        raise TracecrfError(reason)
    if not shutil.which("strace"):
        also = f". And {reason}" if obstacle else ""
        raise TracecrfError(f"tracing needs strace, which is not on the PATH: install it{also}")
    return reason


def _tell_systemd() -> None:
    """Under `Type=notify`, the units that come after ours wait for this."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", re.sub("^@", "\0", address))


class _Presence:
    def __init__(self, targets: Targets) -> None:
        self._checks: dict[Gone, Callable[[], bool]] = {
            Gone(f"process {pid}"): partial(tree.is_alive, pid) for pid in targets.pids
        } | {Gone(cgroup.workload, cgroup.path): cgroup.is_populated for cgroup in targets.cgroups}
        self._looked_at = time.monotonic()
        self._seen_at = dict.fromkeys(self._checks, self._looked_at)
        """Of the targets that have not been reported since."""

    def look(self, at_once: bool = False) -> Chunks:
        if (now := time.monotonic()) < self._looked_at + _LOOK_SECONDS and not at_once:
            return
        self._looked_at = now
        for target, is_there in self._checks.items():
            if is_there():
                self._seen_at[target] = now
            elif target in self._seen_at and (
                not target.cgroup or now > self._seen_at[target] + _RESTART_SECONDS
            ):
                del self._seen_at[target]
                yield target
