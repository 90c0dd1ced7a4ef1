"""What the suites share: a result row, and ways to time a call or a command."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

Result = TypeVar("Result")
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


# A child's peak memory is at least its parent's, so a small process starts the command and measures it.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def time_command(
    *command: str | Path, exits: tuple[int, ...] = (0,), stdin: IO | None = None
) -> tuple[float, float]:
    """Wall seconds and peak resident MB of a command, start-up included."""
    measure = [sys.executable, "-IS", "-c", _MEASURE, *command]
    result = subprocess.run(
        measure, stdin=stdin or subprocess.DEVNULL, capture_output=True, text=True, check=True
    )
    status, seconds, megabytes = result.stdout.split()
    require(int(status) in exits, f"{command} failed: {result.stderr[-2000:]}")
    return float(seconds), float(megabytes)


def time_once(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def data_folder() -> Path:
    require("TRACECRF_DATA" in os.environ, "set TRACECRF_DATA to the folder that holds adfa_ld and unm_stide")
    return Path(os.environ["TRACECRF_DATA"])


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(message)
