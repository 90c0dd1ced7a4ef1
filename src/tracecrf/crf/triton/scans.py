"""The two associative products that the Triton kernels scan over, in float64.

A *stretch* carries alpha forward over some positions: a 2x2 matrix of log weights (00, 01, 10, 11), the score
of the given tags, and 1 if a sequence starts within it. In that case it covers only the positions from the
last such start, and both its rows hold alpha.

A *link* carries P(tag = 1) backward over some positions: its value before them if the tag at their end is 0,
and if that tag is 1. Over the start of a sequence the two are equal.

All scans run forward, one element per thread: `reverse=True` has a history of wrong results on real GPUs, and
the interpreter would not show them.
"""

from typing import TypeAlias

import triton
import triton.language as tl

STRETCH_WIDTH = tl.constexpr(6)
LINK_WIDTH = tl.constexpr(2)

Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple


@triton.jit
def plus(left: Block, right: Block, BEST: tl.constexpr) -> Blocks:
    """logaddexp, or max if `BEST`, and the share of `right` in the result."""
    larger = tl.where(right > left, right, left)
    if BEST:
        total, share = larger, (right > left).to(tl.float64)
    else:
        ratio = tl.exp(tl.where(left == right, 0.0, -tl.abs(left - right)))
        both = 1.0 + ratio
        # Puts back what `both` rounded away, as log1p would. The interpreter has no libdevice.
        total = larger + (tl.log(both) + (ratio - (both - 1.0)))
        share = tl.where(right > left, 1.0, ratio) / both
    return total, share


@triton.jit
def _entry(
    left_0: Block, left_1: Block, right_0: Block, right_1: Block, restarts: Block, BEST: tl.constexpr
) -> Block:
    total, _ = plus(left_0 + right_0, left_1 + right_1, BEST)
    return tl.where(restarts, right_0, total)


@triton.jit
def join_stretches(left: Blocks, right: Blocks, BEST: tl.constexpr) -> Blocks:
    # joined[i, j] = plus over k of (left[i, k] + right[k, j])
    restarts = right[5] != 0
    return (
        _entry(left[0], left[1], right[0], right[2], restarts, BEST),
        _entry(left[0], left[1], right[1], right[3], restarts, BEST),
        _entry(left[2], left[3], right[0], right[2], restarts, BEST),
        _entry(left[2], left[3], right[1], right[3], restarts, BEST),
        tl.where(restarts, right[4], left[4] + right[4]),
        tl.where(restarts, right[5], left[5]),
    )


# fmt: off
@triton.jit
def _join_sums(
    a00: Block, a01: Block, a10: Block, a11: Block, a_path: Block, a_restarts: Block,
    b00: Block, b01: Block, b10: Block, b11: Block, b_path: Block, b_restarts: Block,
) -> Blocks:
    left, right = (a00, a01, a10, a11, a_path, a_restarts), (b00, b01, b10, b11, b_path, b_restarts)
    return join_stretches(left, right, False)


@triton.jit
def _join_maxima(
    a00: Block, a01: Block, a10: Block, a11: Block, a_path: Block, a_restarts: Block,
    b00: Block, b01: Block, b10: Block, b11: Block, b_path: Block, b_restarts: Block,
) -> Blocks:
    left, right = (a00, a01, a10, a11, a_path, a_restarts), (b00, b01, b10, b11, b_path, b_restarts)
    return join_stretches(left, right, True)
# fmt: on


@triton.jit
def scan_stretches(stretches: Blocks, BEST: tl.constexpr) -> Blocks:
    return tl.associative_scan(stretches, 0, _join_maxima if BEST else _join_sums)


@triton.jit
def empty_stretches(LANES: tl.constexpr) -> Blocks:
    zero = tl.zeros([LANES], tl.float64)
    return zero, zero - float("inf"), zero - float("inf"), zero, zero, zero


@triton.jit
def load_stretches(stored: Block, index: Block, present: Block) -> Blocks:
    """The empty stretch where not `present`."""
    entry = stored + index * STRETCH_WIDTH
    return (
        tl.load(entry, present, 0.0),
        tl.load(entry + 1, present, float("-inf")),
        tl.load(entry + 2, present, float("-inf")),
        tl.load(entry + 3, present, 0.0),
        tl.load(entry + 4, present, 0.0),
        tl.load(entry + 5, present, 0.0),
    )


@triton.jit
def store(stored: Block, index: Block, values: Blocks, wanted: Block, WIDTH: tl.constexpr) -> None:
    for field in tl.static_range(WIDTH):
        tl.store(stored + index * WIDTH + field, values[field], wanted)


@triton.jit
def follow(if_0: Block, if_1: Block, at_1: Block) -> Block:
    # The test keeps a NaN from spreading to the sequence before.
    return tl.where(if_0 == if_1, if_0, (1.0 - at_1) * if_0 + at_1 * if_1)


@triton.jit
def join_links(later_0: Block, later_1: Block, earlier_0: Block, earlier_1: Block) -> Blocks:
    return follow(earlier_0, earlier_1, later_0), follow(earlier_0, earlier_1, later_1)


@triton.jit
def load_links(stored: Block, index: Block, present: Block) -> Blocks:
    """The empty link where not `present`."""
    entry = stored + index * LINK_WIDTH
    return tl.load(entry, present, 0.0), tl.load(entry + 1, present, 1.0)


@triton.jit
def _last(values: Block, LANES: tl.constexpr) -> Block:
    return tl.sum(tl.where(tl.arange(0, LANES) == LANES - 1, values, 0.0), 0)


@triton.jit
def first_stretches(stored: Block, count: Block, BEST: tl.constexpr, LANES: tl.constexpr) -> Blocks:
    """The product of the first `count` stretches, the first of which starts a sequence."""
    each, product = tl.cdiv(count, LANES), empty_stretches(LANES)
    index, stop = tl.arange(0, LANES) * each, each
    while stop > 0:
        product = join_stretches(product, load_stretches(stored, index, index < count), BEST)
        index, stop = index + 1, stop - 1
    scanned = scan_stretches(product, BEST)
    alpha_0, alpha_1 = _last(scanned[0], LANES), _last(scanned[1], LANES)
    return alpha_0, alpha_1, alpha_0, alpha_1, _last(scanned[4], LANES), _last(scanned[5], LANES)


@triton.jit
def first_links(stored: Block, count: Block, LANES: tl.constexpr) -> Block:
    """P(tag = 1) after following the first `count` links."""
    each, if_0 = tl.cdiv(count, LANES), tl.zeros([LANES], tl.float64)
    index, stop, if_1 = tl.arange(0, LANES) * each, each, if_0 + 1.0
    while stop > 0:
        own = load_links(stored, index, index < count)
        if_0, if_1 = join_links(if_0, if_1, own[0], own[1])
        index, stop = index + 1, stop - 1
    return _last(tl.associative_scan((if_0, if_1), 0, join_links)[0], LANES)
