"""Fits and scores every fold of a run."""

import platform
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from itertools import count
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
from tracecrf.runs.board import Board, EventLog
from tracecrf.runs.outputs import predictions_csv, save_outputs
from tracecrf.training.checkpoints import fingerprint_of, remove_earlier_checkpoints
from tracecrf.training.context import FitContext
from tracecrf.training.devices import choose_device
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
        normal_only=options["normal_only"],
        seed=options["seed"] % 2**32,
    )
    trainer = options["trainer"]
    if trainer["accelerator"] != "auto" or fitter.repays_a_gpu:
        fitter.device = choose_device(trainer["accelerator"], job_number or 0, trainer["devices"])
    device = fitter.device
    board = Board(folder, run)
    held_out = np.flatnonzero(split.fold_of_trace != NEVER_HELD_OUT)
    refit = split.refit or len(held_out) == len(data.labels)
    trainings = [split.training(fold) for fold in range(split.fold_count + refit)]
    contexts = _contexts(run, fitter, trainings)
    display.introduce(data, in_sweep=job_number is not None)
    with display.progress(run, len(trainings), job_number is None, owns_terminal) as update:
        scores, detector = _fit_folds(fitter, data, split, trainings, contexts, board, update)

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


def _contexts(run: Run, fitter: Fitter, trainings: list[NDArray[np.int64]]) -> list[FitContext]:
    """One per fit. A checkpoint goes to the fit that wrote it: any other would learn its held-out traces."""
    options = run.config
    context = FitContext(
        device=fitter.device,
        trainer=options["trainer"],
        callbacks=options["callbacks"],
        loggers=options["logger"],
    )
    for_lightning = [
        key for key in run.overridden if re.match(r"trainer\.(?!accelerator)|callbacks|logger", key)
    ]
    if for_lightning or fitter.settings:
        from tracecrf.training.trainer import check_trainer

        check_trainer(context)
    if for_lightning and not fitter.settings:
        fitter.notes.append(
            f"model={run.model} is fitted without Lightning, and has no use for {for_lightning[0]}."
        )
    if options["ckpt_path"] is None:
        return [context] * len(trainings)
    checkpoint = Path(options["ckpt_path"]).expanduser()
    wanted = fingerprint_of(checkpoint)
    matches = [fitter.fingerprint(train) == wanted for train in trainings]
    if not any(matches):
        raise TracecrfError(
            f"{checkpoint} was trained on other data, or with other options: only those of the trainer, "
            "callbacks and logger may change"
        )
    return [replace(context, checkpoint=checkpoint if match else None) for match in matches]


def _fit_folds(
    fitter: Fitter,
    data: LabelledTraces,
    split: Split,
    trainings: list[NDArray[np.int64]],
    contexts: list[FitContext],
    board: Board,
    update: Callable[[int, str, str], None],
) -> tuple[NDArray[np.float64], Detector]:
    """The held-out scores, and the detector to keep."""
    scores = np.full(len(data.labels), np.nan)
    for fold, (train, context) in enumerate(zip(trainings, contexts, strict=True)):
        name = f"fold {fold}" if fold < split.fold_count else "all data"
        update(fold, name, "")
        with board.fit(name) as log:
            report, folder = partial(update, fold, name), board.folder_of(name)
            if fitter.settings and not context.checkpoint:
                remove_earlier_checkpoints(folder / "checkpoints")
            on_loss = partial(_log_loss, log, report, count())
            detector = fitter.fit(
                train,
                replace(context, folder=folder, event_suffix=board.suffix, on_loss=on_loss, on_epoch=report),
            )
            if len(test := np.flatnonzero(split.fold_of_trace == fold)):
                scores[test] = detector.score(data.traces.take(test), check=split.is_given)
                rates = Predictions(data.labels[test], scores[test]).rates()
                log.scalars(
                    {f"per_fold/{key}": rates[key] for key in ("false_positives", "false_negatives")}, fold
                )
    fitter.prepare_to_watch(detector, train)
    return scores, detector


def _log_loss(log: EventLog, report: Callable[[str], None], steps: Iterator[int], loss: float) -> None:
    step = next(steps)
    log.scalars({"loss": loss}, step)
    report(f"step {step}, loss {loss:.4g}")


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
