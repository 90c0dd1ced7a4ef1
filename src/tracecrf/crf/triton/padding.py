"""Measures masks, and copies between the padded and packed layouts, in Triton."""

import triton
import triton.language as tl

from tracecrf.crf.triton.scans import Block


@triton.jit(do_not_specialize=["time", "sequence_stride", "time_stride"])
def measure(
    mask: Block, time: Block, sequence_stride: Block, time_stride: Block, lengths: Block, TILE: tl.constexpr
) -> None:
    """The length of each sequence: 0 if it starts off, and -1 if it has a hole."""
    row = mask + tl.program_id(0).to(tl.int64) * sequence_stride
    ons, stops = tl.zeros([TILE], tl.int64), tl.zeros([TILE], tl.int64)
    begin = tl.zeros([], tl.int64)
    while begin < time:
        at = begin + tl.arange(0, TILE)
        on = tl.load(row + at * time_stride, at < time, 0) != 0
        ons, stops = ons + on.to(tl.int64), tl.where(on, at + 1, stops)
        begin += TILE
    length = tl.sum(ons, 0)
    length = tl.where(length == tl.max(stops, 0), length, -1)
    tl.store(lengths + tl.program_id(0), tl.where(tl.load(row) != 0, length, 0))


@triton.jit(do_not_specialize=["size", "width", "time", "sequence_stride", "time_stride"])
def copy(
    padded: Block,
    packed: Block,
    offsets: Block,
    size: Block,
    width: Block,
    time: Block,
    sequence_stride: Block,
    time_stride: Block,
    PACKING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`padded` has `size` values, `width` in a row at each position. Unpacking fills its padding with 0."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    sequence, at, column = index // width // time, index // width % time, index % width
    head = tl.load(offsets + sequence, index < size, 0)
    inside = head + at < tl.load(offsets + sequence + 1, index < size, 0)
    in_padded = padded + sequence * sequence_stride + at * time_stride + column
    in_packed = packed + (head + at) * width + column
    if PACKING:
        tl.store(in_packed, tl.load(in_padded, inside), inside)
    else:
        tl.store(in_padded, tl.load(in_packed, inside, 0.0), index < size)
