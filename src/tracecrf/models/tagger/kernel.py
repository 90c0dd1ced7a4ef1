"""Poolings that compare a frame's mix of calls with those of training frames."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor, nn

from tracecrf.features.frames import Frames
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.landmarks import MOST_LANDMARKS, take_saved_lengths, unit_rows
from tracecrf.models.tagger.poolings import Pooling, Tagging, damped


def call_counts(frames: Frames, statistics: NgramStatistics) -> csr_array:
    """Frames by tokens."""
    return frames.counts_of(frames.windows[:, -1:], statistics.index.vocabulary.padding + 1)


class Kernel(Pooling):
    """Kernel logistic regression, with a Gaussian kernel on a frame's calls and the log of its length.

    The *landmarks* are training frames. While it trains, the kernel is whitened by the Cholesky factor of
    their Gram matrix (Nystroem's features), without which gradient descent would crawl.
    """

    landmarks: Tensor
    factor: Tensor | None

    def __init__(
        self,
        statistics: NgramStatistics,
        width: int,
        landmarks: int,
        damped_gamma: float,
        root_gamma: float,
        length_gamma: float,
        ridge: float,
        scale: float,
        bias: float,
    ) -> None:
        super().__init__()
        self.statistics, self.most_landmarks = statistics, min(landmarks, MOST_LANDMARKS)
        self.gammas, self.ridge, self.scale = (damped_gamma, root_gamma, length_gamma), ridge, scale
        tokens = statistics.index.vocabulary.padding + 1
        self.register_buffer("landmarks", torch.zeros(0, 2 * tokens + 1))
        self.register_buffer("factor", None, persistent=False)
        self.coefficients = nn.Parameter(torch.zeros(0))
        self.bias = nn.Parameter(torch.tensor(float(bias)))
        self.register_load_state_dict_pre_hook(take_saved_lengths)

    def start(self, frames: Frames, labels: NDArray[np.int8], groups: NDArray[np.int64]) -> None:
        # The rarer class comes first more often, and a copy adds nothing.
        order = np.argsort(torch.rand(len(frames)).numpy() * np.bincount(labels)[labels])
        profiles = self._profiles(frames.take(order[: 2 * self.most_landmarks]))
        _, firsts = np.unique(profiles, axis=0, return_index=True)
        self.landmarks = torch.from_numpy(profiles[np.sort(firsts)[: self.most_landmarks]]).float()
        gram = self._kernel(self.landmarks.double())
        gram.diagonal().add_(self.ridge)
        self.factor = torch.linalg.cholesky(gram).float()
        self.coefficients = nn.Parameter(torch.zeros(len(gram)))

    def finish(self) -> None:
        """Turns the coefficients into dual coefficients, one per landmark."""
        if self.factor is not None:
            whitened = self.coefficients.data[:, None]
            self.coefficients.data = torch.linalg.solve_triangular(self.factor.T, whitened, upper=True)[:, 0]
            self.factor = None

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[Any]:
        kernel = self._kernel(torch.from_numpy(self._profiles(frames)).to(self.landmarks))
        if self.factor is not None:
            kernel = torch.linalg.solve_triangular(self.factor, kernel.T, upper=False).T.contiguous()
        return [kernel]

    def forward(self, tagging: Tagging, kernel: Tensor) -> Tensor:
        with torch.autocast("cuda" if kernel.is_cuda else "cpu", enabled=False):  # The terms nearly cancel.
            return self.bias.addmv(kernel, self.coefficients, alpha=self.scale)

    def _profiles(self, frames: Frames) -> NDArray[np.float64]:
        counts, idf = call_counts(frames, self.statistics), self.statistics.inverse_frequencies
        weighted = damped(counts).toarray() * np.append(idf[self.statistics.index.level(1)], [idf[0], 1.0])
        blocks = [unit_rows(weighted), unit_rows(np.sqrt(counts.toarray())), np.log(frames.lengths)[:, None]]
        return np.hstack([np.sqrt(gamma) * block for gamma, block in zip(self.gammas, blocks, strict=True)])

    def _kernel(self, profiles: Tensor) -> Tensor:
        # exp(-|x - y|^2), in one matrix product
        landmarks = self.landmarks.to(profiles.dtype)
        exponents = torch.addmm(-landmarks.square().sum(1), profiles, landmarks.T, alpha=2)
        return exponents.sub_(profiles.square().sum(1, keepdim=True)).exp_()


class Neighbours(Pooling):
    """How far a frame's set of calls is from those of the nearest normal frames. It needs no attacks."""

    landmarks: Tensor
    groups: Tensor | None
    supervised = False

    def __init__(
        self,
        statistics: NgramStatistics,
        width: int,
        landmarks: int,
        neighbours: int,
        damping: float,
        floor: float,
    ) -> None:
        super().__init__()
        self.statistics, self.most_landmarks = statistics, min(landmarks, MOST_LANDMARKS)
        self.neighbours, self.damping, self.floor = int(neighbours), damping, floor
        self.register_buffer("landmarks", torch.zeros(0, statistics.index.vocabulary.padding + 1))
        self.register_buffer("groups", None, persistent=False)
        self.log_slope, self.bias = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.register_load_state_dict_pre_hook(take_saved_lengths)

    def start(self, frames: Frames, labels: NDArray[np.int8], groups: NDArray[np.int64]) -> None:
        normal = np.flatnonzero(labels == 0)
        chosen = normal[torch.randperm(len(normal)).numpy()[: self.most_landmarks]]
        self.landmarks = torch.from_numpy(self._profiles(frames.take(chosen))).float()
        self.groups = torch.from_numpy(groups[chosen])

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[Any]:
        cosines = torch.from_numpy(self._profiles(frames)).to(self.landmarks) @ self.landmarks.T
        if groups is not None and self.groups is not None:
            cosines.masked_fill_(torch.from_numpy(groups).to(self.groups)[:, None] == self.groups, 0)
        distances = 1 - cosines.topk(min(self.neighbours, len(self.landmarks))).values.mean(1)
        return [(distances.clamp(min=0) / self.floor).log1p()]

    def forward(self, tagging: Tagging, log_distances: Tensor) -> Tensor:
        return (self.log_slope.exp() * log_distances - 4).add(self.bias, alpha=4)

    def _profiles(self, frames: Frames) -> NDArray[np.float64]:
        counts = call_counts(frames, self.statistics)
        counts.data = 1 + self.damping * np.log(counts.data)
        return unit_rows(counts.toarray())
