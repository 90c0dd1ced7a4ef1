"""A run's curves and results, for TensorBoard and any other of Lightning's loggers."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from tracecrf.datasets.splits import CLASS_NAMES
from tracecrf.detection.detector import Detector
from tracecrf.escaping import printable
from tracecrf.evaluation.formats import Table, markdown_table
from tracecrf.evaluation.results import BOARD_METRICS, PROJECTOR_FILE, Run
from tracecrf.evaluation.sections import flat_options
from tracecrf.packaged import packaged_config
from tracecrf.runs.job import Job

_MAIN_SETTINGS = ("model", "ngram", "data", "split", "seed")
_EVENTS = "events.out.tfevents.*.tracecrf-*"
_TELLING_NGRAMS = 20
_CELL, _MARGIN = 64, 170
"""Pixels."""


class Board:
    """A job's loggers. TensorBoard shows the job as one run, in which each fit has tags of its own."""

    def __init__(self, job: Job, for_trainer: bool) -> None:
        self._folder, self._suffix = job.folder or Path(), f".tracecrf-{secrets.token_hex(4)}"
        config, self.loggers = job.run.config["logger"] if job.folder else {}, list[Any]()
        if config == packaged_config("logger", "tensorboard") and not for_trainer:
            self.loggers.append(_PlainLogger(self._folder, self._suffix))
        elif any(config.values()):
            from tracecrf.training.loggers import build_each

            own = {"save_dir": str(self._folder), "filename_suffix": self._suffix}
            self.loggers += build_each("logger", config, own)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError):
            self._close("failed")
        if isinstance(error, ValueError) and isinstance(error.__cause__, OSError):
            raise error.__cause__ from None  # Lightning turns any failure to log a number into a ValueError.

    def scalars(self, values: Mapping[str, float | None], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics({tag: value for tag, value in values.items() if value is not None}, step)

    @contextmanager
    def summarised(self, run: Run, detector: Detector | None, resumed: bool) -> Iterator[None]:
        """Logs the results. They replace earlier ones if the block succeeds, and are withdrawn if not.

        The curves of a resumed run go on from the earlier ones.
        """
        try:
            self._summarise(run, detector)
            self._close("success")
            yield
        except BaseException:
            self._remove_events(own=True)
            raise
        if not resumed:
            self._remove_events(own=False)

    def _close(self, status: str) -> None:
        while self.loggers:
            logger = self.loggers.pop()
            # Told of success, TensorBoard's would add an empty hparams.yaml.
            logger.finalize("closed" if status == "success" and _is_tensorboard(logger) else status)

    def _summarise(self, run: Run, detector: Detector | None) -> None:
        results, settings = {f"held_out/{name}": run.metrics[name] for name in BOARD_METRICS}, _settings(run)
        if run.objective is not None:
            results[f"objective/{run.config['objective']}"] = run.objective
        self.scalars(results, run.metrics["ngram"])
        for logger in self.loggers:
            if not _is_tensorboard(logger):
                logger.log_hyperparams(settings)
                continue
            # `add_hparams` also names the columns, and TensorBoard would show those of one run alone.
            summary = hparams_pb(settings, trial_id=f"{run.name}_{run.data_hash[:8]}")
            logger.experiment.file_writer.add_summary(summary)
            _add_predictions(logger.experiment, run)
            Path(logger.experiment.log_dir, PROJECTOR_FILE).unlink(missing_ok=True)
            if detector:
                _add_model(logger.experiment, detector)

    def _remove_events(self, own: bool) -> None:
        for path in list(self._folder.glob(_EVENTS)):
            if path.name.endswith(self._suffix) == own:
                path.unlink()


class _PlainLogger:
    """Stands in for Lightning's TensorBoardLogger, which takes longer to import than a baseline to run."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix

    @cached_property
    def experiment(self) -> SummaryWriter:
        return SummaryWriter(self._folder, flush_secs=10, filename_suffix=self._suffix)

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self.experiment.add_scalar(tag, value, step)

    def finalize(self, status: str) -> None:
        if "experiment" in vars(self):  # A run that fails before it logs anything leaves no file.
            self.experiment.close()


class Recorder:
    """A logger that only remembers, for a forked process."""

    name = version = experiment = None

    def __init__(self) -> None:
        self.logged: list[tuple[Mapping[str, float], int]] = []

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        self.logged.append((values, step))

    def save(self) -> None:
        """The run's own process saves them."""


def _is_tensorboard(logger: Any) -> bool:
    return isinstance(getattr(logger, "experiment", None), SummaryWriter)


def _settings(run: Run) -> dict[str, Any]:
    options = dict(flat_options(run.config)) | dict(flat_options(run.config["split"], "split."))
    shown = {
        key: value if isinstance(value, str | int | float) else str(value).replace("None", "null")
        for key, value in options.items()
        if key in run.overridden or not key.startswith(("callbacks.", "logger."))
    }
    return shown | {key: run.metrics[key] for key in _MAIN_SETTINGS}


def _add_predictions(writer: SummaryWriter, run: Run) -> None:
    keys = [["true_negatives", "false_positives"], ["false_negatives", "true_positives"]]
    counts = [[run.metrics[key] for key in row] for row in keys]
    _add_matrix(writer, "confusion_matrix", counts, CLASS_NAMES, "true / predicted")
    if kinds := (run.metrics["kinds"] or {}).get("confusion"):
        _add_matrix(
            writer, "kinds", [list(row.values()) for row in kinds.values()], list(kinds), "true / named"
        )
    if run.curve:
        # TensorBoard wants rising thresholds, spread over 0 to 1; ours are ranks of the scores.
        hits, alarms = (np.array(run.curve[key][:0:-1]) for key in ("true_positives", "false_positives"))
        columns = hits, alarms, alarms[0] - alarms, hits[0] - hits, hits / (hits + alarms), hits / hits[0]
        writer.add_pr_curve_raw("precision_recall", *columns, num_thresholds=len(hits))


def _add_matrix(writer: SummaryWriter, tag: str, matrix: ArrayLike, names: Sequence[str], axes: str) -> None:
    """Columns are numbered as the rows are. matplotlib would take longer than a baseline's fit."""
    values, side = np.array(matrix), _CELL * len(names)
    draw = ImageDraw.Draw(image := Image.new("RGB", (_MARGIN + side, _CELL // 2 + side), "white"))
    write = partial(draw.text, fill="black", anchor="mm", font_size=14)
    write((_MARGIN / 2, _CELL / 4), axes)
    for (row, column), value in np.ndenumerate(values):
        left, top = _MARGIN + _CELL * column, _CELL * (row + 0.5)
        pale = 245 - round(150 * (value - values.min()) / (np.ptp(values) or 1))
        draw.rectangle((left, top, left + _CELL - 2, top + _CELL - 2), (pale, (pale + 245) // 2, 250))
        write((left + _CELL / 2, top + _CELL / 2), str(round(value, 1)))
        if row == column:
            write((left + _CELL / 2, _CELL / 4), str(row + 1))
            write((4, top + _CELL / 2), f"{row + 1}. {ascii(names[row])[1:-1][:20]}", anchor="lm")
    writer.add_image(tag, np.asarray(image), dataformats="HWC")


def _add_model(writer: SummaryWriter, detector: Detector) -> None:
    model, names = detector.model, detector.model.vocabulary.names
    if (transitions := model.transitions()) is not None:
        tags = CLASS_NAMES if len(transitions) == 2 else [f"tag {tag}" for tag in range(len(transitions))]
        _add_matrix(writer, "transitions", np.maximum(transitions, -50), tags, "from / to")
    if ngrams := model.telling_ngrams(_TELLING_NGRAMS):
        rows = [[ngram, f"{weight:+.3g}"] for ngram, weight in ngrams]
        writer.add_text("telling_ngrams", markdown_table(Table("", ["n-gram", "weight"], rows)))
    tables = (layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding))
    calls = next((each for each in tables if each.shape[1] > 1 and len(each) >= len(names)), None)
    if calls is not None:
        folder = Path(writer.log_dir, "00000", "calls")
        for name in ("tensors.tsv", "metadata.tsv"):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # Or the writer prints a warning.
            folder.rmdir()
        writer.add_embedding(calls[: len(names)].detach(), list(map(printable, names)), tag="calls")
