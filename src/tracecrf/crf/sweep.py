"""Joins the two-tag kernels to autograd."""

from collections.abc import Callable, Sequence
from functools import cache, reduce, wraps
from importlib.util import find_spec
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Sweep(Protocol):
    """One pass over a batch, which keeps what its way back needs."""

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor], /) -> Tensor:
        """One float64 total per sequence."""

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the emissions, and those of start, transitions and end stacked as [4, 2]."""


def on_triton(tensor: Tensor) -> bool:
    """Whether the Triton kernels serve this tensor. If not, the CPU kernels do, on a copy if need be."""
    return tensor.is_cuda and _triton_is_usable(tensor.device)


@cache
def _triton_is_usable(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (7, 0)


def result_type(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without the seconds that importing the compiler costs everyone else."""

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*arguments, **options)
        return function(*arguments, **options)

    return wrapper


class Totals(torch.autograd.Function):
    """`Totals.apply(sweep, plain, emissions, start, transitions, end)`.

    `plain` computes the same totals from the four tensors in torch alone; it serves higher derivatives.
    """

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, plain: Callable[..., Tensor], *scores: Tensor) -> Tensor:
        ctx.sweep, ctx.plain = sweep, plain
        ctx.save_for_backward(*scores)
        return sweep.forward(scores[0], scores[1:]).to(scores[0].device, result_type(*scores))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scores = ctx.saved_tensors
        if torch.is_grad_enabled():
            # Aliases keep apart the gradients of a tensor that was passed twice.
            inputs = [score.view_as(score).requires_grad_() for score in scores]
            totals = ctx.plain(*inputs)
            gradients = torch.autograd.grad(totals, inputs, upstream, create_graph=True, allow_unused=True)
            return None, None, *gradients
        emissions, stacked = ctx.sweep.backward(upstream)
        stacked = stacked.to(scores[1].device, result_type(*scores[1:]))
        return None, None, emissions.to(scores[0]), stacked[0], stacked[1:3], stacked[3]
