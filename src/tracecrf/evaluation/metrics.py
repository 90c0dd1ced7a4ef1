"""Metrics over pooled held-out predictions. A score above 0 is an intrusion.

They are a few sums, and importing a library for them would take longer than a baseline's whole run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CURVE_POINTS = 127  # TensorBoard's own limit for a precision-recall curve.
_RANKING = ("auroc", "average_precision", "detection_rate_at_1pct_fpr", "best_f1")


@dataclass(frozen=True)
class Predictions:
    labels: NDArray[np.int8]
    scores: NDArray[np.float64]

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
        cells = np.bincount(2 * self.labels + (self.scores > 0), minlength=4)
        passes, false_alarms, misses, hits = cells.tolist()
        normals, intrusions, alarms = false_alarms + passes, hits + misses, hits + false_alarms
        traces = len(self.labels)
        return {
            "traces": traces,
            "true_positives": hits,
            "false_positives": false_alarms,
            "true_negatives": passes,
            "false_negatives": misses,
            "accuracy": ratio(hits + passes, traces),
            "false_positive_rate": ratio(false_alarms, normals),
            "detection_rate": ratio(hits, intrusions),
            "precision": ratio(hits, alarms),
            "f1": ratio(2 * hits, alarms + intrusions),
            "mcc": ratio(
                hits * passes - false_alarms * misses,
                math.sqrt(alarms * (traces - alarms) * intrusions * normals),
            ),
        }

    def metrics(self) -> dict[str, Any]:
        return self.rates() | self.ranking()[0]

    def ranking(self) -> tuple[dict[str, float | None], dict[str, list[int]] | None]:
        """The metrics that need no threshold, and the counts at thresholds from high to low."""
        if self.labels.all() or not self.labels.any():
            return dict.fromkeys(_RANKING), None
        levels = np.unique(-self.scores, return_inverse=True)[1] + 1  # At level 0, nothing is flagged.
        false_alarms, hits = (
            np.bincount(levels, self.labels == label).cumsum().astype(int) for label in (0, 1)
        )
        normals, intrusions = false_alarms[-1], hits[-1]
        values = (
            np.trapezoid(hits, false_alarms) / (normals * intrusions),
            np.diff(hits) @ (hits[1:] / (hits + false_alarms)[1:]) / intrusions,
            hits[100 * false_alarms <= normals].max() / intrusions,
            np.max(2 * hits / (hits + false_alarms + intrusions)),
        )
        kept = _thin_curve(false_alarms, hits)
        curve = {"false_positives": false_alarms[kept].tolist(), "true_positives": hits[kept].tolist()}
        return dict(zip(_RANKING, map(float, values), strict=True)), curve


def _thin_curve(false_alarms: NDArray[np.int64], hits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Points evenly spaced along the curve, as it is drawn with false alarms on a log axis."""
    travelled = np.log1p(false_alarms) / np.log1p(false_alarms[-1]) + hits / hits[-1]
    reached = np.searchsorted(travelled, np.linspace(0, travelled[-1], _CURVE_POINTS // 2))
    return np.union1d(reached, np.maximum(reached - 1, 0))  # Both ends of a long step, to keep its corner.


def naming_metrics(kinds: NDArray[np.str_], named: NDArray[np.str_]) -> dict[str, Any]:
    """How well attacks of these `kinds` were `named`. The confusion matrix has a row per true kind."""
    names, numbers = np.unique([kinds, named], return_inverse=True)
    matrix = np.zeros((len(names), len(names)), int)
    np.add.at(matrix, tuple(numbers.reshape(2, -1)), 1)
    rows = (dict(zip(names.tolist(), row, strict=True)) for row in matrix.tolist())
    return {
        "traces": len(kinds),
        "accuracy": float(np.mean(kinds == named)),
        "macro_f1": float(np.mean(2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1)))),
        "confusion": dict(zip(names.tolist(), rows, strict=True)),
    }


def fractions(counts: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The numerator and denominator of the rates that get a confidence interval."""
    hits, false_alarms, passes = (
        counts[key] for key in ("true_positives", "false_positives", "true_negatives")
    )
    return {
        "accuracy": (hits + passes, counts["traces"]),
        "false_positive_rate": (false_alarms, false_alarms + passes),
        "detection_rate": (hits, hits + counts["false_negatives"]),
    }


def confidence_interval(part: int, whole: int) -> tuple[float, float]:
    """Clopper and Pearson's, at 95%."""
    from scipy.special import betaincinv  # A sweep's jobs need none, and are spared the import.

    low = float(betaincinv(part, whole - part + 1, 0.025)) if part else 0.0
    high = float(betaincinv(part + 1, whole - part, 0.975)) if part < whole else 1.0
    return low, high


def all_normal(counts: Mapping[str, Any]) -> dict[str, int]:
    """The counts of a detector that never raises an alarm, on the same traces."""
    normals = counts["false_positives"] + counts["true_negatives"]
    return {
        "traces": counts["traces"],
        "true_positives": 0,
        "false_positives": 0,
        "true_negatives": normals,
        "false_negatives": counts["traces"] - normals,
    }


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
