"""`model=crf`: how the tagger is built, fitted and saved, and where it finds an intrusion."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.frames import Frames
from tracecrf.features.history import per_call, tokenise
from tracecrf.features.ngrams import NgramIndex
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.base import INCIDENTAL_CALLS, Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.ngram_model import checked_index
from tracecrf.models.stretches import intrusive_marginals, intrusive_tags
from tracecrf.models.tagger import options as tagger_options
from tracecrf.models.tagger.contexts import STRIDE
from tracecrf.models.tagger.scoring import SPANS, Scorer, support
from tracecrf.traces import ACTIONS, Traces, batches, offsets_of

_LIKE_NO_ATTACK = -2.0
"""The context's log-odds below which a trace is of no known kind."""
_NEVER = -1e4
"""An emission that rules a tag out."""


class Tagger(Scorer):
    config = "crf"
    """Its file in `conf/model/`."""
    incidental = INCIDENTAL_CALLS
    actions = ACTIONS
    needs_attacks = False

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
    def fitted(cls, corpus: Corpus, solver: Solver, **options: Any) -> Self:
        return solver.train(cls, options, corpus)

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
        pooling = self.weights if len(self.weights) > 1 else next(iter(self.weights))
        unused = tagger_options.unused_parts(self.options, self.parts) if self.options else []
        return named | {"pooling": pooling} | super().describe() | ({"unused": unused} if unused else {})

    @property
    def reads_objects(self) -> bool:
        return self.objects is not None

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
        chain, *by_context = self.whole_log_odds(traces)
        by_context[0] -= support(chain - self._transitions()[0])  # What is merely new gives that too.
        is_known = np.max(by_context, axis=0) > _LIKE_NO_ATTACK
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

    def ngram_evidence(self, nodes: NDArray[np.int32]) -> NDArray[np.float64]:
        return self.gains(self.index.windows_of(nodes), nodes)

    def _cost(self, threshold: float) -> float:
        """Of opening a stretch of windows."""
        enter, stay = self._transitions()
        if self._is_compressed and threshold > 0:
            threshold = math.expm1(min(2 * threshold, 50))
        return stay - enter + (0.0 if self.frame_poolings else threshold + self.thresholds[0])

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


def spread_over_calls(chances: NDArray, offsets: NDArray, kept: NDArray[np.bool_], traces: Traces) -> NDArray:
    firsts = np.where(np.diff(offsets), offsets[:-1], len(chances))
    return np.append(chances, 0.0)[np.maximum(np.cumsum(kept) - 1, np.repeat(firsts, traces.lengths))]
