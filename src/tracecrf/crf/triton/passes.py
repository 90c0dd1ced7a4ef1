"""Runs the Triton kernels on tensors. Nothing here waits for the device, once a `Lookup` is built."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf.tensors import result_type
from tracecrf.crf.triton import kernels, padding, scaled

# One lane per thread of Triton's default four warps.
LANES = 128
# A lane walks at least FEWEST_STEPS positions, and as many more as it takes to stay within MOST_BLOCKS.
FEWEST_STEPS, MOST_BLOCKS = 8, 1024
# The most values that one thread adds up for a row of the table.
FAN_IN = 128
# How many values a warp or a copying program takes at once, where their order does not matter.
TILE = 512
# How many warps walk a sequence, by the width that its tags are padded to.
WARPS = {4: 1, 8: 1, 16: 2, 32: 4, 64: 8}


def _readable(scores: Tensor) -> Tensor:
    return (scores if scores.dtype in (torch.float32, torch.float64) else scores.float()).contiguous()


def _width(num_tags: int) -> int:
    return max(4, 1 << (num_tags - 1).bit_length())


def measure(mask: Tensor, batch_first: bool) -> Tensor:
    """The length of each sequence: 0 if it starts off, and -1 if it has a hole."""
    order = slice(None, None, 1 if batch_first else -1)
    sequences, time = mask.shape[order]
    lengths = mask.new_empty(sequences, dtype=torch.int64)
    with torch.cuda.device_of(mask):
        padding.measure[(sequences,)](mask, time, *mask.stride()[order], lengths, 4 * TILE)
    return lengths


def copy(padded: Tensor, packed: Tensor, offsets: Tensor, batch_first: bool, packing: bool) -> None:
    width = padded.size(2) if padded.dim() == 3 else 1
    if padded.dim() == 3 and padded.stride(2) != 1:
        padded = padded.contiguous()
    size, time = padded.numel(), padded.size(int(batch_first))
    strides = padded.stride()[:2][:: 1 if batch_first else -1]
    with torch.cuda.device_of(padded):
        padding.copy[(-(-size // TILE),)](padded, packed, offsets, size, width, time, *strides, packing, TILE)


def expectations(
    emissions: Tensor, offsets: Tensor, tags: Tensor | None, parameters: Sequence[Tensor], wanted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `tracecrf.crf.expectations.Expectations`."""
    emissions, *parameters = map(_readable, (emissions, *parameters))
    (positions, count), sequences = emissions.shape, len(offsets) - 1
    chain = (emissions, offsets, None if tags is None else tags.contiguous(), *parameters, count, int(wanted))
    scratch = emissions.new_empty(positions * (2 * count + 1), dtype=torch.float64)
    results = (
        emissions.new_empty(sequences, dtype=result_type(emissions, *parameters)),
        emissions.new_empty((positions * wanted, count)),
        scratch.new_empty((sequences * wanted, count + 2, count)),
    )
    width = _width(count)
    with torch.cuda.device_of(emissions):
        scaled.expectations[(sequences,)](
            *chain, scratch, *results, width, TILE * WARPS[width], num_warps=WARPS[width]
        )
    return results


class PackedPass:
    """Two tags, with one row of emissions per position."""

    rows: Tensor | None = None
    slots: Tensor | None = None
    best = False

    def __init__(self, offsets: Tensor, tags: Tensor | None) -> None:
        self.offsets, self.tags = offsets, None if tags is None else tags.contiguous()

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        emissions, start, transitions, end = map(_readable, (emissions, *parameters))
        self.positions, sequences = len(emissions if self.rows is None else self.rows), len(self.offsets) - 1
        self.dtype = emissions.dtype if self.rows is None else torch.float64
        self.steps = steps = max(FEWEST_STEPS, self.positions // (LANES * MOST_BLOCKS) + 1)
        self.blocks = blocks = self.positions // (LANES * steps) + 1
        by_block = (LANES + 1) * kernels.SUMMARY_WIDTH.value + LANES * steps * kernels.STEP_WIDTH.value
        self.scratch = emissions.new_empty(blocks * by_block, dtype=torch.float64)
        self.widest = torch.promote_types(self.dtype, result_type(start, transitions, end))
        totals = emissions.new_empty(sequences, dtype=self.widest)
        chain = (emissions, self.rows, self.tags, self.offsets, start, transitions, self.positions, sequences)
        with torch.cuda.device_of(emissions):
            kernels.summarise[(blocks,)](*chain, steps, self.scratch, self.best, LANES)
            kernels.forward[(blocks,)](*chain, steps, self.scratch, end, totals, self.best, LANES)
        return totals

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        upstream = upstream if upstream.element_size() >= 4 else upstream.float()
        gradient = self.scratch.new_empty((self.positions, 2), dtype=self.dtype)
        by_block = self.scratch.new_empty((self.blocks, 4, 2), dtype=self.widest)
        stride, is_tagged = upstream.stride(0) if upstream.dim() else 0, self.tags is not None
        chain = self.positions, self.steps, self.scratch, upstream, stride, self.slots
        with torch.cuda.device_of(gradient):
            kernels.backward[(self.blocks,)](*chain, gradient, by_block, is_tagged, LANES)
        return gradient, by_block.sum(0)


def decode(emissions: Tensor, offsets: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    positions, count = emissions.shape
    if count == 2:
        passes = PackedPass(offsets, None)
        passes.best = True
        chosen, _ = passes.backward(passes.forward(emissions, parameters).new_ones(()))
        return chosen[:, 1].long()
    chain = (_readable(emissions), offsets, *map(_readable, parameters), count)
    sources, tags = offsets.new_empty(positions * count, dtype=torch.uint8), offsets.new_empty(positions)
    width = _width(count)
    with torch.cuda.device_of(emissions):
        scaled.decode[(len(offsets) - 1,)](*chain, sources, tags, width, num_warps=WARPS[width])
    return tags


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
        if unused := self.table_rows - len(gradient):
            gradient = torch.nn.functional.pad(gradient, (0, 0, 0, unused))
        return gradient, parameter_gradient
