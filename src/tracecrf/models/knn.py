"""Liao and Vemuri's nearest neighbours: a process is a document, and its calls are the words."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.base import Model, Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.landmarks import MOST_LANDMARKS, LandmarkCount, take_saved_lengths, unit_rows
from tracecrf.traces import Traces, batches

_FLOOR = 1e-3
"""Added to the distance, which is 0 for a copy."""
_HEADROOM = np.log(1.5)


class NearestNeighbours(Model):
    """Scores the log of the mean cosine distance to the nearest distinct normal traces, on 1 + log counts.

    The counts of half a process say little, so a process is judged when it ends.
    """

    supervised = False
    monotone = True
    landmarks: Tensor

    def __init__(self, vocabulary: Vocabulary, neighbours: LandmarkCount = 10) -> None:
        super().__init__(vocabulary)
        self.neighbours = neighbours
        self.register_buffer("landmarks", torch.zeros(0, vocabulary.unknown + 1, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(take_saved_lengths)

    @property
    def state_type(self) -> np.dtype:
        return np.dtype([("counts", np.float64, (self.vocabulary.unknown + 1,))])

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        traces = corpus.traces.take(torch.randperm(len(corpus.traces))[:MOST_LANDMARKS].numpy())
        counts = np.vstack([self._counts(traces.part(part)) for part in batches(traces.offsets)])
        self.landmarks = torch.from_numpy(_profiles(counts)).float().to(self.landmarks)
        solver.report(0.0)

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        states["counts"] += self._counts(traces)
        return np.full(len(traces.calls), -np.inf)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        return np.log(1 + _FLOOR - self._nearest(_profiles(states["counts"]))[0].mean(1).numpy())

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        """How much more a call weighs in this trace than in its neighbours."""
        profiles = _profiles(self._counts(traces))
        excess = profiles - self.landmarks[self._nearest(profiles)[1]].mean(1).numpy()
        return excess[np.repeat(np.arange(len(traces)), traces.lengths), self.vocabulary.tokens(traces)]

    def with_headroom(self, threshold: float) -> float:
        return threshold + min(_HEADROOM, (self.highest_score() - threshold) / 2)

    def highest_score(self) -> float:
        return float(np.log(1 + _FLOOR))

    def cautious_threshold(self) -> float:
        return float(np.log(10 * _FLOOR))

    def _counts(self, traces: Traces) -> NDArray[np.int64]:
        width = self.vocabulary.unknown + 1
        cells = np.repeat(width * np.arange(len(traces)), traces.lengths) + self.vocabulary.tokens(traces)
        return np.bincount(cells, minlength=width * len(traces)).reshape(-1, width)

    def _nearest(self, profiles: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
        return (torch.from_numpy(profiles) @ self.landmarks.T).topk(min(self.neighbours, len(self.landmarks)))


def _profiles(counts: NDArray) -> NDArray[np.float64]:
    return unit_rows((counts > 0) + np.log(np.maximum(counts, 1)))
