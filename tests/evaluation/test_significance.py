import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score

from tracecrf.evaluation.significance import Bootstrap, per_sequence


def runs(generator, skills, groups=150, copies=1):
    labels = (np.arange(groups) % 4 == 0).astype(np.int8)
    shared = {"group": np.arange(groups).repeat(copies), "label": labels.repeat(copies)}
    return [
        shared | {"score": np.round(generator.normal(skill * (labels - 0.5)), 1).repeat(copies)}
        for skill in skills
    ]


def compare(first, second):
    return Bootstrap({0: first, 1: second}).compare([(0, 1)])


def test_a_real_difference_is_found_and_is_scikit_learns():
    pair = runs(np.random.default_rng(0), [3, 1])
    f1, ranking = compare(*pair).values()
    expected = [
        [f1_score(r["label"], r["score"] > 0), average_precision_score(r["label"], r["score"])] for r in pair
    ]
    assert [f1.value, ranking.value] == pytest.approx(np.subtract(*expected))
    assert all(0 < found.low < found.value < found.high and found.p < 0.01 for found in (f1, ranking))


def test_equal_models_seldom_differ():
    generator = np.random.default_rng(0)
    p_values = [[found.p for found in compare(*runs(generator, [2, 2])).values()] for _ in range(100)]
    assert (np.mean(np.less(p_values, 0.05), axis=0) <= 0.1).all()
    assert (np.mean(np.less(p_values, 0.5), axis=0) >= 0.3).all()


def test_copies_and_repeated_seeds_are_no_evidence():
    once = compare(*runs(np.random.default_rng(1), [2, 1.5]))
    first, second = runs(np.random.default_rng(1), [2, 1.5], copies=20)
    again = Bootstrap(dict(enumerate([first, second] * 2))).compare([(0, 1), (2, 3)])
    assert [found.p for found in again.values()] == pytest.approx([found.p for found in once.values()])


def test_the_two_units_may_differ_in_sign():
    sequences = np.array([0] * 10 + [1, 2, 3])
    shared = {"group": sequences, "sequence": sequences, "label": (sequences < 3).astype(np.int8)}
    pair = [shared | {"score": np.where(np.isin(sequences, caught), 1.0, -1.0)} for caught in ([0], [1, 2])]
    assert compare(*pair)["f1"].value > 0 > compare(*map(per_sequence, pair))["f1"].value


def test_a_few_groups_prove_nothing():
    first, second = runs(np.random.default_rng(0), [50, 50], groups=12)
    second["score"] = np.where(second["label"], -99, second["score"])
    assert [found.p for found in compare(first, second).values()] == [0.25, 0.25]
    assert compare(first, first)["f1"].p == 1
