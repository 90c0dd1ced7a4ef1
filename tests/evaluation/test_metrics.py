import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as peer

from tracecrf.evaluation.metrics import Predictions, confidence_interval, naming_metrics


def predictions(labels, scores):
    return Predictions(np.array(labels, np.int8), np.array(scores, float))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([1e-12, 0.1, 1e9]), st.integers(4, 600))
def test_metrics_equal_scikit_learns_at_any_scale_and_with_ties(seed, scale, count):
    generator = np.random.default_rng(seed)
    labels = np.array([0, 0, 1, 1, *(generator.random(count - 4) < 0.2)])
    scores = scale * np.array([-1, 1, -1, 1, *np.round(generator.normal(labels[4:], 1), 1)])
    ours = predictions(labels, scores)
    ranking, curve = ours.ranking()
    false_alarm_rates, detection_rates, _ = peer.roc_curve(labels, scores, drop_intermediate=False)
    expected = {
        "accuracy": peer.accuracy_score(labels, scores > 0),
        "detection_rate": peer.recall_score(labels, scores > 0),
        "false_positive_rate": np.mean(scores[labels == 0] > 0),
        "precision": peer.precision_score(labels, scores > 0),
        "f1": peer.f1_score(labels, scores > 0),
        "mcc": peer.matthews_corrcoef(labels, scores > 0),
        "auroc": peer.roc_auc_score(labels, scores),
        "average_precision": peer.average_precision_score(labels, scores),
        "detection_rate_at_1pct_fpr": detection_rates[false_alarm_rates <= 0.01].max(),
    }
    assert {name: (ours.rates() | ranking)[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (curve["true_positives"][0], curve["true_positives"][-1]) == (0, labels.sum())


def test_the_naming_of_kinds_is_scored_as_scikit_learn_does():
    kinds, named = np.array(list("aaabbc")), np.array(list("aabbdc"))
    found = naming_metrics(kinds, named)
    assert found["macro_f1"] == pytest.approx(peer.f1_score(kinds, named, average="macro"))
    assert (found["accuracy"], found["confusion"]["a"]) == (4 / 6, {"a": 2, "b": 1, "c": 0, "d": 0})


def test_undefined_metrics_are_none():
    quiet = predictions([0, 0], [-1, 0])
    undefined = {name for name, value in quiet.rates().items() if value is None}
    assert undefined == {"detection_rate", "precision", "f1", "mcc"}
    assert set(quiet.ranking()[0].values()) == {None}


def test_a_sequence_is_wrong_if_any_copy_is_and_a_capture_flagged_if_any_trace_is():
    traces, units = predictions([0, 0, 1, 1, 1], [-2, 1, 3, -4, 5]), np.array([0, 0, 1, 1, 0])
    assert traces.per_sequence(units).scores.tolist() == [1, 5, -4]
    assert traces.per_capture(units).scores.tolist() == [1, 5, 3]
    assert traces.per_capture(units).labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize(("part", "whole"), [(0, 13_726), (3, 10), (105, 105)])
def test_confidence_intervals_are_exact(part, whole):
    assert confidence_interval(part, whole) == pytest.approx(tuple(binomtest(part, whole).proportion_ci()))
