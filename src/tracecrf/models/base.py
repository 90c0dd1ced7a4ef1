"""What every detector provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.errors import TracecrfError
from tracecrf.models.corpus import Corpus
from tracecrf.ngrams import NgramIndex, Windows

INCIDENTAL_CALLS = ("brk", "futex", "sched_yield")
"""Where these fall depends on the heap's layout and on the scheduler, not on what a program is doing."""

_TRACES_AT_ONCE = 2048
_CALLS_AT_ONCE = 1 << 20


class Solver(Protocol):
    """What the training loop lends a model while it fits."""

    @property
    def device(self) -> torch.device: ...

    def minimize(
        self, parameters: Sequence[Tensor], loss: Callable[[], Tensor], iterations: int = 200
    ) -> None:
        """Runs L-BFGS until the loss stops falling, or for about this many iterations."""

    def report(self, loss: float) -> None:
        """Records a step of a model's own optimiser."""

    def folds(self, labels: NDArray, groups: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """Seeded, grouped folds, for a model that validates itself inside its training data."""


class Model(nn.Module, ABC):
    """Scores processes as their calls arrive. Higher is more intrusive, and 0 is the model's own threshold.

    Scoring takes and gives NumPy arrays, on the CPU. All that it needs must be in the state dict.
    """

    supervised: ClassVar[bool] = True
    """If not, `fit` sees normal traces only, and the alarm budget sets the threshold."""

    incidental: ClassVar[tuple[str, ...]] = ()
    """Calls that the model's windows pass over."""

    iterative: ClassVar[bool] = False
    """Whether fitting passes over the data many times, and so can repay starting a GPU."""

    monotone: ClassVar[bool] = False
    """Whether a process's score is never below a level that it reached earlier."""

    def __init__(self, index: NgramIndex) -> None:
        super().__init__()
        self.index = index

    @property
    @abstractmethod
    def state_type(self) -> np.dtype:
        """All that is kept per process, as a structured type. Zeros are a fresh start."""

    @abstractmethod
    def fit(self, corpus: Corpus, solver: Solver) -> None: ...

    @abstractmethod
    def advance(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        """Moves each process's state over its new calls, in place. Returns the level of alarm at each."""

    @abstractmethod
    def score(self, states: NDArray) -> NDArray[np.float64]:
        """Each process's score, if it ended here."""

    @abstractmethod
    def evidence(self, windows: Windows) -> NDArray[np.float64]:
        """How strongly the window at each call speaks for an intrusion (above 0) or against one."""

    def tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        """The intrusive calls of whole traces. Where a trace has none, its strongest stretch is its span."""
        return np.zeros(len(windows.rows), bool)

    def transitions(self) -> NDArray[np.float64] | None:
        return None

    def with_headroom(self, threshold: float) -> float:
        """A threshold clear of the scores near this one, for when the user names no alarm budget."""
        return threshold

    def cautious_threshold(self) -> float:
        """The lowest threshold to use when there are too few normal traces for the alarm budget."""
        return 0.0

    def score_whole(self, windows: Windows) -> NDArray[np.float64]:
        scores = np.empty(len(windows))
        for part in batches(windows.offsets):
            states = np.zeros(part.stop - part.start, self.state_type)
            self.advance(states, windows.part(part))
            scores[part] = self.score(states)
        return scores


def batches(offsets: NDArray[np.int64]) -> list[slice]:
    """Runs of whole traces that are small enough to score at once."""
    parts, first = [], 0
    while first < len(offsets) - 1:
        fitting = int(np.searchsorted(offsets, offsets[first] + _CALLS_AT_ONCE, side="right")) - 1
        parts.append(slice(first, max(first + 1, min(fitting, first + _TRACES_AT_ONCE))))
        first = parts[-1].stop
    return parts


def require_positive(option: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 < value < np.inf:
        raise TracecrfError(f"model.{option} must be a number above 0, not {value!r}")
    return value
