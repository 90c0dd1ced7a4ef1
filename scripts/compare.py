"""Compares the detectors with tuned scikit-learn peers, on the same grouped folds, over several seeds.

A fifth of ADFA-LD's groups is sealed: only the `sealed` study scores it. Needs the named data sets.
"""

import argparse
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import PurePath
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.metrics import f1_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

from tracecrf.datasets.grouping import merge
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.splits import grouped_folds, without_copies
from tracecrf.evaluation.metrics import Predictions
from tracecrf.models import chain_fitting, crf, profile
from tracecrf.models.calibration import HeldOut
from tracecrf.models.chain import Chain
from tracecrf.training.fitting import Fitter

Indices = NDArray[np.int64]
Method = Callable[[str, Indices, Indices, int], NDArray[np.float64]]

SETS = ["adfa_ld", "unm_stide", "unm_lpr", "unm_lpr_mit", "unm_sendmail"]
FOLDS = 5
load = cache(load_dataset)


def sealed(name: str) -> NDArray[np.bool_]:
    data, first = load(name), {}
    if name != "adfa_ld":
        return np.zeros(len(data.labels), bool)
    groups = merge(data.groups, data.traces.sequence_ids)  # No sealed trace has a copy among the rest.
    for group, trace in zip(groups, data.traces.names, strict=True):
        first[group] = min(first.get(group, "~"), PurePath(trace).name)
    return np.array([int(hashlib.sha256(first[group].encode()).hexdigest(), 16) % 5 == 0 for group in groups])


def ours(model: str, *changes: tuple[object, str, object], **settings: object) -> Method:
    def method(name: str, train: Indices, test: Indices, seed: int) -> NDArray[np.float64]:
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patch.object(*change))
            fitter = Fitter(load(name), model={"name": model}, seed=seed, **{"ngram": 6} | settings)
            return fitter.fit(train).score(load(name).traces.take(test))

    return method


@cache
def ngram_counts(name: str) -> csr_matrix:
    vectorizer = CountVectorizer(ngram_range=(1, 3), token_pattern=r"\S+")
    return vectorizer.fit_transform(" ".join(calls) for calls in load(name).traces)


def peer(*candidates: object) -> Method:
    """tf-idf of 1- to 3-grams. Inner grouped folds choose the candidate and threshold with the best F1."""

    def method(name: str, train: Indices, test: Indices, seed: int) -> NDArray[np.float64]:
        data = load(name)
        # Each distinct trace once: it is much faster, and scores better than training on the copies.
        train = train[
            np.unique(2 * data.traces.sequence_ids[train] + data.labels[train], return_index=True)[1]
        ]
        counts, labels = ngram_counts(name), data.labels[train]
        counts = counts[:, np.unique(counts[train].indices)]
        inner = PredefinedSplit(grouped_folds(labels, data.groups[train], 3, seed))
        trials = []
        for candidate in candidates:
            forest = isinstance(candidate, RandomForestClassifier)
            output = "predict_proba" if forest else "decision_function"
            pipeline = make_pipeline(
                TfidfTransformer(sublinear_tf=True), candidate.set_params(random_state=seed)
            )
            scores = cross_val_predict(pipeline, counts[train], labels, cv=inner, method=output).reshape(
                len(train), -1
            )[:, -1]
            middle, step = (0.5, 0.05) if forest else (0.0, 0.1)
            for steps in sorted(range(-8, 9), key=abs):
                trials.append(
                    (
                        f1_score(labels, scores > middle + step * steps),
                        pipeline,
                        output,
                        middle + step * steps,
                    )
                )
        _, pipeline, output, threshold = max(trials, key=lambda trial: trial[0])
        scores = getattr(pipeline.fit(counts[train], labels), output)(counts[test])
        return scores.reshape(len(test), -1)[:, -1] - threshold

    return method


def prior(**changes: object) -> tuple[object, str, object]:
    return chain_fitting, "PRIOR", replace(chain_fitting.PRIOR, **changes)


METHODS = {
    **{model: ours(model) for model in ("crf", "crf_copied", "svm", "nb", "markov", "stide")},
    "tf-idf SVM": peer(
        *(
            LinearSVC(C=C, dual=False, class_weight=weights)
            for C in (1, 10, 100)
            for weights in (None, "balanced")
        )
    ),
    "random forest": peer(*(RandomForestClassifier(class_weight=weights) for weights in (None, "balanced"))),
    "RBF SVM": peer(SVC(C=10, gamma=1.0, class_weight="balanced")),
}
NO_PROFILE = (crf, "_TOLERATED_ERRORS", np.inf)
ABLATIONS = {
    "crf": METHODS["crf"],
    "no profile": ours("crf", NO_PROFILE),
    "no length in the profile": ours("crf", (profile, "_LENGTH", 0.0)),
    "profile alone": ours(
        "crf",
        (chain_fitting.ChainFitter, "held_out_scores", lambda _, members: np.full(members.sum(), -1e3)),
        (Chain, "peaks", lambda _, states: np.full(len(states), -1e3)),
    ),
    "no transitions: each window alone": ours("crf", prior(stay=(-100.0, 0.0))),
    "no novelty": ours("crf", prior(novelty=(0.0, 0.0), unknown_call=0.0)),
    "no contrast": ours("crf", prior(contrast=(0.0, 0.0))),
    "no held-out thresholds": ours("crf", (HeldOut, "threshold", lambda *_: 0.0)),
}


def divisions(study: str, name: str, seed: int) -> Iterator[tuple[Indices, Indices]]:
    data, aside = load(name), sealed(name)
    usable = np.flatnonzero(~aside)
    if study == "sealed":
        yield usable, np.flatnonzero(aside)
        return
    if study == "new-attack":
        # Each fold holds one kind of attack, and a share of the normal traces.
        kinds = [re.sub(r"_\d+$", "", PurePath(data.traces.names[trace]).parent.name) for trace in usable]
        intrusive = data.labels[usable] == 1
        _, kind_of_trace = np.unique(np.array(kinds)[intrusive], return_inverse=True)
        folds = grouped_folds(data.labels[usable], data.groups[usable], kind_of_trace.max() + 1, seed)
        folds[intrusive] = kind_of_trace
    else:
        folds = grouped_folds(data.labels[usable], data.groups[usable], FOLDS, seed)
    for fold in np.unique(folds):
        test = usable[folds == fold]
        yield (
            without_copies(usable[~np.isin(data.groups[usable], data.groups[test])], test, data.copies),
            test,
        )


def measure(method: Method, study: str, name: str, seeds: int) -> str:
    results = []
    for seed in range(seeds):
        parts = [(test, method(name, train, test, seed)) for train, test in divisions(study, name, seed)]
        tested, scores = map(np.concatenate, zip(*parts, strict=True))
        predictions = Predictions(load(name).labels[tested], scores)
        metrics = predictions.rates() | predictions.ranking()[0]
        results.append(
            [
                metrics[key] or 0
                for key in ("f1", "detection_rate_at_1pct_fpr", "false_positives", "false_negatives")
            ]
        )
    (f1, detected, alarms, misses), spread = np.mean(results, axis=0), np.std(results, axis=0)
    return (
        f"{f1:.3f} ± {spread[0]:.3f} | {detected:.1%} ± {100 * spread[1]:.1f} | {alarms:.1f} + {misses:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["folds", "new-attack", "ablation", "sealed"])
    parser.add_argument("--data", nargs="+", help="default: every named set that the study applies to")
    parser.add_argument("--methods", nargs="+", help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    methods = ABLATIONS if arguments.study == "ablation" else METHODS
    print("| Data | Method | F1 | Detection at 1% | False alarms + misses |\n|---|---|---|---|---|")
    for name in arguments.data or (SETS if arguments.study in ("folds", "ablation") else ["adfa_ld"]):
        for label in arguments.methods or methods:
            print(
                f"| {name} | {label} | {measure(methods[label], arguments.study, name, arguments.seeds)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
