"""Joins the kernels to autograd."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from tracecrf.crf.tensors import result_type

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class ForwardBackward(Protocol):
    """One pass over a batch. It copies what the way back needs, so callers may reuse their tensors."""

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor], /) -> Tensor:
        """One total per sequence: the log likelihood of its tags if the pass has any, or else log Z."""

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the emissions, and those of start, transitions and end stacked as [tags + 2, tags].

        `upstream` has a weight for each sequence, or is one weight for all.
        """


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without the seconds that importing the compiler costs everyone else."""

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*arguments, **options)
        return function(*arguments, **options)

    return wrapper


def plain_gradients(
    plain: Callable[..., Tensor], scores: Sequence[Tensor], upstream: Tensor
) -> Sequence[Tensor]:
    """Backward through `plain`, with a graph of its own if gradients are on."""
    tracked = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the gradients of a tensor that was passed twice.
        inputs = [score.view_as(score).requires_grad_() for score in scores]
        result = plain(*inputs)
    return torch.autograd.grad(
        result, inputs, upstream.expand_as(result), create_graph=tracked, allow_unused=True
    )


class Totals(torch.autograd.Function):
    """`Totals.apply(passes, plain, summed, emissions, start, transitions, end)`.

    `plain` computes the same totals from the four tensors in torch alone; it serves higher derivatives.
    """

    @staticmethod
    def forward(
        ctx: Any, passes: ForwardBackward, plain: Callable[..., Tensor], summed: bool, *scores: Tensor
    ) -> Tensor:
        ctx.passes, ctx.plain = passes, plain
        ctx.device, ctx.dtype = scores[0].device, result_type(*scores)
        ctx.save_for_backward(*scores)
        totals = passes.forward(scores[0], scores[1:])
        return (totals.sum() if summed else totals).to(ctx.device, ctx.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, None, None, *plain_gradients(ctx.plain, ctx.saved_tensors, upstream)
        emissions, stacked = ctx.passes.backward(upstream)
        stacked = stacked.to(ctx.device, ctx.dtype)
        return None, None, None, emissions.to(ctx.device, ctx.dtype), stacked[0], stacked[1:-1], stacked[-1]
