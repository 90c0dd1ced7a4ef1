"""Each command as users meet it, start-up included, and `watch` under load."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.harness import TRACECRF, Row, require, time_command
from tracecrf import Detector
from tracecrf.datasets.loading import load_dataset

MODELS = ("crf", "nb", "svm")


def timed(work: str, *command: str | Path) -> Row:
    """The second of two runs; the first may compile kernels."""
    first, _ = time_command(*command, exits=(0, 1))
    seconds, megabytes = time_command(*command, exits=(0, 1))
    return Row(work, seconds, note=f"{first:.1f} s the first time; peak {megabytes:,.0f} MB")


def log_of(pids: np.ndarray, calls: list[str], exits: bool = False) -> bytes:
    line = '{} 1700000000.000001 {}(3, "abcdefghijklmnop", 4096) = 16\n'
    ends = [f"{pid} 1700000000.000001 +++ exited with 0 +++\n" for pid in np.unique(pids)] if exits else []
    return "".join([*map(line.format, pids.tolist(), calls), *ends]).encode()


def under_load(work: str, detector: Path, block: Path, repeats: int) -> Row:
    calls = block.read_bytes().count(b"(")
    peaks = []
    for times in (repeats // 10, repeats):
        with subprocess.Popen(["cat", *[block] * times], stdout=subprocess.PIPE) as source:
            seconds, megabytes = time_command(
                TRACECRF, "watch", detector, "-", exits=(0, 1), stdin=source.stdout
            )
        peaks.append(megabytes)
    note = (
        f"{calls * repeats / seconds / 1e6:.1f}M calls/s; peak {peaks[1]:.0f} MB, {peaks[0]:.0f} for a tenth"
    )
    return Row(work, seconds, note=note)


def alert_delay(detector: Path, log: Path) -> Row:
    log.write_bytes(b"")
    delays = []
    with subprocess.Popen(
        [TRACECRF, "watch", detector, log], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as watch:
        time.sleep(8)
        for pid in range(1, 21):
            with log.open("ab") as file:
                file.write(log_of(np.full(40, pid), ["ptrace"] * 40))
            start = time.perf_counter()
            require(b"intrusion" in watch.stdout.readline(), "no alert")
            delays.append(time.perf_counter() - start)
            time.sleep(0.03 * pid)
        watch.terminate()
    return Row("watch: from a line in a log to its alert", max(delays), note="the slowest of 20")


def run(device: str) -> Iterator[Row]:
    sample = load_dataset("sample")
    normal = list(sample.traces.take(sample.labels == 0))
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, NUMBA_CACHE_DIR=f"{name}/kernels"):
        folder = Path(name)
        small, detector = folder / "small.strace", folder / "crf/detector.safetensors"
        small.write_bytes(log_of(np.ones(len(normal[0]) + 40, int), normal[0] + ["ptrace"] * 40))
        yield timed("--help", TRACECRF, "--help")
        yield timed("inspect, one small file", TRACECRF, "inspect", small)
        verdicts = {}
        for accelerator in ["cpu", "auto", "cuda"] if device == "cuda" else ["cpu"]:
            for model in MODELS:
                options = [
                    f"model={model}",
                    f"trainer.accelerator={accelerator}",
                    f"hydra.run.dir={folder / model}",
                ]
                yield timed(f"train on the sample, {model}, {accelerator}", TRACECRF, "train", *options)
                found = Detector.load(folder / model / "detector.safetensors").score(sample.traces) > 0
                require(
                    (verdicts.setdefault(model, found) == found).all(), f"{model}: not the CPU's verdicts"
                )
        yield timed("scan, one small file", TRACECRF, "scan", detector, small)
        program = "import sys, tracecrf as t; t.Detector.load(sys.argv[1]).score(t.read_traces(sys.argv[2]))"
        yield timed(
            "Python: load, read and score one small file", sys.executable, "-c", program, detector, small
        )
        yield timed("watch, a short command", TRACECRF, "watch", detector, "--", "true")
        yield timed("report, three runs", TRACECRF, "report", folder)

        block = folder / "block.strace"
        calls = [call for trace in normal for call in trace][:250_000]
        block.write_bytes(
            log_of(np.arange(len(calls)) % 16 + 1, np.reshape(calls, (16, -1)).T.ravel().tolist())
        )
        yield under_load("watch, 20M calls of 16 processes", detector, block, 80)
        block.write_bytes(b"".join(log_of(np.full(50, pid), normal[0][:50], True) for pid in range(1, 5001)))
        yield under_load("watch, 20M calls of 400,000 short processes", detector, block, 80)
        yield alert_delay(detector, folder / "live.strace")
