"""The tagger's CRF."""

from collections.abc import Mapping, Sequence

import torch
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
