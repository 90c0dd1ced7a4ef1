"""What is settled after gradient descent: the poolings' weights, and the threshold."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from tracecrf.features.frames import Frames
from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.model import Tagger
from tracecrf.training.bags import Bags
from tracecrf.training.settings import NormalOnly, Validation
from tracecrf.training.thresholds import DEFAULT_BUDGET, budget_threshold

_LEAST_LOSS = 0.01
"""Losses below this are all as good as 0."""
_SHIFTS = 8 * np.sinh(np.arange(-8, 129) / 32)


@dataclass(frozen=True)
class Scores:
    values: NDArray[np.float64]
    intrusive: NDArray[np.bool_]
    weights: NDArray[np.float64]

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*map(np.append, astuple(self), astuple(other)))

    @property
    def intrusions(self) -> float:
        return float(self.weights @ self.intrusive)

    def errors(self, alarms: NDArray) -> float:
        """1 - F1, on the scale of a count of errors. A plain count would favour never raising an alarm."""
        intrusions, raised = self.intrusions, self.weights @ alarms
        caught = self.weights @ (alarms * self.intrusive)
        return float(2 * intrusions * (1 - 2 * caught / (intrusions + raised)))

    def suffice(self, threshold: float, errors_per_intrusion: float) -> bool:
        return self.errors(self.values > threshold) <= errors_per_intrusion * self.intrusions

    def threshold(self, normal_margin: float, price: float) -> float:
        """The threshold with the fewest errors, near misses counting in part.

        Normal traces are far commoner in use than in training, so they get `normal_margin` times the room.
        A raised threshold also misses new kinds of attack, so a move has a `price`, in errors.
        """
        slopes = np.where(self.intrusive, 1.0, 1 / normal_margin)
        errors = [self.errors(expit(slopes * (self.values - shift))) for shift in _SHIFTS]
        return float(_SHIFTS[np.argmin(errors + price * np.log1p(np.abs(_SHIFTS) / 8))])


@dataclass(frozen=True)
class NormalTraces:
    """The distinct normal traces of a training corpus."""

    whole: Frames
    groups: NDArray[np.int64]
    copies: NDArray[np.int64]
    guard_peaks: NDArray[np.float64]
    recorded: bool

    @classmethod
    def of(cls, corpus: Corpus, tagger: Tagger) -> "NormalTraces":
        normal = np.flatnonzero(corpus.comparable())
        sequences, first, copies = np.unique(
            corpus.sequence_ids[normal], return_index=True, return_counts=True
        )
        whole, groups = (
            corpus.sequences.frames(tagger.vocabulary).take(sequences),
            corpus.groups[normal[first]],
        )
        return cls(whole, groups, copies, tagger.guard.left_out_peaks(whole, groups), corpus.recorded)


def reweigh_poolings(tagger: Tagger, losses: list[float], sharpness: float) -> None:
    """Moves weight to the supervised poolings with the lowest validation losses."""
    loss_of = dict(zip(tagger.weights, losses, strict=True))
    names = [name for name in tagger.frame_poolings if tagger.network.pooling(name).supervised]
    given = np.array([tagger.weights[name] for name in names])
    earned = given * np.array([loss_of[name] + _LEAST_LOSS for name in names]) ** -sharpness
    for name, weight in zip(names, earned, strict=True):
        tagger.weights[name] = float(weight * given.sum() / earned.sum())


def scores_of(tagger: Tagger, corpus: Corpus, chain_alone: bool = False) -> Scores:
    bags, whole = Bags.of(corpus), corpus.sequences.frames(tagger.vocabulary)
    scores = tagger.chain_scores(whole) if chain_alone else tagger.whole_scores(whole)
    return Scores(bags.highest(scores), bags.intrusive, bags.weights)


def chain_suffices(chain: Tagger, train: Corpus, validation: Corpus, rules: Validation) -> bool:
    """Whether a chain makes so few errors, on both splits together, that no other pooling need be trained."""
    scores = scores_of(chain, train) + scores_of(chain, validation)
    return scores.suffice(scores.threshold(rules.normal_margin, rules.price), rules.tolerated_errors)


def choose_poolings(tagger: Tagger, train: Corpus, validation: Corpus, rules: Validation) -> Scores:
    """Where the chain makes few errors, it works alone, and so alerts at once. Gives the scores that hold.

    A small validation split can be lucky, so the chain must do as well on the traces that it was trained on.
    """
    mixed = scores_of(tagger, validation)
    if not (tagger.chain_name and tagger.frame_poolings):
        return mixed
    by_chain = scores_of(tagger, validation, chain_alone=True)
    threshold = by_chain.threshold(rules.normal_margin, rules.price)
    chain_errors = by_chain.errors(by_chain.values > threshold)
    far_better = 2 * (chain_errors + 1) < mixed.errors(mixed.values > mixed.threshold(1.0, rules.price))
    if far_better or (
        by_chain.suffice(threshold, rules.tolerated_errors)
        and scores_of(tagger, train, chain_alone=True).suffice(threshold, rules.tolerated_errors)
    ):
        tagger.keep([tagger.chain_name])
        return by_chain
    return mixed


def choose_without_attacks(tagger: Tagger, normal: NormalTraces, rules: NormalOnly) -> None:
    """Where normal traces seldom have a stretch of their own, the chain works alone."""
    odd = normal.guard_peaks[1] > 2 * tagger.vocabulary.ngram  # More than two stray calls would make.
    unsupervised = [name for name in tagger.weights if not tagger.network.pooling(name).supervised]
    tagger.keep(
        [tagger.chain_name, *(unsupervised if odd.mean() >= rules.irregular or not tagger.chain_name else ())]
    )


def threshold_with_attacks(tagger: Tagger, train: Corpus, validated: Scores, rules: Validation) -> float:
    """The training scores keep the threshold in step with this very fit. Alone, they would flatter it."""
    scores = validated + scores_of(tagger, train)
    return scores.threshold(1.0 if tagger.frame_poolings else rules.normal_margin, rules.price)


def threshold_without_attacks(
    tagger: Tagger,
    normal: NormalTraces,
    validated: Scores | None,
    budget: float | None,
    one_offs: int,
    rules: NormalOnly,
    note: Callable[[str], None],
) -> float:
    """With no budget named, it also keeps clear of the normal scores."""
    scores = np.repeat(tagger.whole_scores(normal.whole, normal.groups), normal.copies)
    # In recordings, the validation split may hold all that there is of a program.
    if validated and not normal.recorded:
        scores = np.append(scores, validated.values)
    # With no validation split to go by, the chain's threshold is even odds.
    cautious = -np.inf if validated and len(scores) else 0.0
    if budget is not None:
        return budget_threshold(scores, budget, 0, cautious, note)
    threshold = budget_threshold(scores, DEFAULT_BUDGET, one_offs, cautious, note)
    if tagger.frame_poolings or not len(scores):
        return threshold
    return threshold + max(rules.headroom * (threshold - float(np.median(scores))), rules.margin)
