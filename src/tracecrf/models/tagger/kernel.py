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
from tracecrf.models.sparse import damped, with_values
from tracecrf.models.tagger.poolings import Pooling, Tagging
from tracecrf.schemas import Amount, Count, Positive


def call_counts(frames: Frames, statistics: NgramStatistics) -> csr_array:
    """Frames by tokens."""
    return frames.counts_of(frames.windows[:, -1:], statistics.index.vocabulary.padding + 1)


def call_profiles(counts: csr_array, idf: NDArray, damped_gamma: float, root_gamma: float) -> NDArray:
    """Sublinear tf-idf of single calls beside the roots of their shares, scaled for `gaussian_kernel`."""
    weighted, roots = unit_rows(damped(counts).toarray() * idf), unit_rows(np.sqrt(counts.toarray()))
    return np.hstack([np.sqrt(damped_gamma) * weighted, np.sqrt(root_gamma) * roots])


def gaussian_kernel(profiles: Tensor, landmarks: Tensor) -> Tensor:
    """exp(-|x - y|^2), in one matrix product: two more columns take off the squares."""
    left = torch.column_stack([2 * profiles, profiles.square().sum(1), profiles.new_ones(len(profiles))])
    right = torch.column_stack([landmarks, -landmarks.new_ones(len(landmarks)), -landmarks.square().sum(1)])
    return (left @ right.T).exp_()


def full_precision(like: Tensor) -> torch.autocast:
    """Undoes mixed precision, for sums whose terms nearly cancel."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


class Kernel(Pooling):
    """Kernel logistic regression, with a Gaussian kernel on a frame's calls and the log of its length.

    The *landmarks* are training frames. While it trains, the kernel is whitened by the Cholesky factor of
    their Gram matrix (Nystroem's features), without which gradient descent would crawl.
    """

    reads_encoder = False
    landmarks: Tensor
    factor: Tensor | None

    def __init__(
        self,
        statistics: NgramStatistics,
        width: int,
        landmarks: Count,
        damped_gamma: Amount,
        root_gamma: Amount,
        length_gamma: Amount,
        ridge: Positive,
        scale: Positive,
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
        self.coefficients = nn.Parameter(torch.zeros(len(self.landmarks)))
        self.resume()

    def resume(self) -> None:
        gram = gaussian_kernel(self.landmarks.double(), self.landmarks.double())
        gram.diagonal().add_(self.ridge)
        self.factor = torch.linalg.cholesky(gram).float()

    def finish(self) -> None:
        """Turns the coefficients into dual coefficients, one per landmark."""
        if self.factor is not None:
            whitened = self.coefficients.data[:, None]
            self.coefficients.data = torch.linalg.solve_triangular(self.factor.T, whitened, upper=True)[:, 0]
            self.factor = None

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[Any]:
        kernel = gaussian_kernel(torch.from_numpy(self._profiles(frames)).to(self.landmarks), self.landmarks)
        if self.factor is not None:
            kernel = torch.linalg.solve_triangular(self.factor, kernel.T, upper=False).T.contiguous()
        return [kernel]

    def forward(self, tagging: Tagging, kernel: Tensor) -> Tensor:
        with full_precision(kernel):
            return self.bias.addmv(kernel, self.coefficients, alpha=self.scale)

    def _profiles(self, frames: Frames) -> NDArray[np.float64]:
        counts, idf = call_counts(frames, self.statistics), self.statistics.inverse_frequencies
        idf = np.append(idf[self.statistics.index.level(1)], [idf[0], 1.0])
        lengths = np.sqrt(self.gammas[2]) * np.log(frames.lengths)[:, None]
        return np.hstack([call_profiles(counts, idf, *self.gammas[:2]), lengths])


class Neighbours(Pooling):
    """How far a frame's set of calls is from those of the nearest normal frames. It needs no attacks."""

    landmarks: Tensor
    groups: Tensor | None
    supervised = False
    reads_encoder = False

    def __init__(
        self,
        statistics: NgramStatistics,
        width: int,
        landmarks: Count,
        neighbours: Count,
        damping: Amount,
        floor: Positive,
    ) -> None:
        super().__init__()
        self.statistics, self.most_landmarks = statistics, min(landmarks, MOST_LANDMARKS)
        self.neighbours, self.damping, self.floor = neighbours, damping, floor
        self.register_buffer("landmarks", torch.zeros(0, statistics.index.vocabulary.padding + 1))
        self.register_buffer("groups", None, persistent=False)
        self.log_slope, self.bias = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.register_load_state_dict_pre_hook(take_saved_lengths)

    def start(self, frames: Frames, labels: NDArray[np.int8], groups: NDArray[np.int64]) -> None:
        self.remember(call_counts(frames, self.statistics)[labels == 0], groups[labels == 0])

    def remember(self, counts: csr_array, groups: NDArray[np.int64]) -> None:
        chosen = torch.randperm(len(groups)).numpy()[: self.most_landmarks]
        self.landmarks = self._profiles(counts[chosen])
        self.groups = torch.from_numpy(groups[chosen]).to(self.landmarks.device)

    def features(self, frames: Frames, rows: NDArray[np.int32], groups: NDArray | None) -> list[Any]:
        return [self.log_distances(call_counts(frames, self.statistics), groups)]

    def forward(self, tagging: Tagging, log_distances: Tensor) -> Tensor:
        return (self.log_slope.exp() * log_distances - 4).add(self.bias, alpha=4)

    def log_distances(self, counts: csr_array, groups: NDArray | None) -> Tensor:
        cosines = self._profiles(counts) @ self.landmarks.T
        if groups is not None and self.groups is not None:
            cosines.masked_fill_(torch.from_numpy(groups).to(self.groups)[:, None] == self.groups, 0)
        distances = 1 - cosines.topk(min(self.neighbours, len(self.landmarks))).values.mean(1)
        return (distances.clamp(min=0) / self.floor).log1p()

    def _profiles(self, counts: csr_array) -> Tensor:
        values = with_values(counts, 1 + self.damping * np.log(counts.data))
        return torch.from_numpy(unit_rows(values.toarray())).to(self.landmarks)
