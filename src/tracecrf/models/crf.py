"""The default detector: a CRF over embedded n-grams, pooled to a trace label."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.models import chain, profile
from tracecrf.models.bags import Bags
from tracecrf.models.base import INCIDENTAL_CALLS, Solver
from tracecrf.models.calibration import HeldOut
from tracecrf.models.chain import Chain
from tracecrf.models.chain_fitting import ChainFitter
from tracecrf.models.corpus import Corpus
from tracecrf.models.ngram_model import NgramModel
from tracecrf.models.profile import Profile
from tracecrf.models.profile_fitting import ProfileFitter

_INNER_FOLDS = 3
_TOLERATED_ERRORS = 0.05
"""Errors per intrusion, below which the chain is left to work alone."""
_REQUIRED_GAIN = 0.2
"""The share of the chain's errors that the profile must remove to be kept."""


class ChainModel(NgramModel):
    """A trace's score is that of its best intrusive stretch or, with a profile, of its worst frame if higher.

    Both are maxima, so length alone neither raises an alarm nor hides a late attack.
    """

    incidental = INCIDENTAL_CALLS
    iterative = True
    monotone = True

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(index)
        self.chain, self.profile = Chain(index), Profile(index)

    @property
    def window_state_type(self) -> np.dtype:
        return np.dtype(chain.STATE + (profile.STATE if len(self.profile) else []))

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        uncut, corpus = corpus, corpus.with_enough_normal_groups()
        bags = Bags.of(corpus)
        everything = np.ones(len(bags), bool)
        chains = ChainFitter(corpus, bags, solver)
        self.chain = chains.fit(everything)
        folds = solver.folds(bags.intrusive, bags.groups, _INNER_FOLDS)
        if len(np.unique(2 * folds + bags.intrusive)) < 2 * _INNER_FOLDS:
            return

        by_chain = _cross_validate(chains, folds)
        held_out = HeldOut(bags.intrusive, bags.weights)
        threshold = held_out.threshold(by_chain)
        intrusions = bags.weights[bags.intrusive].sum()
        # Pieces of traces would teach the profile that normal frames are short.
        if corpus is uncut and held_out.errors(by_chain > threshold) > 1 + _TOLERATED_ERRORS * intrusions:
            profiles = ProfileFitter(corpus, bags, self.chain)
            by_profile = _cross_validate(profiles, folds)
            scored = ~np.isnan(by_profile)
            by_chain, by_profile = by_chain[scored], by_profile[scored]
            held_out = HeldOut(bags.intrusive[scored], bags.weights[scored])
            profile_threshold = held_out.threshold(by_profile)
            raised = held_out.threshold(by_chain, by_profile - profile_threshold)
            errors = held_out.errors((by_chain > raised) | (by_profile > profile_threshold))
            if _worth_keeping(errors, held_out.errors(by_chain > threshold)):
                self.profile, threshold = profiles.fit(everything), raised
                self.profile.bias -= profile_threshold
        self.chain.set_transitions(self.chain.enter - threshold, self.chain.stay)

    def advance_windows(self, states: NDArray, windows: Windows) -> NDArray[np.float64]:
        levels = self.chain.advance(states, windows)
        if len(self.profile):
            self.profile.advance(states, windows, levels)
        return levels

    def score(self, states: NDArray) -> NDArray[np.float64]:
        peaks = self.chain.peaks(states)
        return np.maximum(peaks, self.profile.score(states)) if len(self.profile) else peaks

    def window_evidence(self, windows: Windows) -> NDArray[np.float64]:
        return self.chain.gains[windows.rows]

    def window_tags(self, windows: Windows, threshold: float) -> NDArray[np.bool_]:
        return self.chain.tags(windows, threshold)

    def transitions(self) -> NDArray[np.float64]:
        return self.chain.crf.transitions.numpy(force=True)


def _worth_keeping(errors_with_profile: float, errors_without: float) -> bool:
    return 1 + errors_with_profile < (1 - _REQUIRED_GAIN) * errors_without


def _cross_validate(fitter: ChainFitter | ProfileFitter, folds: NDArray[np.int64]) -> NDArray[np.float64]:
    scores = np.empty(len(folds))
    for fold in range(_INNER_FOLDS):
        scores[folds == fold] = fitter.held_out_scores(folds == fold)
    return scores
