"""Fits a detector for each fold of a run, and tests it on the fold's held-out traces."""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.padding import padded
from tracecrf.datasets.protocol import validation_fold
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.detector import Detector
from tracecrf.evaluation.measuring import Outcomes, outcomes_of
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import Run
from tracecrf.models.tagger.model import Tagger
from tracecrf.runs import display
from tracecrf.runs.board import Board, Recorder
from tracecrf.runs.job import Job
from tracecrf.runs.pool import forked, most_workers
from tracecrf.runs.progress import Progress
from tracecrf.training.checkpoints import fingerprint_of
from tracecrf.training.devices import choose_device, threads
from tracecrf.training.fitting import Fitter
from tracecrf.training.setup import FitSetup

Report = Callable[[str], None]
"""Shows how a fit is doing."""


class Fit(NamedTuple):
    name: str
    train: NDArray[np.int64]
    test: NDArray[np.int64]
    fold: int | None = None


class Fitted(NamedTuple):
    run: Run
    outcomes: list[Outcomes]
    """For the test traces of each fit."""
    detector: Detector | None = None
    alarm_budget: float | None = None


def plan_fits(job: Job) -> list[Fit]:
    """The one that measures the objective comes first, and the one whose detector is saved comes last."""
    fits = [Fit(f"fold {number}", *fold, number) for number, fold in enumerate(job.split.folds)]
    if job.split.refit:
        fits.append(Fit("all data", np.arange(len(job.data.labels)), np.zeros(0, np.int64)))
    if objective := job.run.config["objective"]:
        fits.insert(0, Fit("validation", *validation_fold(job.data, fits[0].train, job.run.config["seed"])))
        if len(np.unique(job.data.labels[fits[0].test])) < 2:
            raise TracecrfError(
                f"{objective} is measured on a part of the training data, which must have both normal traces "
                "and intrusions: add intrusions to it, with normal_only=true to only validate on them"
            )
    return fits


class Folds:
    """With no `progress`, it writes no checkpoints and cannot resume."""

    def __init__(self, job: Job, fits: list[Fit], progress: Progress | None) -> None:
        self.job, self.fits, self.progress, options = job, fits, progress, job.run.config
        names = ("model", "ngram", "error_names", "alarm_budget", "normal_only")
        self.fitter = fitter = Fitter(
            job.data, seed=options["seed"] % 2**32, **{key: options[key] for key in names}
        )
        self.uses_trainer = issubclass(fitter.learner.model_class, Tagger)
        accelerator, devices = options["trainer"]["accelerator"], options["trainer"]["devices"]
        if accelerator != "auto" or devices != 1 or fitter.learner.repays_a_gpu(fitter.corpus):
            fitter.device = choose_device(accelerator, job.worker, devices)
        self.setup = FitSetup(
            device=fitter.device, trainer=options["trainer"], callbacks=options["callbacks"]
        )

        if typed := [
            key for key in job.run.overridden if re.match(r"trainer\.(?!accelerator)|callbacks", key)
        ]:
            from tracecrf.training.trainer import check_trainer

            check_trainer(self.setup)
            if not self.uses_trainer:
                fitter.notes.append(
                    f"model={job.run.model} is fitted without Lightning, and has no use for {typed[0]}."
                )
        self.checkpoints = (
            self._owner_of(Path(options["ckpt_path"]).expanduser()) if options["ckpt_path"] else {}
        )

    def _owner_of(self, checkpoint: Path) -> dict[str, Path]:
        """A checkpoint goes to the fit that wrote it, by name: any other would learn its held-out traces."""
        wanted = fingerprint_of(checkpoint)
        for fit in self.fits:
            if self.fitter.fingerprint(fit.train) == wanted:
                return {fit.name: checkpoint}
        raise TracecrfError(
            f"{checkpoint} was trained on other data, or with other options: only those of the trainer, "
            "callbacks and logger may change"
        )

    def run(self, board: Board) -> Fitted:
        device, (*others, last) = self.fitter.device, self.fits
        found: dict[str, Outcomes] = {}
        for fit in others:
            if self.progress and (earlier := self.progress.finished(fit.name)):
                found[fit.name] = earlier[0]
                self.fitter.notes += earlier[1]

        def fit_here(fit: Fit) -> Detector:
            update(len(found), fit.name, "")
            detector, found[fit.name] = self._fit(fit, board, partial(update, len(found), fit.name))
            return detector

        # Triton launches its kernels on the current GPU, whichever holds their tensors.
        on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with display.progress(self.job, len(self.fits)) as update, on_device:
            left, detector = [fit for fit in others if fit.name not in found], None
            if len(left) > 1 and (cores := self._cores()) > 1:
                import_module("tracecrf.training.tagger_fit")  # The forks share Lightning's imports.
                with forked(partial(self._fit_in_fork, board), left, cores) as futures, threads(1):
                    detector = fit_here(last)
                    for fit, future in zip(left, futures, strict=True):
                        if not future.exception():  # One that failed, or was killed, is redone below.
                            update(len(found), fit.name, "")
                            found[fit.name], notes, recorded = future.result()
                            self.fitter.notes += notes
                            for values, step in recorded.logged:
                                board.scalars(values, step)
            for fit in left:
                if fit.name not in found:
                    fit_here(fit)
            detector = detector or fit_here(last)
        outcomes = [found[fit.name] for fit in self.fits]
        return Fitted(self._described(detector), outcomes, detector, self.fitter.alarm_budget)

    def _described(self, detector: Detector) -> Run:
        run, fitted, device = self.job.run, detector.model.describe(), self.fitter.device
        unused = [f"model.{option}" for option in fitted.get("unused", ())]
        if not self.uses_trainer:
            unused += [
                "callbacks",
                *(f"trainer.{key}" for key in run.config["trainer"] if key != "accelerator"),
            ]
        name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
        return replace(run, fitted=fitted, unused=unused, device=name, notes=[*run.notes, *self.fitter.notes])

    def _cores(self) -> int:
        """How many fits may run side by side. One under Lightning keeps one core busy."""
        setup = self.setup
        is_plain = self.uses_trainer and setup.device.type == "cpu" and setup.trainer["devices"] == 1
        # A user's own callbacks run in this process.
        is_plain &= setup.callbacks.keys() <= {"early_stopping", "model_checkpoint"}
        may_fork = self.job.may_fork and sys.platform == "linux" and not torch.cuda.is_initialized()
        return min(torch.get_num_threads(), most_workers()) if is_plain and may_fork else 1

    def _fit_in_fork(self, board: Board, fit: Fit) -> tuple[Outcomes, list[str], Recorder]:
        """Hands its notes and curves back, since only the run's own process may write them."""
        board.loggers = [recorder := Recorder()]
        return self._fit(fit, board, lambda state: None)[1], self.fitter.notes, recorder

    def _fit(self, fit: Fit, board: Board, report: Report) -> tuple[Detector, Outcomes]:
        is_last = fit.name == self.fits[-1].name
        tag = "{}" if is_last else "search/{}" if fit.fold is None else f"per_fold/{{}}/{fit.fold}"
        detector = self.fitter.fit(fit.train, self._setup(fit, board, tag, report))
        outcomes = self._test(detector, fit.test) if len(fit.test) else {}
        if is_last:
            self.fitter.prepare_to_watch(detector, fit.train)
            return detector, outcomes
        if fit.fold is not None and outcomes:
            rates = Predictions(self.job.data.labels[fit.test], outcomes["score"]).rates()
            board.scalars(
                {f"per_fold/{key}": rates[key] for key in ("false_positives", "false_negatives")}, fit.fold
            )
        if self.progress:
            self.progress.finish(fit.name, outcomes, self.fitter.notes)
        return detector, outcomes

    def _test(self, detector: Detector, test: NDArray[np.int64]) -> Outcomes:
        """Copies are scored once, unless rules judge each process among the others, or calls are labelled."""
        data, options = self.job.data, self.job.run.config
        padding, is_given = options["split"]["padding"], options["split"]["name"] == "given"
        if detector.profile or data.traces.tags is not None or padding or is_given:
            return outcomes_of(detector, padded(data, test, padding, options["seed"]), check=is_given)
        _, first, copy_of = np.unique(self.fitter.corpus.sequence_ids[test], True, True)
        distinct = outcomes_of(detector, data.traces.take(test[first]), check=False)
        return {name: column[copy_of] for name, column in distinct.items()}

    def _setup(self, fit: Fit, board: Board, tag: str, report: Report) -> FitSetup:
        """`tag` is a template for the names of the fit's curves."""
        steps, checkpoint, folder, loggers = count(), self.checkpoints.get(fit.name), None, list[Any]()

        def on_loss(loss: float) -> None:
            board.scalars({tag.format("loss"): loss}, step := next(steps))
            report(f"step {step}, loss {loss:.4g}")

        if self.uses_trainer:
            from tracecrf.training.loggers import FitLogger

            loggers = [FitLogger(logger, tag) for logger in board.loggers]
        if self.progress:
            folder, fingerprint = self.progress.folder_of(fit.name), self.fitter.fingerprint(fit.train)
            if own := self.progress.start(fit.name, fingerprint, keep_checkpoints=bool(checkpoint)):
                self.fitter.notes.append(f"The run had been stopped, and {fit.name} went on from {own.name}.")
                checkpoint = own
        return replace(
            self.setup,
            folder=folder,
            checkpoint=checkpoint,
            loggers=loggers,
            on_loss=on_loss,
            on_epoch=report,
        )
