"""What the tagger remembers beyond its window."""

from functools import cache

import numpy as np
import pytest
import torch
from examples import CONTEXTS, busy, fit, labelled, part
from scipy.sparse import csr_array
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from tracecrf import Traces
from tracecrf.datasets.padding import padded
from tracecrf.features.frames import Frames
from tracecrf.features.history import tokenise
from tracecrf.models.tagger.contexts import Spans
from tracecrf.models.tagger.duals import kernel_svm, linear_svm


@cache
def on_busy(variant):
    """A threshold for one false alarm in twenty needs a validation fold with many more normal traces."""
    options = {"min_batches": 8} | ({} if variant == "counts" else part(variant))
    return fit(busy(normal=400, attacks=100), ngram=2, options=options)


@pytest.mark.parametrize("variant", ["counts", *CONTEXTS[:3]])
@pytest.mark.parametrize("padding", [0, 500, 2000])
def test_normal_calls_around_an_attack_do_not_hide_it(variant, padding):
    test = busy(seed=1, normal=60, attacks=30)
    flagged = on_busy(variant).score(padded(test, np.arange(90), padding, 0)) > 0
    assert flagged[60:].mean() >= 0.9
    assert flagged[:60].mean() <= 0.1


def test_an_attack_is_found_and_placed_at_the_start_middle_and_end_of_a_process():
    test, detector = busy(seed=2, normal=10, attacks=1), on_busy("counts")
    *normal, attack = test.traces
    calls = [call for run in normal for call in run]
    places = [0, 1500, len(calls)]
    traces = Traces.from_calls([calls[:at] + attack + calls[at:] for at in places])
    for at, finding, chances in zip(places, detector.scan(traces), detector.marginals(traces), strict=True):
        assert finding["score"] > 0
        assert chances[at : at + len(attack)].max() > 0.5
        assert (
            at - 150 <= np.flatnonzero(chances > 0.5).min() <= np.flatnonzero(chances > 0.5).max() < at + 550
        )


def test_length_is_no_evidence():
    generator = np.random.default_rng(0)
    runs = [generator.choice(["read", "poll", "close"], size).tolist() for size in [300] * 80 + [3000] * 40]
    detector = fit(labelled(runs[:80], runs[80:]), ngram=1)
    repeated = Traces.from_calls([["read", "poll", "close"] * count for count in (200, 2000)])
    short, long = detector.model.whole_log_odds(repeated)[1:].T
    np.testing.assert_allclose(short, long, atol=1e-6)


def test_evidence_from_the_whole_process_alone_is_given_a_place():
    generator = np.random.default_rng(0)

    def run(first, last):
        return [first] * 5 + generator.choice(["read", "poll"], 900).tolist() + [last] * 5

    def data():
        normal = [run(*ends) for ends in [("bind", "bind"), ("fork", "fork")] * 30]
        return labelled(normal, [run(*ends) for ends in [("bind", "fork"), ("fork", "bind")] * 15])

    detector, test = fit(data(), ngram=1), data()
    flagged = detector.score(test.traces) > 0
    assert flagged.tolist() == (test.labels == 1).tolist()
    assert [chances.max() > 0.5 for chances in detector.marginals(test.traces)] == flagged.tolist()


class Summed(torch.nn.Module):
    def __init__(self, width, steps):
        super().__init__()

    def forward(self, steps):
        return steps.cumsum(1) / steps.size(1)


def test_a_users_context_may_be_set_over_ours():
    detector = fit(
        busy(), ngram=2, options={"context": part("context/tcn")["context"] | {"_target_": Summed}}
    )
    test = busy(seed=1)
    assert roc_auc_score(test.labels, detector.model.whole_log_odds(test.traces)[1]) > 0.99
    assert detector.model.describe()["context"] == "Summed"


def test_sliding_gives_the_margins_of_counting_each_span_anew():
    tagger, generator = on_busy("counts").model, np.random.default_rng(0)
    calls = generator.choice(["read", "poll", "ptrace", "-1"], 5000, p=[0.5, 0.4, 0.09, 0.01]).tolist()
    frames = Frames.of(*tokenise(Traces.from_calls([calls]), tagger.vocabulary)[:2], tagger.vocabulary)
    counts, stops = tagger.counts, np.sort(generator.integers(384, 5000, 40))
    slid = counts(Spans(frames, tagger.index.rows_of(frames.windows), stops - 384, stops), None)
    margins = []
    for trimmed in (0, 96, 144):
        dense = counts.count(frames.cut(stops - 384 + trimmed, stops - trimmed)).toarray()
        values = normalize((dense > 0) * (1 + np.log(dense.clip(1))) * counts.idf.numpy())
        margins.append(values @ counts.span_weights.numpy() + counts.span_weights[0].item())
    np.testing.assert_allclose(slid, 4 * np.mean(margins, axis=0), atol=1e-9)


def test_both_solvers_reach_the_optimum_of_liblinear():
    generator = np.random.default_rng(0)
    rows = normalize(generator.random((300, 40)) * (generator.random((300, 40)) < 0.3) * (np.arange(40) > 0))
    labels, costs = (rows[:, 1:9].sum(1) + generator.normal(0, 0.2, 300) > 0.7) * 1, np.full(300, 3.0)
    wanted = LinearSVC(C=3, tol=1e-8).fit(rows, labels).decision_function(rows)
    weights, gram = linear_svm(csr_array(rows), labels, costs), (rows @ rows.T + 1).astype(np.float32)
    np.testing.assert_allclose(rows @ weights + weights[0], wanted, atol=0.05)
    np.testing.assert_allclose(gram @ kernel_svm(gram, labels, costs), wanted, atol=0.05)
