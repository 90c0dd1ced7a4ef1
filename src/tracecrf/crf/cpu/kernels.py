"""Forward and backward over two tags, in numba.

A sequence is a run of symbols. A symbol from 0 up is a row of `emissions`, and symbol `~r` is rule `r` of a
grammar, which stands for a stretch of positions. With no symbols, position `t` reads row `t`.

`parameters` is [4, 2]: the start scores, the two rows of transitions, and the end scores.

Forward keeps only *shares*: the probability that the tag before a step is 1, given the tag after it. Backward
needs nothing else, and works on probabilities, which cannot overflow.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.crf.cpu.weights import Weight, inlined, logarithm, plus, times, weight_at
from tracecrf.jit import kernel

START, TRANSITIONS, END = 0, 1, 3

Floats = NDArray[np.float64]
Offsets = NDArray[np.int64]
Symbols = NDArray[np.int32] | None
Row = tuple[Weight, Weight]
Counts = tuple[float, float, float, float]


class Step(NamedTuple):
    """What a symbol does to the chain."""

    from_0: Row
    from_1: Row
    stray: float
    """The probability of a 1 inside the stretch, given a 0 before it and a 0 at its end."""
    zeros_score: float
    """The score of staying at 0 throughout."""


STEP_WIDTH = 10
Scores = tuple[NDArray, Floats, Floats, Floats, Floats]
"""The emissions and their mantissas, the parameters and theirs, and the product of each rule."""


@inlined
def _row_at(scores: NDArray, mantissas: Floats, row: int) -> Row:
    return weight_at(scores, mantissas, row, 0), weight_at(scores, mantissas, row, 1)


@inlined
def _both_times(left: Row, right: Row) -> Row:
    return times(left[0], right[0]), times(left[1], right[1])


@inlined
def _transition_step(parameters: Floats, mantissas: Floats) -> Step:
    from_0 = _row_at(parameters, mantissas, TRANSITIONS)
    from_1 = _row_at(parameters, mantissas, TRANSITIONS + 1)
    return Step(from_0, from_1, 0.0, parameters[TRANSITIONS, 0])


@inlined
def _step_of(symbol: int, emissions: NDArray, mantissas: Floats, transition: Step, products: Floats) -> Step:
    if symbol >= 0:
        emitted = _row_at(emissions, mantissas, symbol)
        from_0, from_1 = _both_times(transition.from_0, emitted), _both_times(transition.from_1, emitted)
        return Step(from_0, from_1, 0.0, transition.zeros_score + emissions[np.uint64(symbol), 0])
    rule = np.uint64(~symbol)
    from_0 = (products[rule, 0], products[rule, 1]), (products[rule, 2], products[rule, 3])
    from_1 = (products[rule, 4], products[rule, 5]), (products[rule, 6], products[rule, 7])
    return Step(from_0, from_1, products[rule, 8], products[rule, 9])


@inlined
def _advance(alpha: Row, step: Step) -> tuple[Row, float, float]:
    # alpha'[j] = alpha[0] step[0, j] + alpha[1] step[1, j];  share[j] = alpha[1] step[1, j] / alpha'[j]
    to_0, share_0 = plus(times(alpha[0], step.from_0[0]), times(alpha[1], step.from_1[0]))
    to_1, share_1 = plus(times(alpha[0], step.from_0[1]), times(alpha[1], step.from_1[1]))
    return (to_0, to_1), share_0, share_1


@inlined
def _either(first: float, second: float) -> float:
    return first * (1 - second) + second


@inlined
def _retreat(at_0: float, at_1: float, share_0: float, share_1: float) -> Counts:
    """Splits the mass at each tag by the tag before it: 0 to 0, 0 to 1, 1 to 0, 1 to 1."""
    return at_0 * (1 - share_0), at_1 * (1 - share_1), at_0 * share_0, at_1 * share_1


@inlined
def _added(left: Counts, right: Counts) -> Counts:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@inlined
def _credit(symbol: int, counts: Counts, moves: Counts, gradient: NDArray, rule_counts: Floats) -> Counts:
    """Adds `counts` to a rule, or to a row of emissions and the returned transition counts."""
    if symbol >= 0:
        gradient[np.uint64(symbol), 0] += counts[0] + counts[2]
        gradient[np.uint64(symbol), 1] += counts[1] + counts[3]
        return _added(moves, counts)
    for entry in range(4):
        rule_counts[np.uint64(~symbol), entry] += counts[entry]
    return moves


@inlined
def _add_moves(parameter_gradient: Floats, moves: Counts) -> None:
    for entry in range(4):
        parameter_gradient[TRANSITIONS + entry // 2, entry % 2] += moves[entry]


@kernel
def forward_rules(rules: NDArray[np.int32], scores: Scores, shares: Floats) -> None:
    emissions, mantissas, parameters, parameter_mantissas, products = scores
    transition = _transition_step(parameters, parameter_mantissas)
    # step[rule] = step[left] @ step[right]
    for rule in range(len(rules)):
        left = _step_of(rules[rule, 0], emissions, mantissas, transition, products)
        right = _step_of(rules[rule, 1], emissions, mantissas, transition, products)
        from_0, shares[rule, 0], shares[rule, 1] = _advance(left.from_0, right)
        from_1, shares[rule, 2], shares[rule, 3] = _advance(left.from_1, right)
        (products[rule, 0], products[rule, 1]), (products[rule, 2], products[rule, 3]) = from_0
        (products[rule, 4], products[rule, 5]), (products[rule, 6], products[rule, 7]) = from_1
        products[rule, 8] = _either(_either(left.stray, right.stray), shares[rule, 0])
        products[rule, 9] = left.zeros_score + right.zeros_score


@kernel
def forward(offsets: Offsets, symbols: Symbols, scores: Scores, shares: Floats, totals: Floats) -> None:
    """Log Z of each sequence. With no symbols, `shares` may be the emissions' mantissas."""
    emissions, mantissas, parameters, parameter_mantissas, products = scores
    transition = _transition_step(parameters, parameter_mantissas)
    start = _row_at(parameters, parameter_mantissas, START)
    end = _row_at(parameters, parameter_mantissas, END)
    for sequence in range(len(offsets) - 1):
        head = offsets[sequence]
        row = head if symbols is None else symbols[head]
        alpha = _both_times(start, _row_at(emissions, mantissas, row))
        stray, zeros_score = 0.0, parameters[START, 0] + emissions[row, 0]
        # alpha[t] = alpha[t - 1] @ step[t]
        for position in range(max(head, 0) + 1, offsets[sequence + 1]):
            symbol = position if symbols is None else symbols[position]
            step = _step_of(symbol, emissions, mantissas, transition, products)
            alpha, share_0, share_1 = _advance(alpha, step)
            shares[position, 0], shares[position, 1] = share_0, share_1
            stray = _either(stray, _either(step.stray, share_0))
            zeros_score += step.zeros_score
        total, last_is_1 = plus(times(alpha[0], end[0]), times(alpha[1], end[1]))
        shares[head, 0] = last_is_1  # The first position has no shares of its own.
        # Z = exp(zeros_score) / (1 - stray), which keeps every digit of a log Z near 0.
        stray = _either(stray, last_is_1)
        if stray < 0.5:
            totals[sequence] = zeros_score + parameters[END, 0] - math.log1p(-stray)
        else:
            totals[sequence] = logarithm(total)


@kernel
def backward(
    offsets: Offsets, symbols: Symbols, shares: Floats, upstream: Floats, gradients: tuple[NDArray, ...]
) -> None:
    """Adds to the gradients: of the emissions, of the rules, and of the parameters for each sequence."""
    gradient, rule_counts, parameter_gradients = gradients
    for sequence in range(len(offsets) - 1):
        if upstream[sequence] == 0:
            continue
        head = offsets[sequence]
        own = parameter_gradients[sequence]
        at_0, at_1 = upstream[sequence] * (1 - shares[head, 0]), upstream[sequence] * shares[head, 0]
        own[END, 0], own[END, 1] = at_0, at_1
        moves = (0.0, 0.0, 0.0, 0.0)
        # P(y[t - 1] = i) = sum over j of P(y[t] = j) P(y[t - 1] = i | y[t] = j)
        for position in range(offsets[sequence + 1] - 1, max(head, 0), -1):
            counts = _retreat(at_0, at_1, shares[np.uint64(position), 0], shares[np.uint64(position), 1])
            symbol = position if symbols is None else symbols[np.uint64(position)]
            moves = _credit(symbol, counts, moves, gradient, rule_counts)
            at_0, at_1 = counts[0] + counts[1], counts[2] + counts[3]
        row = head if symbols is None else symbols[head]
        gradient[row, 0] += at_0
        gradient[row, 1] += at_1
        own[START, 0], own[START, 1] = at_0, at_1
        _add_moves(own, moves)


@kernel
def backward_rules(rules: NDArray[np.int32], shares: Floats, gradients: tuple[Floats, ...]) -> None:
    gradient, rule_counts, parameter_gradient = gradients
    moves = (0.0, 0.0, 0.0, 0.0)
    # through[i][k, j] = counts[i, j] P(middle tag = k | i, j): left gets its sum over j, right its sum over i
    for rule in range(len(rules) - 1, -1, -1):
        from_0 = _retreat(rule_counts[rule, 0], rule_counts[rule, 1], shares[rule, 0], shares[rule, 1])
        from_1 = _retreat(rule_counts[rule, 2], rule_counts[rule, 3], shares[rule, 2], shares[rule, 3])
        left = (from_0[0] + from_0[1], from_0[2] + from_0[3], from_1[0] + from_1[1], from_1[2] + from_1[3])
        moves = _credit(rules[rule, 0], left, moves, gradient, rule_counts)
        moves = _credit(rules[rule, 1], _added(from_0, from_1), moves, gradient, rule_counts)
    _add_moves(parameter_gradient, moves)


@kernel
def subtract_path_counts(
    offsets: Offsets,
    path: NDArray[np.uint8],
    upstream: Floats,
    gradient: NDArray,
    parameter_gradients: Floats,
) -> None:
    for sequence in range(len(offsets) - 1):
        weight, own = upstream[sequence], parameter_gradients[sequence]
        head, tail = max(offsets[sequence], 0), offsets[sequence + 1] - 1
        ones = pairs = previous = 0
        for position in range(head, tail + 1):
            tag = 1 if path[position] else 0
            gradient[position, tag] -= weight
            ones, pairs, previous = ones + tag, pairs + (previous & tag), tag
        first_tag = 1 if path[head] else 0
        rises, falls = ones - first_tag - pairs, ones - previous - pairs
        stays = tail - head - rises - falls - pairs
        _add_moves(own, (-weight * stays, -weight * rises, -weight * falls, -weight * pairs))
        own[START, first_tag] -= weight
        own[END, previous] -= weight
