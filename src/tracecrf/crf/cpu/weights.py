"""Positive numbers of any size, for the CPU kernels.

A weight is a pair (mantissa, scale) that stands for mantissa * exp(SPAN * scale). It has the range of a
logarithm, so no path is ever lost to underflow, yet sums need no exp or log: scales are whole numbers, and
nearly always equal. The weight of a forbidden step has a scale of -inf.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel

Weight = tuple[float, float]

SPAN = 128.0
_HUGE, _TINY = math.exp(SPAN), math.exp(-SPAN)
_FADES = np.exp(-SPAN * np.arange(6))

_LN2_HIGH = round(math.log(2) * 2**32) / 2**32
_LN2_LOW = -4.2009150726810846e-11
_TAYLOR_TERMS = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_EVEN_TERMS, _ODD_TERMS = _TAYLOR_TERMS[::2], _TAYLOR_TERMS[1::2]
# Adding this rounds to a whole number, and leaves that number's float64 exponent in the lowest bits.
_ROUNDER = 1.5 * 2**52 + 1023

inlined = kernel(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"contract"})
"""For the small functions that only kernels call."""


@inlined
def scale_of(score: float) -> float:
    return np.rint(score * (1 / SPAN))


@inlined
def exp(score: float) -> float:
    """For scores up to 700; 0 below -700. `math.exp` cannot be vectorised, and would outweigh the chain."""
    # exp(x) = 2^k exp(x - k ln 2), with k the whole number nearest to x / ln 2
    rounded = np.float64(score * (1 / math.log(2)) + _ROUNDER)
    doublings = rounded - _ROUNDER
    rest = score - doublings * _LN2_HIGH - doublings * _LN2_LOW
    square, even, odd = rest * rest, _EVEN_TERMS[0], _ODD_TERMS[0]
    for term in _EVEN_TERMS[1:]:
        even = even * square + term
    for term in _ODD_TERMS[1:]:
        odd = odd * square + term
    result = (even + odd * rest) * np.int64(rounded.view(np.int64) << 52).view(np.float64)
    return 0.0 if score < -700 else result


@kernel(fastmath={"contract"})
def exponentiate(scores: NDArray, mantissas: NDArray[np.float64]) -> None:
    """The mantissas of exp(scores)."""
    for index in range(len(scores)):
        score = np.float64(scores[index])
        mantissas[index] = exp(0.0 if abs(score) == np.inf else score - SPAN * scale_of(score))


@inlined
def weight_at(scores: NDArray, mantissas: NDArray[np.float64], row: int, tag: int) -> Weight:
    return mantissas[np.uint64(row), tag], scale_of(np.float64(scores[np.uint64(row), tag]))


@inlined
def times(left: Weight, right: Weight) -> Weight:
    return left[0] * right[0], left[1] + right[1]


@inlined
def _fade(gap: float) -> float:
    return _FADES[np.uint64(gap)] if gap < len(_FADES) else 0.0


@inlined
def plus(left: Weight, right: Weight) -> tuple[Weight, float]:
    """The sum, and the share of `right` in it."""
    (first, scale), (second, second_scale) = left, right
    if scale != second_scale:
        if scale > second_scale:
            second *= _fade(scale - second_scale)
        else:
            first *= _fade(second_scale - scale)
            scale = second_scale
    total = first + second
    share = second / total
    while total > _HUGE:
        total, scale = total * _TINY, scale + 1
    while total < _TINY:
        total, scale = total * _HUGE, scale - 1
    return (total, scale), share


@inlined
def logarithm(weight: Weight) -> float:
    return math.log(weight[0]) + SPAN * weight[1]
