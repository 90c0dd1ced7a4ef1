"""Sets the tagger's threshold, from the scores of labelled bags."""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

_SHIFTS = 8 * np.sinh(np.arange(-8, 129) / 32)


@dataclass(frozen=True)
class Scores:
    values: NDArray[np.float64]
    intrusive: NDArray[np.bool_]
    weights: NDArray[np.float64]

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*map(np.append, astuple(self), astuple(other)))

    def errors(self, alarms: NDArray) -> float:
        """1 - F1, on the scale of a count of errors. A plain count would favour never raising an alarm."""
        intrusions, raised = self.weights @ self.intrusive, self.weights @ alarms
        caught = self.weights @ (alarms * self.intrusive)
        return float(2 * intrusions * (1 - 2 * caught / (intrusions + raised)))

    def threshold(self, normal_margin: float, price: float) -> float:
        """The threshold with the fewest errors, near misses counting in part.

        Normal traces are far commoner in use than in training, so they get `normal_margin` times the room.
        A raised threshold also misses new kinds of attack, so a move has a `price`, in errors.
        """
        slopes = np.where(self.intrusive, 1.0, 1 / normal_margin)
        errors = [self.errors(expit(slopes * (self.values - shift))) for shift in _SHIFTS]
        return float(_SHIFTS[np.argmin(errors + price * np.log1p(np.abs(_SHIFTS) / 8))])
