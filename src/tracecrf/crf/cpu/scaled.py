"""Forward and backward over any number of tags, in numba.

`scaled` works on probabilities, rescaled at each position, so a step is one product with exp(transitions). It
gives up on a sequence where underflow might have lost a path, and `logarithmic` does that sequence again.

`parameters` is [tags + 2, tags]: the start scores, the rows of transitions, and the end scores. Each sequence
has `counts` of the same shape: how often its paths are expected to use each score. If `counts` is empty, only
log Z is computed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tracecrf.crf.cpu.weights import exp, inlined
from tracecrf.jit import kernel

Floats = NDArray[np.float64]
Chain = tuple[NDArray[np.int64], NDArray, Floats]
"""The offsets, the emissions and the parameters."""
Results = tuple[Floats, NDArray, Floats]
"""The totals, the marginals and the counts."""

# A term that underflows is below 1e-304, so a sum of at least this much has lost no digit.
SAFE_SUM = 1e-280
# Transitions are counted over this many positions at once, which then stay in the cache.
_TILE = 32


@inlined
def _add_product(sums: Floats, into: int, left: Floats, row: int, right: Floats, low: int, high: int) -> None:
    """sums[into] += left[row, low:high] @ right[low:high]. Unsigned indices let the loops be vectorised."""
    target, source, one = np.uint64(into), np.uint64(row), np.uint64(1)
    whole = high - (high - low) % 4
    for index in range(low, whole, 4):
        a = np.uint64(index)
        b, c, d = a + one, a + one + one, a + one + one + one
        by_a, by_b, by_c, by_d = left[source, a], left[source, b], left[source, c], left[source, d]
        for j in range(sums.shape[1]):
            sums[target, j] += (
                by_a * right[a, j] + by_b * right[b, j] + by_c * right[c, j] + by_d * right[d, j]
            )
    for index in range(whole, high):
        by_a = left[source, np.uint64(index)]
        for j in range(sums.shape[1]):
            sums[target, j] += by_a * right[np.uint64(index), j]


@kernel(fastmath={"contract"})
def _weigh(emissions: NDArray, parameters: Floats, peaks: Floats, weights: Floats) -> float:
    """Fills `weights` with exp of each position's scores, less their maximum. Returns the sum of those."""
    length, count = emissions.shape
    total = 0.0
    for t in range(length):
        for j in range(count):
            weights[t, j] = emissions[t, j] + (peaks[j] if t else parameters[0, j])
        if t == length - 1:
            for j in range(count):
                weights[t, j] += parameters[-1, j]
        top = -np.inf
        for j in range(count):
            top = weights[t, j] if weights[t, j] > top else top
        for j in range(count):
            weights[t, j] -= top
        for j in range(count, weights.shape[1]):
            weights[t, j] = -np.inf
        total += top
    flat = weights.reshape(weights.size)
    for index in range(length * weights.shape[1]):
        flat[index] = exp(flat[index])
    return total


@kernel(fastmath={"contract", "reassoc"})
def _forward(length: int, moves: Floats, weights: Floats, alphas: Floats) -> float:
    """The log of the paths' summed weights, or NaN. Rescales `weights`, so that the last alphas sum to 1."""
    count, total, product, scale = len(moves), 0.0, 1.0, 1.0
    # alpha[t] = (alpha[t - 1] @ moves) weights[t] / sum(alpha[t - 1])
    for t in range(length):
        for j in range(count):
            alphas[t, j] = 0.0 if t else 1.0
        if t:
            _add_product(alphas, t, alphas, t - 1, moves, 0, count)
        mass, safe = 0.0, True
        for j in range(count):
            safe &= alphas[t, j] >= SAFE_SUM
            weights[t, j] *= scale
            alphas[t, j] *= weights[t, j]
            mass += alphas[t, j]
        if not (safe and mass >= SAFE_SUM):
            return np.nan
        scale, product = 1 / mass, product * mass
        if not 1e-20 < product < 1e20:
            total, product = total + math.log(product), 1.0
    for j in range(count):
        weights[length - 1, j] *= scale
        alphas[length - 1, j] *= scale
    return total + math.log(product)


@kernel(fastmath={"contract"})
def _backward(square: Floats, weights: Floats, alphas: Floats, marginals: NDArray, counts: Floats) -> None:
    moves, moves_back, beta = square[0], square[1], square[3]
    length, count = marginals.shape
    # beta[t - 1] = moves @ (weights[t] beta[t]);  P(y[t] = j) = alpha[t, j] beta[t, j]
    for j in range(count):
        beta[0, j], counts[-1, j] = 1.0, alphas[length - 1, j]
    for countdown in range(length - 1, -1, -1):
        t = np.uint64(countdown)
        for j in range(count):
            marginals[t, j] = counts[0, j] = alphas[t, j] * beta[0, j]
            weights[t, j] *= beta[0, j]
            beta[0, j] = 0.0
        _add_product(beta, 0, weights, countdown, moves_back, 0, count)
    # P(y[t - 1] = i, y[t] = j) = alpha[t - 1, i] moves[i, j] weights[t, j] beta[t, j]
    before, after = alphas.T, weights[1:]
    for low in range(0, length - 1, _TILE):
        for i in range(count):
            _add_product(counts, 1 + i, before, i, after, low, min(low + _TILE, length - 1))
    for i in range(count):
        for j in range(count):
            counts[1 + i, j] *= moves[i, j]


@kernel(fastmath={"contract"})
def scaled(chain: Chain, square: Floats, by_position: Floats, results: Results) -> bool:
    """Returns whether it gave up on a sequence, whose total is then NaN.

    `square` and `by_position` are zeros to work in: [4, tags, width] and [2, longest sequence, width], for a
    width of at least the number of tags.
    """
    (offsets, emissions, parameters), (totals, marginals, counts) = chain, results
    count, gave_up = emissions.shape[1], False
    moves, moves_back, peaks = square[0], square[1], square[2, 0]
    weights, alphas = by_position[0], by_position[1]
    # Each tag's best incoming transition is moved to its emissions, so penalties alone cause no underflow.
    for j in range(count):
        peaks[j] = -np.inf
        for i in range(count):
            peaks[j] = max(peaks[j], parameters[1 + i, j])
        for i in range(count):
            score = parameters[1 + i, j]
            moves[i, j] = moves_back[j, i] = 1.0 if score == peaks[j] else exp(score - peaks[j])
    for sequence in range(len(offsets) - 1):
        head, stop = offsets[sequence], offsets[sequence + 1]
        total = _weigh(emissions[head:stop], parameters, peaks, weights)
        totals[sequence] = total = total + _forward(stop - head, moves, weights, alphas)
        if total != total:
            gave_up = True
        elif len(counts):
            _backward(square, weights, alphas, marginals[head:stop], counts[sequence])
    return gave_up


@kernel(fastmath={"contract"})
def _share_out(
    alphas: Floats, t: int, parameters: Floats, shares: Floats, reach: Floats, sums: Floats
) -> None:
    """exp(alphas[t, i] + transitions[i, j]) = shares[i, j] exp(reach[j]), and `sums` adds `shares` over i."""
    count = len(shares)
    for j in range(count):
        reach[j], sums[j] = -np.inf, 0.0
    for i in range(count):
        for j in range(count):
            shares[i, j] = score = alphas[t, i] + parameters[1 + i, j]
            reach[j] = score if score > reach[j] else reach[j]
    for i in range(count):
        for j in range(count):
            shares[i, j] = 1.0 if shares[i, j] == reach[j] else exp(shares[i, j] - reach[j])
            sums[j] += shares[i, j]


@kernel(fastmath={"contract"})
def logarithmic(chain: Chain, square: Floats, by_position: Floats, results: Results) -> None:
    """Does the sequences that `scaled` gave up on, at the cost of an exp for each pair of tags."""
    (offsets, emissions, parameters), (totals, marginals, counts) = chain, results
    count, masses, alphas = emissions.shape[1], by_position[0], by_position[1]
    shares, reach, sums = square[0], square[1, 0], square[2, 0]
    for sequence in range(len(offsets) - 1):
        if totals[sequence] == totals[sequence]:
            continue
        head, last, total = offsets[sequence], offsets[sequence + 1] - offsets[sequence] - 1, 0.0
        # alpha[t, j] = logsumexp over i of (alpha[t - 1, i] + transitions[i, j]) + emissions[t, j]
        for t in range(last + 1):
            if t:
                _share_out(alphas, t - 1, parameters, shares, reach, sums)
            top = -np.inf
            for j in range(count):
                score = (reach[j] + math.log(sums[j]) if t else parameters[0, j]) + emissions[head + t, j]
                alphas[t, j] = score = score + (parameters[-1, j] if t == last else 0.0)
                top = score if score > top else top
            for j in range(count):
                alphas[t, j] = 0.0 if alphas[t, j] == top else alphas[t, j] - top
            total += top
        mass = 0.0
        for j in range(count):
            mass += exp(alphas[last, j])
        totals[sequence] = total + math.log(mass)
        if not len(counts):
            continue
        for j in range(count):
            masses[last, j] = counts[sequence, -1, j] = exp(alphas[last, j]) / mass
        # P(y[t - 1] = i) = sum over j of P(y[t] = j) P(y[t - 1] = i | y[t] = j)
        for t in range(last, -1, -1):
            for j in range(count):
                marginals[head + t, j] = counts[sequence, 0, j] = masses[t, j]
            if t:
                _share_out(alphas, t - 1, parameters, shares, reach, sums)
                for j in range(count):
                    sums[j] = masses[t, j] / sums[j]
                for i in range(count):
                    mass = 0.0
                    for j in range(count):
                        counts[sequence, 1 + i, j] += shares[i, j] * sums[j]
                        mass += shares[i, j] * sums[j]
                    masses[t - 1, i] = mass


@kernel
def subtract_paths(chain: Chain, tags: NDArray[np.int64], results: Results) -> None:
    """Subtracts the score of each sequence's `tags` from its total, and their path from its expectations."""
    (offsets, emissions, parameters), (totals, marginals, counts) = chain, results
    for sequence in range(len(offsets) - 1):
        score, source = 0.0, 0
        for position in range(max(offsets[sequence], 0), offsets[sequence + 1]):
            tag = tags[position]
            if not 0 <= tag < emissions.shape[1]:
                raise IndexError("tags must be at least 0 and less than num_tags")
            score += parameters[source, tag] + emissions[position, tag]
            if len(counts):
                marginals[position, tag] -= 1
                counts[sequence, source, tag] -= 1
            source = 1 + tag
        totals[sequence] -= score + parameters[-1, source - 1]
        if len(counts):
            counts[sequence, -1, source - 1] -= 1
