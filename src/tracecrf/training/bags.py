"""The units that a label is true of: a normal trace, or an intrusive capture with all its processes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracecrf.models.corpus import Corpus


@dataclass(frozen=True)
class Bags:
    """Copies of a trace under one label are one bag."""

    contents: csr_array
    """Bags by sequences."""
    intrusive: NDArray[np.bool_]
    groups: NDArray[np.int64]
    traces: NDArray[np.int64]
    """One of each bag's, in the corpus."""
    weights: NDArray[np.float64]
    """1 + log(copies): a thousand copies of one run say little more than ten."""

    @classmethod
    def of(cls, corpus: Corpus) -> "Bags":
        shared = (corpus.labels == 1) & (np.bincount(corpus.captures)[corpus.captures] > 1)
        keys = np.where(shared, -1 - corpus.captures, 2 * corpus.sequence_ids + corpus.labels)
        _, first, bag_of_trace, copies = np.unique(keys, True, True, True)
        entries = (np.ones(len(keys)), (bag_of_trace, corpus.sequence_ids))
        contents = csr_array(entries, (len(first), len(corpus.sequences))).sign()
        weights = 1 + np.log(np.where(shared[first], 1, copies))
        return cls(contents, corpus.labels[first] == 1, corpus.groups[first], first, weights)

    def __len__(self) -> int:
        return len(self.intrusive)

    def highest(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each bag's score, from those of the sequences."""
        return np.maximum.reduceat(scores[..., self.contents.indices], self.contents.indptr[:-1], axis=-1)
