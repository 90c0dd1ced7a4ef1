"""`model/context=counts`: support vector machines on the counts of short n-grams."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from tracecrf.features.frames import Frames
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.jit import kernel
from tracecrf.models.landmarks import LandmarkCount, take_saved_lengths
from tracecrf.models.sparse import damped, normalised
from tracecrf.models.tagger.contexts import Context, Spans
from tracecrf.models.tagger.duals import kernel_svm, linear_svm
from tracecrf.models.tagger.kernel import Neighbours, call_profiles, gaussian_kernel
from tracecrf.schemas import Count, Positive

_NATS = 4.0
"""The log-odds that a machine's margin of 1 is worth."""
_GAMMAS = (2.0, 1.5)
_CHAIN_WEIGHT = 0.05
"""Beside the distance to the neighbours."""


class Counts(Context):
    """One machine slides over the process. Another reads all of its calls so far, at its last position.

    Both are linear in sublinear tf-idf of unit length, so length is no evidence, and are solved to their
    optimum. The second is averaged with a Gaussian kernel on the mix of single calls. With no attacks to
    learn from, there is only the distance from the process to the nearest normal ones.
    """

    reads_encoder = False
    idf: Tensor
    span_weights: Tensor
    process_weights: Tensor
    landmarks: Tensor
    coefficients: Tensor

    def __init__(
        self,
        statistics: NgramStatistics,
        objects: ObjectVocabulary | None,
        span: int,
        longest: Count,
        span_C: Positive,
        process_C: Positive,
        landmarks: LandmarkCount,
    ) -> None:
        super().__init__(span)
        self.statistics, self.has_attacks = statistics, bool(statistics.intrusive.any())
        self.longest = min(longest, statistics.index.n)
        self.lengths = [max(span >> halvings, 1) for halvings in range(3)]
        """A span's margin is the mean over all of it, its middle half and its middle quarter."""
        self.objects, self.most_landmarks = objects, landmarks
        self.span_C, self.process_C = span_C, process_C
        self.calls = statistics.index.level(1).stop
        """Columns of single calls. The first counts the unknown ones."""
        if self.has_attacks:
            self.width = statistics.index.level(self.longest).stop + (objects.values if objects else 0)
            # No training call is unknown, so the first column's weight serves as the bias.
            for name in ("idf", "span_weights", "process_weights"):
                self.register_buffer(name, torch.zeros(self.width))
            self.register_buffer("landmarks", torch.zeros(0, 2 * self.calls))
            self.register_buffer("coefficients", torch.zeros(0))
            self.register_load_state_dict_pre_hook(take_saved_lengths)
        else:
            self.longest, self.width = 1, self.calls
            self.neighbours = Neighbours(statistics, 0, landmarks, neighbours=3, damping=0.1, floor=0.003)

    def columns(self, frames: Frames, rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """What each window adds one to: its n-grams, and its last call's fields. -1 is nothing."""
        nodes = self.statistics.suffixes(rows)[:, : self.longest]
        columns = np.where(nodes, nodes, -1)
        columns[frames.windows[:, -1] == self.statistics.index.vocabulary.unknown, 0] = 0
        if self.objects:
            fields = self.objects.fields[frames.tokens[:, -1]]
            columns = np.hstack([columns, np.where(fields, self.width - fields, -1)])
        return columns

    def count(self, frames: Frames, rows: NDArray[np.int32] | None = None) -> csr_array:
        rows = self.statistics.index.rows_of(frames.windows) if rows is None else rows
        return frames.counts_of(self.columns(frames, rows), self.width)

    def fit_processes(self, counts: csr_array, labels: NDArray, weights: NDArray, groups: NDArray) -> None:
        if not self.has_attacks:
            self.neighbours.remember(self._as_tokens(counts), groups)
            return
        idf = 1 + np.log((1 + len(labels)) / (1 + np.bincount(counts.indices, minlength=self.width)))
        self.idf.copy_(torch.from_numpy(idf * (np.arange(self.width) > 0)))
        costs = self.process_C * weights
        self.process_weights.copy_(torch.from_numpy(linear_svm(self._tf_idf(counts), labels, costs)))

        # The rarer class comes first more often, and a class keeps its whole cost.
        chosen = np.argsort(torch.rand(len(labels)).numpy() * np.bincount(labels)[labels])
        chosen = chosen[: self.most_landmarks]
        labels, whole = labels[chosen], np.bincount(labels, costs)
        costs = costs[chosen] * (whole / np.bincount(labels, costs[chosen], 2).clip(1e-9))[labels]
        profiles = self._profiles(counts[chosen]).float()
        coefficients = kernel_svm(gaussian_kernel(profiles, profiles).add_(1).numpy(), labels, costs / 2)
        self.landmarks = profiles[coefficients != 0].to(self.idf)
        self.coefficients = torch.from_numpy(coefficients[coefficients != 0]).to(self.idf)

    def fit_spans(self, counts: csr_array, labels: NDArray[np.int8], weights: NDArray[np.float64]) -> None:
        solved = linear_svm(self._tf_idf(counts), labels, self.span_C * weights)
        self.span_weights.copy_(torch.from_numpy(solved))

    def forward(self, spans: Spans, vectors: Callable[[], Tensor]) -> Tensor:
        columns, idf, weights = self.columns(spans.frames, spans.rows), *self._arrays(self.span_weights)
        margins = []
        for length in self.lengths:
            trimmed = (spans.stops - spans.starts - length).clip(min=0)
            middles = spans.starts + trimmed // 2, spans.stops - (trimmed + 1) // 2
            # What a short span lacks counts as normal, with a margin of -1.
            filled = (middles[1] - middles[0]) / length
            margins.append((_slide(columns, spans.frames.ids, *middles, idf, weights) + 1) * filled - 1)
        return torch.from_numpy(_NATS * np.mean(margins, axis=0)).to(self.idf)

    def of_processes(self, counts: csr_array, chain: NDArray, groups: NDArray | None) -> NDArray[np.float64]:
        """The log-odds from whole processes' counts. `groups` are those of normal training traces."""
        if not self.has_attacks:
            distances = self.neighbours.log_distances(self._as_tokens(counts), groups).numpy(force=True)
            return distances + _CHAIN_WEIGHT * np.arcsinh(chain)
        weights = self._arrays(self.process_weights)[1]
        similarities = gaussian_kernel(self._profiles(counts).to(self.landmarks), self.landmarks).add_(1)
        margins = self._tf_idf(counts) @ weights + weights[0], similarities @ self.coefficients
        return _NATS * (margins[0] + margins[1].numpy(force=True)) / 2

    def _arrays(self, weights: Tensor) -> list[NDArray[Any]]:
        return [tensor.numpy(force=True).astype(np.float64, copy=False) for tensor in (self.idf, weights)]

    def _tf_idf(self, counts: csr_array) -> csr_array:
        values = damped(counts)
        values.data *= self.idf.numpy(force=True)[values.indices]
        return normalised(values, 2)

    def _profiles(self, counts: csr_array) -> Tensor:
        idf = self.idf[: self.calls].numpy(force=True)
        return torch.from_numpy(call_profiles(counts[:, : self.calls], idf, *_GAMMAS))

    def _as_tokens(self, counts: csr_array) -> csr_array:
        """With the columns that `Neighbours` has: the known calls, the unknown ones, and gaps."""
        columns = (counts.indices - 1) % self.calls
        return csr_array((counts.data, columns, counts.indptr), (counts.shape[0], self.calls + 1))


@kernel
def _slide(
    columns: NDArray, ids: NDArray, starts: NDArray, stops: NDArray, idf: NDArray, weights: NDArray
) -> NDArray:
    """The margin of each span. From one to the next, only the calls that leave and enter are counted.

    In a loop of the program, the same windows do both, so they are first set against each other.
    """
    longest = (stops - starts).max()
    damping = np.zeros(2 * longest * columns.shape[1] + 1)
    damping[1:] = 1 + np.log(np.arange(1, len(damping)))
    counts, margins = np.zeros(len(idf), np.int32), np.empty(len(starts))
    changes, changed = np.zeros(len(columns), np.int32), np.empty(2 * longest + 1, np.uint32)
    product, square, start, stop = 0.0, 0.0, 0, 0
    for span in range(len(starts)):
        listed = np.uint64(0)
        leaving = (start, min(starts[span], stop), -1)
        entering = (max(starts[span], stop), stops[span], 1)
        for first, last, change in (leaving, entering):
            for position in range(np.uint64(first), np.uint64(last)):
                changed[listed] = window = np.uint32(ids[position])
                listed += np.uint64(changes[window] == 0)
                changes[window] += change
        for window in changed[:listed]:
            change, changes[window] = changes[window], 0
            for place in range(columns.shape[1] if change else 0):
                if columns[window, place] >= 0:
                    column = np.uint32(columns[window, place])
                    before = damping[np.uint32(counts[column])] * idf[column]
                    counts[column] += change
                    after = damping[np.uint32(counts[column])] * idf[column]
                    product += (after - before) * weights[column]
                    square += after * after - before * before
        start, stop = starts[span], stops[span]
        # A known n-gram adds at least 1 to the square, so anything less is rounding.
        margins[span] = weights[0] + (product / np.sqrt(square) if square > 0.5 else 0.0)
    return margins
