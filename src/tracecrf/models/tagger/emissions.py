"""A window's emission: the score of tagging its last call as intrusive, against 0 for normal."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from tracecrf.features.statistics import NgramStatistics


class Gaussian(nn.Module):
    """Weights with a Gaussian prior, held in standard deviations so that one learning rate suits them all."""

    def __init__(self, size: int, mean: float, spread: float) -> None:
        super().__init__()
        self.mean, self.spread = float(mean), float(spread)
        self.deviations = nn.Parameter(torch.zeros(size))

    def forward(self) -> Tensor:
        return self.mean + self.spread * self.deviations


class Emissions(nn.Module):
    """The sum of a linear layer over the encoder's vector, and of three n-gram terms.

    - Each suffix of the window has a weight of its own.
    - *Novelty* is a weight for each length at which no normal trace has the window.
    - One weight scales the suffixes' *contrast*. Without it, the chain learns one telling spot per attack.

    With no attacks to learn from, a familiar window is never evidence, and emits 0.
    """

    def __init__(
        self, statistics: NgramStatistics, width: int, priors: Mapping[str, Sequence[float]]
    ) -> None:
        super().__init__()
        self.statistics, n = statistics, statistics.index.n
        self._has_attacks = bool(statistics.intrusive.any())
        # An n-gram of one normal group alone is for novelty to learn from, and gets no weight.
        weighted = (statistics.intrusive > 0) | (statistics.normal > 1)
        self._columns = np.cumsum(weighted, dtype=np.int32) * weighted

        def shared_by_lengths(size: int, mean: float, spread: float) -> Gaussian:
            return Gaussian(size, mean / n, spread / np.sqrt(n))

        self.linear = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.ngrams = shared_by_lengths(int(weighted.sum()), *priors["ngram"])
        self.novelty = shared_by_lengths(n, *priors["novelty"])
        self.unknown_call = Gaussian(1, *priors["unknown_call"])
        self.contrast = Gaussian(1, *priors["contrast"])

    def features(self, rows: NDArray[np.int32], own_groups: Sequence[bool]) -> list[NDArray]:
        """Novelty has a row for each of `own_groups`: whether a normal training trace meets the windows."""
        statistics = self.statistics
        suffixes = statistics.suffixes(rows)
        familiar = [statistics.familiar_orders(rows, own_group) for own_group in own_groups]
        return [self._columns[suffixes], statistics.contrast[suffixes].mean(axis=1), np.array(familiar)]

    def forward(self, vectors: Tensor, columns: Tensor, contrast: Tensor, familiar_orders: Tensor) -> Tensor:
        """`[rows of familiar_orders, windows]`."""
        ngrams = pad(self.ngrams(), (1, 0)).index_select(0, columns.flatten()).view(columns.shape).sum(1)
        novelty = self.novelty().flip(0).cumsum(0).flip(0)
        novelty = torch.cat([novelty[:1] + self.unknown_call(), novelty[1:], novelty.new_zeros(1)])
        shared = self.linear(vectors)[:, 0] + ngrams + self.contrast() * contrast
        if not self._has_attacks:
            shared = shared * (familiar_orders < self.statistics.index.n)
        return shared + novelty.index_select(0, familiar_orders.flatten()).view(familiar_orders.shape)
