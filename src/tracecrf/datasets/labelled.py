"""Traces with the labels and groups that training needs."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.splits import enough_groups
from tracecrf.traces import Traces


@dataclass(frozen=True, eq=False)
class LabelledTraces:
    traces: Traces
    labels: NDArray[np.int8]
    groups: NDArray[np.int64]
    """Traces with the same number stay on one side of a grouped split."""
    captures: NDArray[np.int64]
    """Traces that share a label as one recording share a number; every other trace has its own."""
    given_test: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    """Per trace, whether `split=given` holds it out."""
    digest: str = ""
    """A hash of the calls, labels and groups, which does not depend on where the files are."""
    notes: tuple[str, ...] = ()

    @property
    def sequence_ids(self) -> NDArray[np.int64]:
        return self.traces.sequence_ids

    @property
    def copies(self) -> NDArray[np.int64]:
        """A number that traces share if they have the same calls and the same label."""
        return 2 * self.traces.sequence_ids + self.labels

    def with_enough_groups(self, folds: int = 2) -> "LabelledTraces":
        return self if enough_groups(self.labels, self.groups, folds) else self.grouped_by_copies()

    def grouped_by_copies(self) -> "LabelledTraces":
        if np.array_equal(self.groups, self.traces.sequence_ids):
            return self
        note = (
            "Keeping each capture or attack run whole leaves too few groups, so only identical traces are "
            "grouped. Results may look better than they will on new captures."
        )
        return replace(self, groups=self.traces.sequence_ids, notes=(*self.notes, note))
