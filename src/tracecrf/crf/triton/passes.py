"""Runs the Triton kernels on tensors. Nothing here waits for the device, once a `Lookup` is built."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf.triton import kernels
from tracecrf.crf.triton.scans import LINK_WIDTH, STRETCH_WIDTH, scan_blocks

# One lane per thread of Triton's default four warps.
LANES = 128
STEPS = 32
# The most values that one thread adds up for a row of the table.
FAN_IN = 128


def _readable(scores: Tensor) -> Tensor:
    return (scores if scores.element_size() >= 4 else scores.float()).contiguous()


def _own_copy(indices: Tensor, device: torch.device) -> Tensor:
    return indices.to(device, non_blocking=True, copy=True, memory_format=torch.contiguous_format)


class PackedPass:
    """One row of emissions per position. With `tags`, the score of their path is subtracted from log Z."""

    rows: Tensor | None = None
    slots: Tensor | None = None
    best = False

    def __init__(self, offsets: Tensor, tags: Tensor | None) -> None:
        self.offsets, self.tags = offsets, tags

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        emissions, start, transitions, end = map(_readable, (emissions, *parameters))
        self.offsets = _own_copy(self.offsets, emissions.device)
        self.tags = None if self.tags is None else _own_copy(self.tags, emissions.device)
        self.sizes = (len(emissions if self.rows is None else self.rows), len(self.offsets) - 1)
        self.dtype = emissions.dtype if self.rows is None else torch.float64
        self.blocks = blocks = self.sizes[0] // (LANES * STEPS) + 1

        def scratch(size: int) -> Tensor:
            return emissions.new_empty(size, dtype=torch.float64)

        stretches = scratch(blocks * LANES * STRETCH_WIDTH.value), scratch(blocks * STRETCH_WIDTH.value)
        self.links = scratch(blocks * LANES * LINK_WIDTH.value), scratch(blocks * LINK_WIDTH.value)
        self.shares, totals = scratch(blocks * LANES * STEPS * 2), scratch(self.sizes[1])
        chain = (emissions, self.rows, self.tags, self.offsets, start, transitions, *self.sizes, *stretches)
        with torch.cuda.device_of(emissions):
            kernels.summarise[(blocks,)](*chain, self.best, LANES, STEPS)
            self._scan_blocks(stretches[1], links=False)
            kernels.forward[(blocks,)](*chain, end, totals, self.shares, *self.links, self.best, LANES, STEPS)
            self._scan_blocks(self.links[1], links=True)
        return totals

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        upstream = upstream if upstream.element_size() >= 4 else upstream.float()
        gradient = self.shares.new_empty((self.sizes[0], 2), dtype=self.dtype)
        parameter_gradients = self.shares.new_empty((self.blocks, 4, 2))
        chain = (self.tags, self.offsets, *self.sizes, self.shares, *self.links)
        with torch.cuda.device_of(gradient):
            kernels.backward[(self.blocks,)](
                *chain, upstream, upstream.stride(0), self.slots, gradient, parameter_gradients, LANES, STEPS
            )
        return gradient, parameter_gradients.sum(0)

    def _scan_blocks(self, by_block: Tensor, links: bool) -> None:
        if self.blocks > 2:  # The first block is its own product, and no one reads the last.
            scan_blocks[(1,)](by_block, self.blocks - 1, links, self.best and not links, LANES)


def decode(emissions: Tensor, offsets: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    passes = PackedPass(offsets, None)
    passes.best = True
    chosen, _ = passes.backward(torch.ones_like(passes.forward(emissions, parameters)))
    return chosen[:, 1].long()


class Lookup:
    """Chains on a device, with a fixed order in which to add up each row's gradient.

    Atomic adds would queue on the few common rows, and round differently each run. Instead, backward writes
    the positions sorted by row, and each of `levels` sums runs of at most FAN_IN until one per row is left.
    """

    def __init__(self, rows: NDArray[np.int32], offsets: NDArray[np.int64], device: torch.device) -> None:
        self.rows, self.offsets = torch.from_numpy(rows).to(device), torch.from_numpy(offsets).to(device)
        self.slots = torch.empty(len(rows), dtype=torch.int64, device=device)
        self.slots[self.rows.argsort(stable=True)] = torch.arange(len(rows), device=device)
        self.levels: list[Tensor] = []
        counts = np.bincount(rows, minlength=1)
        while True:
            runs = np.maximum(-(-counts // FAN_IN), 1)
            lengths = np.full(runs.sum(), FAN_IN)
            lengths[runs.cumsum() - 1] = counts - (runs - 1) * FAN_IN
            self.levels.append(torch.from_numpy(np.append(0, lengths.cumsum())).to(device))
            if len(lengths) == len(counts):
                break
            counts = runs


class LookupPass(PackedPass):
    """Emissions looked up in a table, inside the kernels."""

    def __init__(self, lookup: Lookup) -> None:
        super().__init__(lookup.offsets, None)
        self.rows, self.slots, self.levels = lookup.rows, lookup.slots, lookup.levels

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        self.table_rows = len(emissions)
        return super().forward(emissions, parameters)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gradient, parameter_gradient = super().backward(upstream)
        for offsets in self.levels:
            gradient = torch.segment_reduce(gradient, "sum", offsets=offsets, unsafe=True, initial=0)
        unused = self.table_rows - len(gradient)
        return torch.nn.functional.pad(
            gradient, (0, 0, 0, unused)
        ) if unused else gradient, parameter_gradient
