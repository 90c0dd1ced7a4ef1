"""The paper's whole sweep, as one command on all cores."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import TRACECRF, Row, require, time_command
from tracecrf.datasets.loading import load_dataset

FOLDS = 10


def train(folder: Path, device: str, *options: str) -> tuple[float, list[int]]:
    """A sweep on the paper's data. Also gives each run's number of errors, in order of name."""
    paper = ["data=unm_stide", "split=paper", f"trainer.accelerator={device}", f"hydra.sweep.dir={folder}"]
    seconds, _ = time_command(TRACECRF, "train", "-m", *options, *paper)
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*/metrics.json"))]
    return seconds, [run["false_positives"] + run["false_negatives"] for run in runs]


def compile_kernels(folder: Path, device: str, models: str) -> None:
    """Also fills the cache of parsed data."""
    load_dataset("unm_stide")
    options = [f"model={models}", f"trainer.accelerator={device}", f"hydra.sweep.dir={folder}/warm"]
    time_command(TRACECRF, "train", "-m", *options)


def run(device: str) -> Iterator[Row]:
    """On a machine with a GPU, it is left to `auto` whether a job takes it."""
    with tempfile.TemporaryDirectory() as name:
        folder, accelerator = Path(name), "cpu" if device == "cpu" else "auto"
        compile_kernels(folder, accelerator, "crf,nb,svm")
        seconds, errors = train(folder / "all", accelerator, "model=crf,nb,svm", "ngram=range(1,9)")
    require(len(errors) == 24, "some runs are missing")
    yield Row("The paper's whole sweep", seconds, note=f"errors: {errors}")
