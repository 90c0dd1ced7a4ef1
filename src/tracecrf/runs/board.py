"""A run's curves and results, written through its Lightning loggers."""

import secrets
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from pytorch_lightning.loggers import Logger, TensorBoardLogger
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter
from torchmetrics.utilities.plot import plot_confusion_matrix

from tracecrf.datasets.splits import CLASS_NAMES
from tracecrf.detection.detector import Detector
from tracecrf.escaping import printable
from tracecrf.evaluation.formats import markdown_table
from tracecrf.evaluation.results import BOARD_METRICS, PROJECTOR_FILE, Run
from tracecrf.evaluation.sections import flat_options
from tracecrf.evaluation.tables import Table
from tracecrf.training.loggers import FitLogger, build_each

_MAIN_SETTINGS = ("model", "ngram", "data", "split", "seed")
_EVENTS = "events.out.tfevents.*.tracecrf-*"
_TELLING_NGRAMS = 20


class Board:
    """One TensorBoard run per job. The saved detector's fit has the plain tags, and the others their own."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._folder, self._suffix = folder, f".tracecrf-{secrets.token_hex(4)}"
        own = {"save_dir": str(folder), "filename_suffix": self._suffix}
        self._loggers: list[Logger] = list(build_each("logger", run.config["logger"], own))

    @contextmanager
    def opened(self) -> Iterator[None]:
        """On a full disk, TensorBoard's thread would print the error that it also passes on to us."""
        usual = threading.excepthook
        threading.excepthook = lambda fault: None if isinstance(fault.exc_value, OSError) else usual(fault)
        try:
            yield
        except ValueError as error:  # Lightning's word for any failure to log a number.
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            raise
        finally:
            with suppress(OSError):
                self._close("failed")
            threading.excepthook = usual

    def for_fit(self, tag: str) -> list[Logger]:
        return [FitLogger(logger, tag) for logger in self._loggers]

    def scalars(self, values: Mapping[str, float | None], step: int) -> None:
        for logger in self._loggers:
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
        while self._loggers:
            logger = self._loggers.pop()
            # Told of success, TensorBoard's would add an empty hparams.yaml.
            logger.finalize("closed" if isinstance(logger, TensorBoardLogger) else status)

    def _summarise(self, run: Run, detector: Detector | None) -> None:
        metrics, settings = run.metrics, _settings(run)
        results = {f"held_out/{name}": metrics[name] for name in BOARD_METRICS}
        if validation := metrics.get("validation"):
            results[f"objective/{validation['objective']}"] = validation[validation["objective"]]
        self.scalars(results, metrics["ngram"])
        for logger in self._loggers:
            if not isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(settings)
                continue
            writer = logger.experiment
            # `log_hyperparams` also names the columns, and TensorBoard would show those of one run alone.
            writer.file_writer.add_summary(hparams_pb(settings, trial_id=f"{run.name}_{run.data_hash[:8]}"))
            _add_predictions(writer, run)
            (Path(logger.log_dir) / PROJECTOR_FILE).unlink(missing_ok=True)
            if detector:
                _add_model(writer, detector)

    def _remove_events(self, own: bool) -> None:
        for path in list(self._folder.glob(_EVENTS)):
            if path.name.endswith(self._suffix) == own:
                path.unlink()


def _settings(run: Run) -> dict[str, Any]:
    options = dict(flat_options(run.config)) | dict(flat_options(run.config["split"], "split."))
    shown = {
        key: value if isinstance(value, str | int | float) else str(value).replace("None", "null")
        for key, value in options.items()
        if key in run.overridden or not key.startswith(("callbacks.", "logger."))
    }
    return shown | {key: run.metrics[key] for key in _MAIN_SETTINGS}


def _add_predictions(writer: SummaryWriter, run: Run) -> None:
    counts = [["true_negatives", "false_positives"], ["false_negatives", "true_positives"]]
    _add_matrix(writer, "confusion_matrix", np.array([[run.metrics[key] for key in row] for row in counts]))
    if run.curve:
        # TensorBoard wants rising thresholds, spread over 0 to 1; ours are ranks of the scores.
        hits, alarms = (np.array(run.curve[key][:0:-1]) for key in ("true_positives", "false_positives"))
        columns = hits, alarms, alarms[0] - alarms, hits[0] - hits, hits / (hits + alarms), hits / hits[0]
        writer.add_pr_curve_raw("precision_recall", *columns, num_thresholds=len(hits))


def _add_model(writer: SummaryWriter, detector: Detector) -> None:
    model, names = detector.model, detector.model.vocabulary.names
    if (transitions := model.transitions()) is not None:
        _add_matrix(writer, "transitions", np.maximum(transitions, -50), xlabel="To", ylabel="From")
    if ngrams := model.telling_ngrams(_TELLING_NGRAMS):
        rows = [[ngram, f"{weight:+.3g}"] for ngram, weight in ngrams]
        writer.add_text("telling_ngrams", markdown_table(Table("", ["n-gram", "weight"], rows)))
    for layer in model.modules():
        if (
            isinstance(layer, torch.nn.Embedding)
            and layer.embedding_dim > 1
            and len(layer.weight) >= len(names)
        ):
            folder = Path(writer.log_dir, "00000", "calls")
            for name in ("tensors.tsv", "metadata.tsv"):
                (folder / name).unlink(missing_ok=True)
            if folder.is_dir() and not any(folder.iterdir()):  # Or the writer prints a warning.
                folder.rmdir()
            writer.add_embedding(
                layer.weight[: len(names)].detach(), list(map(printable, names)), tag="calls"
            )
            break


def _add_matrix(writer: SummaryWriter, tag: str, matrix: NDArray, **labels: str) -> None:
    figure = Figure(figsize=(4.4, 4), dpi=80)
    axes = figure.add_axes((0.25, 0.26, 0.72, 0.72))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # matplotlib's, on tensors.
        plot_confusion_matrix(torch.as_tensor(matrix), axes, labels=list(CLASS_NAMES), cmap="Blues")
    axes.set(**labels)
    writer.add_figure(tag, figure, close=False)
