"""The kernel SVM of format 1, over the calls, pairs of calls and length of each frame.

Format 1 did not store these constants, so they can never change.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from tracecrf.features.ngrams import NgramIndex, Windows, count_windows
from tracecrf.jit import kernel
from tracecrf.traces import offsets_of

FRAME = 2048
MAX_SUPPORT_VECTORS = 2048
MAX_FEATURES = 8192
PROFILE_STATE = [("frame", np.int32, FRAME), ("framed", np.int64), ("best_frame", np.float64)]

# How sharply similarity falls with a difference in each part of a frame's description.
_DAMPED_CALLS, _DAMPED_PAIRS, _PLAIN_CALLS, _LENGTH = 1.5, 1.5, 1.0, 0.3
_FRAMES_AT_ONCE = 512


@dataclass(frozen=True)
class Frames:
    features: csr_array
    log_lengths: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.log_lengths)

    def __getitem__(self, chosen: Any) -> "Frames":
        return Frames(self.features[chosen], self.log_lengths[chosen])


class SupportVectors:
    def __init__(self, frames: Frames) -> None:
        self.columns = np.unique(frames.features.indices)
        self.embedding = torch.from_numpy(frames.features[:, self.columns].T.toarray(order="C"))
        self.log_lengths = torch.from_numpy(frames.log_lengths)

    def similarity(self, frames: Frames) -> Tensor:
        """A Gaussian kernel on the features and the log of the length, frames by support vectors."""
        known = frames.features[:, self.columns]
        ids, starts = torch.from_numpy(known.indices), torch.from_numpy(known.indptr[:-1])
        pooled = embedding_bag(
            ids, self.embedding, starts, mode="sum", per_sample_weights=torch.from_numpy(known.data)
        )
        apart = torch.from_numpy(frames.log_lengths)[:, None] - self.log_lengths
        return (
            pooled.addcmul_(apart, apart, value=-_LENGTH)
            .sub_(_DAMPED_CALLS + _DAMPED_PAIRS + _PLAIN_CALLS)
            .exp_()
        )

    def vote(self, frames: Frames, votes: Tensor) -> NDArray[np.float64]:
        totals = np.empty(len(frames))
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            part = slice(first, first + _FRAMES_AT_ONCE)
            totals[part] = self.similarity(frames[part]).double() @ votes
        return totals


class Profile(nn.Module):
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

    @cached_property
    def _support_vectors(self) -> SupportVectors:
        shape = (len(self), 2 * self._calls + self._pairs)
        matrix = csr_array((self.features.numpy(), self.columns.numpy(), self.starts.numpy()), shape)
        matrix.check_format()
        if len(self) > MAX_SUPPORT_VECTORS or len(np.unique(matrix.indices)) > MAX_FEATURES:
            raise ValueError("the profile is too large")
        return SupportVectors(Frames(matrix, self.log_lengths.numpy().reshape(len(self))))

    @cached_property
    def _pair_of_row(self) -> NDArray[np.int32]:
        return np.tile(self.index.longest_suffix(self.index.orders <= 2), 2)

    @cached_property
    def _pairs_to_calls(self) -> csr_array:
        calls = self.index.longest_suffix(self.index.orders <= 1)[: self._pairs]
        steps = np.arange(self._pairs + 1, dtype=np.int32)
        return csr_array((np.ones(self._pairs, np.float32), calls, steps), (self._pairs, self._calls))

    def describe(self, pairs: NDArray[np.int32], offsets: NDArray[np.int64]) -> Frames:
        counts, columns, starts = count_windows(pairs, offsets, self._pairs)
        by_pair = csr_array(
            (counts.astype(np.float32), columns, starts.astype(np.int32)), (len(offsets) - 1, self._pairs)
        )
        by_call = by_pair @ self._pairs_to_calls
        blocks = [
            _scaled(by_call, 1 + np.log(by_call.data), _DAMPED_CALLS),
            _scaled(by_pair, 1 + np.log(by_pair.data), _DAMPED_PAIRS),
            _scaled(by_call, by_call.data, _PLAIN_CALLS),
        ]
        return Frames(hstack(blocks, "csr"), np.log(np.maximum(np.diff(offsets), 1), dtype=np.float32))

    def whole_frames(
        self, states: NDArray, windows: Windows
    ) -> tuple[Frames, NDArray[np.int64], NDArray[np.int64]]:
        """Moves the states on. Returns the frames that filled up, with the last call and trace of each."""
        filled = (states["framed"] % FRAME + np.diff(windows.offsets)) // FRAME
        pairs, ends = np.empty((filled.sum(), FRAME), np.int32), np.empty(filled.sum(), np.int64)
        _fill_frames(
            states["frame"], states["framed"], self._pair_of_row, windows.rows, windows.offsets, pairs, ends
        )
        frames = self.describe(pairs.reshape(-1), FRAME * np.arange(len(ends) + 1))
        return frames, ends, np.repeat(np.arange(len(states)), filled)

    def last_frames(self, states: NDArray) -> Frames:
        offsets = offsets_of(np.minimum(states["framed"], FRAME))
        return self.describe(_pack(states["frame"], offsets), offsets)

    def judge(self, frames: Frames) -> NDArray[np.float64]:
        return self._support_vectors.vote(frames, self.votes) + float(self.bias)

    def advance(self, states: NDArray, windows: Windows, levels: NDArray[np.float64]) -> None:
        """Raises `levels` at the end of each whole frame to that frame's score."""
        states["best_frame"][states["framed"] == 0] = -np.inf
        frames, ends, traces = self.whole_frames(states, windows)
        scores = self.judge(frames)
        levels[ends] = np.maximum(levels[ends], scores)
        np.maximum.at(states["best_frame"], traces, scores)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        best = np.maximum(states["best_frame"], self.judge(self.last_frames(states)))
        return np.where(states["framed"] > 0, best, -np.inf)


def _take_saved_shapes(module: nn.Module, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, buffer in module.named_buffers():
        if buffer.dim() and prefix + name in saved:
            buffer.data = buffer.new_empty(saved[prefix + name].numel())


def _scaled(counts: csr_array, values: NDArray[np.float32], squared_norm: float) -> csr_array:
    owners = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    scales = np.sqrt(squared_norm / np.bincount(owners, np.square(values))[owners]).astype(np.float32)
    return csr_array((values * scales, counts.indices, counts.indptr), counts.shape)


@kernel
def _fill_frames(
    rings: NDArray,
    counts: NDArray,
    pair_of_row: NDArray,
    rows: NDArray,
    offsets: NDArray,
    whole: NDArray,
    ends: NDArray,
) -> None:
    filled = 0
    for trace in range(len(counts)):
        place = counts[trace] % FRAME
        for position in range(offsets[trace], offsets[trace + 1]):
            rings[trace, place] = pair_of_row[rows[position]]
            place += 1
            if place == FRAME:
                for entry in range(FRAME):
                    whole[filled, entry] = rings[trace, entry]
                ends[filled] = position
                filled, place = filled + 1, 0
        counts[trace] += offsets[trace + 1] - offsets[trace]


@kernel
def _pack(rings: NDArray, offsets: NDArray) -> NDArray:
    packed = np.empty(offsets[-1], np.int32)
    for trace in range(len(rings)):
        for entry in range(offsets[trace + 1] - offsets[trace]):
            packed[offsets[trace] + entry] = rings[trace, entry]
    return packed
