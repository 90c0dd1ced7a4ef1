"""The layouts of a batch. The kernels read it packed: all positions in a row, and offsets."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf.backends import cuda_passes, on_triton
from tracecrf.crf.tensors import as_array
from tracecrf.jit import kernel

# Device offsets that were found sound, by id, with their version and total: a check waits for the device.
_checked: dict[int, tuple[weakref.ref, tuple[int, int]]] = {}


def check_offsets(offsets: NDArray, positions: int) -> None:
    if offsets.ndim != 1 or not len(offsets) or offsets.dtype.kind not in "iu":
        raise ValueError(
            f"offsets must be integers in one dimension, got {offsets.dtype} of shape {offsets.shape}"
        )
    if offsets[0] != 0 or offsets[-1] != positions:
        raise ValueError(f"offsets must run from 0 to {positions}, got {offsets[0]} to {offsets[-1]}")
    empty = offsets[1:] <= offsets[:-1]
    if empty.any():
        raise ValueError(f"offsets must increase, but sequence {empty.argmax()} has no positions")


class Packed:
    """Tensors of shape [positions, ...]. `offsets` may be on the CPU whatever their device."""

    moved: Tensor | None = None

    def __init__(self, offsets: Tensor, positions: int) -> None:
        if offsets.is_cpu or offsets.is_inference():
            check_offsets(as_array(offsets), positions)
        else:
            key, state = id(offsets), (offsets._version, positions)
            if key not in _checked or _checked[key][1] != state:
                check_offsets(as_array(offsets), positions)
                _checked[key] = weakref.ref(offsets, lambda _: _checked.pop(key, None)), state
        self.offsets, self.positions = offsets.long().contiguous(), positions

    def count(self, positions: bool) -> Tensor | int:
        """Of the positions, or else of the sequences."""
        return self.positions if positions else len(self.offsets) - 1

    def offsets_on(self, device: torch.device) -> Tensor:
        self.moved = (self.offsets if self.moved is None else self.moved).to(device, non_blocking=True)
        return self.moved

    def pack(self, values: Tensor) -> Tensor:
        return values

    def unpack(self, values: Tensor) -> Tensor:
        return values

    def time_first(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """`values` as [time, sequences, ...] with zeros for padding, and the mask. Differentiable."""
        lengths = self.offsets.diff().to(values.device)
        mask = torch.arange(max(lengths.tolist(), default=1), device=values.device) < lengths[:, None]
        padded = values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)
        return padded.transpose(0, 1), mask.T


class Padded(Packed):
    """Tensors of shape [sequences, time, ...] or [time, sequences, ...], with an optional mask."""

    def __init__(self, shape: tuple[int, int], mask: Tensor | None, batch_first: bool) -> None:
        self.shape, self.batch_first = shape, batch_first
        sequences, time = shape if batch_first else shape[::-1]
        if not time:
            raise ValueError("emissions must have at least one timestep")
        if mask is None:
            self._offsets = np.arange(0, sequences * time + 1, time)
        else:
            mask = mask.bool()
            if on_triton(mask):
                lengths = as_array(cuda_passes().measure(mask, batch_first))
            else:
                flags, lengths = as_array(mask), np.empty(sequences, np.int64)
                _measure(flags if batch_first else flags.T, lengths)
            if lengths.min(initial=1) < 1:
                if not lengths.all():
                    raise ValueError("mask of the first timestep must all be on")
                raise ValueError("mask must not have holes: a timestep is on after one that is off")
            self._offsets = np.zeros(sequences + 1, np.int64)
            lengths.cumsum(out=self._offsets[1:])
        self.offsets = torch.from_numpy(self._offsets)
        self.positions = int(self._offsets[-1])
        self.mask = None if self.positions == sequences * time else mask
        self._is_packed = self.mask is None and (batch_first or 1 in shape)

    def pack(self, values: Tensor) -> Tensor:
        if self._is_packed:
            return values.flatten(0, 1)
        if on_triton(values):
            packed = values.new_empty((self.positions, *values.shape[2:]))
            cuda_passes().copy(values, packed, self.offsets_on(values.device), self.batch_first, True)
            return packed
        padded = as_array(values)
        rows = np.empty((self.positions, *padded.shape[2:]), padded.dtype)
        self._copy(padded, rows, True)
        return torch.from_numpy(rows)

    def unpack(self, values: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros for padding."""
        shape = (*self.shape, *values.shape[1:])
        if self._is_packed:
            return values.view(shape)
        if on_triton(values):
            result = values.new_empty(shape)
            cuda_passes().copy(result, values, self.offsets_on(values.device), self.batch_first, False)
            return result
        packed = as_array(values)
        padded = np.zeros(shape, packed.dtype)
        self._copy(padded, packed, False)
        return torch.from_numpy(padded)

    def time_first(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """`values` as [time, sequences, ...] with zeros for padding, and the mask. Differentiable."""
        mask = self.mask
        if mask is not None:
            values = torch.where(mask if values.dim() == 2 else mask.unsqueeze(2), values, 0)
        if self.batch_first:
            return values.transpose(0, 1), None if mask is None else mask.T
        return values, mask

    def _copy(self, padded: NDArray, packed: NDArray, packing: bool) -> None:
        if padded.ndim == 2:
            padded, packed = padded[..., None], packed[..., None]
        _copy(padded if self.batch_first else padded.swapaxes(0, 1), packed, self._offsets, packing)


class Traced(Padded):
    """Under `torch.jit.trace`, which would take for constants whatever is read from the mask."""

    def __init__(self, shape: tuple[int, int], mask: Tensor | None, batch_first: bool) -> None:
        self.shape, self.mask, self.batch_first = shape, None if mask is None else mask.bool(), batch_first

    def count(self, positions: bool) -> Tensor | int:
        if not positions:
            return self.shape[not self.batch_first]
        return self.shape[0] * self.shape[1] if self.mask is None else self.mask.sum()


@kernel
def _measure(mask: NDArray[np.bool_], lengths: NDArray[np.int64]) -> None:
    """The length of each row: 0 if it starts off, and -1 if it has a hole."""
    for sequence in range(len(mask)):
        length = stop = 0
        for time in range(mask.shape[1]):
            length, stop = length + mask[sequence, time], max(stop, (time + 1) * mask[sequence, time])
        lengths[sequence] = (length if length == stop else -1) * mask[sequence, 0]


@kernel
def _copy(padded: NDArray, packed: NDArray, offsets: NDArray[np.int64], packing: bool) -> None:
    # In tiles, so that a time-first tensor is read from the cache.
    tile = 32 if padded.strides[0] < padded.strides[1] else padded.shape[1]
    for begin in range(0, padded.shape[1], tile):
        for sequence in range(len(padded)):
            head = offsets[sequence]
            stop = min(begin + tile, offsets[sequence + 1] - head)
            for time in range(max(begin, 0), stop):
                for column in range(padded.shape[2]):
                    if packing:
                        packed[np.uint64(head + time), column] = padded[sequence, time, column]
                    else:
                        padded[sequence, time, column] = packed[np.uint64(head + time), column]
