"""Other libraries' classifiers, to compare with on the same folds. They leave no detector.

A peer takes the data, the indices of its training traces and the traces to test. It gives their scores.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack
from sklearn.base import BaseEstimator, clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import ParameterGrid
from sklearn.neighbors import NearestNeighbors
from torch import nn

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.padding import padded
from tracecrf.datasets.splits import grouped_holdout
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.metrics import Predictions
from tracecrf.traces import Traces, offsets_of, take_ranges

Indices = NDArray[np.int64]

_KEYS = 2**62
_CALLS_AT_ONCE = 1 << 22


def ngram_counts(calls: NDArray[np.uint16], starts: Indices, stops: Indices, longest: int) -> csr_array:
    """A row per stretch of calls. An n-gram's column is a hash of its calls, so most columns are empty."""
    blocks = np.flatnonzero(np.diff(np.cumsum(stops - starts) // _CALLS_AT_ONCE)) + 1
    rows = []
    for first, last in zip(np.split(starts, blocks), np.split(stops, blocks), strict=True):
        tokens, offsets = take_ranges(calls, first, last) + np.int64(1), offsets_of(last - first)
        keys, counts = np.zeros_like(tokens), csr_array((len(first), _KEYS))
        for earlier in range(longest):
            keys = (np.roll(keys, 1) * 1_000_003 + tokens) % _KEYS
            fits = (_ranks(last - first) >= earlier).astype(float)
            of_length = csr_array((fits, keys, offsets), counts.shape, copy=True)
            of_length.sum_duplicates()
            counts += of_length
        rows.append(counts)
    return vstack(rows, "csr")


def _whole(traces: Traces, longest: int) -> csr_array:
    return ngram_counts(traces.calls, traces.offsets[:-1], traces.offsets[1:], longest)


def _ranks(lengths: Indices) -> Indices:
    """0, 1, 2, ... within each run of these lengths."""
    return np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)


class TfIdf:
    """Sublinear tf-idf of the n-grams in the training counts; with `commonest`, of that many, and dense."""

    def __init__(self, counts: csr_array, commonest: int | None = None, use_idf: bool = True) -> None:
        keys, frequencies = np.unique(counts.indices, return_counts=True)
        self._keys = np.sort(keys[np.argsort(-frequencies, kind="stable")][:commonest])
        self._dense = commonest is not None
        self._weights = TfidfTransformer(sublinear_tf=True, use_idf=use_idf).fit(self._known(counts))

    def __call__(self, counts: csr_array) -> Any:
        features = self._weights.transform(self._known(counts))
        return features.toarray() if self._dense else features

    def _known(self, counts: csr_array) -> csr_array:
        columns = np.searchsorted(self._keys, counts.indices).clip(max=len(self._keys) - 1)
        values = counts.data * (self._keys[columns] == counts.indices)
        places = columns.astype(np.int32), counts.indptr.astype(np.int32)
        known = csr_array((values, *places), (counts.shape[0], len(self._keys)))
        known.eliminate_zeros()
        return known


def _distinct(data: LabelledTraces, train: Indices) -> Indices:
    """Each distinct trace once: it is much faster, and scores better than training on the copies."""
    return train[np.unique(data.copies[train], return_index=True)[1]]


def _of_both_classes(data: LabelledTraces, train: Indices) -> Indices:
    if not data.labels[train].any():
        raise TracecrfError(
            "this peer needs intrusions to train on; peer/neighbours learns from normal traces alone"
        )
    return _distinct(data, train)


def _validation(data: LabelledTraces, train: Indices, seed: int) -> NDArray[np.bool_] | None:
    """A grouped fifth of the training traces, if that leaves both classes on both sides."""
    labels = data.labels[train]
    held_out = grouped_holdout(labels, data.groups[train], seed)
    return held_out if len(set(labels[held_out])) == len(set(labels[~held_out])) == 2 else None


def _fitted(classifier: BaseEstimator, features: Any, labels: NDArray, seed: int, **options: Any) -> Any:
    seeded = {"random_state": seed} if "random_state" in classifier.get_params() else {}
    return clone(classifier).set_params(**seeded, **options).fit(features, labels)


def _scores(classifier: Any, features: Any) -> NDArray[np.float64]:
    if hasattr(classifier, "decision_function"):
        return classifier.decision_function(features)
    return classifier.predict_proba(features)[:, 1] - 0.5


def on_tfidf(
    data: LabelledTraces,
    train: Indices,
    test: Traces,
    seed: int,
    classifier: BaseEstimator,
    longest: int = 3,
    commonest: int | None = None,
    search: Mapping[str, list] | None = None,
) -> NDArray[np.float64]:
    """On 1- to `longest`-grams. `search` lists values to try for the classifier's arguments that are None."""
    train = _of_both_classes(data, train)
    counts, labels = _whole(data.traces.take(train), longest), data.labels[train]
    tfidf = TfIdf(counts, commonest)
    features, held_out = tfidf(counts), _validation(data, train, seed)

    def validation_score(options: dict[str, Any]) -> float:
        assert held_out is not None
        trial = _fitted(classifier, features[~held_out], labels[~held_out], seed, **options)
        metrics = Predictions(labels[held_out], _scores(trial, features[held_out])).metrics()
        return metrics["f1"] + metrics["average_precision"]

    unset = {name for name, value in classifier.get_params().items() if value is None}
    grid = ParameterGrid({name: values for name, values in (search or {}).items() if name in unset})
    best = grid[0] if held_out is None or len(grid) == 1 else max(grid, key=validation_score)
    return _scores(_fitted(classifier, features, labels, seed, **best), tfidf(_whole(test, longest)))


def on_sliding_windows(
    data: LabelledTraces,
    train: Indices,
    test: Traces,
    seed: int,
    classifier: BaseEstimator,
    widths: list[int],
    stride: int,
    windows_per_trace: int,
    longest: int,
) -> NDArray[np.float64]:
    """A classifier per width scores the window around every place. They are averaged, and the worst counts.

    It trains on windows of the bare traces, and of the same traces amid normal training calls.
    """

    def windows(traces: Traces, owners: Indices, centres: Indices, width: int) -> csr_array:
        first, last = traces.offsets[owners], traces.offsets[owners + 1]
        starts = (first + centres - width // 2).clip(first, np.maximum(last - width, first))
        return ngram_counts(traces.calls, starts, np.minimum(starts + width, last), longest)

    def scores(train: Indices, test: Traces) -> NDArray[np.float64]:
        bare, margin = data.traces.take(train), max(widths) // 2
        joined = padded(data, train, 2 * margin, seed)
        drawn = np.repeat(np.arange(len(train)), (bare.lengths // stride).clip(1, windows_per_trace))
        centres = np.random.default_rng(seed).integers(bare.lengths[drawn].clip(min=1), size=(2, len(drawn)))
        labels, places = np.tile(data.labels[train][drawn], 2), test.lengths // stride + 1
        owners, total = np.repeat(np.arange(len(test)), places), np.zeros(places.sum())
        for width in widths:
            parts = (
                windows(bare, drawn, centres[0], width),
                windows(joined, drawn, margin + centres[1], width),
            )
            tfidf = TfIdf(counts := vstack(parts, "csr"))
            fitted = _fitted(classifier, tfidf(counts), labels, seed)
            total += _scores(fitted, tfidf(windows(test, owners, stride * _ranks(places), width)))
        return np.maximum.reduceat(total, offsets_of(places)[:-1]) / len(widths)

    # The worst of many places lies above 0 for many normal traces, so the threshold is validated.
    train, threshold = _of_both_classes(data, train), 0.0
    if (held_out := _validation(data, train, seed)) is not None:
        validated = scores(train[~held_out], data.traces.take(train[held_out]))
        order = np.argsort(-validated)
        hits = np.cumsum(data.labels[train[held_out]][order])
        best = np.argmax(hits / (np.arange(1, len(hits) + 1) + hits[-1]))  # By F1.
        threshold = validated[order[best : best + 2]].mean()
    return scores(train, test) - threshold


class LSTMClassifier(nn.Module):
    """Reads a trace in pieces, and takes the maximum of each unit over all its calls."""

    def __init__(self, calls: int, piece: int) -> None:
        super().__init__()
        self.piece, self.embedding = piece, nn.Embedding(calls + 1, 32, padding_idx=0)
        self.lstm, self.output = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 1)

    def forward(self, traces: Traces, most_pieces: int | None = None) -> torch.Tensor:
        """With `most_pieces`, a longer trace gives that many of its pieces, at random."""
        pieces = []
        for calls in torch.from_numpy(traces.calls + np.int64(1)).split(traces.lengths.tolist()):
            count = max(math.ceil(len(calls) / self.piece), 1)
            whole = nn.functional.pad(calls, (0, count * self.piece - len(calls))).view(count, self.piece)
            pieces.append(whole[torch.randperm(count)[:most_pieces]])
        highest = [
            self.lstm(self.embedding(tokens))[0].masked_fill((tokens == 0)[..., None], -1).amax(1)
            for tokens in torch.cat(pieces).split(256)
        ]
        of_traces = torch.cat(highest).split([len(own) for own in pieces])
        return self.output(torch.stack([own.amax(0) for own in of_traces]))[:, 0]


def lstm(
    data: LabelledTraces,
    train: Indices,
    test: Traces,
    seed: int,
    epochs: int = 10,
    piece: int = 256,
    pieces_per_step: int = 8,
) -> NDArray[np.float64]:
    torch.manual_seed(seed)
    train, model = _of_both_classes(data, train), LSTMClassifier(len(test.vocabulary), piece)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(epochs):
        for batch in torch.from_numpy(train)[torch.randperm(len(train))].split(32):
            optimizer.zero_grad()
            logits = model(data.traces.take(batch.numpy()), pieces_per_step)
            labels = torch.tensor(data.labels[batch.numpy()]).float()
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()
    with torch.no_grad():
        return model(test).double().numpy()


def nearest_neighbours(data: LabelledTraces, train: Indices, test: Traces, seed: int) -> NDArray[np.float64]:
    """The mean cosine distance to the ten nearest normal traces. It has no threshold."""
    normal = _whole(data.traces.take(_distinct(data, train[data.labels[train] == 0])), 1)
    tested = _whole(test, 1)
    damped = TfIdf(vstack([normal, tested], "csr"), use_idf=False)  # With no idf, it learns nothing of them.
    neighbours = NearestNeighbors(n_neighbors=min(10, normal.shape[0]), metric="cosine").fit(damped(normal))
    return neighbours.kneighbors(damped(tested))[0].mean(1)
