"""Trains on the normal recordings, and finds when each detector alerts on the held-out ones."""

import io
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from benchmarks.harness import TRACECRF, require

import tracecrf
from servers.recording import read_manifest
from servers.scoring import Outcome
from tracecrf.cli import run
from tracecrf.errors import FAILED

DETECTORS = ("learn-each", "learn-all", "crf-each", "crf-all", "stide-each", "stide-all", "list")
NOT_JUDGED = "System calls not judged"


def train(model: str, normal: list[Path], folder: Path, reuse: bool) -> Path:
    detector = folder / "detector.safetensors"
    if not (reuse and detector.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        options = [f"data.normal=[{','.join(map(str, normal))}]", f"model={model}", f"hydra.run.dir={folder}"]
        arguments = (
            ["learn", *normal, "--output", detector]
            if model == "learn"
            else ["train", "data=files", *options]
        )
        command = [TRACECRF, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        require(result.returncode == 0, f"training {folder.name} failed:\n{result.stderr[-2000:]}")
    return detector


def watch(detector: Path, recording: Path) -> list[dict]:
    """`tracecrf watch DETECTOR - --json < RECORDING`. It takes over standard input, so it is for a worker."""
    with (
        recording.open() as sys.stdin,
        redirect_stderr(io.StringIO()) as messages,
        tempfile.NamedTemporaryFile("r") as output,
    ):
        status = run(["watch", str(detector), "-", "--json", "--output", output.name])
        events = [json.loads(line) for line in output]
    is_explained = any(event["rule"] == NOT_JUDGED for event in events)
    require(status != FAILED or is_explained, f"watching {recording} failed:\n{messages.getvalue()}")
    return [
        {"time": event["output_fields"]["evt.time"] / 1e9, "text": event["output"]}
        | ({"not_judged": True} if event["rule"] == NOT_JUDGED else {})
        for event in events
    ]


def first_uses(recording: Path) -> dict[tuple[str, str], float]:
    """The time at which each exact pair of action and name first occurs."""
    traces = tracecrf.read_traces(recording)
    require(traces.objects is not None, f"{recording} was read without objects")
    times: dict[tuple[str, str], float] = {}
    calls = np.flatnonzero(traces.objects)
    for call in calls[np.argsort(traces.times[calls], kind="stable")]:
        times.setdefault(traces.object_table[traces.objects[call]][:2], float(traces.times[call]))
    return times


def unlisted(known: set[tuple[str, str]], recording: Path) -> list[dict]:
    uses = first_uses(recording).items()
    return [{"time": time, "text": " ".join(pair)} for pair, time in uses if pair not in known]


def judge(folder: Path, detector: str, servers: list[str], with_date: bool, reuse: bool) -> list[Outcome]:
    model, _, scope = detector.partition("-")
    parts = ("train/", "date.") if with_date else ("train/",)
    outcomes = []
    for group in [servers] if scope == "all" else [[server] for server in servers]:
        listed = [
            (name, path, facts) for name in group for path, facts in read_manifest(folder, name).items()
        ]
        normal = [folder / name / path for name, path, _ in listed if path.startswith(parts)]
        if model == "list":
            alerts = partial(unlisted, {pair for recording in normal for pair in first_uses(recording)})
        else:
            label = "-".join([model, *group, *["date"] * any(path.stem == "date" for path in normal)])
            alerts = partial(watch, train(model, normal, folder / "detectors" / label, reuse))
        held_out = [entry for entry in listed if entry[1].startswith(("normal/", "stand-ins/"))]
        with ProcessPoolExecutor(1, get_context("spawn")) as worker:
            found = worker.map(alerts, [folder / name / path for name, path, _ in held_out])
        outcomes += [
            {"server": name, "recording": path, **facts, "alerts": raised}
            for (name, path, facts), raised in zip(held_out, found, strict=True)
        ]
    return outcomes
