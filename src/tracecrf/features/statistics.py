"""What the training data says of each n-gram, before anything is fitted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.ngram_kernels import known_suffixes
from tracecrf.features.ngrams import NgramIndex


@dataclass(frozen=True, eq=False)
class NgramStatistics:
    index: NgramIndex
    normal: NDArray[np.int32]
    """Per node, in how many groups of normal traces it occurs."""
    intrusive: NDArray[np.int32]

    def check(self) -> None:
        for counts in (self.normal, self.intrusive):
            if counts.shape != (self.index.size,) or counts.min() < 0:
                raise ValueError("the n-gram counts do not fit the index")

    def suffixes(self, rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """Windows by `ngram`: the known suffix of each length from 1 up, or node 0."""
        index, table = self.index, np.zeros((len(rows), self.index.n), np.int32)
        known_suffixes(index.nodes_of(rows), index.suffixes, index.orders, table)
        return table

    def familiar_orders(
        self, rows: NDArray[np.int32], own_group: bool | NDArray[np.bool_] = False
    ) -> NDArray[np.int64]:
        """The length of each window's longest suffix that normal traces have; `ngram` if they have all of it.

        With `own_group`, the windows are from a normal training trace, which must not make them familiar.
        """
        return self._familiar_orders.take(rows + 2 * self.index.size * own_group).astype(np.int64)

    def oddness(self, rows: NDArray[np.int32]) -> NDArray[np.float64]:
        """A first guess at each window's evidence, from its novelty and contrast. A usual one is below 0."""
        contrasts = self.contrast[self.suffixes(rows)].mean(axis=1)
        return 0.5 - self.familiar_orders(rows) / self.index.n + 5 * contrasts

    @cached_property
    def _familiar_orders(self) -> NDArray[np.uint8]:
        index, tables = self.index, []
        # A lone group has no others to be compared with, and would seem odd throughout.
        for groups in (0, int(self.normal.max() > 1)):
            longest = index.longest_suffix(self.normal > groups)
            orders = index.orders[longest]
            tables.append(np.append(np.where(longest == np.arange(index.size), index.n, orders), orders))
        return np.array(tables, np.uint8)

    @cached_property
    def contrast(self) -> NDArray[np.float64]:
        """From 0 to 1: high for an n-gram that is common in intrusions and rare otherwise."""
        normal, intrusive = (
            np.log1p(counts) / np.log1p(counts.max(initial=1)) for counts in (self.normal, self.intrusive)
        )
        return intrusive * (1 - normal) ** 2

    @cached_property
    def inverse_frequencies(self) -> NDArray[np.float64]:
        """Smoothed idf, with a group as the document."""
        groups = self.normal.astype(np.int64) + self.intrusive
        return 1 + np.log((1 + groups.max()) / (1 + groups))
