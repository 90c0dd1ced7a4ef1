"""Counting, training and scoring on the paper's data, beside scikit-learn and CRFsuite."""

import json
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pycrfsuite
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.svm import LinearSVC

from benchmarks.harness import TRACECRF, Row, best_time, data_folder, require, time_command, time_once
from benchmarks.reading import plain_python
from tracecrf import Detector
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.splits import stratified_folds
from tracecrf.models.corpus import Sequences

FOLDS = 10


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


def train(folder: Path, device: str, *options: str) -> tuple[float, float, list[int]]:
    """Also gives each run's number of errors."""
    paper = ["data=unm_stide", "split=paper", f"trainer.accelerator={device}", f"hydra.sweep.dir={folder}"]
    seconds, megabytes = time_command(TRACECRF, "train", "-m", *options, *paper)
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*/metrics.json"))]
    return seconds, megabytes, [run["false_positives"] + run["false_negatives"] for run in runs]


def sweep_with_sklearn(model: object) -> list[int]:
    traces = plain_python(data_folder() / "unm_stide")
    labels = load_dataset("unm_stide").labels
    traces = traces[labels.sum() :] + traces[: labels.sum()]  # It reads the intrusions first.
    folds, errors = stratified_folds(labels, FOLDS, 0), []
    for n in range(1, 9):
        counts, wrong = count_with_sklearn(traces, n), 0
        for fold in range(FOLDS):
            known = counts[:, np.unique(counts[folds != fold].indices)]
            with warnings.catch_warnings(action="ignore"):
                model.fit(known[folds != fold], labels[folds != fold])
            wrong += int((model.predict(known[folds == fold]) != labels[folds == fold]).sum())
        errors.append(wrong)
    return errors


def against_sklearn(model: str, peer: object, folder: Path, device: str) -> Row:
    rounds = []
    for _ in range(3):  # In turns, so that a busy spell on the machine hits both alike.
        fresh = Path(tempfile.mkdtemp(dir=folder))
        seconds, _, errors = train(fresh, device, f"model={model}", "ngram=range(1,9)")
        peer_seconds, expected = time_once(lambda: sweep_with_sklearn(peer))
        require(np.abs(np.subtract(errors, expected)).max() <= 3, f"{model}: {errors} against {expected}")
        rounds.append((seconds, peer_seconds))
    seconds, peer_seconds = np.min(rounds, axis=0).tolist()
    note = f"errors {errors} against {expected}"
    return Row(f"The {model} sweep, n = 1 to 8", seconds, "scikit-learn", peer_seconds, note)


def items(calls: list[str]) -> pycrfsuite.ItemSequence:
    return pycrfsuite.ItemSequence([[window] for window in ngrams(["^"] * 5 + calls, 6)])


def fit_crfsuite(folder: Path, fold: int) -> float:
    """Seconds of fitting alone, with its defaults, on labels copied to every position."""
    data, trainer = load_dataset("unm_stide"), pycrfsuite.Trainer(verbose=False)
    training = stratified_folds(data.labels, FOLDS, 0) != fold
    for calls, label in zip(data.traces.take(training), data.labels[training], strict=True):
        trainer.append(items(calls), [str(label)] * len(calls))
    return time_once(lambda: trainer.train(str(folder / f"crfsuite-{fold}")))[0]


def against_crfsuite(folder: Path, device: str) -> Iterator[Row]:
    data, workers = load_dataset("unm_stide"), min(os.cpu_count() or 1, 2)
    held_out = stratified_folds(data.labels, FOLDS, 0) == 0
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        fitting = list(pool.map(fit_crfsuite, [folder] * FOLDS, range(FOLDS)))
    seconds, megabytes, [errors] = train(folder / "crf", device, "model=crf", "ngram=6")
    note = f"peak {megabytes:,.0f} MB; errors: {errors}; the peer's folds: {np.round(fitting).tolist()} s"
    yield Row("10-fold crf on unm_stide, n=6, whole command", seconds, "CRFsuite", sum(fitting), note)

    test, tagger = data.traces.take(held_out), pycrfsuite.Tagger()
    tagger.open(str(folder / "crfsuite-0"))
    prepared = [items(calls) for calls in test]
    peer_seconds, tags = time_once(lambda: [tagger.tag(sequence) for sequence in prepared])
    detector = Detector.load(next(folder.glob("crf/*/detector.safetensors")))
    agreement = np.mean((detector.score(test) > 0) == ["1" in path for path in tags])
    require(agreement > 0.99, "the verdicts differ")
    seconds = best_time(lambda: detector.score(test))
    note = f"{len(test.calls) / seconds / 1e6:.0f}M calls/s; {agreement:.2%} of verdicts agree"
    yield Row("Scoring a fold of unm_stide", seconds, "CRFsuite", peer_seconds, note)


def run(device: str) -> Iterator[Row]:
    yield counting()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        time_command(TRACECRF, "train", "-m", "model=crf,nb,svm", f"hydra.sweep.dir={folder}/warm")
        yield against_sklearn("nb", MultinomialNB(), folder, device)
        yield against_sklearn("svm", LinearSVC(), folder, device)
        seconds, megabytes, _ = train(folder / "all", device, "model=crf,nb,svm", "ngram=range(1,9)")
        yield Row("The paper's whole sweep", seconds, note=f"peak {megabytes:,.0f} MB")
        yield from against_crfsuite(folder, device)
