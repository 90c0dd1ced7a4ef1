"""A drop-in for `torchcrf.CRF`, with packed input, log Z and marginals."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import overload

import torch
import torchcrf
from torch import Tensor

from tracecrf.crf import reference
from tracecrf.crf.autograd import ForwardBackward, Totals, uncompiled
from tracecrf.crf.backends import cuda_passes, on_triton
from tracecrf.crf.batch import Packed, Padded, Traced
from tracecrf.crf.cpu import passes as cpu
from tracecrf.crf.cpu import viterbi
from tracecrf.crf.expectations import Expectations
from tracecrf.crf.marginals import Marginals
from tracecrf.crf.tensors import as_array


class CRF(torchcrf.CRF):
    """A linear-chain conditional random field, with the calls and state dict of `torchcrf.CRF`.

    Every method also takes packed input: `emissions` of shape [positions, tags], `tags` of shape [positions],
    and `offsets` in place of a mask, so that sequence `i` is `emissions[offsets[i]:offsets[i + 1]]`.
    """

    @uncompiled
    def forward(
        self,
        emissions: Tensor,
        tags: Tensor,
        mask: Tensor | None = None,
        reduction: str = "sum",
        *,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """The log likelihood of `tags`. `reduction` is none, sum, mean or token_mean."""
        batch = self._batch(emissions, tags, mask, offsets)
        if reduction not in ("none", "sum", "mean", "token_mean"):
            raise ValueError(f"invalid reduction: {reduction}")
        likelihood = self._totals(batch, emissions, tags.long(), summed=reduction != "none")
        if reduction in ("none", "sum"):
            return likelihood
        return likelihood / batch.count(positions=reduction == "token_mean")

    @uncompiled
    def log_partition(
        self, emissions: Tensor, mask: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Tensor:
        """Log Z of each sequence: the log of the summed weights of all its tag paths."""
        return self._totals(self._batch(emissions, None, mask, offsets), emissions, None)

    @uncompiled
    def marginals(
        self, emissions: Tensor, mask: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Tensor:
        """The probability of each tag at each position, shaped like `emissions`; 0 on padding."""
        _refuse_tracing("marginals")
        if _too_wide(emissions):
            # Autograd cannot use tensors made in inference mode, hence the copy.
            with torch.inference_mode(False):
                batch = self._batch(emissions, None, None if mask is None else mask.clone(), offsets)
            return reference.marginals(batch, emissions, *self.scores())
        batch = self._batch(emissions, None, mask, offsets)
        passes, plain = _BatchPass(batch, emissions, None, True), partial(reference.marginals, batch)
        return Marginals.apply(batch, passes, plain, emissions, *self.scores())

    @overload
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]: ...

    @overload
    def decode(self, emissions: Tensor, *, offsets: Tensor) -> Tensor: ...

    @uncompiled
    def decode(
        self, emissions: Tensor, mask: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> list[list[int]] | Tensor:
        """The most likely tags: a list per sequence, or one flat tensor for packed input."""
        _refuse_tracing("decode")
        batch = self._batch(emissions, None, mask, offsets)
        packed = batch.pack(emissions.detach())
        if on_triton(emissions) and not _too_wide(emissions):
            tags = cuda_passes().decode(packed, batch.offsets_on(packed.device), self.scores())
        else:
            tags = viterbi.decode(packed, batch.offsets, self.scores())
        if offsets is not None:
            return tags.to(emissions.device)
        flat = as_array(tags)
        return [flat[start:stop].tolist() for start, stop in pairwise(batch.offsets.tolist())]

    def scores(self) -> tuple[Tensor, Tensor, Tensor]:
        """The start, transition and end scores. A subclass may tie or constrain them here."""
        return self.start_transitions, self.transitions, self.end_transitions

    def _totals(self, batch: Packed, emissions: Tensor, tags: Tensor | None, summed: bool = False) -> Tensor:
        """The log likelihood of each sequence's `tags`, or with none, its log Z."""
        plain, scores = partial(reference.totals, batch, tags), (emissions, *self.scores())
        if _too_wide(emissions) or torch.jit.is_tracing():
            return plain(*scores).sum() if summed else plain(*scores)
        tracked = torch.is_grad_enabled() and any(score.requires_grad for score in scores)
        return Totals.apply(_BatchPass(batch, emissions, tags, tracked), plain, summed, *scores)

    def _batch(
        self, emissions: Tensor, tags: Tensor | None, mask: Tensor | None, offsets: Tensor | None
    ) -> Packed:
        if tags is not None and tags.is_floating_point():
            raise ValueError(f"tags must be integers, got {tags.dtype}")
        if offsets is not None and mask is not None:
            raise ValueError("give either a mask or offsets, not both")
        shape, dimensions = emissions.shape, 3 if offsets is None else 2
        if len(shape) != dimensions:
            raise ValueError(f"emissions must have dimension of {dimensions}, got {len(shape)}")
        if shape[-1] != self.num_tags:
            raise ValueError(f"expected last dimension of emissions is {self.num_tags}, got {shape[-1]}")
        for name, other in (("tags", tags), ("mask", mask)):
            if other is not None and other.shape != shape[:-1]:
                leading = "first two dimensions" if offsets is None else "first dimension"
                raise ValueError(
                    f"the {leading} of emissions and {name} must match, "
                    f"got {tuple(shape[:-1])} and {tuple(other.shape)}"
                )
        if offsets is None:
            return (Traced if torch.jit.is_tracing() else Padded)(
                (shape[0], shape[1]), mask, self.batch_first
            )
        _refuse_tracing("packed input")
        return Packed(torch.as_tensor(offsets), shape[0])


def _refuse_tracing(what: str) -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            f"torch.jit.trace cannot record {what}: only the likelihood and log Z of a padded batch"
        )


def _too_wide(emissions: Tensor) -> bool:
    """Whether a GPU's registers cannot hold the transitions, so that plain torch must serve."""
    return emissions.size(-1) > 64 and on_triton(emissions)


class _BatchPass:
    """The packed pass that suits the device and the number of tags, on input in the batch's own layout."""

    def __init__(self, batch: Packed, emissions: Tensor, tags: Tensor | None, tracked: bool) -> None:
        self.batch, packed_tags = batch, None if tags is None else batch.pack(tags.to(emissions.device))
        backend, offsets = cpu, batch.offsets
        if on_triton(emissions):
            backend, offsets = cuda_passes(), batch.offsets_on(emissions.device)
        if emissions.size(-1) == 2:
            self.packed: ForwardBackward = backend.PackedPass(offsets, packed_tags)
        else:
            self.packed = Expectations(backend.expectations, offsets, packed_tags, tracked)

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.packed.forward(self.batch.pack(emissions), parameters)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gradient, parameter_gradient = self.packed.backward(upstream)
        return self.batch.unpack(gradient), parameter_gradient
