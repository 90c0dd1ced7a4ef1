"""Records the bundled sample: `sample_program.py` under strace, as a table of calls and error names."""

import csv
import gzip
import io
import os
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tracecrf import read_traces
from tracecrf.atomic import write_atomically

SCRIPTS = Path(__file__).resolve().parent
SAMPLE = SCRIPTS.parent / "src/tracecrf/datasets/sample/sample.csv.gz"
RUNS = {"normal": 200, "starved": 30, "survey": 15, "beacon": 15, "scramble": 15, "plant": 15}
MARKER = "getpgrp"


def record(kind: str, seed: int, log: Path) -> None:
    chance = random.Random(seed)
    program = [sys.executable, "-IS", str(SCRIPTS / "sample_program.py"), f"--seed={seed}"]
    if kind not in ("normal", "starved"):
        program += [f"--foreign={kind}", "--mark"]

    def starve() -> None:
        limit = chance.randint(32, 56) * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    with ExitStack() as stack:
        # Python starts up differently on a terminal, a pipe and a file.
        _, terminal = (stack.enter_context(open(end, "wb")) for end in os.openpty())  # noqa: PTH123
        streams = chance.choices([terminal, subprocess.PIPE, subprocess.DEVNULL], k=3)
        subprocess.run(
            ["strace", "-o", str(log), *program],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            preexec_fn=starve if kind == "starved" else None,
            check=True,
        )


def marked_calls(log: Path) -> Iterator[tuple[str, str, int]]:
    """Each call, its error name and whether it lies between the markers."""
    traces = read_traces(log)
    foreign = False
    for call, error in zip(traces[0], traces.errors, strict=True):
        if call == MARKER:
            foreign = not foreign
        else:
            yield call, traces.error_names[error], int(foreign)


def main() -> None:
    kinds = [kind for kind, count in RUNS.items() for _ in range(count)]
    random.Random(0).shuffle(kinds)
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["process", "call", "error", "label", "foreign"])
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "run.strace"
        for process, kind in enumerate(kinds, start=1):
            record(kind, process, log)
            label = "normal" if kind == "normal" else "intrusion"
            writer.writerows((process, call, error, label, mark) for call, error, mark in marked_calls(log))
    SAMPLE.parent.mkdir(exist_ok=True)
    write_atomically(SAMPLE, gzip.compress(table.getvalue().encode(), mtime=0))
    print(f"Wrote {len(kinds)} runs to {SAMPLE}")


if __name__ == "__main__":
    main()
