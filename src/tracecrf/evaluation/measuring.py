"""The fields of `metrics.json`, for a run's held-out traces or for a saved detector on other data."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import data_config, load_data
from tracecrf.datasets.memory import TracesLike, from_memory
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.metrics import Predictions
from tracecrf.traces import Traces

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class Scorer(Protocol):
    """What measuring needs of a `Detector`."""

    name: str
    model: Any

    @property
    def arguments(self) -> bool: ...

    def score(self, traces: Traces) -> NDArray[np.float64]: ...


def measure(
    about: Mapping[str, Any],
    data: LabelledTraces,
    tested: NDArray[np.int64],
    scores: NDArray[np.float64],
    kinds: NDArray[np.object_],
    alarm_budget: float | None = None,
) -> tuple[dict[str, Any], dict[str, list[int]] | None]:
    """The metrics and the curve. `scores` are of the `tested` traces, and `kinds` of all."""
    predictions = Predictions(data.labels[tested], scores)
    ranking, curve = predictions.ranking()
    has_captures = any(source.capture for source in data.traces.sources)
    metrics = {
        **about,
        **predictions.rates(),
        **ranking,
        "alarm_budget": alarm_budget,
        "padding": 0,
        "per_distinct_sequence": predictions.per_sequence(data.sequence_ids[tested]).metrics(),
        "per_capture": predictions.per_capture(data.captures[tested]).metrics() if has_captures else None,
        "per_kind": {kind: _of_kind(predictions, kinds[tested] == kind) for kind in sorted(set(kinds) - {""})}
        or None,
    }
    return metrics, curve


def _of_kind(predictions: Predictions, members: NDArray[np.bool_]) -> dict[str, Any]:
    """Its ranking is against all the normal traces."""
    chosen = members | (predictions.labels == 0)
    metrics = Predictions(predictions.labels[chosen], predictions.scores[chosen]).metrics()
    kept = ("true_positives", "false_negatives", "detection_rate", "auroc", "detection_rate_at_1pct_fpr")
    return {"traces": int(members.sum())} | {key: metrics[key] for key in kept}


def evaluate(
    detector: Scorer,
    traces: TracesLike | None = None,
    labels: ArrayLike | None = None,
    *,
    kinds: ArrayLike | None = None,
    normal: Paths = None,
    intrusion: Paths = None,
    labelled: Paths = None,
    **reading: Any,
) -> dict[str, Any]:
    """On traces in memory, or on files. `reading` takes `architecture`, `format` and `columns`."""
    paths = {"normal": normal, "intrusion": intrusion, "labelled": labelled}
    if unknown := reading.keys() - {"architecture", "format", "columns"}:
        raise TypeError(f"evaluate() got an unexpected keyword argument {min(unknown)!r}")
    if traces is None:
        data = load_labelled(paths | reading, detector.arguments)
    elif any(paths.values()):
        raise TracecrfError("give traces or paths, not both")
    else:
        data = from_memory(traces, labels, kinds=kinds)
    return measure_detector(detector, data, "files" if traces is None else "memory")


def load_labelled(options: Mapping[str, Any], arguments: bool) -> LabelledTraces:
    """Its errors name the options as `evaluate` has them."""
    if not any(options[role] for role in ("normal", "intrusion", "labelled")):
        raise TracecrfError("there is nothing to measure on: give --normal, --intrusion or --labelled")
    try:
        return load_data(data_config(options), arguments)
    except TracecrfError as error:
        message = str(error)
        for option in options:
            message = message.replace(f" data.{option}", f" --{option}")
            message = message.replace(f"data.{option} ", f"--{option} ")
        raise TracecrfError(message) from error


def measure_detector(detector: Scorer, data: LabelledTraces, name: str) -> dict[str, Any]:
    ngram = detector.model.vocabulary.ngram
    about = {"model": detector.name, "ngram": ngram, "data": name, "split": None, "seed": None}
    everything = np.arange(len(data.labels))
    return measure(about, data, everything, detector.score(data.traces), data.kinds)[0]
