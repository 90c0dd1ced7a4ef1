"""Flags what is stranger than any normal training trace, whatever the attack examples have taught."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.features.frames import Frames
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.stretches import STRETCH, best_stretches, peak_stretches
from tracecrf.schemas import Amount, Positive, Switch


class Guard(nn.Module):
    """Two counts that fade: of calls that no normal trace makes, and of windows that none has.

    Each has a limit that normal traces keep well below when their own group is left out. So where no normal
    group has a call of its own, one unknown call is an intrusion. Below its limit, a count plays no part.
    """

    state_type = np.dtype((STRETCH, (2,)))
    limits: Tensor

    def __init__(
        self,
        statistics: NgramStatistics,
        enabled: Switch,
        fade: Positive,
        headroom: Positive,
        one_offs: Amount,
    ) -> None:
        super().__init__()
        self.statistics, self.enabled = statistics, enabled
        self.fade, self.headroom, self.one_offs = fade, headroom, int(one_offs)
        self.register_buffer("limits", torch.ones(2, dtype=torch.float64))

    def gains(self, rows: NDArray[np.int32]) -> NDArray[np.float64]:
        """Counts by windows."""
        return self._gains(self.statistics.familiar_orders(rows), self.enabled)

    def calibrate(self, train: NgramStatistics, normal: Frames, groups: NDArray, one_recording: bool) -> None:
        """In one recording, what happens once, such as a server's start, must not set the limit."""
        _, groups = np.unique(groups, return_inverse=True)
        peaks = np.zeros((2, groups.max(initial=0) + 1))
        familiar = train.familiar_orders(train.index.rows_of(normal.windows), own_group=True)
        for own, gains in zip(peaks, self._gains(familiar, True), strict=True):
            np.maximum.at(own, groups, peak_stretches(gains, normal.ids, normal.offsets))
        ignored = min(self.one_offs, peaks.shape[1] // 10) * one_recording
        highest = np.sort(peaks)[:, -1 - ignored]
        # One stray call spoils n windows.
        self.limits.copy_(torch.from_numpy(self.headroom * highest + [0.5, train.index.n]))

    def _gains(self, familiar: NDArray[np.int64], enabled: bool) -> NDArray[np.float64]:
        """A window counts sqrt(k / n) if k of its n suffixes are unfamiliar."""
        orders = np.arange(self.statistics.index.n + 1)
        gains = np.array([orders == 0, np.sqrt(1 - orders / orders[-1])])
        return np.where((gains > 0) & enabled, gains, -self.fade).take(familiar, axis=1)

    def advance(self, states: NDArray, rows: NDArray, frames: Frames, levels: NDArray[np.float64]) -> None:
        """Raises `levels` where a count is past its limit."""
        for count, (gains, limit) in enumerate(zip(self.gains(rows), self.costs(0.0), strict=True)):
            own = states[:, count]
            if gains.max() > 0 or own["open"].max() > 0:
                counts = best_stretches(own, gains, frames.ids, frames.offsets)
                past = np.flatnonzero(counts > limit)
                levels[past] = np.maximum(levels[past], 1 - limit / counts[past])

    def score(self, peaks: NDArray[np.float64]) -> NDArray[np.float64]:
        """The share of a count that is past its limit. It stays below 1, so known attacks rank higher."""
        limits = self.costs(0.0)
        return np.where(peaks > limits, 1 - limits / np.maximum(peaks, limits), -np.inf).max(axis=1)

    def costs(self, threshold: float) -> NDArray[np.float64]:
        """The counts at which the score passes a threshold."""
        return self.limits.numpy(force=True) / np.clip(1 - threshold, 1e-12, 1)
