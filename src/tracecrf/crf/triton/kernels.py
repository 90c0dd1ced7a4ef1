"""Forward, backward and Viterbi over two tags, in Triton.

The packed batch is one chain, cut without regard to sequences: each thread (a *lane*) walks `steps`
positions, and each program (a *block*) has LANES lanes. One position past the end opens a sequence that is
never used, so that every real sequence is closed by the first position of the next.

    summarise   each lane's stretch, scanned within its block
    forward     alpha along each lane: totals, shares, and each lane's link, scanned within its block
    backward    marginals along each lane: gradients

Each block multiplies the results of the blocks before it for itself, which costs less than another launch.
For the same reason one `scratch` holds all that passes between the kernels.

A *share* is the probability that the tag before a position is 1, given the tag at it. With max in place of
logaddexp the shares are Viterbi's back pointers, and the marginals are the best path.

`forward` and `backward` give their first thread the last lane (`rank` counts from the end), which turns the
backward recurrence into a forward scan. There are no atomics, so every run gives the same bits.
"""

import triton
import triton.language as tl

from tracecrf.crf.triton import scans
from tracecrf.crf.triton.scans import LINK_WIDTH, STRETCH_WIDTH, Block, Blocks, plus

_SIZES = ["positions", "sequences", "steps"]
# What `scratch` holds for each lane and block, and for each position: two shares and a mark.
SUMMARY_WIDTH, STEP_WIDTH = tl.constexpr(STRETCH_WIDTH + LINK_WIDTH), tl.constexpr(3)


@triton.jit
def _rank(LANES: tl.constexpr) -> Block:
    return tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)


@triton.jit
def _mirrored(rank: Block, LANES: tl.constexpr) -> Block:
    return tl.num_programs(0).to(tl.int64) * LANES - 1 - rank


@triton.jit
def _parts(scratch: Block, steps: Block, LANES: tl.constexpr) -> Blocks:
    """The stretches of lanes and of blocks, the links of lanes and of blocks, and each thread's first step.

    Steps lie as [block, step, field, lane], so that neighbouring threads touch neighbouring words.
    """
    blocks = tl.num_programs(0).to(tl.int64)
    links = scratch + blocks * (LANES + 1) * STRETCH_WIDTH
    own = blocks * (LANES + 1) * SUMMARY_WIDTH + tl.program_id(0).to(tl.int64) * steps * STEP_WIDTH * LANES
    by_block = scratch + blocks * LANES * STRETCH_WIDTH, links + blocks * LANES * LINK_WIDTH
    return scratch, by_block[0], links, by_block[1], scratch + own + tl.arange(0, LANES)


@triton.jit
def _sequence_before(position: Block, offsets: Block, sequences: Block) -> Block:
    """The sequence that holds `position - 1`, by bisection; -1 for position 0."""
    low = tl.zeros_like(position) - 1
    high = low + sequences + 2
    remaining = sequences + 1
    while remaining > 0:
        middle = (low + high + 1) >> 1
        known = middle <= sequences
        before = known & (tl.load(offsets + middle, known, 0) < position)
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
        remaining = remaining >> 1
    return low


@triton.jit
def _pair(scores: Block) -> Blocks:
    return tl.load(scores).to(tl.float64), tl.load(scores + 1).to(tl.float64)


@triton.jit
def _tag_at(tags: Block, position: Block, positions: Block) -> Block:
    return tl.load(tags + position, (position >= 0) & (position < positions), 0)


@triton.jit
def _stretch_at(position: Block, sequence: Block, chain: Blocks, rows: Block, tags: Block) -> Blocks:
    """The stretch of one position. `sequence` holds the position before it."""
    emissions, offsets, start, transitions, positions, sequences = chain
    first = position == tl.load(offsets + sequence + 1, sequence < sequences, -1)
    inside = position < positions
    row = position if rows is None else tl.load(rows + position, inside, 0).to(tl.int64)
    emitted_0 = tl.load(emissions + 2 * row, inside, 0.0).to(tl.float64)
    emitted_1 = tl.load(emissions + 2 * row + 1, inside, 0.0).to(tl.float64)
    opening, from_0, from_1 = _pair(start), _pair(transitions), _pair(transitions + 2)
    m00 = tl.where(first, opening[0], from_0[0]) + emitted_0
    m01 = tl.where(first, opening[1], from_0[1]) + emitted_1
    m10 = tl.where(first, opening[0], from_1[0]) + emitted_0
    m11 = tl.where(first, opening[1], from_1[1]) + emitted_1
    if tags is None:
        path = tl.zeros_like(m00)
    else:
        previous, tag = _tag_at(tags, position - 1, positions), _tag_at(tags, position, positions)
        path = tl.where(previous == 0, tl.where(tag == 0, m00, m01), tl.where(tag == 0, m10, m11))
        path = tl.where((tag == 0) | (tag == 1), path, float("nan"))
    return m00, m01, m10, m11, path, first.to(tl.float64)


@triton.jit
def _store_scanned(
    by_lane: Block, by_block: Block, scanned: Blocks, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    rank = _rank(LANES)
    scans.store(by_lane, rank, scanned, rank >= 0, WIDTH)
    scans.store(by_block, rank // LANES, scanned, rank % LANES == LANES - 1, WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def summarise(
    emissions: Block,
    rows: Block,
    tags: Block,
    offsets: Block,
    start: Block,
    transitions: Block,
    positions: Block,
    sequences: Block,
    steps: Block,
    scratch: Block,
    BEST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    chain = emissions, offsets, start, transitions, positions, sequences
    lane_stretches, block_stretches, _, _, _ = _parts(scratch, steps, LANES)
    begin = _rank(LANES) * steps
    sequence = _sequence_before(begin, offsets, sequences)
    stretch, step = scans.empty_stretches(LANES), 0
    while step < steps:
        own = _stretch_at(begin + step, sequence, chain, rows, tags)
        stretch = scans.join_stretches(stretch, own, BEST)
        sequence, step = sequence + (own[5] != 0).to(tl.int64), step + 1
    _store_scanned(lane_stretches, block_stretches, scans.scan_stretches(stretch, BEST), STRETCH_WIDTH, LANES)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    emissions: Block,
    rows: Block,
    tags: Block,
    offsets: Block,
    start: Block,
    transitions: Block,
    positions: Block,
    sequences: Block,
    steps: Block,
    scratch: Block,
    end: Block,
    totals: Block,
    BEST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    chain = emissions, offsets, start, transitions, positions, sequences
    lane_stretches, block_stretches, lane_links, block_links, stored = _parts(scratch, steps, LANES)
    lane, step = _mirrored(_rank(LANES), LANES), 0
    sequence = _sequence_before(lane * steps, offsets, sequences)
    before = scans.join_stretches(
        scans.first_stretches(block_stretches, tl.num_programs(0) - 1 - tl.program_id(0), BEST, LANES),
        scans.load_stretches(lane_stretches, lane - 1, lane % LANES > 0),
        BEST,
    )
    alpha_0, alpha_1, path = before[0], before[1], before[4]
    end_0, end_1 = _pair(end)
    link_0, link_1 = tl.zeros_like(path), tl.zeros_like(path) + 1.0
    # alpha[t, j] = plus over i of (alpha[t - 1, i] + stretch[t][i, j]); a first position closes with `end`
    while step < steps:
        position = lane * steps + step
        own = _stretch_at(position, sequence, chain, rows, tags)
        first = own[5] != 0
        to_0, share_0 = plus(
            alpha_0 + tl.where(first, end_0, own[0]), alpha_1 + tl.where(first, end_1, own[2]), BEST
        )
        to_1, share_1 = plus(alpha_0 + own[1], alpha_1 + own[3], BEST)
        share_1 = tl.where(first, share_0, share_1)
        sequence_after = sequence + first.to(tl.int64)
        last = position + 1 == tl.load(offsets + sequence_after + 1, position < positions, -1)
        # All that backward needs of offsets and tags. From bit 0: first, last, tag, tag before, sequence.
        total, mark = to_0, 16 * sequence_after + first.to(tl.int64) + 2 * last.to(tl.int64)
        if tags is not None:
            previous, tag = _tag_at(tags, position - 1, positions), _tag_at(tags, position, positions)
            total = path + tl.where(previous == 0, end_0, end_1) - total
            mark += 4 * (tag & 1) + 8 * (previous & 1)
        tl.store(totals + sequence, total, first & (sequence >= 0))
        fields = stored + step * (STEP_WIDTH * LANES)
        tl.store(fields, share_0)
        tl.store(fields + LANES, share_1)
        tl.store(fields + 2 * LANES, mark.to(tl.float64))
        alpha_0, alpha_1 = tl.where(first, own[0], to_0), tl.where(first, own[1], to_1)
        path = tl.where(first, own[4], path + own[4])
        link_0, link_1 = scans.join_links(share_0, share_1, link_0, link_1)
        sequence, step = sequence_after, step + 1
    links = tl.associative_scan((link_0, link_1), 0, scans.join_links)
    _store_scanned(lane_links, block_links, links, LINK_WIDTH, LANES)


@triton.jit
def _counts(at_1: Block, share_0: Block, share_1: Block) -> Blocks:
    """The probabilities of tags 0 and 1 at a position, then of the moves to it: 00, 01, 10, 11."""
    at_0 = 1.0 - at_1
    return at_0, at_1, at_0 * (1.0 - share_0), at_1 * (1.0 - share_1), at_0 * share_0, at_1 * share_1


@triton.jit
def _add_where(wanted: Block, sums: Blocks, weight: Block, first: Block, second: Block) -> Blocks:
    return sums[0] + tl.where(wanted, weight * first, 0.0), sums[1] + tl.where(wanted, weight * second, 0.0)


@triton.jit(do_not_specialize=["positions", "steps", "upstream_stride"])
def backward(
    positions: Block,
    steps: Block,
    scratch: Block,
    upstream: Block,
    upstream_stride: Block,
    slots: Block,
    gradient: Block,
    parameter_gradients: Block,
    TAGGED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Position `t` writes `gradient[slots[t]]`, and each block its own [4, 2] of `parameter_gradients`."""
    _, _, lane_links, block_links, stored = _parts(scratch, steps, LANES)
    rank, step = _rank(LANES), steps
    lanes_after = scans.load_links(lane_links, rank - 1, rank % LANES > 0)
    at_1 = scans.follow(
        lanes_after[0], lanes_after[1], scans.first_links(block_links, tl.program_id(0), LANES)
    )
    zero = tl.zeros_like(at_1)
    starts, from_0, from_1, ends = (zero, zero), (zero, zero), (zero, zero), (zero, zero)
    # P(y[t - 1] = 1) = sum over j of P(y[t] = j) share[t, j]
    while step > 0:
        step -= 1
        position, fields = _mirrored(rank, LANES) * steps + step, stored + step * (STEP_WIDTH * LANES)
        share_0, share_1 = tl.load(fields), tl.load(fields + LANES)
        mark = tl.load(fields + 2 * LANES).to(tl.int64)
        inside, first, last = position < positions, (mark & 1) != 0, (mark & 2) != 0
        weight = tl.load(upstream + (mark >> 4) * upstream_stride, inside, 0.0).to(tl.float64)
        is_0, is_1, move_00, move_01, move_10, move_11 = _counts(at_1, share_0, share_1)
        if TAGGED:
            previous = (mark >> 3 & 1).to(tl.float64)
            given = _counts((mark >> 2 & 1).to(tl.float64), previous, previous)
            is_0, is_1 = given[0] - is_0, given[1] - is_1
            move_00, move_01 = given[2] - move_00, given[3] - move_01
            move_10, move_11 = given[4] - move_10, given[5] - move_11
        counted = weight != 0
        slot = position if slots is None else tl.load(slots + position, inside, 0)
        tl.store(gradient + 2 * slot, tl.where(counted, weight * is_0, 0.0), inside)
        tl.store(gradient + 2 * slot + 1, tl.where(counted, weight * is_1, 0.0), inside)
        starts = _add_where(counted & first, starts, weight, is_0, is_1)
        from_0 = _add_where(counted & ~first, from_0, weight, move_00, move_01)
        from_1 = _add_where(counted & ~first, from_1, weight, move_10, move_11)
        ends = _add_where(counted & last, ends, weight, is_0, is_1)
        at_1 = scans.follow(share_0, share_1, at_1)
    sums = (starts[0], starts[1], from_0[0], from_0[1], from_1[0], from_1[1], ends[0], ends[1])
    for entry in tl.static_range(8):
        tl.store(parameter_gradients + tl.program_id(0).to(tl.int64) * 8 + entry, tl.sum(sums[entry], 0))
