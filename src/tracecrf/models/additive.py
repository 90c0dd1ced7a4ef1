"""Models whose score is a sum over windows."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.jit import kernel
from tracecrf.models.corpus import Corpus
from tracecrf.models.ngram_model import NgramModel


class AdditiveModel(NgramModel):
    """The score is `bias` plus the weight of each whole window. A subclass need only fit them."""

    window_state_type = np.dtype([("total", np.float64)])
    weights: Tensor
    bias: Tensor

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(index)
        self.register_buffer("weights", torch.zeros(index.size, dtype=torch.float64))
        self.register_buffer("bias", torch.zeros((), dtype=torch.float64))

    @property
    def ngram_weights(self) -> Tensor:
        """The weights of the columns of `ngram_counts`."""
        return self.weights[self.index.level(self.index.n)]

    def ngram_counts(self, corpus: Corpus) -> csr_array:
        """Sequences by n-grams of full length."""
        return corpus.sequences.counts[:, self.index.level(self.index.n)]

    def window_evidence(self, windows: Windows) -> NDArray[np.float64]:
        return _known_weights(self.weights.numpy(), windows.rows)

    def advance_windows(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        levels = self.window_evidence(windows)
        _accumulate(states, levels, windows.offsets, float(self.bias))
        return levels

    def score(self, states: NDArray) -> NDArray[np.float64]:
        return states["total"] + float(self.bias)


@kernel
def _known_weights(weights: NDArray, rows: NDArray) -> NDArray:
    found = np.empty(len(rows))
    for position in range(len(rows)):
        row = np.uint32(rows[position])
        found[position] = weights[row] if row < len(weights) else 0.0
    return found


@kernel
def _accumulate(states: NDArray, values: NDArray, offsets: NDArray, bias: float) -> None:
    for trace in range(len(states)):
        total = states[trace].total
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            total += values[position]
            values[position] = total + bias
        states[trace].total = total
