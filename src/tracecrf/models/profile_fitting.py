"""Fits the profile: a kernel SVM over frames, whose support vectors become the prototypes."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import vstack

from tracecrf.jit import kernel
from tracecrf.models import chain as chains
from tracecrf.models.bags import Bags
from tracecrf.models.base import batches
from tracecrf.models.chain import Chain
from tracecrf.models.corpus import Corpus
from tracecrf.models.profile import FRAME, MAX_FEATURES, MAX_PROTOTYPES, STATE, Frames, Profile, Prototypes
from tracecrf.traces import offsets_of

_MAX_FRAMES = 30_000
_ADDED_PER_ROUND = 512
_MAX_ROUNDS = 10
_TOLERANCE = 0.02
_NORMAL_COST, _INTRUSION_COST = 3.0, 4.5
_BIAS = -0.5
"""Fixed below 0, so that only likeness to an intrusion can raise an alarm."""
_SCALE = 20.0
"""Turns the SVM's margin of 1 into a score like the chain's for a clear case."""


class ProfileFitter:
    """Normal traces give all their frames. An intrusive bag gives the one where the chain peaks."""

    def __init__(self, corpus: Corpus, bags: Bags, chain: Chain) -> None:
        self.corpus, self.bags = corpus, bags
        self.describer = Profile(corpus.index)
        generator = np.random.default_rng(0)
        lengths = np.diff(corpus.sequences.offsets)
        normal = generator.permutation(np.flatnonzero(~bags.intrusive))
        frame_counts = 1 + lengths[bags.first_sequences[normal]] // FRAME
        normal = normal[np.cumsum(frame_counts) - frame_counts < _MAX_FRAMES]
        intrusive = generator.permutation(np.flatnonzero(bags.intrusive))[:_MAX_FRAMES]

        parts, owners = [self._witnesses(chain, intrusive)], [intrusive]
        windows = corpus.sequences.windows(bags.first_sequences[normal])
        for part in batches(windows.offsets):
            states = np.zeros(part.stop - part.start, STATE)
            whole, _, traces = self.describer.whole_frames(states, windows.part(part))
            parts += [whole, self.describer.last_frames(states)]
            owners += [normal[part][traces], normal[part]]
        features = vstack([part.features for part in parts], "csr")
        uses = np.bincount(features.indices, minlength=features.shape[1])
        features.data[np.isin(features.indices, np.argsort(-uses, kind="stable")[MAX_FEATURES:])] = 0
        features.eliminate_zeros()
        order = generator.permutation(features.shape[0])
        self.frames = Frames(features, np.concatenate([part.log_lengths for part in parts]))[order]
        self.bag_of_frame = np.concatenate(owners)[order]

    def _witnesses(self, chain: Chain, bags: NDArray[np.int64]) -> Frames:
        pairs = []
        for bag in bags:
            windows = self.corpus.sequences.windows(self.bags.sequences_of(bag))
            peak = int(chain.advance(np.zeros(len(windows), chains.STATE), windows).argmax())
            trace = np.searchsorted(windows.offsets, peak, side="right") - 1
            first, stop = windows.offsets[trace : trace + 2]
            start = max(first, min(peak - FRAME // 2, stop - FRAME))
            pairs.append(self.describer.pairs(windows.rows[start : min(start + FRAME, stop)]))
        return self.describer.describe(np.concatenate(pairs), offsets_of([len(frame) for frame in pairs]))

    def fit(self, members: NDArray[np.bool_]) -> Profile:
        """Rounds of: solve for a working set, then swap its idle frames for those most in the wrong."""
        chosen = np.flatnonzero(members[self.bag_of_frame])
        frames, bags = self.frames[chosen], self.bag_of_frame[chosen]
        signs = np.where(self.bags.intrusive[bags], 1.0, -1.0)
        costs = self.bags.weights[bags] * np.where(signs > 0, _INTRUSION_COST, _NORMAL_COST)
        wanted = 1 - signs * _BIAS
        duals, shortfall = np.zeros(len(frames)), np.ones(len(frames))
        for _ in range(_MAX_ROUNDS):
            idle = np.flatnonzero((duals == 0) & (shortfall > _TOLERANCE))
            if not len(idle):
                break
            added = idle[np.argsort(-shortfall[idle], kind="stable")[:_ADDED_PER_ROUND]]
            kept = np.argsort(-duals, kind="stable")[
                : min(np.count_nonzero(duals), MAX_PROTOTYPES - len(added))
            ]
            working = np.concatenate([kept, added])
            prototypes = Prototypes(frames[working])
            likeness = prototypes.likeness(frames[working]).numpy()
            solved = _solve_dual(likeness, signs[working], wanted[working], costs[working], duals[working])
            duals[:] = 0
            duals[working] = solved
            others = np.flatnonzero(duals == 0)
            shortfall[others] = wanted[others] - signs[others] * prototypes.vote(
                frames[others], torch.from_numpy(solved * signs[working])
            )
        profile, support = Profile(self.corpus.index), np.flatnonzero(duals)
        profile.adopt(frames[support], _SCALE * (duals * signs)[support], _SCALE * _BIAS)
        return profile

    def held_out_scores(self, members: NDArray[np.bool_]) -> NDArray[np.float64]:
        """The scores of the member bags, from a fit on the others. NaN for those past the cap on frames."""
        profile = self.fit(~members)
        chosen = np.flatnonzero(members[self.bag_of_frame])
        scores = np.full(len(members), np.nan)
        np.fmax.at(scores, self.bag_of_frame[chosen], profile.judge(self.frames[chosen]))
        return scores[members]


@kernel
def _solve_dual(
    likeness: NDArray, signs: NDArray, wanted: NDArray, costs: NDArray, duals: NDArray
) -> NDArray:
    """Coordinate descent on the dual of the hinge loss: duals in [0, cost] that give the wanted margins."""
    outputs = np.zeros(len(signs))
    steps, duals = duals, np.zeros(len(signs))
    for sweep in range(200):
        largest = 0.0
        for frame in range(len(signs)):
            step = steps[frame]
            if sweep:
                step = (wanted[frame] - signs[frame] * outputs[frame]) / max(likeness[frame, frame], 1e-3)
                step = min(max(step, -duals[frame]), costs[frame] - duals[frame])
            if step:
                duals[frame] += step
                largest = max(largest, abs(step))
                for other in range(len(signs)):
                    outputs[other] += step * signs[frame] * likeness[frame, other]
        if sweep and largest < _TOLERANCE / 4:
            break
    return duals
