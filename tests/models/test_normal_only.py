"""Detectors that learn from normal traces alone."""

import numpy as np
import pytest
from examples import ATTACK, fit, labelled, normal_calls, sample_holdout, synthetic
from sklearn.neighbors import NearestNeighbors

from tracecrf import Detector, Traces


def services(seed, count):
    """Forty programs with calls of their own, some rarely seen."""
    generator = np.random.default_rng(seed)
    own = [np.random.default_rng(program).choice(60, 6, replace=False) for program in range(40)]
    shares = 0.85 ** np.arange(40)
    return [
        generator.choice(own[p], 80).tolist() for p in generator.choice(40, count, p=shares / shares.sum())
    ]


def test_the_tagger_finds_and_places_an_attack_that_it_was_never_shown(tmp_path):
    fit(synthetic(attacks=0)).save(tmp_path / "detector")
    detector, test = Detector.load(tmp_path / "detector"), synthetic(seed=1)
    assert (detector.score(test.traces) > 0).tolist() == (test.labels == 1).tolist()
    calls = normal_calls(np.random.default_rng(0))
    [span] = detector.scan(Traces.from_calls([calls + ATTACK + calls]))[0]["spans"]
    assert (span["first_call"], span["last_call"] - len(calls) - len(ATTACK) < 4) == (len(calls), True)


def test_normal_only_trains_as_if_there_were_no_intrusions():
    data, test = synthetic(normal=30), synthetic(seed=1).traces
    without = fit(data, chosen=np.flatnonzero(data.labels == 0))
    assert fit(data, normal_only=True).score(test).tolist() == without.score(test).tolist()


def test_whole_processes_are_compared_where_normal_traces_are_irregular():
    detector = fit(labelled(services(0, 400), []), alarm_budget=0.05)
    assert 0.02 < (detector.score(Traces.from_calls(services(1, 2000))) > 0).mean() < 0.09
    strange = [np.random.default_rng(run).choice(60, 6).repeat(13).tolist() for run in range(100, 150)]
    assert (detector.score(Traces.from_calls(strange)) > 0).mean() > 0.5


@pytest.mark.parametrize("model", ["crf", "stide"])
def test_one_long_process_with_a_start_that_never_recurs_is_enough(model):
    generator = np.random.default_rng(0)
    start = generator.choice(["mmap", "mprotect", "stat", "lseek", "ioctl"], 600).tolist()
    detector = fit(labelled([start + normal_calls(generator, 5000)], []), model)
    later = start + normal_calls(generator, 20_000)
    assert (detector.score(Traces.from_calls([later, later + ATTACK])) > 0).tolist() == [False, True]


@pytest.mark.parametrize("model", ["crf", "stide"])
def test_twenty_normal_captures_give_a_threshold_between_the_classes(model):
    data, train, test = sample_holdout(0)
    scores = fit(data, model, 6, train[data.labels[train] == 0][:20]).score(data.traces.take(test))
    assert (scores > 0).tolist() == (data.labels[test] == 1).tolist()


def test_knn_gives_the_distances_of_scikit_learn():
    train, test = services(0, 50), services(1, 20)

    def profiles(traces):
        counts = np.array([np.bincount(calls, minlength=60) for calls in traces], float)
        known = np.isin(np.arange(60), train)
        counts = np.c_[counts[:, known], counts[:, ~known].sum(axis=1)]
        return np.where(counts > 0, 1 + np.log(counts.clip(min=1)), 0)

    distances, _ = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(profiles(train)).kneighbors(profiles(test))
    )
    detector = fit(labelled(train, []), "knn")
    scores = detector.score(Traces.from_calls(test)) + detector.threshold
    np.testing.assert_allclose(np.exp(scores) - 1e-3, distances.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("model", ["crf", "stide", "knn"])
@pytest.mark.parametrize("runs", [1, 2, 3, 6])
def test_a_few_short_runs_give_a_threshold_that_an_attack_passes(model, runs):
    generator = np.random.default_rng(0)
    normal = [normal_calls(generator) for _ in range(runs)]
    scores = fit(labelled(normal, []), model).score(Traces.from_calls([normal[0], normal[0] + ATTACK]))
    assert (scores > 0).tolist() == [False, True]
