"""Models whose features are the rows of an n-gram index."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.ngrams import CURSOR, NgramIndex, Windows
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus
from tracecrf.traces import Traces


def checked_index(vocabulary: Vocabulary, features: dict[str, NDArray]) -> NgramIndex:
    index = NgramIndex(vocabulary, features["index.parents"], features["index.tokens"])
    index.check()
    return index


class IndexedModel(Model):
    """Is built on the index of its training traces, and saves it."""

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(index.vocabulary)
        self.index = index

    @classmethod
    def for_corpus(cls, corpus: Corpus, **options: Any) -> Self:
        return cls(corpus.index, **options)

    @classmethod
    def for_saved(cls, vocabulary: Vocabulary, features: dict[str, NDArray], **options: Any) -> Self:
        return cls(checked_index(vocabulary, features), **cls.read_options(options))

    def saved_features(self) -> dict[str, NDArray]:
        return {"index.parents": self.index.parents, "index.tokens": self.index.tokens}

    def telling_ngrams(self, count: int) -> list[tuple[str, float]]:
        nodes = np.arange(self.index.size, dtype=np.int32)[self.index.level(self.index.n)]
        weights = self.ngram_evidence(nodes)
        best = [at for at in np.argsort(-weights, kind="stable")[:count] if weights[at] > 0]
        return [(" ".join(self.index.calls_of(nodes[at])), float(weights[at])) for at in best]

    @abstractmethod
    def ngram_evidence(self, nodes: NDArray[np.int32]) -> NDArray[np.float64]:
        """The evidence of some of the index's n-grams."""


class NgramModel(IndexedModel):
    """Sees each call as the row of the window that ends there. Its methods mirror those of `Model`."""

    @property
    @abstractmethod
    def window_state_type(self) -> np.dtype: ...

    @abstractmethod
    def advance_windows(self, states: NDArray, windows: Windows) -> NDArray[np.float64]: ...

    @abstractmethod
    def window_evidence(self, windows: Windows) -> NDArray[np.float64]: ...

    def window_tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        return np.zeros(len(windows.rows), bool)

    @property
    def state_type(self) -> np.dtype:
        return np.dtype([*self.window_state_type.descr, ("cursor", CURSOR)])

    def advance(self, states: NDArray, traces: Traces) -> NDArray[np.float64]:
        cursors = states["cursor"].copy()
        windows = self.index.windows(traces, cursors)
        states["cursor"] = cursors
        return self.advance_windows(states, windows)

    def evidence(self, traces: Traces) -> NDArray[np.float64]:
        return self.window_evidence(self.index.windows(traces))

    def tags(self, traces: Traces, threshold: float) -> NDArray[np.bool_]:
        return self.window_tags(self.index.windows(traces), threshold)

    def ngram_evidence(self, nodes: NDArray[np.int32]) -> NDArray[np.float64]:
        return self.window_evidence(Windows(nodes, np.arange(len(nodes) + 1), self.index.parents[nodes]))
