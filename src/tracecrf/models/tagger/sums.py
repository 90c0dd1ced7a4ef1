"""Sums of a table's rows: torch's `embedding_bag`, with a gradient that needs no sort on the CPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from tracecrf.jit import kernel


def row_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum `i` is of `table[rows[starts[i]:starts[i + 1]]]`, each times its constant weight."""
    if table.element_size() < 4:
        table = table.float()
    if table.is_cpu:
        return _RowSums.apply(table, rows, starts, weights)
    flat = table.view(len(table), -1)
    sums = embedding_bag(rows, flat, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)
    return sums.view(-1, *table.shape[1:])


def rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`."""
    if not (table.is_cpu and table.requires_grad):
        return table.index_select(0, rows.flatten()).view(*rows.shape, -1)
    return row_sums(table, rows.flatten(), torch.arange(rows.numel() + 1, dtype=rows.dtype)).view(
        *rows.shape, -1
    )


class _RowSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        values = np.ascontiguousarray(table.numpy(force=True))
        ctx.shape = values.shape
        ctx.bags = rows.numpy(), starts.numpy(), None if weights is None else weights.numpy()
        sums = table.new_empty(len(starts) - 1, *values.shape[1:])
        _gather(*ctx.bags, values, sums.numpy())
        return sums

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = upstream[0].new_zeros(ctx.shape)
        _scatter(*ctx.bags, np.ascontiguousarray(upstream[0].numpy()), gradient.numpy())
        return gradient, None, None, None


@kernel(fastmath={"contract"})
def _gather(rows: NDArray, starts: NDArray, weights: NDArray | None, table: NDArray, sums: NDArray) -> None:
    for bag in range(len(sums)):
        sums[bag] = 0
        for entry in range(np.uint64(starts[bag]), np.uint64(starts[bag + 1])):
            weight = np.float32(1) if weights is None else weights[entry]
            _add(sums, np.uint64(bag), table, np.uint64(rows[entry]), weight)


@kernel(fastmath={"contract"})
def _scatter(rows: NDArray, starts: NDArray, weights: NDArray | None, sums: NDArray, table: NDArray) -> None:
    for bag in range(len(sums)):
        for entry in range(np.uint64(starts[bag]), np.uint64(starts[bag + 1])):
            weight = np.float32(1) if weights is None else weights[entry]
            _add(table, np.uint64(rows[entry]), sums, np.uint64(bag), weight)


@kernel(forceinline=True, fastmath={"contract"})
def _add(target: NDArray, to: int, source: NDArray, of: int, weight: float) -> None:
    if target.ndim == 1:
        target[to] += weight * source[of]
    else:
        for column in range(target.shape[1]):
            target[to, column] += weight * source[of, column]
