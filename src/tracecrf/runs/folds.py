"""Fits and scores the folds of a run."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pebble import ProcessExpired

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.padding import padded
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.detector import Detector
from tracecrf.evaluation.measuring import Outcomes, outcomes_of
from tracecrf.evaluation.metrics import Predictions
from tracecrf.evaluation.results import Run
from tracecrf.runs.board import Board, FitLoggers, Recorder
from tracecrf.runs.display import Placement
from tracecrf.runs.pool import forked, room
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
        self, run: Run, data: LabelledTraces, place: Placement, progress: Progress | None, board: Board | None
    ) -> None:
        options = run.config
        self.data, self.progress, self.board, self._place = data, progress, board, place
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
            fitter.device = choose_device(trainer["accelerator"], place.turn, trainer["devices"])
        self.context = FitContext(device=fitter.device, trainer=trainer, callbacks=options["callbacks"])
        self.checkpoint = Path(options["ckpt_path"]).expanduser() if options["ckpt_path"] else None

        self._for_lightning = [
            key for key in run.overridden if re.match(r"trainer\.(?!accelerator)|callbacks", key)
        ]
        if self._for_lightning:
            from tracecrf.training.trainer import check_trainer

            check_trainer(self.context)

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
        self._last, self._owner, self._check = fits[-1], owner, check
        found: dict[str, Outcomes] = {}
        for fit in fits[:-1]:
            if self.progress and (earlier := self.progress.finished(fit.name)):
                found[fit.name] = earlier[0]
                self.fitter.notes += earlier[1]

        def fit_here(fit: Fit) -> Detector:
            update(len(found), fit.name, "")
            detector, found[fit.name] = self._fit(fit, partial(update, len(found), fit.name))
            return detector

        left = [fit for fit in fits if fit.name not in found]
        detector = fit_here(left.pop(0))  # It loads what the others need, and shows how they are fitted.
        if len(left) > 1 and (width := self._spare_cores()) > 1:
            with forked(self._fit_apart, left[:-1], width) as futures:
                detector = fit_here(left[-1])
                for fit, future in zip(left, futures, strict=False):
                    update(len(found), fit.name, "")
                    with suppress(ProcessExpired):  # Killed, as for memory. It is fitted here instead.
                        found[fit.name], notes, scalars = future.result()
                        self.fitter.notes += notes
                        if self.board:
                            for values, step in scalars:
                                self.board.scalars(values, step)
        for fit in left:
            if fit.name not in found:
                fitted = fit_here(fit)
                detector = fitted if fit is fits[-1] else detector
        all_outcomes = [found[fit.name] for fit in fits]
        self.fitter.prepare_to_watch(detector, fits[-1].train)
        if self._for_lightning and not self.fitter.learner.used_trainer:
            self.fitter.notes.append(
                f"model={detector.name} is fitted without Lightning, "
                f"and has no use for {self._for_lightning[0]}."
            )
        return all_outcomes, detector

    def _spare_cores(self) -> int:
        """A fit under Lightning keeps one core busy. A user's own callbacks stay in the user's process."""
        context = self.context
        is_plain = context.device.type == "cpu" and context.trainer["devices"] == 1
        is_plain &= context.callbacks.keys() <= {"early_stopping", "model_checkpoint"}
        may_fork = self._place.may_fork and sys.platform == "linux" and self.fitter.learner.used_trainer
        return min(torch.get_num_threads(), room()) if is_plain and may_fork else 1

    def _fit_apart(self, fit: Fit) -> tuple[Outcomes, list[str], list[tuple[Mapping, int]]]:
        """In a forked process, which hands back its notes and curves."""
        self.board = recorder = Recorder()  # type: ignore[assignment]
        return self._fit(fit, lambda state: None)[1], self.fitter.notes, recorder.logged

    def _fit(self, fit: Fit, report: Callable[[str], None]) -> tuple[Detector, Outcomes]:
        is_last = fit.name == self._last.name
        resumes = self._owner is not None and fit.name == self._owner.name
        detector = self.fitter.fit(fit.train, self._context(fit, is_last, resumes, report))
        outcomes = self._test(detector, fit.test) if len(fit.test) else {}
        if self.board and fit.fold is not None and outcomes and not is_last:
            rates = Predictions(self.data.labels[fit.test], outcomes["score"]).rates()
            keys = ("false_positives", "false_negatives")
            self.board.scalars({f"per_fold/{key}": rates[key] for key in keys}, fit.fold)
        if self.progress and not is_last:
            self.progress.finish(fit.name, outcomes, self.fitter.notes)
        return detector, outcomes

    def _test(self, detector: Detector, test: NDArray[np.int64]) -> Outcomes:
        """Copies are scored once, unless rules judge each process among the others, or calls are labelled."""
        data, (padding, seed) = self.data, self._padding
        if detector.profile or data.traces.tags is not None or padding or self._check:
            return outcomes_of(detector, padded(data, test, padding, seed), self._check)
        _, first, copy_of = np.unique(self.fitter.corpus.sequence_ids[test], True, True)
        return {
            name: each[copy_of]
            for name, each in outcomes_of(detector, data.traces.take(test[first]), False).items()
        }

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
