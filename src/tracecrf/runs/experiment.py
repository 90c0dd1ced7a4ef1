"""Fits and scores every fold of a run."""

import platform
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.splits import NEVER_HELD_OUT, Split
from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import Run
from tracecrf.runs import display
from tracecrf.runs.board import Board
from tracecrf.runs.outputs import predictions_csv, save_outputs
from tracecrf.training.fitting import Fitter

_LIBRARIES = (
    *("tracecrf", "pytorch-crf", "pytorch-lightning", "torchmetrics"),
    *("hydra-core", "numba", "numpy", "scipy", "system-calls"),
)


def run_experiment(
    run: Run, data: LabelledTraces, split: Split, folder: Path, job_number: int | None, owns_terminal: bool
) -> Run:
    """Returns `run` with its results, once they are all in `folder`."""
    started = time.perf_counter()
    options = run.config
    fitter = Fitter(
        data,
        model=options["model"],
        ngram=options["ngram"],
        error_names=options["error_names"],
        alarm_budget=options["alarm_budget"],
        seed=options["seed"] % 2**32,
    )
    accelerator = options["trainer"]["accelerator"]
    if accelerator != "auto" or fitter.is_heavy:
        fitter.device = choose_device(accelerator, job_number or 0)
    device = fitter.device
    display.introduce(data, in_sweep=job_number is not None)
    board = Board(folder, run)
    held_out = np.flatnonzero(split.fold_of_trace != NEVER_HELD_OUT)
    refit = split.refit or len(held_out) == len(data.labels)
    with display.progress(run, split.fold_count + refit, job_number is None, owns_terminal) as update:
        scores, detector = _fit_folds(fitter, data, split, refit, board, update)

    predictions = Predictions(data.labels[held_out], scores[held_out])
    metrics, curve = _measure(run, data, held_out, predictions, fitter.alarm_budget)
    run = replace(
        run,
        device=f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu",
        versions=_versions(),
        notes=list(dict.fromkeys([*run.notes, *fitter.notes])),
        metrics=metrics,
        curve=curve,
        seconds=round(time.perf_counter() - started, 3),
    )
    table = predictions_csv(data.traces, held_out, split.fold_of_trace[held_out], predictions)
    with board.summarised(run, detector):
        return save_outputs(folder, run, detector, table)


def choose_device(accelerator: str, job_number: int) -> torch.device:
    """The jobs of a sweep take the GPUs in turn."""
    gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if accelerator == "cuda" and not gpus:
        raise TracecrfError("trainer.accelerator=cuda, but torch finds no GPU: use auto or cpu")
    return torch.device("cuda", job_number % gpus) if gpus else torch.device("cpu")


def _fit_folds(
    fitter: Fitter,
    data: LabelledTraces,
    split: Split,
    refit: bool,
    board: Board,
    update: Callable[[int, str, str], None],
) -> tuple[NDArray[np.float64], Detector]:
    """The held-out scores, and the detector to keep."""
    scores = np.full(len(data.labels), np.nan)
    for fold in range(split.fold_count + refit):
        name = f"fold {fold}" if fold < split.fold_count else "all data"
        update(fold, name, "")
        with board.fit(name) as log:

            def on_step(step: int, loss: float, fold: int = fold, name: str = name) -> None:
                log.scalars({"loss": loss}, step)
                update(fold, name, f"step {step}, loss {loss:.4g}")

            train = split.training(fold)
            detector = fitter.fit(train, on_step)
            if len(test := np.flatnonzero(split.fold_of_trace == fold)):
                scores[test] = detector.score(data.traces.take(test), check=split.is_given)
                rates = Predictions(data.labels[test], scores[test]).rates()
                log.scalars(
                    {f"per_fold/{key}": rates[key] for key in ("false_positives", "false_negatives")}, fold
                )
    fitter.prepare_to_watch(detector, train)
    return scores, detector


def _measure(
    run: Run,
    data: LabelledTraces,
    held_out: NDArray[np.int64],
    predictions: Predictions,
    budget: float | None,
) -> tuple[dict[str, Any], dict[str, list[int]] | None]:
    def measured(units: Predictions) -> dict[str, Any]:
        return units.rates() | units.ranking()[0]

    options = run.config
    ranking, curve = predictions.ranking()
    has_captures = any(source.capture for source in data.traces.sources)
    metrics = {
        "model": run.model,
        "ngram": options["ngram"],
        "data": options["data"]["name"],
        "split": options["split"]["name"],
        "seed": options["seed"],
        **predictions.rates(),
        **ranking,
        "alarm_budget": budget,
        "per_distinct_sequence": measured(predictions.per_sequence(data.traces.sequence_ids[held_out])),
        "per_capture": measured(predictions.per_capture(data.captures[held_out])) if has_captures else None,
    }
    return metrics, curve


@cache
def _versions() -> dict[str, str]:
    # torch's metadata may leave out its build, such as +cu128.
    running = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return running | {library: version(library) for library in _LIBRARIES}
