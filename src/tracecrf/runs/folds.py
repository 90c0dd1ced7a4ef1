"""Fits and scores the folds of a run."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.padding import padded
from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.measuring import Outcomes, outcomes_of
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import Run
from tracecrf.runs.board import Board, FitLoggers
from tracecrf.runs.progress import Progress
from tracecrf.training.checkpoints import fingerprint_of
from tracecrf.training.context import FitContext
from tracecrf.training.devices import choose_device
from tracecrf.training.fitting import Fitter


@dataclass(frozen=True)
class Fit:
    name: str
    train: NDArray[np.int64]
    test: NDArray[np.int64]
    fold: int | None = None


class Folds:
    """With no `progress` and no `board`, it writes nothing."""

    def __init__(
        self, run: Run, data: LabelledTraces, turn: int, progress: Progress | None, board: Board | None
    ) -> None:
        options = run.config
        self.data, self.progress, self.board = data, progress, board
        self._padding = options["split"]["padding"], options["seed"]
        self.fitter = fitter = Fitter(
            data,
            model=options["model"],
            ngram=options["ngram"],
            error_names=options["error_names"],
            alarm_budget=options["alarm_budget"],
            normal_only=options["normal_only"],
            seed=options["seed"] % 2**32,
        )
        trainer = options["trainer"]
        if (
            trainer["accelerator"] != "auto"
            or trainer["devices"] != 1
            or fitter.learner.repays_a_gpu(fitter.corpus)
        ):
            fitter.device = choose_device(trainer["accelerator"], turn, trainer["devices"])
        self.context = FitContext(device=fitter.device, trainer=trainer, callbacks=options["callbacks"])
        self.checkpoint = Path(options["ckpt_path"]).expanduser() if options["ckpt_path"] else None

        for_lightning = [
            key for key in run.overridden if re.match(r"trainer\.(?!accelerator)|callbacks", key)
        ]
        if for_lightning or fitter.learner.settings:
            from tracecrf.training.trainer import check_trainer

            check_trainer(self.context)
        if for_lightning and not fitter.learner.settings:
            fitter.notes.append(
                f"model={run.model} is fitted without Lightning, and has no use for {for_lightning[0]}."
            )

    def owner_of_checkpoint(self, fits: list[Fit]) -> Fit | None:
        """A checkpoint goes to the fit that wrote it: any other would learn its held-out traces."""
        if self.checkpoint is None:
            return None
        wanted = fingerprint_of(self.checkpoint)
        for fit in fits:
            if self.fitter.fingerprint(fit.train) == wanted:
                return fit
        raise TracecrfError(
            f"{self.checkpoint} was trained on other data, or with other options: only those of the trainer, "
            "callbacks and logger may change"
        )

    def run(
        self, fits: list[Fit], owner: Fit | None, check: bool, update: Callable[[int, str, str], None]
    ) -> tuple[list[Outcomes], Detector]:
        """The outcomes of each fit's test traces, and the last fit's detector."""
        all_outcomes = []
        for done, fit in enumerate(fits):
            is_last = fit is fits[-1]
            if self.progress and not is_last and (earlier := self.progress.finished(fit.name)):
                all_outcomes.append(earlier[0])
                self.fitter.notes += earlier[1]
                continue
            update(done, fit.name, "")
            context = self._context(fit, is_last, fit is owner, partial(update, done, fit.name))
            detector, outcomes = self.fitter.fit(fit.train, context), {}
            if len(fit.test):
                outcomes = outcomes_of(detector, padded(self.data, fit.test, *self._padding), check)
            if self.board and fit.fold is not None and outcomes and not is_last:
                rates = Predictions(self.data.labels[fit.test], outcomes["score"]).rates()
                keys = ("false_positives", "false_negatives")
                self.board.scalars({f"per_fold/{key}": rates[key] for key in keys}, fit.fold)
            if self.progress and not is_last:
                self.progress.finish(fit.name, outcomes, self.fitter.notes)
            all_outcomes.append(outcomes)
        self.fitter.prepare_to_watch(detector, fit.train)
        return all_outcomes, detector

    def _context(self, fit: Fit, is_last: bool, resumes: bool, report: Callable[[str], None]) -> FitContext:
        tag = "{}" if is_last else "search/{}" if fit.fold is None else f"per_fold/{{}}/{fit.fold}"
        context = replace(
            self.context,
            checkpoint=self.checkpoint if resumes else None,
            loggers=FitLoggers(self.board, tag) if self.board else (),
            on_loss=partial(self._log_loss, tag.format("loss"), report, count()),
            on_epoch=report,
        )
        if not self.progress:
            return context
        own = self.progress.start(fit.name, self.fitter.fingerprint(fit.train), keep_checkpoints=resumes)
        if own:
            self.fitter.notes.append(f"The run had been stopped, and {fit.name} went on from {own.name}.")
        return replace(
            context, folder=self.progress.folder_of(fit.name), checkpoint=own or context.checkpoint
        )

    def _log_loss(self, tag: str, report: Callable[[str], None], steps: Iterator[int], loss: float) -> None:
        step = next(steps)
        if self.board:
            self.board.scalars({tag: loss}, step)
        report(f"step {step}, loss {loss:.4g}")
