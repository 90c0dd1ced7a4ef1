"""Traces with strace, which stops the program at every call. Only the user's stop ends a command.

`--seccomp-bpf` would spare the calls that are not wanted. But its filter outlives strace, and the program's
wanted calls would then fail for good.
"""

import fcntl
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from threading import Event
from typing import NamedTuple

from tracecrf.capture import relay, tree
from tracecrf.capture.chunks import CHUNK, GRACE_SECONDS, IDLE, POLL_SECONDS, Chunks, Gap, drain
from tracecrf.capture.selection import DECODED_CALLS, Selection
from tracecrf.capture.targets import Targets
from tracecrf.errors import TracecrfError

_ATTEMPTS = 10
_REGISTERS = re.compile(rb"^(\d+ +[\d.]+ \w+\()(?:0, )*0x[0-9a-fx, ]+?(?=\)| <)", re.MULTILINE)
"""The arguments under raw=. One that a call does not use may hold a scrap of the program's data."""
_OWN_FOLDER = re.compile(rb"(?<=[( ])AT_FDCWD<[^<>\n\"]*>(?=,)")
"""Under -y. The reader follows the folder by the names that the program used, as in the kernel's capture."""
_NOT_ALLOWED = (
    "strace traced nothing; its own message is above. If it is not allowed to trace: a container needs "
    "--cap-add=SYS_PTRACE, kernel.yama.ptrace_scope must be below 2 (0 for -p, unless you are root), and a "
    "process can have only one tracer"
)


class _Strace(NamedTuple):
    process: subprocess.Popen[bytes]
    log: FileIO
    """Our end of the pipe that strace writes. Once it is closed, the relay ends with strace."""
    output: int
    """Of the relay."""


def run(targets: Targets, stop: Event, selected: frozenset[str] | None) -> Chunks:
    with _started(["--", *targets.command], stop, selected) as strace:
        yield from _follow(strace, stop, selected)


def attach(targets: Targets, stop: Event, selected: frozenset[str] | None) -> Chunks:
    """strace misses a child that is born as it attaches, so it then lets go and tries again."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        threads = tree.threads(*targets.pids)
        notes = b"".join(map(tree.attached, threads))
        one_of_each_process = {tree.status(thread).get("Tgid"): thread for thread in reversed(threads)}
        arguments = [f"--attach={thread}" for thread in one_of_each_process.values() or targets.pids]
        with _started(arguments, stop, selected) as strace:
            tracer = str(strace.process.pid)
            while not (_attached(threads, tracer) or stop.is_set() or strace.process.poll() is not None):
                if select.select([strace.output], [], [], POLL_SECONDS / 10)[0]:
                    break
            missed = {thread for thread in tree.threads(*targets.pids) if not _attached([thread], tracer)}
            if strace.process.poll() is not None and missed:
                raise TracecrfError(_NOT_ALLOWED)
            if attempts_left and missed.difference(threads):
                continue
            yield notes
            if missed and not stop.is_set():
                yield Gap(f"strace could not attach to every thread (threads: {len(missed):,})")
            yield from _follow(strace, stop, selected, has_traced=True)
            return


def _attached(threads: list[int], tracer: str) -> bool:
    return all(tree.status(each).get("TracerPid") == tracer or not tree.is_running(each) for each in threads)


@contextmanager
def _started(target: list[str], stop: Event, selected: frozenset[str] | None) -> Iterator[_Strace]:
    is_command = target[0] == "--"
    options = ["-q", "-f", "-ttt", "-y", "--pidns-translation"]
    options += ["-I2"]  # With -o, strace would otherwise ignore SIGTERM.
    options += ["-s0", f"-eraw=!{_listed(DECODED_CALLS)}"]  # These keep data out of the log.
    options += ["-eabbrev=!sendmmsg"]  # Or its peers would be left out with its data.
    options += [f"-etrace={_listed(selected)}"] if selected else []
    with ExitStack() as cleanup:
        read_end, write_end = os.pipe()
        source, log = (cleanup.enter_context(FileIO(*end)) for end in ((read_end, "r"), (write_end, "w")))
        with suppress(PermissionError):
            fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, CHUNK)
        # By this path, a command does not inherit the pipe. In its own session, strace is safe from Ctrl-Z.
        arguments = ["strace", *options, "-o", f"/proc/{os.getpid()}/fd/{write_end}", *target]
        tracer = subprocess.Popen(arguments, start_new_session=not is_command)
        try:
            relayer = subprocess.Popen(
                [sys.executable, "-IS", relay.__file__, str(tracer.pid)],
                stdin=source,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            cleanup.callback(cleanup.enter_context(relayer).kill)
            yield _Strace(tracer, log, relayer.stdout.fileno())  # type: ignore[union-attr]
        finally:
            # strace passes SIGTERM on to a command. When it is killed, the kernel lets the command go.
            if stop.is_set() or not is_command:
                tracer.terminate()
                with suppress(subprocess.TimeoutExpired):
                    tracer.wait(GRACE_SECONDS)
            tracer.kill()
            tracer.wait()


def _listed(calls: frozenset[str]) -> str:
    return ",".join(f"?{call}" for call in sorted(calls))


def _follow(
    strace: _Strace, stop: Event, selected: frozenset[str] | None, has_traced: bool = False
) -> Chunks:
    """Gives whole lines."""
    selection, rest, give_up = Selection(selected) if selected else None, b"", None
    for chunk in drain(strace.output, lambda: False):
        if stop.is_set() and give_up is None:
            strace.process.terminate()
            give_up = time.monotonic() + GRACE_SECONDS
        if give_up is not None and time.monotonic() > give_up:
            strace.process.kill()
        if strace.process.poll() is not None:
            strace.log.close()
        if isinstance(chunk, bytes):
            lines, newline, rest = (rest + chunk).rpartition(b"\n")
            if not has_traced and re.match(rb".* = -1 \w+ \([\w /]+\)$", lines, re.MULTILINE):
                raise TracecrfError("the command could not be run")
            has_traced |= bool(lines)
            lines += newline
            chunk = _OWN_FOLDER.sub(
                b"AT_FDCWD", _REGISTERS.sub(rb"\1", selection(lines) if selection else lines)
            )
        yield chunk or IDLE
    if not has_traced and not stop.is_set():
        raise TracecrfError(_NOT_ALLOWED)
