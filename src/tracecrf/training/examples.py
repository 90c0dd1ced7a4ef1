"""A corpus as the tagger trains on it: labelled bags of a few frames each."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.frames import Frames, frame_ranges, ranks_within
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.corpus import Corpus
from tracecrf.models.stretches import peak_stretches
from tracecrf.models.tagger.model import Tagger
from tracecrf.traces import offsets_of, take_ranges
from tracecrf.training.bags import Bags


@dataclass(frozen=True, eq=False)
class Examples:
    """Example `i` is the frames from `offsets[i]` to `offsets[i + 1]`. The later arrays are per example."""

    corpus: Corpus
    ranges: NDArray[np.int64]
    """Each frame's start and stop among the tokens of the corpus's sequences, whatever the vocabulary."""
    offsets: NDArray[np.int64]
    labels: NDArray[np.int8]
    weights: NDArray[np.float64]
    traces: NDArray[np.int64]
    """One that each is made of, in the corpus."""

    @classmethod
    def of(
        cls, corpus: Corpus, statistics: NgramStatistics, frame: int, max_frames: int, by_tags: bool = False
    ) -> "Examples":
        """All frames of a normal trace are normal, so a long one gives several examples. An intrusion gives
        one, of the frames that are oddest by the training data's `statistics`, or most labelled."""
        bags = Bags.of(corpus)
        whole = corpus.sequences.frames(statistics.index.vocabulary)
        starts, stops, sequences = frame_ranges(whole.offsets, frame)
        counts = np.bincount(sequences, minlength=len(whole))
        members, firsts = bags.contents.indices, offsets_of(counts)
        frames = take_ranges(np.arange(len(starts)), firsts[members], firsts[members + 1])
        sizes = (bags.contents @ counts).astype(np.int64)
        owners, ranks = np.repeat(np.arange(len(bags)), sizes), ranks_within(sizes)

        peaks = np.zeros(len(frames))
        if (crowded := (bags.intrusive & (sizes > max_frames))[owners]).any():
            judged = whole.cut(starts[frames[crowded]], stops[frames[crowded]])
            gains = statistics.oddness(statistics.index.rows_of(judged.windows))
            peaks[crowded] = peak_stretches(gains, judged.ids, judged.offsets)
        if by_tags:
            tagged = offsets_of(corpus.foreign_tokens == 1)
            peaks = np.arctan(peaks) + 4 * (tagged[stops[frames]] - tagged[starts[frames]]) * crowded
        frames = frames[np.lexsort((-peaks, owners))]
        kept = ~bags.intrusive[owners] | (ranks < max_frames)
        frames, owners, ranks = frames[kept], owners[kept], ranks[kept]
        opening = np.flatnonzero(ranks % max_frames == 0)
        owners = owners[opening]
        return cls(
            corpus,
            np.column_stack([starts[frames], stops[frames]]),
            np.append(opening, len(frames)),
            bags.intrusive[owners].astype(np.int8),
            bags.weights[owners] / np.sqrt(np.bincount(owners)[owners]),
            bags.traces[owners],
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def groups(self) -> NDArray[np.int64]:
        return self.corpus.groups[self.traces]

    def frames(self, tagger: Tagger) -> Frames:
        return self.corpus.sequences.frames(tagger.vocabulary, tagger.objects).cut(*self.ranges.T)

    def tags(self) -> NDArray[np.int8]:
        """At each position of the frames: 1 if labelled intrusive, 0 if normal, and -1 if unlabelled."""
        is_intrusion = np.repeat(self.per_frame(self.labels), np.diff(self.ranges).ravel())
        return take_ranges(self.corpus.foreign_tokens, *self.ranges.T) * is_intrusion

    def at_most(self, count: int, seed: int) -> "Examples":
        """A sample of each class, with the weight of the whole class."""
        if np.bincount(self.labels).max(initial=0) <= count:
            return self
        order = np.random.default_rng(seed).permutation(len(self))
        sample = self.take(np.concatenate([order[self.labels[order] == label][:count] for label in (0, 1)]))
        whole, kept = (np.bincount(part.labels, part.weights) for part in (self, sample))
        return replace(sample, weights=sample.weights * whole[sample.labels] / kept[sample.labels])

    def per_frame(self, values: NDArray) -> NDArray:
        return np.repeat(values, np.diff(self.offsets))

    def take(self, chosen: NDArray[np.int64]) -> "Examples":
        frames = take_ranges(np.arange(len(self.ranges)), self.offsets[chosen], self.offsets[chosen + 1])
        offsets = offsets_of(np.diff(self.offsets)[chosen])
        columns = self.labels[chosen], self.weights[chosen], self.traces[chosen]
        return Examples(self.corpus, self.ranges[frames], offsets, *columns)
