"""The alarm budget: a threshold from normal traces that the model was not fitted on.

If k of m such scores are above the threshold, a new normal trace is too with chance (k + 1) / (m + 1).
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.splits import grouped_folds
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus
from tracecrf.traces import sorted_unique

DEFAULT_BUDGET = 0.01
"""For models that have no threshold of their own."""

_FOLDS = 5
_FOLDS_OF_RECORDINGS = 20
"""So that a fold seldom holds every start of a server."""
_PARTS = 10
_WANTED_ALARMS = 10
ONE_OFFS = 5

Train = Callable[[Corpus], Model]


def fit_within_budget(
    corpus: Corpus, train: Train, named_budget: float | None, seed: int, note: Callable[[str], None]
) -> tuple[Model, float]:
    """A model and its threshold. With no budget named, the threshold also keeps clear of normal scores."""
    budget = DEFAULT_BUDGET if named_budget is None else named_budget
    if corpus.labels.any():
        model, scores = _fit_without(corpus, train, _calibration_set(corpus, budget, seed))
    elif (model := train(corpus)).normal_scores is not None:
        threshold = budget_threshold(model.normal_scores, budget, 0, model.cautious_threshold(), note)
        return model, 0.0 if named_budget is None else threshold
    else:
        pieces = corpus.with_enough_normal_groups()
        if pieces.recorded:
            pieces = pieces.take(np.flatnonzero(pieces.comparable()))
        scores = _cross_fitted_scores(pieces, train, seed)

    cautious = model.cautious_threshold()
    if named_budget is None:
        return model, budget_threshold(scores, budget, ONE_OFFS, cautious, note, model.with_headroom)
    return model, budget_threshold(scores, budget, 0, cautious, note)


def budget_threshold(
    scores: NDArray[np.float64],
    budget: float,
    one_offs: int,
    cautious: float,
    note: Callable[[str], None] = lambda note: None,
    with_headroom: Callable[[float], float] = float,
) -> float:
    """It is at least `cautious` if the scores are too few for the budget.

    What happens once, such as a server's start, looks like an intrusion when it is held out. Up to `one_offs`
    scores may pass on that account.
    """
    allowed, lowest = math.floor(budget * (len(scores) + 1) + 1e-9) - 1, -np.inf
    if allowed < 0:
        allowed, lowest = 0, cautious
        needed = f"{math.ceil(1 / budget) - 1:,}" if budget else "endlessly many"
        note(
            f"There are too few normal traces to support an alarm budget of {budget:g}, which takes {needed} "
            "to set the threshold by. The false alarm rate may be higher."
        )
    allowed = max(allowed, min(one_offs, len(scores) // 10))
    return max(with_headroom(float(np.sort(scores)[-1 - allowed])), lowest) if len(scores) else lowest


def _calibration_set(corpus: Corpus, budget: float, seed: int) -> NDArray[np.bool_]:
    """A fifth to a half of the normal groups. A refit would shift the scores, so they stay out for good."""
    spare = ~np.isin(corpus.groups, corpus.groups[corpus.labels == 1])
    held_out = np.zeros(len(spare), bool)
    if len(sorted_unique(corpus.groups[spare])) > 1:
        folds = grouped_folds(corpus.labels[spare], corpus.groups[spare], _PARTS, seed)
        parts, part_of_trace = np.unique(folds, return_inverse=True)
        share = np.clip(_WANTED_ALARMS / max(budget * spare.sum(), 1), 0.2, 0.5)
        held_out[spare] = part_of_trace < max(int(share * len(parts)), 1)
    return held_out


def _cross_fitted_scores(corpus: Corpus, train: Train, seed: int) -> NDArray[np.float64]:
    """A model of normal traces alone only gets more lenient with more of them, so all can serve twice."""
    if not len(corpus.labels):
        return np.zeros(0)
    folds = grouped_folds(
        corpus.labels, corpus.groups, _FOLDS_OF_RECORDINGS if corpus.recorded else _FOLDS, seed
    )
    parts = [folds == fold for fold in np.unique(folds)]
    return np.concatenate([[], *(_fit_without(corpus, train, part)[1] for part in parts if not part.all())])


def _fit_without(corpus: Corpus, train: Train, held_out: NDArray[np.bool_]) -> tuple[Model, NDArray]:
    rest = corpus.take(np.flatnonzero(~held_out))
    model = train(rest)
    sequences, copies = np.unique(corpus.sequence_ids[held_out], return_counts=True)
    return model, np.repeat(model.score_whole(corpus.traces.take(sequences)), copies)
