"""A run's TensorBoard events."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.pr_curve.metadata import create_summary_metadata as curve_metadata
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.formats import markdown_table
from tracecrf.evaluation.pictures import PICTURE_SIZE, matrix_picture
from tracecrf.evaluation.results import Run
from tracecrf.evaluation.sections import flat_options
from tracecrf.evaluation.tables import Table

_METRICS = (
    *("false_positives", "false_negatives", "accuracy", "false_positive_rate", "detection_rate"),
    *("precision", "f1", "mcc", "auroc", "average_precision", "detection_rate_at_1pct_fpr"),
)
_MAIN_SETTINGS = ("model", "ngram", "data", "split", "seed")
_TELLING_NGRAMS = 20


class EventLog:
    """Writes in the caller's thread: `SummaryWriter` starts one per file, which hides a full disk."""

    def __init__(self, records: RecordWriter) -> None:
        self._records = records
        self._write(file_version="brain.Event:2")

    def add(self, summary: Summary, step: int = 0) -> None:
        self._write(summary=summary, step=step)

    def scalars(self, values: Mapping[str, float | None], step: int = 0) -> None:
        defined = [
            Summary.Value(tag=tag, simple_value=value) for tag, value in values.items() if value is not None
        ]
        self.add(Summary(value=defined), step)

    def picture(self, tag: str, png: bytes) -> None:
        width, height = PICTURE_SIZE
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
        self.add(Summary(value=[Summary.Value(tag=tag, image=image)]))

    def _write(self, **content: object) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())


class Board:
    """The run's folder gets its results, and each fit a folder within it."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._folder = folder
        self._prefix = "" if run.name in folder.name else f"{run.name}_"
        self.suffix = f".tracecrf-{secrets.token_hex(4)}"
        self._file_name = f"events.out.tfevents.{int(time.time())}{self.suffix}"

    def folder_of(self, fit: str) -> Path:
        return self._folder / (self._prefix + fit.replace(" ", "_"))

    def fit(self, name: str) -> AbstractContextManager[EventLog]:
        return self._open(self.folder_of(name))

    @contextmanager
    def summarised(self, run: Run, detector: Detector) -> Iterator[None]:
        """Logs the results. They replace earlier ones if the block succeeds, and are withdrawn if not."""
        try:
            self._summarise(run, detector)
            yield
        except BaseException:
            (self._folder / self._file_name).unlink(missing_ok=True)
            raise
        self._remove_earlier_events(resumed=bool(run.config["ckpt_path"]))

    def _summarise(self, run: Run, detector: Detector) -> None:
        metrics = run.metrics
        with self._open(self._folder) as log:
            settings = _settings(run)
            log.add(_columns(settings))
            log.add(hparams_pb(settings, trial_id=f"{run.name}_{run.data_hash[:8]}"))
            log.scalars({f"held_out/{name}": metrics[name] for name in _METRICS}, step=metrics["ngram"])
            if run.curve:
                log.add(_precision_recall(run.curve))
            counts = [["true_negatives", "false_positives"], ["false_negatives", "true_positives"]]
            confusion = np.array([[metrics[key] for key in row] for row in counts])
            log.picture("confusion_matrix", matrix_picture(confusion, "label", "verdict"))
            if (transitions := detector.model.transitions()) is not None:
                log.picture("transitions", matrix_picture(transitions, "from", "to"))
            if ngrams := detector.model.telling_ngrams(_TELLING_NGRAMS):
                rows = [[ngram, f"{weight:+.3g}"] for ngram, weight in ngrams]
                log.add(text_pb("telling_ngrams", markdown_table(Table("", ["n-gram", "weight"], rows))))

    @contextmanager
    def _open(self, folder: Path) -> Iterator[EventLog]:
        path = folder / self._file_name
        try:
            folder.mkdir(exist_ok=True)
            with path.open("wb", buffering=1024) as file:
                yield EventLog(RecordWriter(file))
        except OSError as error:
            raise TracecrfError(f"cannot write {error.filename or path}: {error.strerror}") from error

    def _remove_earlier_events(self, resumed: bool) -> None:
        """The curves of a resumed run go on from the earlier ones."""
        pattern = "events.out.tfevents.*.tracecrf-*"
        for glob in (pattern, f"*fold_*/{pattern}", f"*all_data/{pattern}")[: 1 if resumed else None]:
            for path in list(self._folder.glob(glob)):
                if not path.name.endswith(self.suffix):
                    path.unlink()
                    with suppress(OSError):
                        path.parent.rmdir()


def _settings(run: Run) -> dict[str, str | float]:
    """The same names for every model, since TensorBoard takes the columns from any one run."""
    options = run.config
    model_options = {
        key.removeprefix("model."): value
        for key, value in flat_options({"model": options["model"]})
        if key.count(".") == 1 or key in run.overridden
    }
    return {
        **{key: run.metrics[key] for key in _MAIN_SETTINGS},
        "error_names": options["error_names"],
        "alarm_budget": json.dumps(run.metrics["alarm_budget"]),
        "model_options": " ".join(f"{key}={value}" for key, value in model_options.items()) or "none",
    }


def _columns(settings: Mapping[str, str | float]) -> Summary:
    """Of the HParams view, which starts by showing five settings: those marked as differing come first."""
    types = {str: api_pb2.DATA_TYPE_STRING, bool: api_pb2.DATA_TYPE_BOOL, int: api_pb2.DATA_TYPE_FLOAT64}
    experiment = api_pb2.Experiment(
        hparam_infos=[
            api_pb2.HParamInfo(name=name, type=types[type(value)], differs=name in _MAIN_SETTINGS)
            for name, value in settings.items()
        ],
        metric_infos=[
            api_pb2.MetricInfo(name=api_pb2.MetricName(tag=f"held_out/{name}"), display_name=name)
            for name in _METRICS
        ],
    )
    about = metadata.create_summary_metadata(HParamsPluginData(experiment=experiment))
    value = Summary.Value(tag=metadata.EXPERIMENT_TAG, metadata=about, tensor=metadata.NULL_TENSOR)
    return Summary(value=[value])


def _precision_recall(curve: Mapping[str, list[int]]) -> Summary:
    """TensorBoard wants rising thresholds, spread over 0 to 1; ours are ranks of the scores."""
    hits, false_alarms = (np.array(curve[key][:0:-1]) for key in ("true_positives", "false_positives"))
    precision = hits / (hits + false_alarms)
    rows = [hits, false_alarms, false_alarms[0] - false_alarms, hits[0] - hits, precision, hits / hits[0]]
    tensor = make_tensor_proto(np.array(rows, np.float32))
    about = curve_metadata("precision_recall", "", num_thresholds=len(hits))
    return Summary(value=[Summary.Value(tag="precision_recall", tensor=tensor, metadata=about)])
