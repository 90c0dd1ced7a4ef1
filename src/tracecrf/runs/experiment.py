"""One run: from its data and split to its results."""

import platform
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import instantiate
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.padding import padded
from tracecrf.datasets.protocol import validation_split
from tracecrf.datasets.splits import NEVER_HELD_OUT, Split
from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.measuring import measure
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import Run
from tracecrf.models.registry import check_names
from tracecrf.runs import display
from tracecrf.runs.folds import Fit, Folds
from tracecrf.runs.outputs import Result, prediction_table, save_outputs
from tracecrf.runs.progress import Progress

_LIBRARIES = (
    *("tracecrf", "pytorch-crf", "pytorch-lightning", "torchmetrics"),
    *("hydra-core", "numba", "numpy", "scipy", "system-calls"),
)


def run_experiment(
    run: Run, data: LabelledTraces, split: Split, folder: Path | None, place: display.Place
) -> Result:
    """Returns once all is in `folder`. With no folder, it writes nothing."""
    started, options = time.perf_counter(), run.config
    kinds = data.kinds
    fits = _plan_fits(options, data, split)
    progress, board = Progress(folder, run) if folder else None, None
    with ExitStack() as stack:
        if folder and any(options["logger"].values()):
            from tracecrf.runs.board import Board

            board = Board(folder, run)
            stack.enter_context(board.opened())
        detector: Detector | None = None
        if "peer" in options["model"]:
            peer = _peer_of(options)
            with display.progress(run, data, len(fits), place) as update:
                all_scores = _run_peer(peer, data, fits, update, options)
            device, notes, budget = torch.device("cpu"), [], None
        else:
            folds = Folds(run, data, place.turn, progress, board)
            owner = folds.owner_of_checkpoint(fits)
            with display.progress(run, data, len(fits), place) as update:
                all_scores, detector = folds.run(fits, owner, split.is_given, update)
            device, notes, budget = folds.fitter.device, folds.fitter.notes, folds.fitter.alarm_budget

        held_out, scores = np.flatnonzero(split.fold_of_trace != NEVER_HELD_OUT), np.empty(len(data.labels))
        for fit, part in zip(fits, all_scores, strict=True):
            if fit.fold is not None:
                scores[fit.test] = part
        about = {"model": run.model, "ngram": options["ngram"], "data": options["data"]["name"]}
        about |= {"split": options["split"]["name"], "seed": options["seed"]}
        metrics, curve = measure(about, data, held_out, scores[held_out], kinds, budget)
        metrics["padding"] = options["split"]["padding"]
        if objective := options["objective"]:
            validated = Predictions(data.labels[fits[0].test], all_scores[0])
            metrics["validation"] = {"objective": objective, **validated.metrics()}
        run = replace(
            run,
            device=f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu",
            versions=_versions(),
            notes=list(dict.fromkeys([*run.notes, *notes, *_notes(metrics, split)])),
            metrics=metrics,
            curve=curve,
            seconds=round(time.perf_counter() - started, 3),
        )
        table = prediction_table(data, held_out, split.fold_of_trace[held_out], scores[held_out], kinds)
        result = Result(run, table, detector, folder)
        if not progress:
            return result
        resumed = progress.resumed or bool(options["ckpt_path"])
        with board.summarised(run, detector, resumed) if board else nullcontext():
            result = save_outputs(result)
        progress.clear()
        return result


def _plan_fits(options: dict[str, Any], data: LabelledTraces, split: Split) -> list[Fit]:
    """The one that validates comes first, and the one whose detector is kept comes last."""
    fits = [
        Fit(f"fold {fold}", split.training(fold), np.flatnonzero(split.fold_of_trace == fold), fold)
        for fold in range(split.fold_count)
    ]
    if split.refit or (split.fold_of_trace != NEVER_HELD_OUT).all():
        fits.append(Fit("all data", split.training(split.fold_count), np.zeros(0, np.int64)))
    if objective := options["objective"]:
        train, test = validation_split(data, fits[0].train, options["seed"])
        if len(np.unique(data.labels[test])) < 2:
            raise TracecrfError(
                f"{objective} is measured on a part of the training data, which must have both normal traces "
                "and intrusions: add intrusions to it, with normal_only=true to only validate on them"
            )
        fits.insert(0, Fit("validation", train, test))
    return fits


def _peer_of(options: dict[str, Any]) -> Callable[..., NDArray]:
    check_names("model", options["model"], ["name", "peer"])
    for option in ("alarm_budget", "error_names", "ckpt_path"):
        if options[option] is not None and options[option] is not False:
            raise TracecrfError(f"model={options['model']['name']} is a peer, and has no use for {option}")
    return instantiate(
        options["model"]["peer"], seed=options["seed"] % 2**32, _partial_=True, _convert_="all"
    )


def _run_peer(
    peer: Callable[..., NDArray],
    data: LabelledTraces,
    fits: list[Fit],
    update: Callable[[int, str, str], None],
    options: dict[str, Any],
) -> list[NDArray[np.float64]]:
    all_scores = []
    for done, fit in enumerate(fits):
        update(done, fit.name, "")
        train = fit.train[data.labels[fit.train] == 0] if options["normal_only"] else fit.train
        test = padded(data, fit.test, options["split"]["padding"], options["seed"])
        all_scores.append(peer(data, train, test) if len(fit.test) else np.zeros(0))
    return all_scores


def _notes(metrics: dict[str, Any], split: Split) -> list[str]:
    notes = []
    if absent := [kind for kind, counts in (metrics["per_kind"] or {}).items() if not counts["traces"]]:
        notes.append(
            f"split={metrics['split']} holds out no attack of the kind{'s' * (len(absent) > 1)} "
            f"{', '.join(absent)}, so the results say nothing of {'them' if absent[1:] else 'it'}."
        )
    if "validation" in metrics and split.fold_count > 1:
        notes.append(
            "The objective is measured within the training part of fold 0, which the other folds hold out. "
            "For a blind test of the options that it picks, search with split=holdout or split=given."
        )
    return notes


@cache
def _versions() -> dict[str, str]:
    # torch's metadata may leave out its build, such as +cu128.
    running = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return running | {library: version(library) for library in _LIBRARIES}
