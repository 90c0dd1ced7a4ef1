"""Counting, and the baselines' sweeps, beside scikit-learn. Our sweeps use all cores, and its loop one."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.svm import LinearSVC

from benchmarks.harness import Row, best_time, data_folder, require, time_once
from benchmarks.paper import FOLDS, compile_kernels, train
from benchmarks.reading import plain_python
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.splits import grouped_folds
from tracecrf.models.corpus import Sequences


def ngrams(calls: list[str], n: int) -> list[str]:
    return list(map(" ".join, zip(*(calls[start:] for start in range(n)), strict=False)))


def count_with_sklearn(traces: list[list[str]], n: int) -> object:
    return CountVectorizer(analyzer=lambda calls: ngrams(calls, n)).fit_transform(traces)


def counting() -> Row:
    traces = load_dataset("unm_stide").traces
    calls = list(traces)
    peer_seconds, expected = time_once(lambda: count_with_sklearn(calls, 6))
    built = Sequences.of(traces, 6)
    counts = built.counts[:, built.index.level(6)]
    require(sorted(counts.sum(axis=0)) == sorted(expected.sum(axis=0).flat), "the counts differ")
    seconds = best_time(lambda: Sequences.of(traces, 6))
    return Row("6-gram counts of unm_stide", seconds, "CountVectorizer", peer_seconds, "copies included")


def sweep_with_sklearn(model: object, longest: int) -> list[int]:
    traces = plain_python(data_folder() / "unm_stide")
    labels = load_dataset("unm_stide").labels
    traces = traces[labels.sum() :] + traces[: labels.sum()]  # It reads the intrusions first.
    folds, errors = grouped_folds(labels, np.arange(len(labels)), FOLDS, 0), []
    for n in range(1, longest + 1):
        counts, wrong = count_with_sklearn(traces, n), 0
        for fold in range(FOLDS):
            known = counts[:, np.unique(counts[folds != fold].indices)]
            with warnings.catch_warnings(action="ignore"):
                model.fit(known[folds != fold], labels[folds != fold])
            wrong += int((model.predict(known[folds == fold]) != labels[folds == fold]).sum())
        errors.append(wrong)
    return errors


def against_sklearn(model: str, peer: object, longest: int, folder: Path, device: str) -> Row:
    seconds, errors = train(folder / model, device, f"model={model}", f"ngram=range(1,{longest + 1})")
    peer_seconds, expected = time_once(lambda: sweep_with_sklearn(peer, longest))
    require(np.abs(np.subtract(errors, expected)).max() <= 3, f"{model}: {errors} against {expected}")
    note = f"errors {errors} against {expected}"
    return Row(f"The {model} sweep, n = 1 to {longest}", seconds, "scikit-learn", peer_seconds, note)


def run(device: str) -> Iterator[Row]:
    yield counting()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compile_kernels(folder, device, "nb,svm")
        yield against_sklearn("nb", MultinomialNB(), 8, folder, device)
        yield against_sklearn("svm", LinearSVC(), 2, folder, device)  # The paper's own stops at 2.
