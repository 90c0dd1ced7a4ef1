"""Sets the thresholds of the chain and the profile, from bags that they were not fitted on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

_SHIFTS = 8 * np.sinh(np.arange(-8, 129) / 32)
_PRICES = 2 * np.log1p(np.abs(_SHIFTS) / 8)
"""In errors. A raised threshold also misses new kinds of attack, so it must earn its move."""
_NORMAL_BERTH = 3.0
"""Normal traces are far commoner in use than in training, so their scores get this much more room."""


@dataclass(frozen=True)
class HeldOut:
    intrusive: NDArray[np.bool_]
    weights: NDArray[np.float64]

    def errors(self, alarms: NDArray) -> float:
        """1 - F1, on the scale of a count of errors. A plain count would favour never raising an alarm."""
        intrusions, raised = self.weights @ self.intrusive, self.weights @ alarms
        caught = self.weights @ (alarms * self.intrusive)
        return float(2 * intrusions * (1 - 2 * caught / (intrusions + raised)))

    def threshold(self, scores: NDArray[np.float64], others: NDArray[np.float64] | float = -np.inf) -> float:
        """The threshold on `scores` with the fewest errors, near misses counting in part.

        `others` raise an alarm above 0, whatever the threshold.
        """
        slopes = np.where(self.intrusive, 1.0, 1 / _NORMAL_BERTH)
        errors = [self.errors(expit(slopes * np.maximum(scores - shift, others))) for shift in _SHIFTS]
        return float(_SHIFTS[np.argmin(errors + _PRICES)])
