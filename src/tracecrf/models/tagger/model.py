"""`model=crf`: the network as a detector, which scores processes as their calls arrive."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.errors import TracecrfError
from tracecrf.features.frames import Frames, strides
from tracecrf.features.history import add_counts, counts_so_far, extend, history_type, tokenise
from tracecrf.features.ngrams import NgramIndex
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.base import INCIDENTAL_CALLS, Solver, require_positive
from tracecrf.models.corpus import Corpus
from tracecrf.models.ngram_model import IndexedModel, checked_index
from tracecrf.models.registry import NO_PART
from tracecrf.models.stretches import STRETCH, best_stretches, intrusive_marginals, intrusive_tags
from tracecrf.models.tagger import options as tagger_options
from tracecrf.models.tagger.contexts import STRIDE
from tracecrf.models.tagger.counts import Counts
from tracecrf.models.tagger.kinds import Kinds
from tracecrf.models.tagger.network import Network
from tracecrf.models.tagger.poolings import AnyStretch
from tracecrf.traces import ACTIONS, Traces, batches, offsets_of

WINDOWS, SPANS, PROCESS = "windows", "spans", "process"
"""The *paths* by which evidence reaches the score."""

_LONGEST_FRAME = 1 << 15
_TOKENS_AT_ONCE = 1 << 18
_FRAMES_AT_ONCE = 512
_LIKE_NO_ATTACK = -2.0
_NEVER = -1e4
"""An emission that rules a tag out."""


class _Pace(NamedTuple):
    """A range is judged after the `first` calls, and then every `stride`. It has up to `reach` calls."""

    first: int
    stride: int
    reach: int


class Tagger(IndexedModel):
    """A process scores its strongest evidence, wherever that lies: the CRF's best stretch of windows, the
    context's highest emission, or what the context makes of the whole process. Each has its threshold.

    Poolings other than `stretch` judge each frame, and the last `frame` calls, and the worst frame counts.
    Their weighted sum then takes the place of the best stretch.
    """

    config = "crf"
    incidental = INCIDENTAL_CALLS
    actions = ACTIONS
    needs_attacks = False
    monotone = True
    scores_on_device = True
    threshold: Tensor
    """One for each of `paths`."""

    def __init__(
        self,
        statistics: NgramStatistics,
        embedding_size: int,
        frame: int,
        encoder: Mapping[str, Any],
        pooling: Mapping[str, Mapping[str, Any]],
        priors: Mapping[str, Sequence[float]],
        context: Mapping[str, Any] | None = None,
        kinds: Sequence[str] = (),
        objects: ObjectVocabulary | None = None,
    ) -> None:
        super().__init__(statistics.index)
        self.statistics, self.frame = statistics, int(require_positive("frame", frame, int, _LONGEST_FRAME))
        context = context or {"name": NO_PART}
        self.parts: dict[str, Any] = {
            "encoder": encoder,
            "context": context,
            "pooling": pooling,
            "priors": priors,
            "kinds": list(kinds),
        }
        self.options: dict[str, Any] = {}
        """All that it was asked to be, with the settings of its training. A loaded tagger has none."""
        self.weights = tagger_options.pooling_weights(pooling)
        poolings = {name: {k: v for k, v in pooling[name].items() if k != "weight"} for name in self.weights}
        self.objects, self.kind_tags = objects, Kinds(statistics, objects, kinds) if kinds else None
        self.network = Network(statistics, objects, embedding_size, encoder, context, poolings, priors)
        chains = [name for name in self.weights if isinstance(self.network.pooling(name), AnyStretch)]
        self.chain_name = chains[0] if chains else None
        self.frame_poolings = [name for name in self.weights if name != self.chain_name]
        self.paths = [WINDOWS]
        self.paths += [SPANS] if self.network.context and statistics.intrusive.any() else []
        self.paths += [PROCESS] if self.counts else []
        self.register_buffer("threshold", torch.zeros(len(self.paths), dtype=torch.float64).squeeze())

    @classmethod
    def read_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return tagger_options.read_options(cls.config, given)

    @classmethod
    def repays_a_gpu(cls, corpus: Corpus, options: Mapping[str, Any]) -> bool:
        return tagger_options.is_heavy(corpus, options)

    @classmethod
    def for_corpus(cls, corpus: Corpus, **options: Any) -> Self:
        # With no attacks, a new object is all that could be found, and the rules judge those.
        objects = corpus.objects if options["read_objects"] and corpus.labels.any() else None
        tagger = cls(corpus.statistics, objects=objects, **tagger_options.for_network(options, corpus))
        tagger.options = options
        return tagger

    @classmethod
    def for_saved(cls, vocabulary: Vocabulary, features: dict[str, NDArray], **options: Any) -> Self:
        index: NgramIndex = checked_index(vocabulary, features)
        statistics = NgramStatistics(index, features["groups.normal"], features["groups.intrusive"])
        statistics.check()
        objects = ObjectVocabulary.from_saved(features, vocabulary.padding + 1)
        return cls(statistics, objects=objects, **options).double()

    def saved_features(self) -> dict[str, NDArray]:
        counts = {"groups.normal": self.statistics.normal, "groups.intrusive": self.statistics.intrusive}
        return super().saved_features() | counts | (self.objects.saved() if self.objects else {})

    def saved_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return tagger_options.portable({**options, **self.parts})

    def describe(self) -> dict[str, Any]:
        parts = tagger_options.portable(self.parts)
        named = {part: parts[part]["name"] for part in ("encoder", "context")}
        named |= {"object_tokens": len(self.objects.keys)} if self.objects else {}
        named |= {"kinds": self.kind_tags.names} if self.kind_tags else {}
        unused = tagger_options.unused_parts(self.options, self.parts) if self.options else []
        return (
            named | {"poolings": self.weights} | super().describe() | ({"unused": unused} if unused else {})
        )

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        solver.train(self, corpus)

    def finish(self) -> None:
        """Scoring is in float64, so that how the calls were cut into pieces does not show in a score."""
        self.zero_grad()
        self.double().eval().requires_grad_(False)
        for name in self.weights:
            self.network.pooling(name).finish()

    @property
    def reads_objects(self) -> bool:
        return self.objects is not None

    @property
    def counts(self) -> Counts | None:
        return self.network.context if isinstance(self.network.context, Counts) else None

    @property
    def thresholds(self) -> NDArray[np.float64]:
        return self.threshold.numpy(force=True).reshape(-1)

    def pooled(self, chain: Any, frames: Any) -> Any:
        """A score from the chain's log-odds and the weighted sum of the other poolings'.

        Beside those, the chain is compressed, since it has no bound.
        """
        if not self.frame_poolings:
            return chain
        compress = torch.asinh if isinstance(chain, Tensor) else np.arcsinh
        return frames + self.weights.get(self.chain_name or "", 0.0) * compress(chain)

    def weighted_sum(self, log_odds: Mapping[str, Tensor]) -> Any:
        total = sum(self.weights[name] for name in self.frame_poolings)
        return sum(log_odds[name] * (self.weights[name] / total) for name in self.frame_poolings)

    @property
    def state_type(self) -> np.dtype:
        reach = max((pace.reach for pace in self._paces.values()), default=0)
        fields: list[tuple[str, Any]] = [
            ("history", history_type(self.vocabulary.ngram - 1 + reach)),
            ("chain", STRETCH),
            # For a normal training trace, one more than its group, which is then left out.
            ("group", np.int64),
            *((path, np.float64) for path in self._paces),
        ]
        return np.dtype(fields + [("counts", object)] * bool(self.counts))

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        tokens, offsets, kept = tokenise(traces, self.vocabulary, self.objects, states["history"])
        levels = [self._advance(states[part], *piece) for part, *piece in _pieces(tokens, offsets)]
        return per_call(levels, kept, -np.inf)

    def score(self, states: NDArray) -> NDArray[np.float64]:
        return self.margins(self.log_odds(states)).max(axis=0)

    def margins(self, log_odds: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far each path is above its threshold."""
        margins = log_odds - self.thresholds[:, None]
        self._compress(margins[0])
        return margins

    def log_odds(self, states: NDArray) -> NDArray[np.float64]:
        """Paths by processes, if those ended here."""
        history, (enter, stay) = states["history"], self._transitions()
        chain = np.where(states["chain"]["calls"] > 0, states["chain"]["peak"] - stay, 0.0) + enter
        lengths, worst = history["count"], {}
        begun = np.flatnonzero(lengths)
        for path, pace in self._paces.items():
            worst[path] = np.where(lengths == 0, enter, np.where(lengths < pace.first, -np.inf, states[path]))
            if len(begun):
                recalled = np.minimum(lengths[begun], pace.reach + self.vocabulary.ngram - 1)
                nothing = np.zeros(0, np.uint16), np.zeros(len(begun) + 1, np.int64)
                recent = Frames.of(*extend(history[begun], recalled, *nothing), self.vocabulary, self.objects)
                rows, stops = self.index.rows_of(recent.windows), recent.offsets[1:]
                for length in {pace.reach, pace.first}:
                    firsts = np.maximum(stops - length, recent.offsets[:-1])
                    last = self._judge(path, recent, rows, firsts, stops, states["group"][begun])
                    worst[path][begun] = np.maximum(worst[path][begun], last)
        worst[WINDOWS] = self.pooled(chain, worst.get(WINDOWS))
        if self.counts:
            counts = counts_so_far(states["counts"], self.counts.width)
            whole = self.counts.of_processes(counts, chain, _own_groups(states["group"]))
            worst[PROCESS] = np.where(lengths > 0, whole, enter)
        return np.array([worst[path] for path in self.paths])

    def whole_log_odds(self, traces: Traces, groups: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
        """Give the groups of normal training traces, so that none is familiar on its own account."""
        log_odds = np.empty((len(self.paths), len(traces)))
        for part in batches(traces.offsets):
            states = np.zeros(part.stop - part.start, self.state_type)
            states["group"] = 0 if groups is None else 1 + groups[part]
            self.advance(states, traces.part(part))
            log_odds[:, part] = self.log_odds(states)
        return log_odds

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        (gains, *context), _, kept = self._emissions(traces, 0.0)
        for emissions in context:
            gains = np.where(emissions > 0, gains.clip(min=0) + emissions / STRIDE, gains)
        return per_call([gains], kept, 0.0)

    def tags(self, traces: Traces, threshold: float) -> NDArray[np.bool_]:
        """Viterbi's, with each stretch paying the threshold."""
        emissions, offsets, kept = self._emissions(traces, threshold)
        return per_call([intrusive_tags(emissions, offsets, self._cost(threshold))], kept, False)

    def marginals(self, traces: Traces, threshold: float = 0.0) -> NDArray[np.float64]:
        """A call that windows pass over has the chance of the call before it, or else after it."""
        emissions, offsets, kept = self._emissions(traces, threshold)
        return spread_over_calls(
            intrusive_marginals(emissions, offsets, self._cost(threshold)), offsets, kept, traces
        )

    def kinds(self, traces: Traces) -> list[str] | None:
        """A trace is like none if the context, which has learned the known attacks, takes it for normal."""
        if (likeliest := self.likeliest_kinds(traces)) is None:
            return None
        is_known = self.whole_log_odds(traces)[1:].max(axis=0) > _LIKE_NO_ATTACK
        return np.where(is_known, likeliest, "").tolist()

    def likeliest_kinds(self, traces: Traces) -> list[str] | None:
        if self.kind_tags is None:
            return None
        named = np.zeros(len(traces), np.int64)
        for part in batches(traces.offsets):
            frames, rows, _ = self.framed(traces.part(part))
            if len(frames.ids):
                named[part] = self.kind_tags.shares(frames, rows, self._by_context(frames, rows)).argmax(1)
        return [self.kind_tags.names[kind] for kind in named]

    def framed(self, traces: Traces) -> tuple[Frames, NDArray[np.int32], NDArray[np.bool_]]:
        """Each trace as one frame. Also the rows of its windows, and which calls are its positions."""
        tokens, offsets, kept = tokenise(traces, self.vocabulary, self.objects)
        frames = Frames.of(tokens, offsets, self.vocabulary, self.objects)
        return frames, self.index.rows_of(frames.windows), kept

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

    @property
    def _paces(self) -> dict[str, _Pace]:
        """Of the paths that judge ranges of calls."""
        paces = {WINDOWS: _Pace(self.frame, self.frame, self.frame)} if self.frame_poolings else {}
        if (context := self.network.context) and SPANS in self.paths:
            paces[SPANS] = _Pace(context.edge, STRIDE, context.reach)
        return paces

    def _transitions(self) -> list[float]:
        return self.transitions()[:, 1].tolist()

    def _cost(self, threshold: float) -> float:
        """Of opening a stretch of windows."""
        enter, stay = self._transitions()
        if self._is_compressed and threshold > 0:
            threshold = math.expm1(min(2 * threshold, 50))
        return stay - enter + (0.0 if self.frame_poolings else threshold + self.thresholds[0])

    @property
    def _is_compressed(self) -> bool:
        """The chain has no bound, so beside a context its rare false alarm would outrank every attack."""
        return SPANS in self.paths and not self.frame_poolings

    def _compress(self, chain_margins: NDArray[np.float64]) -> None:
        if self._is_compressed:
            above = np.flatnonzero(chain_margins > 0)
            chain_margins[above] = np.log1p(chain_margins[above]) / 2

    def _advance(self, states: NDArray, tokens: NDArray, offsets: NDArray[np.int64]) -> NDArray[np.float64]:
        before, (enter, stay) = states["history"]["count"].copy(), self._transitions()
        due = {
            path: strides(before, before + np.diff(offsets), pace.stride, pace.first)
            for path, pace in self._paces.items()
        }
        wanted = np.zeros(len(states), np.int64)
        for path, (ends, traces) in due.items():
            np.maximum.at(wanted, traces, before[traces] - ends + self._paces[path].reach)
        recalled = np.minimum(before, self.vocabulary.ngram - 1 + wanted)
        joined = Frames.of(
            *extend(states["history"], recalled, tokens, offsets), self.vocabulary, self.objects
        )
        rows = self.index.rows_of(joined.windows)
        new = joined.without_first(recalled)

        gains = self.gains(new.tokens, rows, bool(states["group"].any()))
        chain = best_stretches(states["chain"], gains, new.ids, offsets)
        levels = np.full(len(chain), -np.inf) if self.frame_poolings else chain
        levels += enter - stay - self.thresholds[0]
        self._compress(levels)
        for path, (ends, traces) in due.items():
            states[path][before < self._paces[path].first] = -np.inf
            if len(ends):
                added, firsts = ends - before[traces], joined.offsets[traces]
                ranges = firsts, firsts + recalled[traces] + added, states["group"][traces]
                judged, last_calls = self._judge(path, joined, rows, *ranges), offsets[traces] + added - 1
                np.maximum.at(states[path], traces, judged)
                if path == WINDOWS:
                    judged = self.pooled(chain[last_calls] + enter - stay, judged)
                judged = judged - self.thresholds[self.paths.index(path)]
                levels[last_calls] = np.maximum(levels[last_calls], judged)
        if self.counts:
            add_counts(states["counts"], self.counts.count(new, rows))
        self._advanced(states, new, rows, levels)
        return levels

    def _advanced(self, states: NDArray, new: Frames, rows: NDArray, levels: NDArray[np.float64]) -> None:
        """For a subclass that keeps more of a process."""

    @torch.no_grad()
    def _judge(
        self, path: str, frames: Frames, rows: NDArray, firsts: NDArray, stops: NDArray, groups: NDArray
    ) -> NDArray[np.float64]:
        """The ranges that end at `stops`, in traces that start at `firsts`."""
        network = self.network
        if path == SPANS and network.context:
            vectors = cache(lambda: network.encode(network.tensors([frames.tokens])[0]))
            return network.context.emissions(frames, rows, firsts, stops, vectors).numpy(force=True)
        scores, starts = np.empty(len(stops)), np.maximum(stops - self.frame, firsts)
        for first in range(0, len(stops), _FRAMES_AT_ONCE):
            part = slice(first, first + _FRAMES_AT_ONCE)
            judged = frames.cut(starts[part], stops[part])
            inputs = network.prepare(judged, self.frame_poolings, groups=_own_groups(groups[part]))
            scores[part] = self.weighted_sum(network(inputs)).numpy(force=True)
        return scores

    def _by_context(self, frames: Frames, rows: NDArray[np.int32]) -> NDArray[np.float64]:
        """At each position of whole traces, the emission of the range whose middle is nearest."""
        pace = self._paces[SPANS]
        stops, owners = frames.range_stops(pace.stride, pace.first)
        by_range = self._judge(SPANS, frames, rows, frames.offsets[owners], stops, np.zeros(0))
        middles = np.arange(len(frames.ids)) + (pace.reach - pace.stride) // 2
        lasts = np.repeat(frames.offsets[1:] - 1, frames.lengths)
        return by_range[np.searchsorted(stops, np.minimum(middles, lasts), side="right")]

    def _emissions(self, traces: Traces, threshold: float) -> tuple[NDArray[np.float64], NDArray, NDArray]:
        """Intrusive tags by tokens: for windows and, if there is one, for the context.

        Also the tokens' offsets, and which calls they are.
        """
        frames, rows, kept = self.framed(traces)
        offsets, gains = frames.offsets, self.gains(frames.tokens, rows)[frames.ids]
        if not (self.network.context and len(gains)):
            return gains[None], offsets, kept

        owners, reach = np.repeat(np.arange(len(frames)), frames.lengths), self.network.context.reach
        context = (
            self._by_context(frames, rows) - self.thresholds[1] if SPANS in self.paths else gains + _NEVER
        )
        # Evidence from the whole process, or from its last calls, lifts its strongest part to its score.
        chain, *others = self.margins(self.whole_log_odds(traces))
        scores, peaks = np.max(others, axis=0), np.full(len(frames), -np.inf)
        np.maximum.at(peaks, owners, context)
        is_unplaced = (scores > threshold) & (np.maximum(chain, peaks) <= threshold)
        context += np.where(is_unplaced, scores - peaks, 0.0)[owners]

        # A stretch of windows is placed to the call, so the context does not blur it.
        before = offsets_of(intrusive_tags(gains, offsets, self._cost(threshold)))
        places = np.arange(len(gains))
        near = (
            before[np.minimum(places + reach, offsets[1:][owners])]
            > before[np.maximum(places - reach, offsets[owners])]
        )
        return np.array([gains, np.where(near, _NEVER, context - threshold)]), offsets, kept


def _own_groups(in_states: NDArray[np.int64]) -> NDArray[np.int64] | None:
    return in_states - 1 if in_states.any() else None


def _pieces(
    tokens: NDArray[np.uint16], offsets: NDArray[np.int64]
) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """Runs of traces with their tokens and offsets, cut anywhere, so that memory stays bounded."""
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        stop = min(start + _TOKENS_AT_ONCE, len(tokens))
        first, last = np.searchsorted(offsets, [start, stop - 1], side="right") - 1
        yield slice(first, last + 1), tokens[start:stop], offsets[first : last + 2].clip(start, stop) - start


def per_call(pieces: list[NDArray], kept: NDArray[np.bool_], otherwise: float) -> NDArray:
    if pieces and kept.all():
        return np.concatenate(pieces)
    values = np.full(len(kept), otherwise)
    values[kept] = np.concatenate([values[:0], *pieces])
    return values


def spread_over_calls(chances: NDArray, offsets: NDArray, kept: NDArray[np.bool_], traces: Traces) -> NDArray:
    firsts = np.where(np.diff(offsets), offsets[:-1], len(chances))
    return np.append(chances, 0.0)[np.maximum(np.cumsum(kept) - 1, np.repeat(firsts, traces.lengths))]
