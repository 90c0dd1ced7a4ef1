"""The commands on logs with objects: a real nginx, objects that never repeat, and a thousand programs."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from servers import SERVERS

from benchmarks.commands import timed, under_load
from benchmarks.harness import TRACECRF, Row, require, time_command
from benchmarks.reading import write
from tracecrf import Detector

_CALLS = ("read", "write", "close", "fstat", "lseek", "ioctl", "kill", "dup2", "socket", "pipe2", "fsync")


def sessions(count: int, seed: int) -> Iterator[str]:
    """Each in a folder of its own."""
    yield '1 1700000000.0 execve("/usr/bin/server", [], NULL) = 0\n'
    for number in np.random.default_rng(seed).integers(1 << 62, size=count).tolist():
        yield f'1 1700000000.0 openat(AT_FDCWD, "/srv/{number % 256:02x}/{number:016x}/state", O_RDWR) = 3\n'
        yield from (f"1 1700000000.0 {call}(3) = 0\n" for call in ("fstat", "read", "write", "close"))


def programs(runs: int) -> Iterator[str]:
    """A thousand, each with calls and a file of its own."""
    yield '1 1700000000.0 execve("/usr/bin/launcher", [], NULL) = 0\n'
    for pid in range(2, runs + 2):
        name = _word(pid % 1000)
        own = np.random.default_rng(pid % 1000).choice(_CALLS, 8).tolist()
        yield f"1 1700000000.0 vfork() = {pid}\n"
        yield f'{pid} 1700000000.0 execve("/usr/bin/{name}", [], NULL) = 0\n'
        yield f'{pid} 1700000000.0 openat(AT_FDCWD, "/etc/{name}/main.conf", O_RDONLY) = 3\n'
        yield from (f"{pid} 1700000000.0 {call}(3) = 0\n" for call in own * 12)
        yield f"{pid} 1700000000.0 +++ exited with 0 +++\n"


def workloads(requests: int) -> Iterator[str]:
    """Fifty units, each with 2,000 files of its own that it reads again and again."""
    for unit in range(50):
        yield f'{unit + 2} 1700000000.0 +++ attached exe="/bin/web" workload="{_word(unit)}.service" +++\n'
    for request in range(requests):
        unit, file = request % 50, request // 50 % 2000
        path = f"/srv/{_word(unit)}/{_word(file // 10)}/{_word(file)}"
        yield f'{unit + 2} 1700000000.0 openat(AT_FDCWD, "{path}", O_RDONLY) = 3\n'
        yield from (
            f"{unit + 2} 1700000000.0 {call}(3) = 0\n" for call in ("fstat", "read", "write", "close")
        )


def _word(number: int) -> str:
    return "".join(chr(107 + int(digit)) for digit in f"{number:04}")


def learn_and_watch(work: str, normal: Path, later: Path, folder: Path) -> Iterator[Row]:
    detector = folder / "learned.safetensors"
    seconds, megabytes = time_command(TRACECRF, "learn", normal, "--output", detector)
    yield Row(f"learn, {work}", seconds, note=f"peak {megabytes:,.0f} MB")
    yield timed(f"profile, {work}", TRACECRF, "profile", detector)
    with later.open() as log:
        seconds, megabytes = time_command(TRACECRF, "watch", detector, "-", stdin=log)
    yield Row(f"watch, {work}", seconds, note=f"peak {megabytes:,.0f} MB")


def run(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o711)
        server, normal, later = SERVERS["nginx"](folder / "home", 0), folder / "normal", folder / "later"
        for log in (normal, later):
            with server.running(["strace", "-f", "-ttt", "-o", log]):
                server.load(6000)
        detector = folder / "nginx/detector.safetensors"
        options = ["data=files", f"data.normal={normal}", f"hydra.run.dir={detector.parent}"]
        yield timed("train, 6,000 requests to nginx", TRACECRF, "train", *options)
        yield timed("learn, the same", TRACECRF, "learn", normal, "--output", folder / "learned.safetensors")
        yield timed("scan, the same", TRACECRF, "scan", detector, later)
        yield timed("evaluate, the same", TRACECRF, "evaluate", detector, "--normal", later)
        yield timed("accept, the same", TRACECRF, "accept", detector, later, "--output", folder / "taught")
        program = (
            "import sys, tracecrf as t; t.Detector.load(sys.argv[1]).marginals(t.read_traces(sys.argv[2]))"
        )
        yield timed("Python: marginals, the same", sys.executable, "-c", program, detector, later)
        yield timed("Python: train on the sample", sys.executable, "-c", "import tracecrf; tracecrf.train()")
        yield timed("record, a short command", TRACECRF, "record", "--output", folder / "short", "--", "true")
        yield under_load("watch, nginx's log 300 times over", detector, later, 300)
        time_command(TRACECRF, "train", *options, "alarm_budget=0.01")  # This gives the tagger a part.
        require(not Detector.load(detector).rules_alone, "the tagger has no part")
        yield under_load("watch, the same, with the tagger too", detector, later, 300)

        for count in (100_000, 1_000_000):
            logs = (write(log, sessions(count, seed)) for seed, log in enumerate((normal, later)))
            yield from learn_and_watch(f"{count:,} objects that never repeat", *logs, folder)
        for runs in (5_000, 50_000):
            log = write(normal, programs(runs))
            yield from learn_and_watch(f"{runs:,} runs of 1,000 programs", log, log, folder)
        log = write(normal, workloads(1_000_000))
        yield from learn_and_watch("50 workloads and 100,000 patterns", log, log, folder)
