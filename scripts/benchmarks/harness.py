"""What the suites share: a result row, and ways to time a call or a command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TRACECRF = str(Path(sys.executable).with_name("tracecrf"))


@dataclass(frozen=True)
class Row:
    work: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    note: str = ""


def best_time(work: Callable[[], object], budget: float = 1.0) -> float:
    """The fastest of the runs that fit in `budget` seconds, and at least one. Warm `work` up first."""
    best, deadline = float("inf"), time.perf_counter() + budget
    while True:
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
        if time.perf_counter() > deadline:
            return best


def time_command(*command: str | Path, exits: tuple[int, ...] = (0,)) -> tuple[float, float]:
    """Wall seconds and peak resident MB of a command, start-up included."""
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        require(process.returncode in exits, f"{command} failed: {errors.read()[-2000:]!r}")
    return seconds, usage.ru_maxrss / 1024


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(message)
