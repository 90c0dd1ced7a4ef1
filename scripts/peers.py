"""The peers: scikit-learn on tf-idf of 1- to 3-grams, and an LSTM in plain torch."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.neighbors import NearestNeighbors
from sklearn.svm import SVC, LinearSVC
from torch import nn

from tracecrf.datasets.labelled import LabelledTraces

Indices = NDArray[np.int64]
Method = Callable[[LabelledTraces, Indices, Indices, int], NDArray[np.float64]]
"""From the data, its training and test traces and a seed, the test scores. Above 0 is an intrusion."""

BOOSTED_NGRAMS = 1000
LSTM_CALLS, LSTM_EPOCHS, LSTM_BATCH = 256, 10, 32


@cache
def ngram_counts(data: LabelledTraces, longest: int) -> csr_matrix:
    sequences = data.traces.sequence_ids
    distinct = data.traces.take(np.unique(sequences, return_index=True)[1])
    vectorizer = CountVectorizer(ngram_range=(1, longest), token_pattern=r"\S+")
    return vectorizer.fit_transform(" ".join(calls) for calls in distinct)[sequences]


def distinct(data: LabelledTraces, train: Indices) -> Indices:
    """Each distinct trace once: it is much faster, and scores better than training on the copies."""
    return train[np.unique(data.copies[train], return_index=True)[1]]


def on_tfidf(classifier: BaseEstimator, commonest: int | None = None) -> Method:
    """With `commonest`, it gets that many n-grams, as a dense matrix."""

    def method(data: LabelledTraces, train: Indices, test: Indices, seed: int) -> NDArray[np.float64]:
        train, counts = distinct(data, train), ngram_counts(data, 3)
        frequencies = counts[train].getnnz(axis=0)
        counts = counts[
            :, np.argsort(-frequencies, kind="stable")[: np.count_nonzero(frequencies)][:commonest]
        ]
        tfidf = TfidfTransformer(sublinear_tf=True).fit(counts[train])
        seen, unseen = (tfidf.transform(counts[part]) for part in (train, test))
        if commonest:
            seen, unseen = seen.toarray(), unseen.toarray()
        fitted = clone(classifier).set_params(random_state=seed).fit(seen, data.labels[train])
        if hasattr(fitted, "decision_function"):
            return fitted.decision_function(unseen)
        return fitted.predict_proba(unseen)[:, 1] - 0.5

    return method


class LSTMClassifier(nn.Module):
    def __init__(self, calls: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(calls + 1, 32, padding_idx=0)
        self.lstm, self.output = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        vectors, _ = self.lstm(self.embedding(tokens))
        return self.output(vectors.masked_fill((tokens == 0)[..., None], -1).amax(1))[:, 0]


def lstm(data: LabelledTraces, train: Indices, test: Indices, seed: int) -> NDArray[np.float64]:
    """On the first calls of each trace, with the maximum over time."""
    torch.manual_seed(seed)
    traces, train = data.traces, distinct(data, train)
    tokens = torch.zeros(len(traces), LSTM_CALLS, dtype=torch.long)
    for trace in (*train, *test):
        calls = traces.calls[traces.offsets[trace] : traces.offsets[trace + 1]][:LSTM_CALLS]
        tokens[trace, : len(calls)] = torch.from_numpy(calls + np.int64(1))
    model, labels = LSTMClassifier(len(traces.vocabulary)), torch.tensor(data.labels).float()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(LSTM_EPOCHS):
        for batch in torch.from_numpy(train)[torch.randperm(len(train))].split(LSTM_BATCH):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(tokens[batch]), labels[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        return torch.cat([model(part) for part in tokens[test].split(256)]).double().numpy()


def nearest_neighbours(data: LabelledTraces, train: Indices, test: Indices, seed: int) -> NDArray[np.float64]:
    """The mean cosine distance to the ten nearest normal traces. It has no threshold."""
    profiles = (
        TfidfTransformer(use_idf=False, sublinear_tf=True).fit_transform(ngram_counts(data, 1)).toarray()
    )
    normal = distinct(data, train[data.labels[train] == 0])
    return (
        NearestNeighbors(n_neighbors=10, metric="cosine")
        .fit(profiles[normal])
        .kneighbors(profiles[test])[0]
        .mean(1)
    )


PEERS: dict[str, Method] = {
    "linear SVM": on_tfidf(LinearSVC(C=10, dual=False)),
    "RBF SVM": on_tfidf(SVC(C=10, gamma=1.0, class_weight="balanced")),
    "random forest": on_tfidf(RandomForestClassifier(class_weight="balanced")),
    "boosting": on_tfidf(HistGradientBoostingClassifier(), BOOSTED_NGRAMS),
    "LSTM": lstm,
}
