"""The fields of `metrics.json`, for a run's held-out traces or for a saved detector on other data."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import data_config, load_data
from tracecrf.detection.detector import Detector
from tracecrf.detection.monitor import Monitor
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.metrics import Predictions, naming_metrics, ratio
from tracecrf.traces import Traces

FILE_OPTIONS = ("normal", "intrusion", "labelled", "architecture", "format", "columns")
Outcomes = dict[str, NDArray]
"""A row per trace in each of: `score`; `kind`, from a model that names them; and where calls are labelled,
`calls` (true negatives, false positives, false negatives, true positives) and `delay` (calls, seconds)."""


def outcomes_of(detector: Detector, traces: Traces, check: bool = True) -> Outcomes:
    outcomes: Outcomes = {"score": detector.score(traces, check=check)}
    if (kinds := detector.model.likeliest_kinds(detector.tokenised(traces))) is not None:
        outcomes["kind"] = np.array(kinds, str)
    if traces.tags is not None:
        in_span, flagged = np.zeros(len(traces.calls), bool), np.flatnonzero(outcomes["score"] > 0)
        findings = detector.judge(traces.take(flagged)).findings()
        for start, finding in zip(traces.offsets[flagged], findings, strict=True):
            for span in finding["spans"]:
                in_span[start + span["first_call"] : start + span["last_call"] + 1] = True
        cells = np.repeat(4 * np.arange(len(traces)), traces.lengths) + 2 * traces.tags + in_span
        outcomes["calls"] = np.bincount(cells[traces.tags >= 0], minlength=4 * len(traces)).reshape(-1, 4)
        outcomes["delay"] = np.full((len(traces), 2), np.nan)
        for trace in np.flatnonzero(outcomes["calls"][:, 2:].any(axis=1)).tolist():
            outcomes["delay"][trace] = _delay(detector, traces.part(slice(trace, trace + 1)))
    return outcomes


def _delay(detector: Detector, trace: Traces) -> tuple[float, float]:
    """From a trace's first intrusive call to the next alert that `watch` would give."""
    monitor, start = Monitor(detector), int(np.argmax(trace.tags == 1))
    alerts = monitor.advance(trace, np.zeros(1, np.int64)).alerts + monitor.end([0]).alerts
    if (first := min((alert.call for alert in alerts if alert.call >= start), default=None)) is None:
        return np.nan, np.nan
    return first - start, np.nan if trace.times is None else trace.times[first] - trace.times[start]


def measure(
    about: Mapping[str, Any], data: LabelledTraces, tested: NDArray[np.int64], outcomes: Outcomes
) -> tuple[dict[str, Any], dict[str, list[int]] | None]:
    """The metrics and the curve. The `outcomes` are those of the `tested` traces."""
    predictions, kinds = Predictions(data.labels[tested], outcomes["score"]), data.kinds[tested].astype(str)
    ranking, curve = predictions.ranking()
    has_captures = any(source.capture for source in data.traces.sources)
    is_named = (kinds != "") & (outcomes.get("kind", "") != "")
    metrics = {
        **about,
        **predictions.rates(),
        **ranking,
        "alarm_budget": None,
        "padding": 0,
        "per_distinct_sequence": predictions.per_sequence(data.sequence_ids[tested]).metrics(),
        "per_capture": predictions.per_capture(data.captures[tested]).metrics() if has_captures else None,
        "per_kind": {kind: _of_kind(predictions, kinds == kind) for kind in sorted(set(data.kinds) - {""})}
        or None,
        "kinds": naming_metrics(kinds[is_named], outcomes["kind"][is_named]) if is_named.any() else None,
        "per_call": _per_call(outcomes["calls"]) if "calls" in outcomes else None,
        "delay": _delays(outcomes["delay"], outcomes["calls"]) if "delay" in outcomes else None,
    }
    return metrics, curve


def _of_kind(predictions: Predictions, members: NDArray[np.bool_]) -> dict[str, Any]:
    """The attacks of one kind are ranked against all the normal traces."""
    chosen = members | (predictions.labels == 0)
    metrics = Predictions(predictions.labels[chosen], predictions.scores[chosen]).metrics()
    kept = ("true_positives", "false_negatives", "detection_rate", "auroc", "detection_rate_at_1pct_fpr")
    return {"traces": int(members.sum())} | {key: metrics[key] for key in kept}


def _per_call(counts: NDArray[np.int64]) -> dict[str, Any]:
    _, false_alarms, misses, hits = counts.sum(axis=0).tolist()
    return {
        "calls": int(counts.sum()),
        "precision": ratio(hits, hits + false_alarms),
        "recall": ratio(hits, hits + misses),
        "f1": ratio(2 * hits, 2 * hits + false_alarms + misses),
    }


def _delays(delays: NDArray[np.float64], counts: NDArray[np.int64]) -> dict[str, Any]:
    calls, seconds = (column[~np.isnan(column)] for column in delays.T)
    return {
        "traces": int(counts[:, 2:].any(axis=1).sum()),
        "alerted": len(calls),
        "median_calls": float(np.median(calls)) if len(calls) else None,
        "median_seconds": float(np.median(seconds)) if len(seconds) else None,
    }


def load_labelled(options: Mapping[str, Any], arguments: bool) -> LabelledTraces:
    """The files to evaluate on. Errors name the command's flags: `--normal` for `data.normal`."""
    if not any(options.get(role) for role in ("normal", "intrusion", "labelled")):
        raise TracecrfError("there is nothing to measure on: give --normal, --intrusion or --labelled")
    try:
        return load_data(data_config(options), arguments)
    except TracecrfError as error:
        raise TracecrfError(
            re.sub(rf"(?<!\S)data\.({'|'.join(FILE_OPTIONS)})\b", r"--\1", str(error))
        ) from error


def measure_detector(detector: Detector, data: LabelledTraces, name: str) -> dict[str, Any]:
    ngram = detector.model.vocabulary.ngram
    about = {"model": detector.name, "ngram": ngram, "data": name, "split": None, "seed": None}
    return measure(about, data, np.arange(len(data.labels)), outcomes_of(detector, data.traces))[0]
