"""How soon `watch` traces a cgroup, and what it takes for one workload and for 50. Needs root."""

import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from try_targets import remove_cgroup

from benchmarks.harness import TRACECRF, Row, require
from tracecrf.capture.targets import cgroup_root
from tracecrf.capture.tree import status, threads

STARTS, SECONDS = 3, 5
SERVICE = "import time\nwhile True: open('/etc/passwd').close(); time.sleep(0.01)"


@contextmanager
def own_cgroup() -> Iterator[Path]:
    (folder := cgroup_root() / f"tracecrf-benchmark-{secrets.token_hex(4)}").mkdir()
    try:
        yield folder
    finally:
        remove_cgroup(folder)


def entering(cgroup: Path) -> list[str]:
    """Goes before a command."""
    cgroup.mkdir(exist_ok=True)
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs"; exec "$@"', str(cgroup)]


@contextmanager
def tracing(*arguments: str | Path) -> Iterator[subprocess.Popen]:
    """Gives `tracecrf` once it is tracing, stops it as Ctrl-C would, and requires that it lost nothing."""
    with subprocess.Popen(
        [TRACECRF, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            require(b"Tracing" in (messages := process.stderr.readline()), messages.decode())
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            messages = process.stderr.read()
    require(process.returncode in (0, 1), f"not every call was judged:\n{messages.decode()}")


def cpu_seconds(pid: int) -> float:
    """Of a tree's running threads."""
    return sum(int(Path(f"/proc/{tid}/schedstat").read_text().split()[0]) for tid in threads(pid)) / 1e9


def megabytes(pid: int) -> float:
    """Resident, of a process and its tracer."""
    processes = {fields["Tgid"]: fields for fields in map(status, threads(pid)) if "VmRSS" in fields}
    return sum(int(fields["VmRSS"].split()[0]) for fields in processes.values()) / 1024


def run(device: str) -> Iterator[Row]:
    for count in (1, 50):
        with own_cgroup() as parent, tempfile.TemporaryDirectory() as folder:
            targets, detector, starts = [], Path(folder, "detector"), []
            for number in range(count):
                subprocess.Popen([*entering(parent / str(number)), sys.executable, "-IS", "-c", SERVICE])
                targets += ["--cgroup", parent / str(number)]
            with tracing("learn", "--output", detector, *targets):
                time.sleep(2)
            for turn in range(STARTS):
                start = time.perf_counter()
                with tracing("watch", detector, *targets) as watch:
                    starts.append(time.perf_counter() - start)
                    time.sleep(2)
                    if turn == STARTS - 1:
                        before = cpu_seconds(watch.pid)
                        time.sleep(SECONDS)
                        share, size = (cpu_seconds(watch.pid) - before) / SECONDS, megabytes(watch.pid)
            note = f"then {size:.0f} MB with bpftrace, and {share:.0%} of a core"
            yield Row(f"from watch to tracing: {count} x 100 opens a second", median(starts), note=note)
