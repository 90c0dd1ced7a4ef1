"""Traces through the kernel's tracepoints, with bpftrace. The program never waits: events may be lost."""

import ctypes
import fcntl
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from threading import Event
from typing import IO

from tracecrf.capture import probes, tree
from tracecrf.capture.chunks import CHUNK, GRACE_SECONDS, IDLE, Chunks
from tracecrf.capture.decoding import Decoder, now
from tracecrf.capture.syntax import note
from tracecrf.capture.targets import Targets, cgroup_root
from tracecrf.errors import TracecrfError

_TRACEFS = "/sys/kernel/tracing"
_MOST_THREADS = 1 << 16
_BUFFER_PAGES, _LEAST_PAGES = 1 << 13, 1 << 8
"""For all CPUs together, and for each."""
_PIDFD_GETFD, _PERF_DISABLE, _PERF_QUERY_BPF = 438, 0x2401, 0xC008240A
_ROUNDS = 3
_REST_SECONDS, _SILENT_POLLS = 0.1, 200
_ROLL_CALL_MICROSECONDS = 1_000_000


class Unavailable(TracecrfError):
    """Says why the kernel's capture cannot be used here."""


class Bpftrace:
    def __init__(self, process: subprocess.Popen[bytes], messages: IO[bytes], workloads: list[str]) -> None:
        self._process, self._messages = process, messages
        self._cpus = _online_cpus()
        self.decoder = Decoder(self._cpus, workloads)
        self.has_ended = False
        self._has_backlog, self._silent_polls = False, 0
        self._output = process.stdout.fileno()  # type: ignore[union-attr]
        os.set_blocking(self._output, False)
        with suppress(PermissionError):
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, CHUNK)

    def read(self, rest_seconds: float = _REST_SECONDS) -> bytes:
        """Sleeps rather than waits on the pipe, where every line would wake us."""
        if not self._has_backlog:
            time.sleep(rest_seconds)
        try:
            data = os.read(self._output, CHUNK)
            self.has_ended, self._silent_polls = not data, 0
        except BlockingIOError:
            data, self._silent_polls = b"", self._silent_polls + 1
        self._has_backlog = len(data) > fcntl.fcntl(self._output, fcntl.F_GETPIPE_SZ) // 2
        return self.decoder.feed(data, final=self.has_ended)

    def fault(self) -> str | None:
        if self.has_ended:
            self._messages.seek(0)
            lines = self._messages.read().decode(errors="replace").strip().splitlines()
            lines = [line for line in lines if "RLIMIT_MEMLOCK" not in line]  # Harmless since Linux 5.11.
            errors = [line for line in lines if "error" in line.lower()] or lines or ["no message"]
            return f"bpftrace has ended with status {self._process.wait()} ({errors[0][:300]})"
        if self.decoder.complete_until and self._silent_polls > _SILENT_POLLS:
            return "bpftrace has fallen silent"
        return "the set of online CPUs has changed" if _online_cpus() != self._cpus else None


@contextmanager
def started(targets: Targets, selected: frozenset[str] | None, stop: Event) -> Iterator[Bpftrace]:
    """If we are killed, bpftrace dies of its next line, and the kernel removes its probes."""
    require_support(needs_host_pids=bool(targets.pids or targets.command))
    cpus = len(_online_cpus())
    keys = max(_MOST_THREADS, cpus * (probes.LOG_WORDS + probes.RECENT_FILES))
    rings = 1 if _version() >= (0, 18) else cpus
    settings = {
        "BPFTRACE_PERF_RB_PAGES": max(_LEAST_PAGES, _BUFFER_PAGES >> (rings - 1).bit_length()),
        "BPFTRACE_MAP_KEYS_MAX": keys,
        "BPFTRACE_MAX_MAP_KEYS": keys,  # Its name since 0.20.
    }
    with tempfile.TemporaryFile() as program, tempfile.TemporaryFile() as messages:
        program.write(
            probes.program(selected, cgroup_root().stat().st_ino if targets.cgroups else None).encode()
        )
        program.seek(0)
        with subprocess.Popen(
            with_tracefs(["bpftrace", "-q", "--no-warnings", "-"]),
            stdin=program,
            stdout=subprocess.PIPE,
            stderr=messages,
            env=os.environ | {name: str(value) for name, value in settings.items()},
            start_new_session=True,
        ) as process:
            try:
                bpftrace = Bpftrace(process, messages, [cgroup.workload for cgroup in targets.cgroups])
                _read_until(bpftrace, 0, stop)  # bpftrace prints nothing until every probe is in place.
                _stop_sampling(process.pid)
                _check_probes(bpftrace, stop)
                yield bpftrace
            finally:
                process.kill()


def _read_until(bpftrace: Bpftrace, microseconds: int, stop: Event) -> bytes:
    text = b""
    while bpftrace.decoder.complete_until <= microseconds and not stop.is_set():
        text += bpftrace.read(_REST_SECONDS / 5)
        if fault := bpftrace.fault():
            raise Unavailable(fault)
    return text


def _check_probes(bpftrace: Bpftrace, stop: Event) -> None:
    """Traces a program whose paths we know. Some versions of bpftrace misread memory and say nothing."""
    _tell_probes(probes.NEXT_CHILD)
    subprocess.run(["/bin/sh", "-c", ": </dev/fd/0"], stdin=subprocess.DEVNULL)
    text = _read_until(bpftrace, now(), stop)
    if (
        not re.search(rb'execve\("/bin/sh"\).*"/dev/fd/0".*</dev/null>', text, re.DOTALL)
        and not stop.is_set()
    ):
        raise Unavailable("its probes misread a known path, with this bpftrace on this kernel")


def with_tracefs(command: list[str]) -> list[str]:
    """Where tracefs is not mounted, the command gets a mount of its own, which goes with it."""
    if Path(_TRACEFS, "events").exists():
        return command
    return ["unshare", "-m", "sh", "-c", f'mount -t tracefs none {_TRACEFS} && exec "$@"', "-", *command]


def run(bpftrace: Bpftrace, command: list[str], stop: Event) -> Chunks:
    _tell_probes(probes.NEXT_CHILD)
    child = subprocess.Popen(command, executable=shutil.which(command[0]))
    bpftrace.decoder.live.add(child.pid)
    try:
        yield from _follow(bpftrace, child.pid, stop)
    finally:
        if stop.is_set():
            child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS if stop.is_set() or not bpftrace.decoder.live else 0)


def attach(bpftrace: Bpftrace, targets: Targets, stop: Event) -> Chunks:
    """The probes follow the children of a thread once it is named. This looks again for those born before.

    They find the threads of a cgroup themselves, each at its next call.
    """
    live, notes = bpftrace.decoder.live, []
    for number, cgroup in enumerate(targets.cgroups, 1):
        _tell_probes(number, probes.path_hash(map(os.fsencode, reversed(cgroup.path.parts))))
    if targets.cgroups:
        _tell_probes(probes.OUTSIDE)  # Under the hash 0, it says that all have been named.
    for _ in range(_ROUNDS if targets.pids else 0):
        for thread in tree.threads(*targets.pids):
            if thread not in live:
                notes.append(tree.attached(thread))
                _tell_probes(probes.THREAD, thread)
                live.add(thread)
    yield b"".join(notes)
    yield from _follow(bpftrace, os.getpid(), stop, is_endless=bool(targets.cgroups))


def _follow(bpftrace: Bpftrace, root: int, stop: Event, is_endless: bool = False) -> Chunks:
    decoder, told, stopped_at = bpftrace.decoder, 0, None
    missing: set[int] = set()
    roll_called_at = now()
    while decoder.live or is_endless:
        text = bpftrace.read()
        if stop.is_set():
            stopped_at = stopped_at or now()
        if decoder.lost > told:
            text += note(root, f"lost {decoder.lost - told} events")
            told = decoder.lost
        may_lack_exits = (told or not is_endless) and not probes.is_nested()
        if may_lack_exits and decoder.complete_until > roll_called_at + _ROLL_CALL_MICROSECONDS:
            text += b"".join(note(thread, "exited") for thread in sorted(missing & decoder.live))
            decoder.live -= missing
            missing = {thread for thread in decoder.live if not tree.is_running(thread)}
            roll_called_at = now()
        yield text or IDLE
        if stopped_at and (decoder.complete_until > stopped_at or bpftrace.has_ended):
            return
        if (decoder.live or is_endless) and (fault := bpftrace.fault()):
            raise TracecrfError(f"{fault}, and the program may run on unwatched")


def _stop_sampling(pid: int) -> None:
    """bpftrace hangs each probe on a perf event of CPU 0, which the kernel then samples, for nobody.

    That doubles what a call costs there. A tracepoint's probes run whether or not its event is enabled.
    """
    with suppress(OSError), FileIO(os.pidfd_open(pid)) as process:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if link.readlink().name == "anon_inode:[perf_event]":
                copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, process.fileno(), int(link.name), 0)
                with suppress(OSError, ValueError), FileIO(copy) as event:
                    fcntl.ioctl(event, _PERF_QUERY_BPF, bytes(8))  # Any other kind of event refuses this.
                    fcntl.ioctl(event, _PERF_DISABLE)


def _tell_probes(order: int, value: int = 0) -> None:
    """bpftrace takes no input, so a probe listens for this call, which does nothing."""
    with suppress(OSError):
        os.lseek(-probes.TOKEN, ctypes.c_int64(value).value, order)


def require_support(needs_host_pids: bool = True) -> None:
    if platform.machine() not in probes.MACHINES:
        raise Unavailable(f"it does not know {platform.machine()}")
    if os.geteuid():
        raise Unavailable("it needs root")
    if not shutil.which("bpftrace"):
        raise Unavailable("it needs bpftrace, which is not on the PATH")
    if not Path("/sys/kernel/btf/vmlinux").exists():
        raise Unavailable("it needs a kernel with BTF")
    if needs_host_pids and probes.is_nested():
        raise Unavailable("it needs the host's PID namespace")


def _version() -> tuple[int, ...]:
    text = subprocess.run(["bpftrace", "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _online_cpus() -> list[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", Path("/sys/devices/system/cpu/online").read_text())
    return [cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)]
