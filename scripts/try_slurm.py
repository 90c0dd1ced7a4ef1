"""Tries sweeps on a real Slurm: `scripts/with_slurm python scripts/try_slurm.py`. It takes a few minutes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py"), "-m"]
SLOW = [
    *("model/pooling=stretch", "ngram=2,3", "trainer.max_epochs=60", "callbacks=model_checkpoint"),
    *("model.validation.refit=false", "hydra/launcher=slurm"),
]


def require(holds: object, claim: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)


def start(folder: Path, *options: str) -> subprocess.Popen[str]:
    command = [*TRAIN, *options, f"hydra.sweep.dir={folder}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(sweep: subprocess.Popen[str]) -> tuple[int, str]:
    errors = sweep.communicate(timeout=900)[1]
    return sweep.returncode, errors


def disturbed(folder: Path, disturb: Callable[[str], list[str]]) -> tuple[int, str]:
    """Runs a command on the sweep's first job, once that has a checkpoint."""
    sweep = start(folder, *SLOW)
    while not any(folder.glob("*_n2_*/fold_0/checkpoints/last.ckpt")):
        if sweep.poll() is not None:
            require(False, f"the sweep starts: {finish(sweep)[1]}")
        time.sleep(0.1)
    subprocess.run(disturb(min(folder.glob(".submitit/*_0")).name), check=True)
    return finish(sweep)


def resumed(folder: Path) -> bool:
    [record] = folder.glob("*_n2_*/run.json")
    return any("went on from" in note for note in json.loads(record.read_text())["notes"])


def predictions(folder: Path) -> list[str]:
    return [path.read_text() for path in sorted(folder.glob("*/predictions.csv"))]


def main(scratch: Path) -> None:
    unbroken = scratch / "unbroken"
    status, errors = finish(start(unbroken, *SLOW))
    require(status == 0 and len(predictions(unbroken)) == 2, "a sweep runs as an array")
    errors += finish(start(scratch / "local", "trainer.max_epochs=1"))[1]
    errors += "".join(log.read_text() for log in unbroken.glob(".submitit/*/*.err"))
    require("`srun`" not in errors and "sacct" not in errors, "no warning speaks of srun or sacct")

    folder = scratch / "cancelled"
    status, errors = disturbed(folder, lambda job: ["scancel", job])
    require(status == 2 and "did not finish: crf_n2" in errors, "scancel is reported, with status 2")
    require(len(predictions(folder)) == 1, "the other job finishes")
    require(finish(start(folder, *SLOW))[0] == 0 and resumed(folder), "repeating the command resumes it")
    require(predictions(folder) == predictions(unbroken), "with the predictions of an unbroken run")

    urgent = [
        "sbatch",
        "--quiet",
        "--partition=urgent",
        "--cpus-per-task=8",
        "--output=/dev/null",
        "--wrap=true",
    ]
    for name, disturb in {
        "pre-empted": lambda job: urgent,
        "out of time": lambda job: ["scancel", "--signal=USR2", job],
    }.items():
        folder = scratch / name.replace(" ", "_")
        status, errors = disturbed(folder, disturb)
        require(status == 0 and resumed(folder), f"a job that is {name} resumes by itself")
        require(predictions(folder) == predictions(unbroken), "with the predictions of an unbroken run")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
