"""The chain: an embedding of each window, and a CRF whose tags are normal (0) and intrusive (1).

Scores are relative to the all-normal tagging, which scores 0. So an intrusive stretch scores `enter`, plus
its emissions, plus `stay` for each call after its first, and exp(-log Z) is the chance that there is none.
"""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from tracecrf.crf.layer import CRF
from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.jit import kernel

STATE = [("open", np.float64), ("peak", np.float64), ("calls", np.int64)]


def chain_scores(enter: Tensor, stay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The CRF's start, transition and end scores."""
    transitions = pad(torch.stack([enter, stay])[:, None], (1, 0))
    return transitions[0], transitions, transitions[:, 0]


def _layer(enter: float, stay: float) -> CRF:
    layer = CRF(2).double().requires_grad_(False)
    start, transitions, end = chain_scores(*torch.tensor([enter, stay], dtype=torch.float64))
    layer.load_state_dict({"start_transitions": start, "transitions": transitions, "end_transitions": end})
    return layer


class Chain(nn.Module):
    """A window's emission is the sum of the weights of its suffixes, plus a novelty weight for each length
    at which no normal trace has it. The embedding holds a weight per node, and then one per length.

    `familiar_orders` gives, per node, the length of its longest suffix that normal traces have; n if they
    have all of it.
    """

    familiar_orders: Tensor

    def __init__(self, index: NgramIndex) -> None:
        super().__init__()
        self.index = index
        self.embedding = nn.Embedding.from_pretrained(
            torch.zeros(index.size + index.n, 1, dtype=torch.float64)
        )
        self.crf = _layer(0.0, 0.0)
        self.register_buffer("familiar_orders", torch.zeros(index.size, dtype=torch.uint8))

    def set_transitions(self, enter: float, stay: float) -> None:
        self.crf = _layer(enter, stay)

    @property
    def enter(self) -> float:
        return float(self.crf.transitions[0, 1])

    @property
    def stay(self) -> float:
        return float(self.crf.transitions[1, 1])

    @cached_property
    def gains(self) -> NDArray[np.float64]:
        """Per row, what an intrusive stretch gains by going on over that window."""
        index, weights = self.index, self.embedding.weight.numpy(force=True)[:, 0]
        own = weights[: index.size].copy()
        novelty = np.append(np.cumsum(weights[index.size :][::-1])[::-1], 0)
        for order in range(2, index.n + 1):
            own[index.level(order)] += own[index.suffixes[index.level(order)]]
        familiar = self.familiar_orders.numpy(force=True)
        known, unknown = own + novelty[familiar], own + novelty[np.minimum(familiar, index.orders)]
        return np.concatenate([known, unknown]) + self.stay

    def advance(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        """At each call, the score of the best stretch that ends there."""
        return _best_stretches(states, self.gains, windows.rows, windows.offsets, self.enter - self.stay)

    def peaks(self, states: NDArray) -> NDArray[np.float64]:
        return np.where(states["calls"] > 0, states["peak"], self.enter)

    def tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        """The Viterbi tags, with each stretch paying the threshold on top of `enter`."""
        layer = _layer(min(self.enter - self.stay - threshold, 0.0), 0.0)
        emissions = pad(torch.from_numpy(self.gains[windows.rows])[:, None], (1, 0))
        offsets = torch.from_numpy(np.unique(windows.offsets))
        return layer.decode(emissions, offsets=offsets).numpy().astype(bool)


@kernel
def _best_stretches(states: NDArray, gains: NDArray, rows: NDArray, offsets: NDArray, cost: float) -> NDArray:
    # Viterbi's recurrence for the intrusive tag: open[t] = max(open[t - 1], 0) + gain[t]
    levels = np.empty(len(rows))
    for trace in range(len(states)):
        state = states[trace]
        stretch, peak = state.open, state.peak if state.calls else -np.inf
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            stretch = max(stretch, 0.0) + gains[np.uint32(rows[position])]
            levels[position] = stretch + cost
            peak = max(peak, stretch + cost)
        state.open, state.peak = stretch, peak
        state.calls += offsets[trace + 1] - offsets[trace]
    return levels
