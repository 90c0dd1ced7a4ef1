"""Metrics over pooled held-out predictions. A score above 0 is an intrusion."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics.functional import classification

_CURVE_POINTS = 127  # TensorBoard's own limit for a precision-recall curve.


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, waking torch's threads takes far longer than this work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Predictions:
    labels: NDArray[np.int8]
    scores: NDArray[np.float64]

    @property
    def verdicts(self) -> NDArray[np.bool_]:
        return self.scores > 0

    def per_sequence(self, sequence_ids: NDArray[np.int64]) -> "Predictions":
        """One prediction per distinct sequence and label: that of the copy which fared worst."""
        sign = 1.0 - 2 * self.labels
        worst = Predictions(self.labels, sign * self.scores).per_capture(sequence_ids)
        return Predictions(worst.labels, (1.0 - 2 * worst.labels) * worst.scores)

    def per_capture(self, captures: NDArray[np.int64]) -> "Predictions":
        """One prediction per capture: that of its most suspicious trace."""
        keys, unit_of_trace = np.unique(2 * captures + self.labels, return_inverse=True)
        scores = np.full(len(keys), -np.inf)
        np.maximum.at(scores, unit_of_trace, self.scores)
        return Predictions((keys % 2).astype(np.int8), scores)

    def rates(self) -> dict[str, Any]:
        """The counts, and the rates that follow from them; None where undefined."""
        verdicts, labels = torch.from_numpy(self.verdicts).long(), torch.tensor(self.labels).long()
        counts = [0] * 5
        if len(labels):
            counts = classification.binary_stat_scores(verdicts, labels, validate_args=False).tolist()
        hits, false_alarms, passes, misses, intrusions = counts
        normals, alarms, traces = false_alarms + passes, hits + false_alarms, len(labels)
        return {
            "traces": traces,
            "true_positives": hits,
            "false_positives": false_alarms,
            "true_negatives": passes,
            "false_negatives": misses,
            "accuracy": _ratio(hits + passes, traces),
            "false_positive_rate": _ratio(false_alarms, normals),
            "detection_rate": _ratio(hits, intrusions),
            "precision": _ratio(hits, alarms),
            "f1": _ratio(2 * hits, alarms + intrusions),
            "mcc": _ratio(
                hits * passes - false_alarms * misses,
                math.sqrt(alarms * (traces - alarms) * intrusions * normals),
            ),
        }

    def metrics(self) -> dict[str, Any]:
        return self.rates() | self.ranking()[0]

    @_one_thread()
    def ranking(self) -> tuple[dict[str, float | None], dict[str, list[int]] | None]:
        """The metrics that need no threshold, and the counts at thresholds from high to low."""
        intrusions = int(self.labels.sum())
        normals = len(self.labels) - intrusions
        if not intrusions or not normals:
            return dict.fromkeys(
                ["auroc", "average_precision", "detection_rate_at_1pct_fpr", "best_f1"]
            ), None
        # Given anything outside [0, 1], torchmetrics applies a sigmoid, under which large scores tie.
        distinct, ranks = np.unique(self.scores, return_inverse=True)
        pair = torch.from_numpy(ranks / len(distinct)), torch.tensor(self.labels).long()
        false_alarm_rates, detection_rates, _ = classification.binary_roc(*pair, validate_args=False)
        false_alarms = (false_alarm_rates.double() * normals).round().long().numpy()
        hits = (detection_rates.double() * intrusions).round().long().numpy()
        metrics: dict[str, float | None] = {
            "auroc": float(classification.binary_auroc(*pair, validate_args=False)),
            "average_precision": float(classification.binary_average_precision(*pair, validate_args=False)),
            "detection_rate_at_1pct_fpr": int(hits[100 * false_alarms <= normals].max()) / intrusions,
            "best_f1": float(np.max(2 * hits / (hits + false_alarms + intrusions))),
        }
        kept = _thin_curve(false_alarms, hits)
        return metrics, {
            "false_positives": false_alarms[kept].tolist(),
            "true_positives": hits[kept].tolist(),
        }


def _thin_curve(false_alarms: NDArray[np.int64], hits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Points evenly spaced along the curve, as it is drawn with false alarms on a log axis."""
    travelled = np.log1p(false_alarms) / np.log1p(false_alarms[-1]) + hits / hits[-1]
    reached = np.searchsorted(travelled, np.linspace(0, travelled[-1], _CURVE_POINTS // 2))
    return np.union1d(reached, np.maximum(reached - 1, 0))  # Both ends of a long step, to keep its corner.


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
