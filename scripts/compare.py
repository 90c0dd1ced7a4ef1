"""Compares the detectors with their peers on the same grouped folds, per distinct sequence.

A data set is a named one, or a folder that holds `normal/` and `attack/KIND/`.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray
from peers import PEERS, Indices, Method, nearest_neighbours
from sklearn.metrics import precision_recall_curve

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.splits import grouped_folds, without_copies
from tracecrf.evaluation.metrics import Predictions
from tracecrf.training.fitting import Fitter

FOLDS, SMALL_SET = 5, 300
COLUMNS = (
    "f1",
    "best_f1",
    "average_precision",
    "auroc",
    "detection_rate_at_1pct_fpr",
    "false_positives",
    "false_negatives",
)


def load(name: str) -> LabelledTraces:
    if Path(name, "normal").is_dir():
        return load_dataset("files", normal=f"{name}/normal", intrusion=f"{name}/attack")
    return load_dataset(name)


def ours(model: str, normal_only: bool = False) -> Method:
    def method(data: LabelledTraces, train: Indices, test: Indices, seed: int) -> NDArray[np.float64]:
        fitter = Fitter(data, model={"name": model}, ngram=6, seed=seed, normal_only=normal_only)
        return fitter.fit(train).score(data.traces.take(test), check=False)

    return method


WITH_ATTACKS = {model: ours(model) for model in ("crf", "crf_copied", "svm", "nb", "markov")} | PEERS
WITHOUT_ATTACKS = {
    "crf normal_only": ours("crf", normal_only=True),
    **{model: ours(model) for model in ("knn", "stide")},
    "10 neighbours": nearest_neighbours,
}


def divisions(study: str, data: LabelledTraces, seed: int) -> Iterator[tuple[Indices, Indices]]:
    usable = np.arange(len(data.labels))
    if study == "given":
        yield usable[~data.given_test], usable[data.given_test]
        return
    if study == "small":
        usable = np.random.default_rng(seed).permutation(np.unique(data.copies, return_index=True)[1])[
            :SMALL_SET
        ]
    folds = grouped_folds(data.labels[usable], data.groups[usable], FOLDS, seed)
    if study == "new-attack":
        # Each fold holds one kind of attack, and a share of the normal traces.
        intrusions = np.flatnonzero(data.labels)
        kinds = [re.sub(r"_\d+$", "", PurePath(data.traces.names[trace]).parent.name) for trace in intrusions]
        _, kind_of_trace = np.unique(kinds, return_inverse=True)
        folds = grouped_folds(data.labels, data.groups, kind_of_trace.max() + 1, seed)
        folds[intrusions] = kind_of_trace
    for fold in np.unique(folds):
        test = usable[folds == fold]
        yield without_copies(usable[folds != fold], test, data.copies), test


def measure(method: Method, study: str, data: LabelledTraces, seed: int) -> list[float]:
    parts = [(test, method(data, train, test, seed)) for train, test in divisions(study, data, seed)]
    tested, scores = map(np.concatenate, zip(*parts, strict=True))
    predictions = Predictions(data.labels[tested], scores)
    if study != "given":  # Published figures on a set's own split are per trace.
        predictions = predictions.per_sequence(data.traces.sequence_ids[tested])
    precision, recall, _ = precision_recall_curve(predictions.labels, predictions.scores)
    metrics = predictions.rates() | predictions.ranking()[0]
    metrics["best_f1"] = np.max(2 * precision * recall / (precision + recall).clip(min=1e-12))
    return [metrics[key] or 0 for key in COLUMNS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["folds", "small", "new-attack", "given"])
    parser.add_argument("data", nargs="+")
    parser.add_argument("--methods", nargs="+", help="default: all that the study allows")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    methods = WITHOUT_ATTACKS if arguments.study == "given" else WITH_ATTACKS | WITHOUT_ATTACKS
    print("| Data | Method | " + " | ".join(COLUMNS) + " |\n" + "|---" * (2 + len(COLUMNS)) + "|")
    for name in arguments.data:
        data = load(name)
        for label in arguments.methods or methods:
            results = [
                measure(methods[label], arguments.study, data, seed) for seed in range(arguments.seeds)
            ]
            cells = map("{:.3f} ± {:.3f}".format, np.mean(results, axis=0), np.std(results, axis=0))
            print(f"| {PurePath(name).name} | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
