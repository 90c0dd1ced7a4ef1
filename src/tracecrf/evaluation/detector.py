"""`tracecrf.Detector`: the detector of `detection`, which can also be evaluated on labelled data."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from tracecrf.detection import detector
from tracecrf.errors import TracecrfError
from tracecrf.traces import Traces


class Detector(detector.Detector):
    def evaluate(
        self,
        traces: Traces | Sequence[Sequence[str | int]] | None = None,
        labels: ArrayLike | None = None,
        *,
        kinds: ArrayLike | None = None,
        **files: Any,
    ) -> dict[str, Any]:
        """The fields of `metrics.json`, on `traces` with their `labels` (by default `traces.labels`).

        Or on the paths in `normal`, `intrusion` and `labelled`, with `architecture`, `format` and `columns`.
        """
        from tracecrf.datasets.memory import from_memory  # Scoring alone is spared these imports.
        from tracecrf.evaluation.measuring import FILE_OPTIONS, load_labelled, measure_detector

        if unknown := files.keys() - FILE_OPTIONS:
            raise TypeError(f"evaluate() got an unexpected keyword argument {min(unknown)!r}")
        if traces is None:
            return measure_detector(self, load_labelled(files, self.arguments), "files")
        if any(map(files.get, ("normal", "intrusion", "labelled"))):
            raise TracecrfError("give traces or paths, not both")
        return measure_detector(self, from_memory(traces, labels, kinds=kinds), "memory")
