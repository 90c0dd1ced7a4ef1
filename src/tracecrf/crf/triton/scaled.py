"""Forward, backward and Viterbi over any number of tags, in Triton: the method of `cpu/scaled.py`.

Each program walks one sequence, with the transitions in its registers, padded to WIDTH tags. A step's time is
all latency, so the loops load one step ahead, and whatever does not depend on the step before is done apart,
a tile of positions at once. Threads exchange those results through `scratch`, hence the barriers.

`scratch` has a row for each position: its weights, its alphas, and their scale.
"""

import math

import triton
import triton.language as tl

from tracecrf.crf.cpu import scaled
from tracecrf.crf.triton.scans import Block, Blocks

SAFE_SUM = tl.constexpr(scaled.SAFE_SUM)
LN_2 = tl.constexpr(math.log(2))
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _scores(scores: Block, wanted: Block) -> Block:
    return tl.load(scores, wanted, NEVER).to(tl.float64)


@triton.jit
def _exp_below(scores: Block, top: Block) -> Block:
    return tl.exp(tl.where(scores == top, 0.0, scores - top))


@triton.jit
def _square(count: Block, WIDTH: tl.constexpr) -> Blocks:
    """The places in a matrix of `count` by `count`, those in its transpose, and which are real."""
    i, j = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    return i * count + j, j * count + i, (i < count) & (j < count)


@triton.jit
def _weigh(chain: Blocks, peaks: Block, WIDTH: tl.constexpr, TILE: tl.constexpr) -> Block:
    """Stores exp of each position's scores, less their maximum. Returns the sum of those."""
    emissions, start, _, end, scratch, length, count = chain
    j = tl.arange(0, WIDTH)[None, :]
    opening, closing = _scores(start + j, j < count), _scores(end + j, j < count)
    tops, begin = tl.zeros([TILE // WIDTH], tl.float64), tl.zeros([], tl.int64)
    while begin < length:
        at = begin + tl.arange(0, TILE // WIDTH)
        t = at[:, None]
        real = (t < length) & (j < count)
        scores = _scores(emissions + t * count + j, real) + tl.where(t == 0, opening, peaks[None, :])
        scores += tl.where(t == length - 1, closing, 0.0)
        top = tl.where(at < length, tl.max(scores, 1), 0.0)
        tl.store(scratch + t * (2 * count + 1) + j, tl.exp(scores - top[:, None]), real)
        tops, begin = tops + top, begin + TILE // WIDTH
    return tl.sum(tops, 0)


@triton.jit
def _add_both(left_0: Block, left_1: Block, right_0: Block, right_1: Block) -> Blocks:
    return left_0 + right_0, left_1 + right_1


@triton.jit
def _forward(chain: Blocks, moves: Block, WIDTH: tl.constexpr) -> Block:
    """The log of the paths' summed weights, or NaN."""
    _, _, _, _, row, length, count = chain
    j, stride = tl.arange(0, WIDTH), 2 * count + 1
    alpha = tl.load(row + j, j < count, 0.0)
    ahead = tl.load(row + stride + j, j < tl.where(length > 1, count, 0), 0.0)
    least, halvings, left = tl.full([WIDTH], 1.0, tl.float64), tl.zeros([WIDTH], tl.int64), length - 1
    # alpha[t + 1] = (alpha[t] @ moves) weights[t + 1] scale[t], a power of 2 near 1 / sum(alpha[t])
    while left > 0:
        weights, ahead = ahead, tl.load(row + 2 * stride + j, j < tl.where(left > 1, count, 0), 0.0)
        spread = tl.broadcast_to(alpha[:, None], WIDTH, WIDTH)
        reach, masses = tl.reduce((spread * moves, spread), 0, _add_both)
        exponent = (masses.to(tl.int64, bitcast=True) >> 52) - 1023
        scale = ((1023 - exponent) << 52).to(tl.float64, bitcast=True)
        tl.store(row + count + j, alpha, j < count)
        tl.store(row + 2 * count + j, scale, j == 0)
        alpha, least, halvings = reach * (weights * scale), tl.minimum(least, reach), halvings + exponent
        row, left = row + stride, left - 1
    mass = tl.sum(alpha, 0)
    tl.store(row + count + j, alpha, j < count)
    tl.store(row + 2 * count, 1.0 / mass)
    safe = tl.minimum(tl.min(tl.where(j < count, least, 1.0), 0), mass) >= tl.full([], SAFE_SUM, tl.float64)
    return tl.where(safe, tl.log(mass) + tl.max(halvings, 0) * tl.full([], LN_2, tl.float64), float("nan"))


@triton.jit
def _backward(chain: Blocks, moves: Block, marginals: Block, counts: Block, WIDTH: tl.constexpr) -> None:
    _, _, _, _, scratch, length, count = chain
    j, stride, t = tl.arange(0, WIDTH), 2 * count + 1, length - 1
    places, transposed, real = _square(count, WIDTH)
    # Through memory, so that the transpose is spread over the threads as `moves` is, which suits the sums.
    tl.store(counts + count + transposed, moves, real)
    tl.debug_barrier()
    moves_back = tl.load(counts + count + places, real, 0.0)
    row = scratch + t * stride
    beta = tl.zeros([WIDTH], tl.float64) + tl.load(row + 2 * count)
    marginal = tl.load(row + count + j, j < count, 0.0) * beta
    tl.store(counts + (count + 1) * count + j, marginal, j < count)
    ahead = _row_before(row, t > 0, count, WIDTH)
    pairs = tl.zeros([WIDTH, WIDTH], tl.float64)
    # beta[t - 1] = moves @ (weights[t] beta[t]) scale[t - 1];  P(y[t] = j) = alpha[t, j] beta[t, j]
    while t > 0:
        weights, alpha, scale = ahead
        ahead = _row_before(scratch + (t - 1) * stride, t > 1, count, WIDTH)
        tl.store(marginals + t * count + j, marginal, j < count)
        onward = (weights * scale * beta)[:, None]
        pairs += onward * alpha[None, :]
        beta = tl.sum(onward * moves_back, 0)
        marginal, t = alpha * beta, t - 1
    tl.store(marginals + j, marginal, j < count)
    tl.store(counts + j, marginal, j < count)
    tl.debug_barrier()
    tl.store(counts + count + transposed, pairs * moves_back, real)


@triton.jit
def _row_before(row: Block, present: Block, count: Block, WIDTH: tl.constexpr) -> Blocks:
    """The weights of `row`, with the alphas and the scale of the row before it."""
    j = tl.arange(0, WIDTH)
    real = j < tl.where(present, count, 0)
    weights, alphas = tl.load(row + j, real, 0.0), tl.load(row - 1 - count + j, real, 0.0)
    return weights, alphas, tl.load(row - 1, present, 0.0)


@triton.jit
def _share_out(alpha: Block, transitions: Block) -> Blocks:
    """exp(alpha[i] + transitions[i, j]) = shares[i, j] exp(reach[j])."""
    scores = alpha[:, None] + transitions
    reach = tl.max(scores, 0)
    return _exp_below(scores, reach[None, :]), reach


@triton.jit
def _logarithmic(chain: Blocks, marginals: Block, counts: Block, wanted: Block, WIDTH: tl.constexpr) -> Block:
    """Log Z, with the marginals and counts if `wanted`, at the cost of an exp for each pair of tags."""
    emissions, start, moves, end, scratch, length, count = chain
    j = tl.arange(0, WIDTH)
    places, _, real = _square(count, WIDTH)
    transitions, closing = _scores(moves + places, real), _scores(end + j, j < count)
    reach, alpha = _scores(start + j, j < count), tl.zeros([WIDTH], tl.float64)
    total, t = tl.zeros([], tl.float64), tl.zeros([], tl.int64)
    # alpha[t, j] = logsumexp over i of (alpha[t - 1, i] + transitions[i, j]) + emissions[t, j]
    while t < length:
        alpha = (
            reach + _scores(emissions + t * count + j, j < count) + tl.where(t == length - 1, closing, 0.0)
        )
        top = tl.max(alpha, 0)
        alpha = tl.where(j < count, tl.where(alpha == top, 0.0, alpha - top), NEVER)
        tl.store(scratch + t * count + j, alpha, j < count)
        shares, reach = _share_out(alpha, transitions)
        reach, total, t = reach + tl.log(tl.sum(shares, 0)), total + top, t + 1
    mass = tl.sum(tl.exp(alpha), 0)
    if wanted:
        tl.debug_barrier()
        marginal, pairs = tl.exp(alpha) / mass, tl.zeros([WIDTH, WIDTH], tl.float64)
        tl.store(counts + (count + 1) * count + j, marginal, j < count)
        # P(y[t - 1] = i) = sum over j of P(y[t] = j) P(y[t - 1] = i | y[t] = j)
        while t > 1:
            t -= 1
            tl.store(marginals + t * count + j, marginal, j < count)
            pair, _reach = _share_out(_scores(scratch + (t - 1) * count + j, j < count), transitions)
            pair *= (marginal / tl.sum(pair, 0))[None, :]
            marginal, pairs = tl.sum(pair, 1), pairs + pair
        tl.store(marginals + j, marginal, j < count)
        tl.store(counts + j, marginal, j < count)
        tl.store(counts + count + places, pairs, real)
    return total + tl.log(mass)


@triton.jit
def _path_score(
    chain: Blocks, tags: Block, marginals: Block, counts: Block, wanted: Block, TILE: tl.constexpr
) -> Block:
    """Also subtracts the path from the expectations. The atomics all add -1, so their order has no effect."""
    emissions, start, transitions, end, _, length, count = chain
    sums, begin = tl.zeros([TILE], tl.float64), tl.zeros([], tl.int64)
    while begin < length:
        t = begin + tl.arange(0, TILE)
        tag, source = tl.load(tags + t, t < length, -1), tl.load(tags + t - 1, (t > 0) & (t < length), -1)
        known, last = (tag >= 0) & (tag < count), t == length - 1
        opens, moves = known & (t == 0), known & (source >= 0) & (source < count)
        sums += tl.where(known | (t >= length), 0.0, float("nan"))
        sums += tl.load(emissions + t * count + tag, known, 0.0).to(tl.float64)
        sums += tl.load(transitions + source * count + tag, moves, 0.0).to(tl.float64)
        sums += tl.load(start + tag, opens, 0.0).to(tl.float64)
        sums += tl.load(end + tag, known & last, 0.0).to(tl.float64)
        if wanted:
            tl.atomic_add(marginals + t * count + tag, -1.0, known, "relaxed")
            tl.atomic_add(counts + (source + 1) * count + tag, -1.0, opens | moves, "relaxed")
            tl.atomic_add(counts + (count + 1) * count + tag, -1.0, known & last, "relaxed")
        begin += TILE
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["count", "wanted"])
def expectations(
    emissions: Block,
    offsets: Block,
    tags: Block,
    start: Block,
    transitions: Block,
    end: Block,
    count: Block,
    wanted: Block,
    scratch: Block,
    totals: Block,
    marginals: Block,
    counts: Block,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.load(offsets + sequence)
    length = tl.load(offsets + sequence + 1) - head
    emissions, scratch = emissions + head * count, scratch + head * (2 * count + 1)
    chain = emissions, start, transitions, end, scratch, length, count
    marginals, counts = marginals + head * count, counts + sequence * (count + 2) * count
    places, _, real = _square(count, WIDTH)
    scores = _scores(transitions + places, real)
    peaks = tl.max(scores, 0)
    moves = tl.where(real, _exp_below(scores, peaks[None, :]), 0.0)
    total = _weigh(chain, peaks, WIDTH, TILE)
    tl.debug_barrier()
    total += _forward(chain, moves, WIDTH)
    tl.debug_barrier()
    if total != total:
        total = _logarithmic(chain, marginals, counts, wanted != 0, WIDTH)
    elif wanted != 0:
        _backward(chain, moves, marginals, counts, WIDTH)
    if tags is not None:
        tl.debug_barrier()
        total = _path_score(chain, tags + head, marginals, counts, wanted != 0, TILE // 4) - total
    tl.store(totals + sequence, total)


@triton.jit(do_not_specialize=["count"])
def decode(
    emissions: Block,
    offsets: Block,
    start: Block,
    transitions: Block,
    end: Block,
    count: Block,
    sources: Block,
    tags: Block,
    WIDTH: tl.constexpr,
) -> None:
    """Ties go to the lowest tag, as in pytorch-crf."""
    head, stop = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    j = tl.arange(0, WIDTH)
    places, _, real = _square(count, WIDTH)
    moves = _scores(transitions + places, real)
    best = _scores(start + j, j < count) + _scores(emissions + head * count + j, j < count)
    t = head + 1
    ahead = tl.load(emissions + t * count + j, j < tl.where(t < stop, count, 0), NEVER)
    # best[t, j] = max over i of (best[t - 1, i] + transitions[i, j]) + emissions[t, j]
    while t < stop:
        emitted = ahead
        ahead = tl.load(emissions + (t + 1) * count + j, j < tl.where(t + 1 < stop, count, 0), NEVER)
        reach, source = tl.max(best[:, None] + moves, 0, return_indices=True)
        # A NaN could otherwise choose one of the padding's tags.
        tl.store(sources + t * count + j, tl.minimum(source, count - 1), j < count)
        best, t = reach + emitted.to(tl.float64), t + 1
    chosen = tl.minimum(tl.argmax(best + _scores(end + j, j < count), 0), count - 1)
    tl.debug_barrier()
    while t > head:
        t -= 1
        tl.store(tags + t, chosen)
        chosen = tl.load(sources + t * count + chosen, t > head, 0).to(tl.int32)
