"""A CRF over n-gram weights and, where it has support vectors, a kernel SVM over frames."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.crf.layer import CRF
from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.models.format1.profile import PROFILE_STATE, TraceKernel
from tracecrf.models.ngram_model import NgramModel
from tracecrf.models.stretches import STRETCH, best_stretches, intrusive_tags


class ChainWeights(nn.Module):
    """The embedding holds a weight per node, and then a novelty weight per length.

    `familiar_orders` gives, per node, the length of its longest suffix that normal traces have.
    """

    familiar_orders: Tensor

    def __init__(self, index: NgramIndex) -> None:
        super().__init__()
        self.embedding = nn.Embedding(index.size + index.n, 1, dtype=torch.float64)
        self.crf = CRF(2).double()
        self.register_buffer("familiar_orders", torch.zeros(index.size, dtype=torch.uint8))


class Format1CRF(NgramModel):
    """Scores a trace by its best intrusive stretch or, with a profile, by its worst frame if higher."""

    monotone = True

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(index)
        self.chain, self.profile = ChainWeights(index), TraceKernel(index)

    @property
    def window_state_type(self) -> np.dtype:
        return np.dtype([("stretch", STRETCH), *(PROFILE_STATE if len(self.profile) else [])])

    @cached_property
    def _gains(self) -> NDArray[np.float64]:
        index, weights = self.index, self.chain.embedding.weight.numpy(force=True)[:, 0]
        own = weights[: index.size].copy()
        novelty = np.append(np.cumsum(weights[index.size :][::-1])[::-1], 0)
        for order in range(2, index.n + 1):
            own[index.level(order)] += own[index.suffixes[index.level(order)]]
        familiar = self.chain.familiar_orders.numpy()
        known, unknown = own + novelty[familiar], own + novelty[np.minimum(familiar, index.orders)]
        return np.concatenate([known, unknown]) + self.transitions()[1, 1]

    def advance_windows(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        enter, stay = self.transitions()[:, 1]
        levels = best_stretches(states["stretch"], self._gains, windows.rows, windows.offsets) + (
            enter - stay
        )
        if len(self.profile):
            self.profile.advance(states, windows, levels)
        return levels

    def score(self, states: NDArray) -> NDArray[np.float64]:
        (enter, stay), stretch = self.transitions()[:, 1], states["stretch"]
        peaks = np.where(stretch["calls"] > 0, stretch["peak"] + (enter - stay), enter)
        return np.maximum(peaks, self.profile.score(states)) if len(self.profile) else peaks

    def window_evidence(self, windows: Windows) -> NDArray[np.float64]:
        return self._gains[windows.rows]

    def window_tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        enter, stay = self.transitions()[:, 1]
        return intrusive_tags(self._gains[windows.rows], windows.offsets, stay - enter + threshold)

    def transitions(self) -> NDArray[np.float64]:
        return self.chain.crf.transitions.numpy(force=True)
