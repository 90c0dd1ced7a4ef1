"""The tagger's CRF."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tracecrf.crf.layer import CRF
from tracecrf.models.tagger.emissions import Gaussian


class IntrusionCRF(CRF):
    """Two tags, with the all-normal path fixed at 0, so that exp(-log Z) is the chance of no intrusion.

    That leaves two transitions: `enter`, into an intrusive stretch, and `stay`, from one of its calls to the
    next. With `stay` below 0, evidence fades, and a long normal process gathers none.
    """

    def __init__(self, priors: Mapping[str, Sequence[float]]) -> None:
        super().__init__(2)
        del self.start_transitions, self.transitions, self.end_transitions
        self.enter, self.stay = Gaussian(1, *priors["enter"]), Gaussian(1, *priors["stay"])

    def scores(self) -> tuple[Tensor, Tensor, Tensor]:
        transitions = pad(torch.stack([self.enter(), self.stay()]), (1, 0))
        return transitions[0], transitions, transitions[:, 0]


@torch.no_grad()
def intrusive_marginals(
    gains: NDArray[np.float64], offsets: NDArray[np.int64], cost: float
) -> NDArray[np.float64]:
    """Each call's chance of the intrusive tag, where a stretch scores its calls' gains less `cost`."""
    with torch.random.fork_rng([]):
        chain = IntrusionCRF({"enter": (-max(cost, 0.0), 0), "stay": (0, 0)}).double()
    emissions = pad(torch.from_numpy(gains)[:, None], (1, 0))
    return chain.marginals(emissions, offsets=torch.from_numpy(np.unique(offsets)))[:, 1].numpy()
