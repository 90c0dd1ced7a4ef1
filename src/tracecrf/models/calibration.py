"""Sets the thresholds of the chain and the profile, from bags that they were not fitted on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

_CANDIDATES = 8 * np.sinh(np.arange(-48, 129) / 32)
_ERRORS_PER_NAT = 0.01
"""The price of moving a threshold, which keeps it near the model's own where the data have no say."""
_NORMAL_BERTH = 3.0
"""Normal traces are far commoner in use than in training, so their scores get this much more room."""


@dataclass(frozen=True)
class HeldOut:
    intrusive: NDArray[np.bool_]
    weights: NDArray[np.float64]

    def errors(self, scores: NDArray[np.float64]) -> float:
        return float(self.weights @ ((scores > 0) != self.intrusive))

    def threshold(self, scores: NDArray[np.float64], others: NDArray[np.float64] | float = -np.inf) -> float:
        """The threshold on `scores` with the fewest errors, near misses counting in part.

        `others` raise an alarm above 0, whatever the threshold.
        """
        slopes = np.where(self.intrusive, -1.0, 1 / _NORMAL_BERTH)
        risks = [self.weights @ expit(slopes * np.maximum(scores - shift, others)) for shift in _CANDIDATES]
        return float(_CANDIDATES[np.argmin(risks + _ERRORS_PER_NAT * np.abs(_CANDIDATES))])
