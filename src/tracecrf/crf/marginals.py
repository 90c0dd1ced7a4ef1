"""Marginals, and their gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf.autograd import ForwardBackward, plain_gradients
from tracecrf.crf.batch import Packed
from tracecrf.crf.cpu.kernels import END, START, TRANSITIONS
from tracecrf.crf.cpu.passes import PackedPass
from tracecrf.crf.tensors import as_array, result_type
from tracecrf.jit import kernel


class Marginals(torch.autograd.Function):
    """`Marginals.apply(batch, passes, plain, emissions, start, transitions, end)`.

    `plain` computes the same in torch alone; it serves every derivative but the first over two tags.
    """

    @staticmethod
    def forward(
        ctx: Any, batch: Packed, passes: ForwardBackward, plain: Callable[..., Tensor], *scores: Tensor
    ) -> Tensor:
        ctx.batch, ctx.plain = batch, plain
        ctx.save_for_backward(*scores)
        marginals, _ = passes.backward(passes.forward(scores[0], scores[1:]).new_ones(()))
        return marginals.to(scores[0].device, result_type(*scores))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        batch, (emissions, *parameters) = ctx.batch, ctx.saved_tensors
        if torch.is_grad_enabled() or emissions.size(-1) != 2:
            return None, None, None, *plain_gradients(ctx.plain, ctx.saved_tensors, upstream)
        passes = PackedPass(batch.offsets, None)
        passes.forward(batch.pack(emissions), parameters)
        pulls = np.diff(as_array(batch.pack(upstream)).astype(np.float64))[:, 0]
        gradient, stacked = np.empty((len(pulls), 2)), np.zeros((4, 2))
        _covariances(passes.offsets, passes.shares, pulls, gradient, stacked)
        by_position, by_parameter = (torch.from_numpy(array).to(upstream) for array in (gradient, stacked))
        by_position = batch.unpack(by_position).to(upstream.device)
        return None, None, None, by_position, by_parameter[START], by_parameter[1:-1], by_parameter[END]


@kernel
def _covariances(
    offsets: NDArray, shares: NDArray, pulls: NDArray, gradient: NDArray, stacked: NDArray
) -> None:
    """A score's gradient is the covariance of its count with f = sum of pulls[t] y[t].

    Given the emissions, the tags are a Markov chain, and E[y[t - 1] | y[t]] has the slope
    d[t] = share[t, 1] - share[t, 0]. So Cov(y[s], y[t]) = Var(y[t]) d[s + 1] ... d[t], for s < t.
    """
    for sequence in range(len(offsets) - 1):
        head, tail = offsets[sequence], offsets[sequence + 1] - 1
        # past[t] = pulls[t] + d[t] past[t - 1], kept in the gradient until the way back
        gradient[head, 1] = pulls[head]
        for at in range(head + 1, tail + 1):
            gradient[at, 1] = pulls[at] + (shares[at, 1] - shares[at, 0]) * gradient[at - 1, 1]
        # future[t - 1] = d[t] (pulls[t] Var(y[t]) + future[t]);  Cov(y[t], f) = Var(y[t]) past[t] + future[t]
        mean, future = shares[head, 0], 0.0
        own = mean * (1 - mean) * gradient[tail, 1]
        stacked[END, 0] -= own
        stacked[END, 1] += own
        for at in range(tail, head, -1):
            gradient[at, 0], gradient[at, 1] = -own, own
            slope, past = shares[at, 1] - shares[at, 0], gradient[at - 1, 1]
            onward = pulls[at] * mean * (1 - mean) + future
            mean_before, future = shares[at, 0] + slope * mean, slope * onward
            before = mean_before * (1 - mean_before) * past + future
            both = shares[at, 1] * (mean * (1 - mean_before) * past + onward)
            stacked[TRANSITIONS, 0] += both - before - own
            stacked[TRANSITIONS, 1] += own - both
            stacked[TRANSITIONS + 1, 0] += before - both
            stacked[TRANSITIONS + 1, 1] += both
            mean, own = mean_before, before
        gradient[head, 0], gradient[head, 1] = -own, own
        stacked[START, 0] -= own
        stacked[START, 1] += own
