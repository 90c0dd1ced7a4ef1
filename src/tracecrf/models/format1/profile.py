"""The kernel SVM of format 1, over the calls, pairs of calls and length of each frame.

Format 1 did not store these constants, so they can never change.
"""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack
from torch import Tensor, nn

from tracecrf.features.ngram_kernels import count_windows
from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.models.sparse import damped, normalised
from tracecrf.traces import offsets_of

FRAME = 2048
MAX_SUPPORT_VECTORS = 2048
MAX_FEATURES = 8192
PROFILE_STATE = [("latest", np.int32, FRAME), ("framed", np.int64), ("best_frame", np.float64)]
"""A process's last `FRAME` pairs of calls, how many it has had, and the score of its worst whole frame."""

# How sharply similarity falls with a difference in the damped calls, the damped pairs and the plain calls.
_GAMMAS = (1.5, 1.5, 1.0)
_LENGTH_GAMMA = 0.3
_FRAMES_AT_ONCE = 512


class TraceKernel(nn.Module):
    """Scores each whole frame, and the last `FRAME` calls of a process. It may be empty, and unused."""

    features: Tensor
    columns: Tensor
    starts: Tensor
    log_lengths: Tensor
    votes: Tensor
    """The dual coefficients."""
    bias: Tensor

    def __init__(self, index: NgramIndex) -> None:
        super().__init__()
        self.index = index
        self._pairs = index.level(min(index.n, 2)).stop
        self._calls = index.level(1).stop
        types = {"features": torch.float32, "columns": torch.int32, "starts": torch.int32}
        for name, dtype in (types | {"log_lengths": torch.float32, "votes": torch.float64}).items():
            self.register_buffer(name, torch.zeros(0, dtype=dtype))
        self.register_buffer("bias", torch.zeros((), dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_take_saved_shapes)

    def __len__(self) -> int:
        return len(self.votes)

    def advance(self, states: NDArray, windows: Windows, levels: NDArray[np.float64]) -> None:
        """Raises `levels` at the end of each whole frame to that frame's score."""
        states["best_frame"][states["framed"] == 0] = -np.inf
        pairs = np.split(self._pair_of_row[windows.rows], windows.offsets[1:-1])
        for state, new, start in zip(states, pairs, windows.offsets, strict=False):
            joined, begun = np.append(state["latest"], new), state["framed"] % FRAME
            if len(stops := np.arange(FRAME - begun, len(new) + 1, FRAME)):
                scores = self._judge([joined[stop : stop + FRAME] for stop in stops])
                np.maximum.at(levels, start + stops - 1, scores)
                state["best_frame"] = max(state["best_frame"], scores.max())
            state["latest"], state["framed"] = joined[-FRAME:], state["framed"] + len(new)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        last = self._judge([state["latest"][max(FRAME - state["framed"], 0) :] for state in states])
        return np.where(states["framed"] > 0, np.maximum(states["best_frame"], last), -np.inf)

    def _judge(self, frames: list[NDArray[np.int32]]) -> NDArray[np.float64]:
        """The vote of the support vectors, by a Gaussian kernel on the features and the log of the length."""
        scores, (columns, vectors) = np.empty(len(frames)), self._support_vectors
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            part = frames[first : first + _FRAMES_AT_ONCE]
            lengths = np.array([len(frame) for frame in part])
            products = self._features(np.concatenate(part), offsets_of(lengths))[:, columns] @ vectors
            apart = np.log(lengths.clip(min=1))[:, None] - self.log_lengths.numpy().reshape(len(self))
            similarities = np.exp(products - _LENGTH_GAMMA * apart**2 - sum(_GAMMAS))
            scores[first : first + len(part)] = similarities @ self.votes.numpy()
        return scores + float(self.bias)

    def _features(self, pairs: NDArray[np.int32], offsets: NDArray[np.int64]) -> csr_array:
        by_pair = csr_array(
            count_windows(pairs, offsets, self._pairs), (len(offsets) - 1, self._pairs), float
        )
        by_call = by_pair @ self._pairs_to_calls
        blocks = zip((damped(by_call), damped(by_pair), by_call), _GAMMAS, strict=True)
        return hstack([normalised(block, 2) * np.sqrt(gamma) for block, gamma in blocks], "csr", np.float32)

    @cached_property
    def _support_vectors(self) -> tuple[NDArray, NDArray[np.float32]]:
        """The features that they use, and those features by vectors."""
        shape = (len(self), 2 * self._calls + self._pairs)
        matrix = csr_array((self.features.numpy(), self.columns.numpy(), self.starts.numpy()), shape)
        matrix.check_format()
        columns = np.unique(matrix.indices)
        if len(self) > MAX_SUPPORT_VECTORS or len(columns) > MAX_FEATURES:
            raise ValueError("the profile is too large")
        return columns, matrix[:, columns].T.toarray(order="C")

    @cached_property
    def _pair_of_row(self) -> NDArray[np.int32]:
        return np.tile(self.index.longest_suffix(self.index.orders <= 2), 2)

    @cached_property
    def _pairs_to_calls(self) -> csr_array:
        calls = self.index.longest_suffix(self.index.orders <= 1)[: self._pairs]
        return csr_array(
            (np.ones(self._pairs), calls, np.arange(self._pairs + 1)), (self._pairs, self._calls)
        )


def _take_saved_shapes(module: nn.Module, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, buffer in module.named_buffers():
        if buffer.dim() and prefix + name in saved:
            buffer.data = buffer.new_empty(saved[prefix + name].numel())
