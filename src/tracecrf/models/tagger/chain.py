"""The tagger's CRF."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from tracecrf.crf.layer import CRF
from tracecrf.crf.lookup import Chains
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
        return _scores(self.enter(), self.stay())

    def any_stretch(self, emissions: Tensor, chains: Chains) -> Tensor:
        """The log-odds that each chain has an intrusive call, from the emissions of that tag."""
        return _AnyStretch.apply(chains, emissions, self.enter(), self.stay())


def _scores(enter: Tensor, stay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    transitions = pad(torch.stack([enter, stay]), (1, 0))
    return transitions[0], transitions, transitions[:, 0]


class _AnyStretch(torch.autograd.Function):
    """log(Z - 1). As twenty nodes of autograd, it would cost more than the chain does."""

    @staticmethod
    def forward(ctx: Any, chains: Chains, emissions: Tensor, enter: Tensor, stay: Tensor) -> Tensor:
        table = pad(emissions.double().unsqueeze(1), (1, 0))
        ctx.passes = chains.passes(table)
        log_z = ctx.passes.forward(table, _scores(enter, stay)).to(table.device).clamp(min=1e-100)
        ctx.chances = -torch.expm1(-log_z)
        return (log_z + ctx.chances.log()).to(emissions.dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        table, scores = (
            part.to(upstream[0].device) for part in ctx.passes.backward(upstream[0] / ctx.chances)
        )
        # Subnormal numbers would slow each later product many times over, on some processors.
        emissions = hardshrink(table[:, 1], 1e-25)
        start, enter, stay, _ = scores[:, 1:]
        return None, emissions, start + enter, stay
