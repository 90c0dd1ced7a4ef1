"""The detector that users hold: it can also measure itself, which `detection` knows nothing of."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from tracecrf.detection import detector
from tracecrf.traces import Traces


class Detector(detector.Detector):
    def evaluate(
        self,
        traces: Traces | Sequence[Sequence[str | int]] | None = None,
        labels: ArrayLike | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The fields of `metrics.json`, on `traces` with their `labels` (by default `traces.labels`), or on
        the paths in `normal`, `intrusion` and `labelled`."""
        from tracecrf.evaluation.measuring import evaluate

        return evaluate(self, traces, labels, **options)
