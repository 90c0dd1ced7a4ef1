"""`model=crf`: the network as a detector, which scores processes as their calls arrive."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.errors import TracecrfError
from tracecrf.features.frames import Frames, frame_ranges, ranks_within
from tracecrf.features.history import extend, history_type, tokenise
from tracecrf.features.ngrams import NgramIndex
from tracecrf.features.statistics import NgramStatistics
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.base import INCIDENTAL_CALLS, require_positive
from tracecrf.models.corpus import Corpus
from tracecrf.models.ngram_model import IndexedModel, checked_index
from tracecrf.models.registry import ENCODERS, POOLINGS, portable_part
from tracecrf.models.stretches import (
    STRETCH,
    best_stretches,
    intrusive_marginals,
    intrusive_tags,
    peak_stretches,
)
from tracecrf.models.tagger.guard import Guard
from tracecrf.models.tagger.network import Network
from tracecrf.models.tagger.poolings import AnyStretch
from tracecrf.traces import ACTIONS, Traces, batches

_LONGEST_FRAME = 1 << 15
_TOKENS_AT_ONCE = 1 << 18
_FRAMES_AT_ONCE = 512


class Tagger(IndexedModel):
    """The `stretch` pooling scores a process by its best intrusive stretch. The others judge each frame,
    and the last `frame` calls, and the worst frame counts. So length neither alarms nor hides an attack.

    The chain alone gives its score as it is. Beside other poolings it is compressed, since it has no bound.
    """

    incidental = INCIDENTAL_CALLS
    actions = ACTIONS
    iterative = True
    monotone = True
    scores_on_device = True
    threshold: Tensor

    def __init__(
        self,
        statistics: NgramStatistics,
        embedding_size: int,
        frame: int,
        encoder: Mapping[str, Any],
        pooling: Mapping[str, Mapping[str, Any]],
        priors: Mapping[str, Sequence[float]],
        guard: Mapping[str, Any],
    ) -> None:
        super().__init__(statistics.index)
        self.statistics, self.frame = statistics, int(require_positive("frame", frame, int, _LONGEST_FRAME))
        self.weights = {name: float(config["weight"]) for name, config in pooling.items() if config["weight"]}
        if not self.weights or not all(0 < weight < np.inf for weight in self.weights.values()):
            raise TracecrfError("model.pooling needs weights of 0 or more, and at least one above 0")
        parts = {name: {k: v for k, v in pooling[name].items() if k != "weight"} for name in self.weights}
        self.network = Network(statistics, embedding_size, encoder, parts, priors)
        self.guard = Guard(statistics, **guard)
        self.register_buffer("threshold", torch.zeros((), dtype=torch.float64))

    @classmethod
    def for_corpus(cls, corpus: Corpus, **options: Any) -> Self:
        return cls(corpus.statistics, **options)

    @classmethod
    def for_saved(cls, vocabulary: Vocabulary, features: dict[str, NDArray], **options: Any) -> Self:
        index: NgramIndex = checked_index(vocabulary, features)
        statistics = NgramStatistics(index, features["groups.normal"], features["groups.intrusive"])
        statistics.check()
        return cls(statistics, **options).double()

    def saved_features(self) -> dict[str, NDArray]:
        counts = {"groups.normal": self.statistics.normal, "groups.intrusive": self.statistics.intrusive}
        return super().saved_features() | counts

    def saved_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        pooling = {
            name: portable_part(POOLINGS, options["pooling"][name]) | {"weight": weight}
            for name, weight in self.weights.items()
        }
        return {**options, "encoder": portable_part(ENCODERS, options["encoder"]), "pooling": pooling}

    @property
    def chain_name(self) -> str | None:
        return next(
            (name for name in self.weights if isinstance(self.network.pooling(name), AnyStretch)), None
        )

    @property
    def frame_poolings(self) -> list[str]:
        return [name for name in self.weights if name != self.chain_name]

    def keep(self, names: Collection[str | None]) -> None:
        """Takes out the other poolings, unless that would leave none."""
        for name in list(self.weights) if self.weights.keys() & names else ():
            if name not in names:
                del self.weights[name], self.network.poolings[name]

    def finish(self) -> None:
        """Scoring is in float64, so that how the calls were cut into pieces does not show in a score."""
        self.double().eval().requires_grad_(False)
        for name in self.weights:
            self.network.pooling(name).finish()

    def mixed(self, chain: Any, frames: Any) -> Any:
        """A score from the chain's log-odds and the weighted sum of the other poolings'."""
        if not self.frame_poolings:
            return chain
        compress = torch.asinh if isinstance(chain, Tensor) else np.arcsinh
        return frames + self.weights.get(self.chain_name or "", 0.0) * compress(chain)

    def weighted_sum(self, log_odds: Mapping[str, Tensor]) -> Any:
        total = sum(self.weights[name] for name in self.frame_poolings)
        return sum(log_odds[name] * (self.weights[name] / total) for name in self.frame_poolings)

    @property
    def state_type(self) -> np.dtype:
        recalled = self.vocabulary.ngram - 1 + (self.frame if self.frame_poolings else 0)
        return np.dtype(
            [
                ("history", history_type(recalled)),
                ("chain", STRETCH),
                ("guard", self.guard.state_type),
                ("worst_frame", np.float64),
            ]
        )

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        tokens, offsets, kept = tokenise(traces, self.vocabulary, states["history"]["skipped"])
        levels = [self._advance(states[part], *piece) for part, *piece in _pieces(tokens, offsets)]
        return _per_call(levels, kept, -np.inf)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        chain, frames = self.log_odds(states)
        scores = self.mixed(chain, frames) - float(self.threshold)
        return np.maximum(scores, self.guard.score(states["guard"]["peak"]))

    def score_whole(self, traces: Traces) -> NDArray[np.float64]:
        """The same as streaming gives, without the history or each call's level."""
        scores = np.empty(len(traces))
        for part in batches(traces.offsets):
            batch = traces.part(part)
            if len(batch) == 1 and len(batch.calls) > _TOKENS_AT_ONCE:
                scores[part] = super().score_whole(batch)
                continue
            whole = Frames.of(*tokenise(batch, self.vocabulary)[:2], self.vocabulary)
            rows = self.index.rows_of(whole.windows)
            by_network = self.whole_scores(whole, rows=rows) - float(self.threshold)
            scores[part] = np.maximum(by_network, self.guard.score(self.guard.peaks(rows, whole).T))
        return scores

    def log_odds(self, states: NDArray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """By the chain, and by the other poolings together."""
        history, enter, stay = states["history"], *self._transitions()
        chain = np.where(states["chain"]["calls"] > 0, states["chain"]["peak"] - stay, 0.0) + enter
        worst = np.where(history["count"] < self.frame, -np.inf, states["worst_frame"])
        if self.frame_poolings and len(unjudged := np.flatnonzero(history["count"] % self.frame)):
            lengths = np.minimum(history["count"][unjudged], self.frame)
            recalled = np.minimum(history["count"][unjudged], self.frame + self.vocabulary.ngram - 1)
            nothing = np.zeros(0, np.uint16), np.zeros(len(unjudged) + 1, np.int64)
            recent = Frames.of(*extend(history[unjudged], recalled, *nothing), self.vocabulary)
            last = self._judge(recent, recent.offsets[1:] - lengths, recent.offsets[1:])
            worst[unjudged] = np.maximum(worst[unjudged], last)
        return chain, np.where(history["count"] > 0, worst, enter)

    def whole_scores(
        self, traces: Frames, groups: NDArray[np.int64] | None = None, rows: NDArray | None = None
    ) -> NDArray[np.float64]:
        """Of whole traces, with no threshold or guard.

        Give the groups of normal training traces, to leave each one's own out of novelty and neighbours.
        """
        worst = np.where(traces.lengths, -np.inf, self._transitions()[0])
        if self.frame_poolings:
            starts, stops, owners = frame_ranges(traces.offsets, self.frame)
            np.maximum.at(
                worst,
                owners,
                self._judge(traces, starts, stops, groups if groups is None else groups[owners]),
            )
        return self.mixed(self.chain_scores(traces, groups is not None, rows), worst)

    def chain_scores(
        self, traces: Frames, own_group: bool = False, rows: NDArray | None = None
    ) -> NDArray[np.float64]:
        rows = self.index.rows_of(traces.windows) if rows is None else rows
        gains = self.gains(traces.windows, rows, own_group)
        enter, stay = self._transitions()
        return np.where(traces.lengths, peak_stretches(gains, traces.ids, traces.offsets) - stay, 0.0) + enter

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        gains, _, kept = self._gains_of_calls(traces)
        return _per_call([np.where(gains[-1] > 0, gains.max(axis=0), gains[0])], kept, 0.0)

    def tags(self, traces: Traces, threshold: float) -> NDArray[np.bool_]:
        """Viterbi's, with each stretch of the chain paying the threshold, and those that the guard finds."""
        gains, offsets, kept = self._gains_of_calls(traces)
        costs = self._costs(threshold)
        tags = [intrusive_tags(row, offsets, cost) for row, cost in zip(gains, costs, strict=True)]
        return _per_call([np.any(tags, axis=0)], kept, False)

    def marginals(self, traces: Traces, threshold: float = 0.0) -> NDArray[np.float64]:
        """Each call's chance of being intrusive in the chain that gives `tags`, or 1 where the guard tags it.

        A call that windows pass over has that of the call before it, or else after it, in its trace.
        """
        (gains, *counts), offsets, kept = self._gains_of_calls(traces)
        cost, *limits = self._costs(threshold)
        chances = intrusive_marginals(gains, offsets, cost)
        for count, limit in zip(counts, limits, strict=True):
            chances[intrusive_tags(count, offsets, limit)] = 1.0
        firsts = np.where(np.diff(offsets), offsets[:-1], len(chances))
        return np.append(chances, 0.0)[np.maximum(np.cumsum(kept) - 1, np.repeat(firsts, traces.lengths))]

    def margin_beside_rules(self) -> float:
        """Twice the evidence, and more than a stray call gives, which spoils n windows."""
        return max(float(self.threshold) - self._transitions()[0], 2.0 * self.vocabulary.ngram)

    def transitions(self) -> NDArray[np.float64]:
        return self.network.crf.scores()[1].numpy(force=True)

    def ngram_evidence(self, nodes: NDArray[np.int32]) -> NDArray[np.float64]:
        return self.gains(self.index.windows_of(nodes), nodes)

    def gains(
        self, windows: NDArray[np.int32], rows: NDArray[np.int32], own_group: bool = False
    ) -> NDArray[np.float64]:
        """What an intrusive stretch gains by going on over each of these windows."""
        emissions = (
            self.network.emit(windows, rows, own_group).numpy(force=True) if len(rows) else np.empty(0)
        )
        if np.isnan(emissions).any():  # The maximum over stretches would pass them by.
            raise TracecrfError("the model scored some calls as NaN")
        return emissions.astype(np.float64, copy=False) + self._transitions()[1]

    def _transitions(self) -> list[float]:
        return self.transitions()[:, 1].tolist()

    def _costs(self, threshold: float) -> list[float]:
        """Of opening a stretch: in the chain, and then in each of the guard's counts."""
        enter, stay = self._transitions()
        raised = 0.0 if self.frame_poolings else threshold + float(self.threshold)
        return [stay - enter + raised, *self.guard.costs(threshold)]

    def _advance(self, states: NDArray, tokens: NDArray, offsets: NDArray[np.int64]) -> NDArray[np.float64]:
        before, added = states["history"]["count"].copy(), np.diff(offsets)
        begun = before % self.frame
        filled = (begun + added) // self.frame * bool(self.frame_poolings)
        recalled = np.minimum(before, self.vocabulary.ngram - 1 + np.where(filled, begun, 0))
        joined = Frames.of(*extend(states["history"], recalled, tokens, offsets), self.vocabulary)
        new = joined.cut(joined.offsets[:-1] + recalled, joined.offsets[1:]) if recalled.any() else joined
        rows, (enter, stay) = self.index.rows_of(new.windows), self._transitions()
        levels = best_stretches(states["chain"], self.gains(new.windows, rows), new.ids, offsets)
        levels += enter - stay - float(self.threshold)
        if self.frame_poolings:
            traces = np.repeat(np.arange(len(states)), filled)
            stops = self.frame * (1 + ranks_within(filled)) - begun[traces]
            ends = joined.offsets[traces] + recalled[traces] + stops
            judged = self._judge(joined, ends - self.frame, ends)
            states["worst_frame"][before < self.frame] = -np.inf
            np.maximum.at(states["worst_frame"], traces, judged)
            last_calls = offsets[traces] + stops - 1
            chain, levels = levels[last_calls] + float(self.threshold), np.full(len(levels), -np.inf)
            levels[last_calls] = self.mixed(chain, judged) - float(self.threshold)
        self.guard.advance(states["guard"], rows, new, levels)
        return levels

    @torch.no_grad()
    def _judge(
        self, positions: Frames, starts: NDArray, stops: NDArray, groups: NDArray | None = None
    ) -> NDArray[np.float64]:
        scores = np.empty(len(starts))
        for first in range(0, len(starts), _FRAMES_AT_ONCE):
            part = slice(first, first + _FRAMES_AT_ONCE)
            frames, own = positions.cut(starts[part], stops[part]), None if groups is None else groups[part]
            inputs = self.network.prepare(frames, self.frame_poolings, groups=own)
            scores[part] = self.weighted_sum(self.network(inputs)).numpy(force=True)
        return scores

    def _gains_of_calls(self, traces: Traces) -> tuple[NDArray[np.float64], NDArray, NDArray[np.bool_]]:
        """The chain's and then the guard's, per token. Also the tokens' offsets, and which calls they are."""
        tokens, offsets, kept = tokenise(traces, self.vocabulary)
        frames = Frames.of(tokens, offsets, self.vocabulary)
        rows = self.index.rows_of(frames.windows)
        gains = np.vstack([self.gains(frames.windows, rows), self.guard.gains(rows)])
        return gains.take(frames.ids, axis=1), offsets, kept


def _pieces(
    tokens: NDArray[np.uint16], offsets: NDArray[np.int64]
) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """Runs of traces with their tokens and offsets, cut anywhere, so that memory stays bounded."""
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        stop = min(start + _TOKENS_AT_ONCE, len(tokens))
        first, last = np.searchsorted(offsets, [start, stop - 1], side="right") - 1
        yield slice(first, last + 1), tokens[start:stop], offsets[first : last + 2].clip(start, stop) - start


def _per_call(pieces: list[NDArray], kept: NDArray[np.bool_], otherwise: float) -> NDArray:
    if pieces and kept.all():
        return np.concatenate(pieces)
    values = np.full(len(kept), otherwise)
    values[kept] = np.concatenate([values[:0], *pieces])
    return values
