"""A window's emission: the score of tagging its last call as intrusive, against 0 for normal."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.features.statistics import NgramStatistics
from tracecrf.jit import kernel
from tracecrf.models.tagger.sums import row_sums


class Gaussian(nn.Module):
    """Weights with a Gaussian prior, held in standard deviations so that one learning rate suits them all."""

    def __init__(self, size: int, mean: float, spread: float) -> None:
        super().__init__()
        self.mean, self.spread = float(mean), float(spread)
        self.deviations = nn.Parameter(torch.zeros(size))

    def forward(self) -> Tensor:
        return torch.rsub(self.deviations, self.mean, alpha=-self.spread)  # mean + spread * deviations


class Emissions(nn.Module):
    """The sum of a linear layer over the encoder's vector, and of three n-gram terms.

    - Each suffix of the window has a weight of its own.
    - *Novelty* is a weight for each length at which no normal trace has the window.
    - One weight scales the suffixes' *contrast*. Without it, the chain learns one telling spot per attack.

    With no attacks to learn from, a familiar window is never evidence, and emits 0.
    """

    novel: Tensor

    def __init__(
        self, statistics: NgramStatistics, width: int, priors: Mapping[str, Sequence[float]]
    ) -> None:
        super().__init__()
        self.statistics, n = statistics, statistics.index.n
        self._has_attacks = bool(statistics.intrusive.any())
        # An n-gram of one normal group alone is for novelty to learn from, and gets no weight.
        weighted = (statistics.intrusive > 0) | (statistics.normal > 1)
        self._columns = np.cumsum(weighted, dtype=np.int32) * weighted - 1

        def shared_by_lengths(size: int, mean: float, spread: float) -> Gaussian:
            return Gaussian(size, mean / n, spread / np.sqrt(n))

        self.linear = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.ngrams = shared_by_lengths(int(weighted.sum()), *priors["ngram"])
        self.novelty = shared_by_lengths(n, *priors["novelty"])
        self.unknown_call = Gaussian(1, *priors["unknown_call"])
        self.contrast = Gaussian(1, *priors["contrast"])
        # Row k says what is novel if k is the longest familiar length: each length, and then the call.
        novel = torch.cat([torch.ones(n + 1, n).triu(), torch.eye(n + 1, 1)], 1)
        self.register_buffer("novel", novel, persistent=False)

    def features(self, rows: NDArray[np.int32], own_group: bool | NDArray[np.bool_]) -> list[NDArray]:
        """`own_group` says which of the windows are those of a normal training trace."""
        statistics = self.statistics
        familiar = statistics.familiar_orders(rows, own_group)
        if not (self.ngrams.deviations.requires_grad or self.contrast.deviations.requires_grad):
            return [familiar, self._settled_terms.take(statistics.index.nodes_of(rows))]
        vars(self).pop("_settled_terms", None)
        columns, starts, contrast = _by_suffix(statistics.suffixes(rows), self._columns, statistics.contrast)
        return [familiar, self.ngrams.mean * np.diff(starts), columns, starts, contrast]

    def forward(self, encoded: Tensor, familiar: Tensor, settled: Tensor, *unsettled: Tensor) -> Tensor:
        """One per window. `encoded` is what `linear` makes of the encoder's vectors."""
        shared = encoded + settled
        if unsettled:
            columns, starts, contrast = unsettled
            shared = shared.add(row_sums(self.ngrams.deviations, columns, starts), alpha=self.ngrams.spread)
            shared = shared.addcmul(self.contrast(), contrast)
        if not self._has_attacks:
            shared = shared * (familiar < self.statistics.index.n)
        novelty = (self.novel * torch.cat([self.novelty(), self.unknown_call()])).sum(1)
        return shared + novelty.index_select(0, familiar)

    @cached_property
    def _settled_terms(self) -> NDArray[np.float64]:
        """Once the weights are frozen: for each node, the weights and contrast of all its suffixes."""
        statistics = self.statistics
        terms = statistics.contrast * (float(self.contrast()) / statistics.index.n)
        terms[self._columns >= 0] += self.ngrams().numpy(force=True)
        return statistics.index.sum_over_suffixes(terms)


@kernel
def _by_suffix(suffixes: NDArray, column_of_node: NDArray, contrasts: NDArray) -> tuple[NDArray, ...]:
    """The columns of the windows' weighted suffixes, where each window's start, and its mean contrast."""
    columns, starts = np.empty(suffixes.size + 1, np.int32), np.zeros(len(suffixes) + 1, np.int32)
    means, written = np.empty(len(suffixes)), 0
    for window in range(len(suffixes)):
        total = 0.0
        for place in range(suffixes.shape[1]):
            node = np.uint32(suffixes[window, place])
            columns[np.uint64(written)] = column = column_of_node[node]
            written, total = written + (column >= 0), total + contrasts[node]
        starts[window + 1], means[window] = written, total / suffixes.shape[1]
    return columns[:written], starts, means
