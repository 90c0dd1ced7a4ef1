"""The best intrusive stretch of a trace, in a chain whose tags are normal (0) and intrusive (1).

The all-normal tagging scores 0. A stretch scores the sum of its calls' gains, less a cost for opening it.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tracecrf.crf.layer import CRF
from tracecrf.jit import kernel
from tracecrf.traces import sorted_unique

STRETCH = np.dtype([("open", np.float64), ("peak", np.float64), ("calls", np.int64)])


def best_stretches(
    states: NDArray, gains: NDArray[np.float64], ids: NDArray[np.int32], offsets: NDArray[np.int64]
) -> NDArray[np.float64]:
    """At each call, the sum of the best stretch that ends there. Call `t` gains `gains[ids[t]]`."""
    moved, levels = states.copy(), np.empty(len(ids))
    _advance(moved, gains, ids, offsets, levels)
    states[:] = moved
    return levels


def peak_stretches(
    gains: NDArray[np.float64], ids: NDArray[np.int32], offsets: NDArray[np.int64]
) -> NDArray[np.float64]:
    """The sum of the best stretch of each whole trace."""
    states = np.zeros(len(offsets) - 1, STRETCH)
    _advance(states, gains, ids, offsets, None)
    return states["peak"]


def intrusive_tags(gains: NDArray[np.float64], offsets: NDArray[np.int64], cost: float) -> NDArray[np.bool_]:
    """Whether Viterbi gives each call an intrusive tag.

    `gains` has a row for each such tag, or is one row. Only the first tag has a cost.
    """
    layer, emissions, bounds = _chain(gains, offsets, cost)
    return layer.decode(emissions, offsets=bounds).numpy().astype(bool)


def intrusive_marginals(
    gains: NDArray[np.float64], offsets: NDArray[np.int64], cost: float
) -> NDArray[np.float64]:
    """Each call's chance of an intrusive tag."""
    layer, emissions, bounds = _chain(gains, offsets, cost)
    return layer.marginals(emissions, offsets=bounds)[:, 1:].sum(1).clamp_(max=1).numpy()


def blank_crf(tags: int) -> CRF:
    """With every score 0, for the caller to set. Making it draws no random number that a fit would miss."""
    with torch.random.fork_rng([]):
        layer = CRF(tags).double().requires_grad_(False)
    for scores in layer.parameters():
        scores.zero_()
    return layer


def _chain(gains: NDArray[np.float64], offsets: NDArray[np.int64], cost: float) -> tuple[CRF, Tensor, Tensor]:
    emissions = pad(torch.from_numpy(np.atleast_2d(gains).T), (1, 0))
    layer = blank_crf(emissions.size(1))
    layer.start_transitions[1] = layer.transitions[:, 1] = -max(cost, 0.0)
    layer.transitions[1, 1] = 0.0
    return layer, emissions, torch.from_numpy(sorted_unique(offsets))


@kernel
def _advance(states: NDArray, gains: NDArray, ids: NDArray, offsets: NDArray, levels: NDArray | None) -> None:
    # Viterbi's recurrence for the intrusive tag: open[t] = max(open[t - 1], 0) + gain[t]
    for trace in range(len(states)):
        state = states[trace]
        stretch, peak = state.open, state.peak if state.calls else -np.inf
        for position in range(np.uint64(offsets[trace]), np.uint64(offsets[trace + 1])):
            stretch = max(stretch, 0.0) + gains[np.uint32(ids[position])]
            peak = max(peak, stretch)
            if levels is not None:
                levels[position] = stretch
        state.calls += offsets[trace + 1] - offsets[trace]
        state.open, state.peak = stretch, peak if state.calls else 0.0
