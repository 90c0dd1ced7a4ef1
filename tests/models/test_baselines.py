from collections import Counter

import numpy as np
import pytest
from examples import fit, labelled, synthetic
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.svm import LinearSVC

from tracecrf import Traces


def noisy(seed):
    """Overlapping classes with copies, short traces and counts of very different sizes."""
    generator = np.random.default_rng(seed)

    def traces(shares, count):
        lengths = np.exp(generator.uniform(0, 6, count)).astype(int)
        return [generator.choice(list("abcd"), length, p=shares).tolist() for length in lengths]

    normal = traces([0.4, 0.3, 0.2, 0.1], 60)
    return labelled(normal + normal[:20], traces([0.3, 0.3, 0.2, 0.2], 25))


def counts(data, n, *others):
    vectorizer = CountVectorizer(
        analyzer=lambda calls: [" ".join(calls[i : i + n]) for i in range(len(calls) - n + 1)]
    )
    return vectorizer.fit_transform(list(data.traces)), *(
        vectorizer.transform(list(o.traces)) for o in others
    )


@pytest.mark.parametrize("n", [1, 2, 5, 8])
def test_naive_bayes_equals_scikit_learn(n):
    data, test = noisy(0), noisy(1)
    matrix, test_matrix = counts(data, n, test)
    joint = MultinomialNB().fit(matrix, data.labels).predict_joint_log_proba(test_matrix)
    np.testing.assert_allclose(fit(data, "nb", n).score(test.traces), joint[:, 1] - joint[:, 0], atol=1e-9)


@pytest.mark.filterwarnings("ignore:Liblinear failed to converge")
@pytest.mark.parametrize("n", [1, 2, 4, 8])
def test_the_svm_reaches_the_objective_of_linear_svc(n):
    data = noisy(0)
    [matrix], signs = counts(data, n), 2.0 * data.labels - 1
    peer, ours = LinearSVC(dual=False, tol=1e-8).fit(matrix, data.labels), fit(data, "svm", n)

    def objective(weights, scores):
        return weights @ weights / 2 + (np.maximum(0, 1 - signs * scores) ** 2).sum()

    expected = objective(np.append(peer.coef_, peer.intercept_), peer.decision_function(matrix))
    reached = objective(np.append(ours.model.weights, ours.model.bias), ours.score(data.traces))
    assert reached == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("n", [1, 2, 4])
def test_markov_chains_equal_the_textbook_recursion(n):
    data = noisy(2)
    tests = [*noisy(3).traces.take(np.arange(12)), list("abzzab"), list("z")]

    def log_likelihood(label):
        members = list(data.traces.take(data.labels == label))
        seen = Counter(
            tuple(calls[i : i + k])
            for calls in members
            for k in range(1, n + 1)
            for i in range(len(calls) - k + 1)
        )

        def probability(context, call):
            shorter = probability(context[1:], call) if context else 1 / 5
            after = [seen[(*context, other)] for other in "abcd"]
            kinds = np.count_nonzero(after)
            return (seen[(*context, call)] + kinds * shorter) / (sum(after) + kinds) if kinds else shorter

        return np.log(len(members)) + np.array(
            [
                sum(np.log(probability(tuple(t[max(i - n + 1, 0) : i]), t[i])) for i in range(len(t)))
                for t in tests
            ]
        )

    scores = fit(data, "markov", n).score(Traces.from_calls(tests))
    np.testing.assert_allclose(scores, log_likelihood(1) - log_likelihood(0), atol=1e-9)


def test_stide_counts_the_mismatches_in_its_frame():
    detector = fit(labelled([list("ab" * 50)], []), "stide", 2, options={"frame": 10})
    padding = list("ab" * 500)
    close, apart = [*padding, "x", "a", "b", "x", *padding], [*padding, "x", *padding, "x", *padding]
    # An unknown call counts 1, and the window after it, whose last call is known, sqrt(1/2).
    scores = detector.score(Traces.from_calls([padding, apart, close])) + detector.threshold
    np.testing.assert_allclose(scores, [0, 1 + 0.5**0.5, 2 + 2**0.5], atol=0.01)


def test_stide_ignores_the_intrusions_that_it_is_given():
    data = synthetic()
    assert "execve" not in fit(data, "stide").model.vocabulary.names
