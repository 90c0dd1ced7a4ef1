"""Support vector machines on examples of about unit length, by coordinate descent in the dual.

Both minimise |w|^2 / 2 + sum(cost * max(0, 1 - y w.x)^2), as in Hsieh et al., 2008.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracecrf.jit import kernel

_MOST_PASSES = 100
_TOLERANCE = 0.05
"""Of the largest projected gradient, in margins."""


def linear_svm(examples: csr_array, labels: NDArray, costs: NDArray[np.float64]) -> NDArray[np.float64]:
    """For rows of unit length whose first column is 0. Its weight is the bias."""
    arrays = examples.data.astype(np.float32), examples.indices.astype(np.uint32), examples.indptr
    return _descend(*arrays, 2.0 * labels - 1, 0.5 / costs, examples.shape[1])


def kernel_svm(gram: NDArray[np.float32], labels: NDArray, costs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each example's coefficient."""
    return _descend_by_gram(gram, 2.0 * labels - 1, 0.5 / costs)


@kernel(fastmath=True)
def _descend(
    values: NDArray, columns: NDArray, starts: NDArray, signs: NDArray, ridges: NDArray, width: int
) -> NDArray:
    np.random.seed(0)
    weights, duals, margins = np.zeros(width), np.zeros(len(signs)), np.zeros(len(signs))
    for done in range(_MOST_PASSES):
        largest, is_whole = 0.0, done % 4 == 0
        for example in np.random.permutation(len(signs)):
            if not is_whole and duals[example] == 0 and margins[example] > 1.1:
                continue
            start, stop, score = np.uint64(starts[example]), np.uint64(starts[example + 1]), weights[0]
            for entry in range(start, stop):
                score += weights[columns[entry]] * values[entry]
            margins[example] = signs[example] * score
            step = _step(duals[example], margins[example], 2.0, ridges[example])
            if step != 0:
                duals[example] += step
                largest = max(largest, abs(step) * (2 + ridges[example]))
                weights[0] += step * signs[example]
                for entry in range(start, stop):
                    weights[columns[entry]] += step * signs[example] * values[entry]
        if is_whole and largest < _TOLERANCE:
            break
    return weights


@kernel(fastmath=True)
def _descend_by_gram(gram: NDArray, signs: NDArray, ridges: NDArray) -> NDArray:
    np.random.seed(0)
    scores, duals = np.zeros(len(signs), gram.dtype), np.zeros(len(signs))
    for _ in range(_MOST_PASSES):
        largest = 0.0
        for example in np.random.permutation(len(signs)):
            square = gram[example, example]
            step = _step(duals[example], signs[example] * scores[example], square, ridges[example])
            if step != 0:
                duals[example] += step
                largest = max(largest, abs(step) * (square + ridges[example]))
                change = np.float32(step * signs[example])
                for other in range(len(signs)):
                    scores[other] += change * gram[example, other]
        if largest < _TOLERANCE:
            break
    return duals * signs


@kernel(forceinline=True)
def _step(dual: float, margin: float, square: float, ridge: float) -> float:
    return max(-dual, (1 - margin - ridge * dual) / (square + ridge))
