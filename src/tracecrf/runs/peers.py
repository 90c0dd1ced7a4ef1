"""Other libraries' classifiers, to compare with on the same folds. They leave no detector."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from hydra.utils import instantiate
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, clone
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.neighbors import NearestNeighbors
from torch import nn

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.errors import TracecrfError
from tracecrf.models.registry import check_names

Indices = NDArray[np.int64]

LSTM_CALLS, LSTM_EPOCHS, LSTM_BATCH = 256, 10, 32


def peer_of(options: Mapping[str, Any]) -> Callable[[LabelledTraces, Indices, Indices], NDArray[np.float64]]:
    """From the data and its training and test traces, the test scores. Above 0 is an intrusion."""
    check_names("model", options["model"], ["name", "peer"])
    for option in ("alarm_budget", "error_names", "ckpt_path"):
        if options[option] is not None and options[option] is not False:
            raise TracecrfError(f"model={options['model']['name']} is a peer, and has no use for {option}")
    seed = options["seed"] % 2**32
    peer = instantiate(options["model"]["peer"], seed=seed, _partial_=True, _convert_="all")
    if options["normal_only"]:
        return lambda data, train, test: peer(data, train[data.labels[train] == 0], test)
    return peer


@lru_cache(1)
def ngram_counts(data: LabelledTraces, longest: int) -> csr_matrix:
    sequences = data.traces.sequence_ids
    traces = data.traces.take(np.unique(sequences, return_index=True)[1])
    vectorizer = CountVectorizer(ngram_range=(1, longest), token_pattern=r"\S+")
    return vectorizer.fit_transform(" ".join(traces[trace]) for trace in range(len(traces)))[sequences]


def distinct(data: LabelledTraces, train: Indices) -> Indices:
    """Each distinct trace once: it is much faster, and scores better than training on the copies."""
    return train[np.unique(data.copies[train], return_index=True)[1]]


def _of_both_classes(data: LabelledTraces, train: Indices) -> Indices:
    if not data.labels[train].any():
        raise TracecrfError(
            "this peer needs intrusions to train on; peer/neighbours learns from normal traces alone"
        )
    return distinct(data, train)


def on_tfidf(
    data: LabelledTraces,
    train: Indices,
    test: Indices,
    seed: int,
    classifier: BaseEstimator,
    longest: int = 3,
    commonest: int | None = None,
) -> NDArray[np.float64]:
    """On sublinear tf-idf of 1- to `longest`-grams. With `commonest`, on that many, as a dense matrix."""
    train, counts = _of_both_classes(data, train), ngram_counts(data, longest)
    frequencies = counts[train].getnnz(axis=0)
    counts = counts[:, np.argsort(-frequencies, kind="stable")[: np.count_nonzero(frequencies)][:commonest]]
    tfidf = TfidfTransformer(sublinear_tf=True).fit(counts[train])
    seen, unseen = (tfidf.transform(counts[part]) for part in (train, test))
    if commonest:
        seen, unseen = seen.toarray(), unseen.toarray()
    classifier = clone(classifier)
    if "random_state" in classifier.get_params():
        classifier.set_params(random_state=seed)
    classifier.fit(seen, data.labels[train])
    if hasattr(classifier, "decision_function"):
        return classifier.decision_function(unseen)
    return classifier.predict_proba(unseen)[:, 1] - 0.5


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
    traces, train = data.traces, _of_both_classes(data, train)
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
    damped = TfidfTransformer(use_idf=False, sublinear_tf=True)
    profiles = damped.fit_transform(ngram_counts(data, 1)).toarray()
    normal = distinct(data, train[data.labels[train] == 0])
    neighbours = NearestNeighbors(n_neighbors=min(10, len(normal)), metric="cosine").fit(profiles[normal])
    return neighbours.kneighbors(profiles[test])[0].mean(1)
