"""Poolings turn the positions of a frame into the log-odds that it holds an intrusion."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import dropout, pad

from tracecrf.crf.lookup import Chains
from tracecrf.features.frames import Frames
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.sparse import damped, normalised
from tracecrf.models.tagger.chain import IntrusionCRF
from tracecrf.models.tagger.sums import row_sums
from tracecrf.schemas import Count, Positive, Share

_USUAL_LOG_LENGTH = 5.5
"""Only centres an input."""


@dataclass(frozen=True)
class Tagging:
    """What the network made of some frames."""

    vectors: Tensor
    """One per window. `chains.rows` says which belongs to each position."""
    encoded: Tensor
    """The encoder's term of each window's emission."""
    emissions: Tensor
    """Of the intrusive tag, one per window."""
    chains: Chains
    crf: IntrusionCRF


class Pooling(nn.Module):
    """Built as `Pooling(statistics, width, **options)`, where `width` is that of the encoder's vectors."""

    supervised: ClassVar[bool] = True
    """Whether it learns what attacks look like. If so, it is left out where there are none."""
    reads_encoder: ClassVar[bool] = True

    def start(self, frames: Frames, labels: NDArray[np.int8], groups: NDArray[np.int64]) -> None:
        """Sees the training frames, before the first step."""

    def resume(self) -> None:
        """Makes what only training needs, from a checkpoint's state."""

    def finish(self) -> None:
        """Drops what only training needs."""

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[NDArray]:
        """The part of the work that no step changes. `groups` are those of training frames."""
        return []


class AnyStretch(Pooling):
    """The chance that some call has the intrusive tag."""

    supervised = False

    def __init__(self, statistics: NgramStatistics, width: int) -> None:
        super().__init__()

    def forward(self, tagging: Tagging) -> Tensor:
        return tagging.crf.any_stretch(tagging.emissions, tagging.chains)


class MeanMarginal(Pooling):
    """The share of calls that the CRF expects to be intrusive."""

    def __init__(self, statistics: NgramStatistics, width: int, floor: Positive) -> None:
        super().__init__()
        self.floor, self.bias = floor, nn.Parameter(torch.zeros(()))

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[NDArray]:
        return [np.repeat(np.arange(len(frames)), frames.lengths), frames.lengths.astype(np.float64)]

    def forward(self, tagging: Tagging, owners: Tensor, lengths: Tensor) -> Tensor:
        rows = torch.from_numpy(tagging.chains.rows).to(owners.device)
        emissions = pad(tagging.emissions.index_select(0, rows)[:, None], (1, 0))
        marginals = tagging.crf.marginals(emissions, offsets=torch.from_numpy(tagging.chains.offsets))
        shares = torch.zeros_like(lengths).index_add(0, owners, marginals[:, 1].to(lengths.dtype)) / lengths
        # Half way between the floor and 1, on a log scale, is even odds.
        return 2 * (shares + self.floor).log() - np.log(self.floor) + self.bias


class DampedMean(Pooling):
    """The mean of the encoder's vectors, with a repeated window counted 1 + log(count) times.

    A hidden layer reads it, beside the log of the frame's length.
    """

    def __init__(self, statistics: NgramStatistics, width: int, hidden_size: Count, dropout: Share) -> None:
        super().__init__()
        self.dropout = dropout
        self.classifier = nn.Sequential(
            nn.Linear(width + 1, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 1)
        )

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[NDArray]:
        return [
            *_as_bags(normalised(damped(frames.counts), 1)),
            np.log(frames.lengths)[:, None] - _USUAL_LOG_LENGTH,
        ]

    def forward(
        self, tagging: Tagging, windows: Tensor, starts: Tensor, weights: Tensor, lengths: Tensor
    ) -> Tensor:
        means = self.mean(tagging.vectors, windows, starts, dropout(weights, self.dropout, self.training))
        return self.classifier(torch.cat([means, lengths], 1)).flatten()

    def mean(self, vectors: Tensor, windows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        return row_sums(vectors, windows, starts, weights)


class Attention(DampedMean):
    """The same, with each window's weight scaled by a learned gate."""

    def __init__(self, statistics: NgramStatistics, width: int, hidden_size: Count, dropout: Share) -> None:
        super().__init__(statistics, width, hidden_size, dropout)
        self.gate = nn.Linear(width, 1)

    def mean(self, vectors: Tensor, windows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        # Bounded, so that the softmax needs no maximum per frame.
        gates = (8 * torch.tanh(self.gate(vectors).to(weights.dtype) / 8)).exp()
        sums = row_sums(torch.cat([gates * vectors, gates], 1), windows, starts, weights)
        return sums[:, :-1] / (sums[:, -1:] + 1e-9)


class TfIdf(Pooling):
    """The linear path: a weight per short n-gram, on sublinear tf-idf."""

    reads_encoder = False

    def __init__(
        self, statistics: NgramStatistics, width: int, longest: Count, scale: Positive, dropout: Share
    ) -> None:
        super().__init__()
        self.statistics, self.scale, self.dropout = statistics, scale, dropout
        self.longest = min(longest, statistics.index.n)
        self.weights = nn.Parameter(torch.zeros(statistics.index.level(self.longest).stop, 1))
        self.bias = nn.Parameter(torch.zeros(()))

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[NDArray]:
        nodes = self.statistics.suffixes(rows)[:, : self.longest]
        values = damped(frames.counts_of(np.where(nodes, nodes, -1), len(self.weights)))
        values.data *= self.statistics.inverse_frequencies[values.indices]
        return _as_bags(normalised(values, 2))

    def forward(self, tagging: Tagging, ngrams: Tensor, starts: Tensor, values: Tensor) -> Tensor:
        values = dropout(values, self.dropout, self.training)
        return self.bias.add(row_sums(self.weights.flatten(), ngrams, starts, values), alpha=self.scale)


def _as_bags(matrix: csr_array) -> list[NDArray]:
    return [matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32), matrix.data]
