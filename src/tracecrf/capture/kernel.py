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
from contextlib import suppress
from io import FileIO
from pathlib import Path
from threading import Event

from tracecrf.capture import probes, tree
from tracecrf.capture.chunks import CHUNK, GRACE_SECONDS, IDLE, Chunks
from tracecrf.capture.decoding import Decoder, now
from tracecrf.capture.syntax import note
from tracecrf.capture.targets import Targets, cgroup_root
from tracecrf.errors import TracecrfError

_TRACEFS = "/sys/kernel/tracing"
_MOST_THREADS = 1 << 16
_BUFFER_PAGES, _LEAST_PAGES = 1 << 13, 1 << 8
"""For all CPUs together, and for each. From 0.18 they share one ring, whose pages are mapped twice."""
_PIDFD_GETFD, _PERF_DISABLE, _PERF_QUERY_BPF = 438, 0x2401, 0xC008240A
_SEARCHES = 3
"""For the threads of a process tree."""
_REST_SECONDS, _SILENT_POLLS = 0.1, 200
_LOOK_MICROSECONDS = 1_000_000
"""Between two looks for threads whose end was lost."""


class Bpftrace:
    """It starts to compile the probes at once. If we are killed, it ends when it next prints a line."""

    def __init__(self, targets: Targets, selected: frozenset[str] | None) -> None:
        self._targets, self._cpus = targets, _online_cpus()
        self._decoder = Decoder(self._cpus, [cgroup.workload for cgroup in targets.cgroups])
        self._has_ended, self._has_backlog, self._silent_polls = False, False, 0
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile("w+") as program:
            program.write(probes.program(selected, cgroup_root().stat().st_ino if targets.cgroups else None))
            program.seek(0)
            self._process = subprocess.Popen(
                with_tracefs(["bpftrace", "-q", "--no-warnings", "-"]),
                stdin=program,
                stdout=subprocess.PIPE,
                stderr=self._messages,
                env=os.environ | _settings(len(self._cpus)),
                start_new_session=True,
            )
        self._output = self._process.stdout.fileno()  # type: ignore[union-attr]
        os.set_blocking(self._output, False)
        with suppress(PermissionError):
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, CHUNK)

    def close(self) -> None:
        with self._messages, self._process:
            self._process.kill()

    def check(self, stop: Event) -> str | None:
        """Waits for the probes, and says what is wrong with them, if anything.

        It traces a program whose paths we know, since some versions of bpftrace silently misread memory.
        """
        self._read_until(0, stop)  # bpftrace prints nothing until every probe is in place.
        if fault := self._fault():
            return fault
        _stop_sampling(self._process.pid)
        _tell_probes(probes.NEXT_CHILD)
        subprocess.run(["/bin/sh", "-c", ": </dev/fd/0"], stdin=subprocess.DEVNULL)
        text = self._read_until(now(), stop)
        if stop.is_set() or re.search(rb'execve\("/bin/sh"\).*"/dev/fd/0".*</dev/null>', text, re.DOTALL):
            return None
        return self._fault() or "its probes misread a known path, with this bpftrace on this kernel"

    def run(self, stop: Event) -> Chunks:
        command, live = self._targets.command, self._decoder.live
        _tell_probes(probes.NEXT_CHILD)
        child = subprocess.Popen(command, executable=shutil.which(command[0]))
        live.add(child.pid)
        try:
            yield from self._follow(child.pid, stop)
        finally:
            if stop.is_set():
                child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS if stop.is_set() or not live else 0)

    def attach(self, stop: Event) -> Chunks:
        """The probes follow a thread's children once it is named. Further searches find those born before.

        They find the threads of a cgroup themselves, each at its next call.
        """
        targets, live, notes = self._targets, self._decoder.live, []
        for number, cgroup in enumerate(targets.cgroups, 1):
            _tell_probes(number, probes.path_hash(map(os.fsencode, reversed(cgroup.path.parts))))
        if targets.cgroups:
            _tell_probes(probes.OUTSIDE)  # Under the hash 0, it says that all have been named.
        for _ in range(_SEARCHES if targets.pids else 0):
            for thread in tree.threads(*targets.pids):
                if thread not in live:
                    notes.append(tree.attached(thread))
                    _tell_probes(probes.THREAD, thread)
                    live.add(thread)
        yield b"".join(notes)
        yield from self._follow(os.getpid(), stop)

    def _follow(self, root: int, stop: Event) -> Chunks:
        decoder, is_endless = self._decoder, bool(self._targets.cgroups)
        told, stopped_at, looked_at = 0, None, now()
        missing: set[int] = set()
        while decoder.live or is_endless:
            text = self._read(_REST_SECONDS)
            if stop.is_set():
                stopped_at = stopped_at or now()
            if decoder.lost > told:
                text += note(root, f"lost {decoder.lost - told} events")
                told = decoder.lost
            may_lack_exits = (told or not is_endless) and not probes.is_nested()
            if may_lack_exits and decoder.complete_until > looked_at + _LOOK_MICROSECONDS:
                text += b"".join(note(thread, "exited") for thread in sorted(missing & decoder.live))
                decoder.live -= missing
                missing, looked_at = {thread for thread in decoder.live if not tree.is_running(thread)}, now()
            yield text or IDLE
            if stopped_at and (decoder.complete_until > stopped_at or self._has_ended):
                return
            if (decoder.live or is_endless) and (fault := self._fault()):
                raise TracecrfError(f"{fault}, and the program may run on unwatched")

    def _read_until(self, microseconds: int, stop: Event) -> bytes:
        text = b""
        while self._decoder.complete_until <= microseconds and not stop.is_set() and not self._fault():
            text += self._read(_REST_SECONDS / 5)
        return text

    def _read(self, rest_seconds: float) -> bytes:
        """Sleeps rather than waits on the pipe, where every line would wake us."""
        if not self._has_backlog:
            time.sleep(rest_seconds)
        try:
            data = os.read(self._output, CHUNK)
            self._has_ended, self._silent_polls = not data, 0
        except BlockingIOError:
            data, self._silent_polls = b"", self._silent_polls + bool(self._decoder.complete_until)
        self._has_backlog = len(data) > fcntl.fcntl(self._output, fcntl.F_GETPIPE_SZ) // 2
        return self._decoder.feed(data, final=self._has_ended)

    def _fault(self) -> str | None:
        if self._has_ended:
            self._messages.seek(0)
            lines = self._messages.read().decode(errors="replace").strip().splitlines()
            lines = [line for line in lines if "RLIMIT_MEMLOCK" not in line]  # Harmless since Linux 5.11.
            errors = [line for line in lines if "error" in line.lower()] or lines or ["no message"]
            return f"bpftrace has ended with status {self._process.wait()} ({errors[0][:300]})"
        if self._silent_polls > _SILENT_POLLS:
            return "bpftrace has fallen silent"
        return "the set of online CPUs has changed" if _online_cpus() != self._cpus else None


def what_is_missing(needs_host_pids: bool = True) -> str | None:
    if platform.machine() not in probes.MACHINES:
        return f"it does not know {platform.machine()}"
    if os.geteuid():
        return "it needs root"
    if not shutil.which("bpftrace"):
        return "it needs bpftrace, which is not on the PATH"
    if not Path("/sys/kernel/btf/vmlinux").exists():
        return "it needs a kernel with BTF"
    return "it needs the host's PID namespace" if needs_host_pids and probes.is_nested() else None


def with_tracefs(command: list[str]) -> list[str]:
    """Where tracefs is not mounted, the command gets a mount of its own, which goes with it."""
    if Path(_TRACEFS, "events").exists():
        return command
    return ["unshare", "-m", "sh", "-c", f'mount -t tracefs none {_TRACEFS} && exec "$@"', "-", *command]


def _settings(cpus: int) -> dict[str, str]:
    version = re.findall(
        r"\d+", subprocess.run(["bpftrace", "--version"], capture_output=True, text=True).stdout
    )
    mappings = 2 if tuple(map(int, version[:2])) >= (0, 18) else cpus
    keys = str(max(_MOST_THREADS, cpus * (probes.LOG_WORDS + probes.SLOTS)))
    return {
        "BPFTRACE_PERF_RB_PAGES": str(max(_LEAST_PAGES, _BUFFER_PAGES >> (mappings - 1).bit_length())),
        "BPFTRACE_MAP_KEYS_MAX": keys,
        "BPFTRACE_MAX_MAP_KEYS": keys,  # Its name since 0.20.
    }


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


def _online_cpus() -> list[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", Path("/sys/devices/system/cpu/online").read_text())
    return [cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)]
