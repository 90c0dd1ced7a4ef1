"""Stretches of calls in which each distinct window is held once, so that it is encoded once."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracecrf.features.ngram_kernels import count_windows, renumber
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.features.windows import distinct_windows
from tracecrf.jit import kernel
from tracecrf.traces import offsets_of, sorted_unique


@dataclass(frozen=True, eq=False)
class Frames:
    """The window that ends at position `t` is `windows[ids[t]]`, and `offsets` divide the positions."""

    windows: NDArray[np.int32]
    """Distinct windows by `ngram` tokens. A short one, at a start or after a gap, is padded in front."""
    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    details: NDArray[np.int32] | None = None
    """The windows in the tokens of an `ObjectVocabulary`. It is then these that are distinct."""

    @classmethod
    def of(
        cls,
        tokens: NDArray[np.uint16],
        offsets: NDArray[np.int64],
        vocabulary: Vocabulary,
        objects: ObjectVocabulary | None = None,
    ) -> "Frames":
        if objects is None:
            return cls(*distinct_windows(tokens, offsets, vocabulary), offsets)
        details, ids = distinct_windows(tokens, offsets, vocabulary, len(objects.calls) - 1)
        return cls(objects.calls[details], ids, offsets, details)

    @property
    def tokens(self) -> NDArray[np.int32]:
        """The windows, as the network embeds them."""
        return self.windows if self.details is None else self.details

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def cut(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> "Frames":
        """A frame for each range of positions, with just the windows that they use."""
        ids = gather(self.ids, starts, stops)
        return self._with(renumber(ids, len(self.windows)), ids, offsets_of(stops - starts))

    def take(self, chosen: NDArray[np.int64]) -> "Frames":
        return self.cut(self.offsets[chosen], self.offsets[chosen + 1])

    def without_first(self, counts: NDArray[np.int64]) -> "Frames":
        """Each frame without its first positions. The windows stay as they are."""
        if not counts.any():
            return self
        ids = gather(self.ids, self.offsets[:-1] + counts, self.offsets[1:])
        return replace(self, ids=ids, offsets=offsets_of(self.lengths - counts))

    def range_stops(self, stride: int, least: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The positions at each of `strides` and at each frame's end, in order, and their frames."""
        ends, frames = strides(np.zeros(len(self), np.int64), self.lengths, stride, least)
        stops = sorted_unique(np.append(self.offsets[frames] + ends, self.offsets[1:][self.lengths > 0]))
        return stops, np.searchsorted(self.offsets, stops) - 1

    def split_by(self, marks: NDArray[np.bool_]) -> tuple["Frames", NDArray[np.bool_]]:
        """The same, but that marked frames share no window with the others. Also which windows are theirs."""
        ids = self.ids + np.repeat(np.int32(len(self.windows)) * marks, self.lengths)
        marked, windows = np.divmod(renumber(ids, 2 * len(self.windows)), max(len(self.windows), 1))
        return self._with(windows, ids, self.offsets), marked == 1

    def _with(
        self, windows: NDArray[np.int64], ids: NDArray[np.int32], offsets: NDArray[np.int64]
    ) -> "Frames":
        return Frames(
            self.windows[windows], ids, offsets, None if self.details is None else self.details[windows]
        )

    @cached_property
    def counts(self) -> csr_array:
        """Frames by windows."""
        counts, columns, starts = count_windows(self.ids, self.offsets, len(self.windows))
        return csr_array((counts.astype(np.float64), columns, starts), (len(self), len(self.windows)))

    def counts_of(self, features: NDArray[np.integer], width: int) -> csr_array:
        """Frames by features, from the features of each window. A negative one is absent."""
        present = features >= 0
        by_window = (np.ones(present.sum()), features[present], offsets_of(present.sum(axis=1)))
        return self.counts @ csr_array(by_window, (len(features), width))


def frame_ranges(offsets: NDArray[np.int64], frame: int) -> tuple[NDArray[np.int64], ...]:
    """The start, stop and trace of each frame. A trace's last frame reaches back to be a whole one."""
    counts = -(-np.diff(offsets) // frame)
    traces = np.repeat(np.arange(len(counts)), counts)
    stops = np.minimum(offsets[traces] + frame * (1 + ranks_within(counts)), offsets[traces + 1])
    return np.maximum(stops - frame, offsets[traces]), stops, traces


def strides(
    before: NDArray[np.int64], after: NDArray[np.int64], stride: int, least: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The multiples of `stride`, from `least` up, that traces' lengths grow past, and their traces."""
    firsts = np.maximum(before // stride + 1, -(-least // stride))
    counts = np.maximum(after // stride + 1 - firsts, 0)
    traces = np.repeat(np.arange(len(counts)), counts)
    return stride * (firsts[traces] + ranks_within(counts)), traces


def ranks_within(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """`range(length)` for each length, end to end."""
    return np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)


def gather(values: NDArray, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray:
    """`take_ranges`, compiled, for the many short ranges of training. Reading traces must not load numba."""
    taken = np.empty((stops - starts).sum(), values.dtype)
    _gather(values, starts, stops, taken)
    return taken


@kernel
def _gather(values: NDArray, starts: NDArray, stops: NDArray, taken: NDArray) -> None:
    written = 0
    for start, stop in zip(starts, stops):  # noqa: B905
        for step in range(np.uint64(stop - start)):
            taken[np.uint64(written) + step] = values[np.uint64(start) + step]
        written += stop - start
