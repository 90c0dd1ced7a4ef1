"""Training and scoring `crf` on the paper's data, beside CRFsuite. Its folds differ too much to time one."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pycrfsuite

from benchmarks.baselines import ngrams
from benchmarks.harness import Row, best_time, require, time_once
from benchmarks.paper import FOLDS, compile_kernels, train
from tracecrf import Detector
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.splits import grouped_folds


def items(calls: list[str]) -> pycrfsuite.ItemSequence:
    return pycrfsuite.ItemSequence([[window] for window in ngrams(["^"] * 5 + calls, 6)])


def fit_crfsuite(folder: Path, fold: int) -> float:
    """Seconds of fitting alone, with its defaults, on labels copied to every position."""
    data, trainer = load_dataset("unm_stide"), pycrfsuite.Trainer(verbose=False)
    training = grouped_folds(data.labels, np.arange(len(data.labels)), FOLDS, 0) != fold
    for calls, label in zip(data.traces.take(training), data.labels[training], strict=True):
        trainer.append(items(calls), [str(label)] * len(calls))
    return time_once(lambda: trainer.train(str(folder / f"crfsuite-{fold}")))[0]


def against_crfsuite(folder: Path, device: str) -> Iterator[Row]:
    data = load_dataset("unm_stide")
    held_out = grouped_folds(data.labels, np.arange(len(data.labels)), FOLDS, 0) == 0
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        fitting = list(pool.map(fit_crfsuite, [folder] * FOLDS, range(FOLDS)))
    seconds, [errors] = train(folder / "crf", device, "model=crf", "ngram=6")
    note = f"errors: {errors}; the peer's folds: {np.round(fitting).tolist()} s"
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
    with tempfile.TemporaryDirectory() as name:
        compile_kernels(Path(name), device, "crf")
        yield from against_crfsuite(Path(name), device)
