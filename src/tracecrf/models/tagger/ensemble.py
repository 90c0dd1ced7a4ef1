"""`model=ensemble`: the tagger beside classifiers of whole frames, and a guard."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.frames import Frames
from tracecrf.features.history import per_call
from tracecrf.features.statistics import NgramStatistics
from tracecrf.models.base import Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.stretches import intrusive_tags
from tracecrf.models.tagger.guard import Guard
from tracecrf.models.tagger.model import Tagger, spread_over_calls
from tracecrf.schemas import check_options
from tracecrf.traces import Traces


class Ensemble(Tagger):
    """Its config gives it the poolings. Where the guard finds a stretch, that is intrusive too."""

    config = "ensemble"

    def __init__(self, statistics: NgramStatistics, guard: Mapping[str, Any], **options: Any) -> None:
        super().__init__(statistics, **options)
        check_options("model.guard", Guard, guard, 1)
        self.guard = Guard(statistics, **guard)

    @classmethod
    def fitted(cls, corpus: Corpus, solver: Solver, **options: Any) -> Self:
        ensemble, pieces = super().fitted(corpus, solver, **options), corpus.with_enough_normal_groups()
        sequences, groups, _ = pieces.distinct(pieces.comparable())
        normal = pieces.sequences.frames(corpus.index.vocabulary).take(sequences)
        ensemble.guard.calibrate(pieces.statistics, normal, groups, one_recording=pieces is not corpus)
        return ensemble

    @property
    def state_type(self) -> np.dtype:
        return np.dtype([*super().state_type.descr, ("guard", self.guard.state_type)])

    def score(self, states: NDArray) -> NDArray[np.float64]:
        return np.maximum(super().score(states), self.guard.score(states["guard"]["peak"]))

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        (counts, _, kept), chain = self._counted(traces), super().evidence(traces)
        chain[kept] = np.where(counts[-1] > 0, np.maximum(chain[kept], counts.max(axis=0)), chain[kept])
        return chain

    def tags(self, traces: Traces, threshold: float) -> NDArray[np.bool_]:
        guarded, _, kept = self._guarded(traces, threshold)
        return super().tags(traces, threshold) | per_call([guarded], kept, False)

    def marginals(self, traces: Traces, threshold: float = 0.0) -> NDArray[np.float64]:
        guarded = spread_over_calls(*self._guarded(traces, threshold), traces)
        return np.maximum(super().marginals(traces, threshold), guarded)

    def _advanced(self, states: NDArray, new: Frames, rows: NDArray, levels: NDArray[np.float64]) -> None:
        self.guard.advance(states["guard"], rows, new, levels)

    def _counted(self, traces: Traces) -> tuple[NDArray[np.float64], NDArray, NDArray[np.bool_]]:
        """The guard's counts by tokens, the tokens' offsets, and which calls they are."""
        frames, rows, kept = self.framed(traces)
        return self.guard.gains(rows).take(frames.ids, axis=1), frames.offsets, kept

    def _guarded(self, traces: Traces, threshold: float) -> tuple[NDArray[np.bool_], NDArray, NDArray]:
        counts, offsets, kept = self._counted(traces)
        limits = zip(counts, self.guard.costs(threshold), strict=True)
        return (
            np.any([intrusive_tags(count, offsets, limit) for count, limit in limits], axis=0),
            offsets,
            kept,
        )
