"""Carries out a job: fits and tests its folds, measures them, and saves the results."""

import platform
import time
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from hydra.utils import instantiate

from tracecrf.datasets.padding import padded
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.measuring import Outcomes, measure
from tracecrf.evaluation.metrics import Predictions
from tracecrf.runs import display
from tracecrf.runs.board import Board
from tracecrf.runs.folds import Fit, Fitted, Folds, plan_fits
from tracecrf.runs.job import Job
from tracecrf.runs.outputs import Result, prediction_table, save_outputs
from tracecrf.runs.progress import Progress
from tracecrf.schemas import check_names

_LIBRARIES = (
    *("tracecrf", "pytorch-crf", "pytorch-lightning", "torchmetrics"),
    *("hydra-core", "numba", "numpy", "scipy", "system-calls"),
)


def run_experiment(job: Job) -> Result:
    started, options, fits = time.perf_counter(), job.run.config, plan_fits(job)
    progress = Progress(job.folder, job.run) if job.folder else None
    folds = None if "peer" in options["model"] else Folds(job, fits, progress)
    with Board(job, for_trainer=bool(folds and folds.uses_trainer)) as board:
        run, outcomes, detector, budget = folds.run(board) if folds else _test_peer(job, fits)
        pooled = _pooled(fits, outcomes)
        about = {"model": run.model, "ngram": options["ngram"], "data": options["data"]["name"]}
        about |= {"split": options["split"]["name"], "seed": options["seed"]}
        metrics, curve = measure(about, job.data, pooled["index"], pooled)
        metrics |= {"alarm_budget": budget, "padding": options["split"]["padding"]}
        if objective := options["objective"]:
            validated = Predictions(job.data.labels[fits[0].test], outcomes[0]["score"])
            metrics["validation"] = {"objective": objective, **validated.metrics()}
        notes = list(dict.fromkeys([*run.notes, *_caveats(metrics, len(job.split.folds))]))
        seconds = round(time.perf_counter() - started, 3)
        run = replace(run, versions=_versions(), notes=notes, metrics=metrics, curve=curve, seconds=seconds)
        result = Result(run, prediction_table(job.data, pooled), detector, job.folder)
        if progress:
            with board.summarised(run, detector, resumed=progress.resumed or bool(options["ckpt_path"])):
                result = save_outputs(result)
            progress.clear()
        return result


def _test_peer(job: Job, fits: list[Fit]) -> Fitted:
    data, options, outcomes = job.data, job.run.config, []
    check_names("model", options["model"], ["name", "peer"])
    for option in ("alarm_budget", "error_names", "ckpt_path"):
        if options[option] is not None and options[option] is not False:
            raise TracecrfError(f"model={job.run.model} is a peer, and has no use for {option}")
    peer = instantiate(
        options["model"]["peer"], seed=options["seed"] % 2**32, _partial_=True, _convert_="all"
    )
    with display.progress(job, len(fits)) as update:
        for done, fit in enumerate(fits):
            update(done, fit.name, "")
            train = fit.train[data.labels[fit.train] == 0] if options["normal_only"] else fit.train
            test = padded(data, fit.test, options["split"]["padding"], options["seed"])
            outcomes.append({"score": peer(data, train, test)} if len(test) else {})
    return Fitted(replace(job.run, device="cpu", unused=["trainer", "callbacks"]), outcomes)


def _pooled(fits: list[Fit], outcomes: list[Outcomes]) -> Outcomes:
    """The outcomes of all held-out traces in the order of the data, with each one's `index` and `fold`."""
    parts = [
        part | {"index": fit.test, "fold": np.full(len(fit.test), fit.fold)}
        for fit, part in zip(fits, outcomes, strict=True)
        if fit.fold is not None and part
    ] or [{"index": np.zeros(0, np.int64), "fold": np.zeros(0, np.int64), "score": np.zeros(0)}]
    order = np.argsort(np.concatenate([part["index"] for part in parts]))
    # A fold that was trained on no kinds of attack names none.
    return {
        name: np.concatenate([part.get(name, [""] * len(part["index"])) for part in parts])[order]
        for name in set().union(*parts)
    }


def _caveats(metrics: dict[str, Any], folds: int) -> list[str]:
    notes = []
    if absent := [kind for kind, counts in (metrics["per_kind"] or {}).items() if not counts["traces"]]:
        notes.append(
            f"split={metrics['split']} holds out no attack of the kind{'s' * (len(absent) > 1)} "
            f"{', '.join(absent)}, so the results say nothing of {'them' if absent[1:] else 'it'}."
        )
    if "validation" in metrics and folds > 1:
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
