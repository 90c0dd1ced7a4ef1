"""One run: from its data and split to its results."""

import platform
import time
from collections.abc import Callable
from contextlib import nullcontext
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
from tracecrf.evaluation.measuring import Outcomes, measure
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import Run
from tracecrf.runs import display
from tracecrf.runs.board import Board
from tracecrf.runs.folds import Fit, Folds
from tracecrf.runs.outputs import Result, prediction_table, save_outputs
from tracecrf.runs.progress import Progress
from tracecrf.schemas import check_names

_LIBRARIES = (
    *("tracecrf", "pytorch-crf", "pytorch-lightning", "torchmetrics"),
    *("hydra-core", "numba", "numpy", "scipy", "system-calls"),
)


def run_experiment(
    run: Run, data: LabelledTraces, split: Split, folder: Path | None, place: display.Placement
) -> Result:
    """Returns once all is in `folder`. With no folder, it writes nothing."""
    started, options = time.perf_counter(), run.config
    fits, progress = _plan_fits(options, data, split), Progress(folder, run) if folder else None
    board = Board(folder, run) if folder and any(options["logger"].values()) else None
    with board.opened() if board else nullcontext():
        if "peer" in options["model"]:
            peer, detector, budget = _peer_of(options), None, None
            with display.progress(run, data, len(fits), place) as update:
                outcomes = _run_peer(peer, data, fits, update, options)
            run = replace(run, device="cpu", unused=["trainer", "callbacks"])
        else:
            folds = Folds(run, data, place, progress, board)
            owner = folds.owner_of_checkpoint(fits)
            with display.progress(run, data, len(fits), place) as update:
                outcomes, detector = folds.run(fits, owner, split.is_given, update)
            run, budget = _with_fit(run, folds, detector), folds.fitter.alarm_budget

        held_out, pooled = _pooled(fits, outcomes)
        about = {"model": run.model, "ngram": options["ngram"], "data": options["data"]["name"]}
        about |= {"split": options["split"]["name"], "seed": options["seed"]}
        metrics, curve = measure(about, data, held_out, pooled)
        metrics |= {"alarm_budget": budget, "padding": options["split"]["padding"]}
        if objective := options["objective"]:
            validated = Predictions(data.labels[fits[0].test], outcomes[0]["score"])
            metrics["validation"] = {"objective": objective, **validated.metrics()}
        run = replace(
            run,
            versions=_versions(),
            notes=list(dict.fromkeys([*run.notes, *_notes(metrics, split)])),
            metrics=metrics,
            curve=curve,
            seconds=round(time.perf_counter() - started, 3),
        )
        result = Result(run, prediction_table(data, held_out, split, pooled["score"]), detector, folder)
        if progress:
            resumed = progress.resumed or bool(options["ckpt_path"])
            with board.summarised(run, detector, resumed) if board else nullcontext():
                result = save_outputs(result)
            progress.clear()
        return result


def _with_fit(run: Run, folds: Folds, detector: Detector) -> Run:
    fitted, device = detector.model.describe(), folds.fitter.device
    unused = [f"model.{option}" for option in fitted.get("unused", ())]
    if not folds.fitter.learner.used_trainer:
        unused += ["callbacks", *(f"trainer.{key}" for key in run.config["trainer"] if key != "accelerator")]
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    return replace(run, fitted=fitted, unused=unused, device=name, notes=[*run.notes, *folds.fitter.notes])


def _pooled(fits: list[Fit], outcomes: list[Outcomes]) -> tuple[NDArray[np.int64], Outcomes]:
    """The held-out traces in order, and their outcomes. A fold whose model knew no kinds names none."""
    parts = [
        (fit.test, part) for fit, part in zip(fits, outcomes, strict=True) if fit.fold is not None and part
    ]
    if not parts:
        return np.zeros(0, np.int64), {"score": np.zeros(0)}
    held_out = np.concatenate([test for test, _ in parts])
    columns = {
        name: np.concatenate([part.get(name, [""] * len(test)) for test, part in parts])[np.argsort(held_out)]
        for name in {name for _, part in parts for name in part}
    }
    return np.sort(held_out), columns


def _plan_fits(options: dict[str, Any], data: LabelledTraces, split: Split) -> list[Fit]:
    """The one that validates comes first, and the one whose detector is kept comes last."""
    fits = [
        Fit(f"fold {fold}", split.training(fold), split.held_out(fold), fold)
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
) -> list[Outcomes]:
    outcomes: list[Outcomes] = []
    for done, fit in enumerate(fits):
        update(done, fit.name, "")
        train = fit.train[data.labels[fit.train] == 0] if options["normal_only"] else fit.train
        test = padded(data, fit.test, options["split"]["padding"], options["seed"])
        outcomes.append({"score": peer(data, train, test)} if len(test) else {})
    return outcomes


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
