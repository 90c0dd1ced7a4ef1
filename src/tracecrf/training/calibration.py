"""Sets the tagger's thresholds, from the scores of traces that it was not trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.padding import padded
from tracecrf.datasets.splits import grouped_folds, without_copies
from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.model import Tagger
from tracecrf.models.tagger.scoring import PROCESS, WINDOWS
from tracecrf.models.tagger.settings import NormalOnly, Settings, Validation
from tracecrf.training.bags import Bags
from tracecrf.training.thresholds import DEFAULT_BUDGET, ONE_OFFS, budget_threshold

_SHIFTS = 8 * np.sinh(np.r_[-48:64, 64:320:8] / 64)
_MARGINS_AT_ONCE = 1 << 21
_MOST_PADDED = 600
"""Traces of each class, in one fold."""
_LONGEST_PADDED = 250_000
_PADDED_WEIGHT = 0.25
_MOST_ALARMS = 0.25
"""Of normal traces. Where the classes look alike, flagging everything would have the best F1."""
_ROOM_BESIDE_RULES = 1.0
"""In nats. Beside rules, a normal trace that comes this near to a threshold counts as a false alarm."""
_MOST_ODD = 0.01
_SPARE_PRICE = 0.1
"""The share of the price that a path pays if it only adds to the others."""
_FEW_ERRORS = 0.05, 0.002
"""Per intrusion, or per trace. With no more, further folds would hardly move a threshold."""
_FEWEST_INTRUSIONS = 10
OFF = 1e4
"""The threshold of a path that plays no part."""


def inner_folds(corpus: Corpus, count: int, seed: int) -> Iterator[tuple[Corpus, Corpus]]:
    """Grouped folds that leave each class on both sides. What both sides hold is only trained on."""
    bags, copies = Bags.of(corpus), 2 * corpus.sequence_ids + corpus.labels
    folds = grouped_folds(bags.intrusive, bags.groups, count, seed)
    for fold in range(count):
        held_out = np.isin(corpus.groups, bags.groups[folds == fold])
        train = np.flatnonzero(~held_out)
        validation = without_copies(np.flatnonzero(held_out), train, copies)
        if set(corpus.labels[train]) == set(corpus.labels[validation]) == set(corpus.labels):
            yield corpus.take(train), corpus.take(validation)


@dataclass(frozen=True)
class Scores:
    log_odds: NDArray[np.float64]
    """Paths by traces."""
    intrusive: NDArray[np.bool_]
    weights: NDArray[np.float64]
    is_padded: NDArray[np.bool_]

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*(np.concatenate(column, axis=-1) for column in zip(*map(astuple, parts), strict=True)))

    def errors(self, alarms: NDArray, padded: bool) -> NDArray[np.float64]:
        """1 - F1, on the scale of a count of errors. A plain count would favour never raising an alarm."""
        weights = self.weights * (self.is_padded == padded)
        intrusions, caught = weights @ self.intrusive, alarms @ (weights * self.intrusive)
        return 2 * intrusions * (1 - 2 * caught / (intrusions + alarms @ weights + 1e-9))

    def has_few_errors(self, thresholds: NDArray[np.float64]) -> bool:
        plain, alarms = self.intrusive[~self.is_padded], (self.log_odds - thresholds[:, None]).max(axis=0) > 0
        few = max(np.multiply(_FEW_ERRORS, [plain.sum(), len(plain)]))
        return bool(plain.sum() >= _FEWEST_INTRUSIONS and self.errors(alarms, False) <= few)

    def excess(self, alarms: NDArray, padded: bool, allowed: float) -> NDArray[np.float64]:
        """The false alarms beyond a share of the normal traces, as a count of errors."""
        normal = (self.is_padded == padded) & ~self.intrusive
        return (alarms @ normal / max(normal.sum(), 1) - allowed).clip(min=0) * self.weights.sum()


def held_out_scores(tagger: Tagger, corpus: Corpus, seed: int) -> Scores:
    """Of the traces as they are and, where there are attacks, amid normal calls."""
    bags, padding = Bags.of(corpus), Settings.of(tagger.options).validation.padding
    log_odds = bags.highest(tagger.whole_log_odds(corpus.traces))
    plain = Scores(log_odds, bags.intrusive, bags.weights, np.zeros(len(bags), bool))
    sequences = bags.contents.indices[bags.contents.indptr[:-1]]
    is_short = (np.diff(bags.contents.indptr) == 1) & (corpus.traces.lengths[sequences] < _LONGEST_PADDED)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(is_short))
    by_class = [order[bags.intrusive[order] == label] for label in (0, 1)]
    if len(tagger.paths) == 1 or not all(map(len, by_class)):
        return plain
    chosen = np.concatenate([members[:_MOST_PADDED] for members in by_class])
    labels, apart = bags.intrusive[chosen].astype(np.int8), np.arange(len(chosen))
    data = LabelledTraces(corpus.traces.take(sequences[chosen]), labels, apart, apart)
    weights = bags.weights[chosen] * np.maximum(np.array([*map(len, by_class)]) / _MOST_PADDED, 1)[labels]
    log_odds = tagger.whole_log_odds(padded(data, apart, padding, seed))
    log_odds[np.array(tagger.paths) == PROCESS] = -OFF  # Pieces of several processes are not one.
    return Scores.joined([plain, Scores(log_odds, labels == 1, weights, np.ones(len(chosen), bool))])


def are_enough(tagger: Tagger, held_out: Sequence[Scores]) -> bool:
    """Whether these folds tell as much as more would."""
    scores, options = Scores.joined(held_out), Settings.of(tagger.options).validation
    if len(held_out) >= options.most_fits or not scores.intrusive.any():
        return True
    return scores.has_few_errors(_with_attacks(tagger, scores, options))


def calibrate(tagger: Tagger, train: Corpus, held_out: Sequence[Scores]) -> None:
    settings, scores = Settings.of(tagger.options), Scores.joined(held_out) if held_out else None
    if not train.labels.any():
        thresholds = _without_attacks(tagger, train, scores, settings.normal_only)
    elif scores:
        has_rules = (
            train.recorded and train.traces.process_table is not None and train.traces.objects is not None
        )
        thresholds = _with_attacks(tagger, scores, settings.validation, has_rules)
    else:
        thresholds = np.zeros(len(tagger.paths))
    tagger.threshold.copy_(torch.from_numpy(thresholds).squeeze())


def _with_attacks(
    tagger: Tagger, scores: Scores, options: Validation, has_rules: bool = False
) -> NDArray[np.float64]:
    """Each path in turn adds what it can to those before it.

    The chain leads if it makes few errors, since it alerts at once. Otherwise the path that reads most leads,
    since it is the steadiest.

    In recordings of a service, many attacks show only in an object, and the rules catch those. To catch them
    too, the tagger would flag normal processes, so there it keeps to the default alarm budget.
    """
    room = np.zeros_like(scores.log_odds)
    if not tagger.frame_poolings:  # Normal traces are far commoner in use, and the chain has no bound.
        room[0, ~scores.intrusive] = options.normal_margin
    log_odds, thresholds = scores.log_odds + room, np.full(len(room), OFF)

    def mistakes(margins: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each row, the errors, near misses counting in part, and the false alarms beyond the limits."""
        chances = torch.from_numpy(margins).sigmoid().numpy()  # Faster than SciPy's expit.
        alarms = (margins > 0).astype(np.float64)
        errors = scores.errors(chances, False) + _PADDED_WEIGHT * scores.errors(chances, True)
        excess = scores.excess(alarms, False, _MOST_ALARMS)
        excess += scores.excess(alarms, True, options.padded_alarms)
        if has_rules:
            excess += scores.excess(margins > -_ROOM_BESIDE_RULES, False, DEFAULT_BUDGET) / DEFAULT_BUDGET
        return errors + excess

    def settle(path: int, price: float) -> None:
        """Takes the threshold with the fewest mistakes.

        A raised threshold also misses new kinds of attack, so a move from even odds has a price, in errors.
        """
        others = np.delete(log_odds - thresholds[:, None], path, 0).max(axis=0, initial=-OFF)
        parts = np.array_split(_SHIFTS, 1 + len(_SHIFTS) * len(others) // _MARGINS_AT_ONCE)
        costs = np.concatenate(
            [mistakes(np.maximum(log_odds[path] - part[:, None], others)) for part in parts]
        )
        thresholds[path] = _SHIFTS[np.argmin(costs + price * np.log1p(np.abs(_SHIFTS) / 8))]

    order = list(range(len(thresholds)))
    settle(0, options.price)
    if not scores.has_few_errors(thresholds):
        thresholds[0], order = OFF, order[::-1]
        # Where normal traces have odd stretches, a long enough one would pass any threshold of the chain's.
        is_odd = scores.log_odds[0, ~(scores.intrusive | scores.is_padded)] > 0
        if len(order) > 1 and is_odd.mean() > _MOST_ODD:
            order.pop()
    for path in order:
        settle(path, options.price * (1 if path in (0, order[0]) else _SPARE_PRICE))
    return thresholds


def _without_attacks(tagger: Tagger, train: Corpus, held_out: Scores | None, options: NormalOnly) -> NDArray:
    """Each normal trace is scored with its own group left out. Also keeps the scores, for an alarm budget."""
    sequences, groups, copies = train.distinct(train.comparable())
    log_odds = np.repeat(tagger.whole_log_odds(train.traces.take(sequences), groups), copies, axis=1)
    # In recordings, the validation split may hold all that there is of a program.
    if held_out and not train.recorded:
        log_odds = np.hstack([log_odds, held_out.log_odds])
    # With no validation split to go by, the chain's threshold is even odds.
    cautious = -np.inf if held_out and log_odds.size else 0.0
    limits = {
        path: budget_threshold(scores, DEFAULT_BUDGET, ONE_OFFS * train.is_cut, cautious)
        for path, scores in zip(tagger.paths, log_odds, strict=True)
    }
    if log_odds.size and not tagger.frame_poolings:
        chain, usual = log_odds[0], float(np.median(log_odds[0]))
        if PROCESS in limits and np.mean(chain > usual + options.margin) > options.irregular:
            limits[WINDOWS] = chain.max()  # The comparison of whole processes has the chain in it.
        elif PROCESS in limits:  # A process that is merely cut short, or long, must raise no alarm.
            limits[PROCESS] = OFF
        limits[WINDOWS] += max(options.headroom * (limits[WINDOWS] - usual), options.margin)
    thresholds = np.array(list(limits.values()))
    tagger.normal_scores = (log_odds - thresholds[:, None]).max(axis=0)
    return thresholds
