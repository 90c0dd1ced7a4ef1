"""Fits the chain to labels that say only whether a bag holds an intrusion somewhere."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad, softplus

from tracecrf.crf.lookup import Chains, log_partition
from tracecrf.features.ngrams import NgramIndex
from tracecrf.jit import kernel
from tracecrf.models.bags import Bags
from tracecrf.models.base import Solver, batches
from tracecrf.models.chain import STATE, Chain, chain_scores
from tracecrf.models.corpus import Corpus
from tracecrf.models.sparse import SparseMatrix


@dataclass(frozen=True)
class Prior:
    """The mean and spread of a Gaussian prior on each kind of weight, in nats.

    With these means, a stretch is intrusive after about 30 unfamiliar windows or 10 unknown calls in a row.
    """

    enter: tuple[float, float] = (-14.0, 1.0)
    stay: tuple[float, float] = (-0.5, 0.1)
    """Kept below 0, so that evidence fades and a long normal process gathers none."""
    novelty: tuple[float, float] = (1.0, 0.3)
    """For a window that is unfamiliar at every length."""
    unknown_call: float = 1.0
    """On top of that, for a call that no normal trace makes."""
    window: float = 3.0
    """The spread of a window's own weights, summed over its suffixes."""
    contrast: tuple[float, float] = (5.0, 10.0)
    """Shared by all n-grams, in proportion to how common they are in intrusions and how rare otherwise.
    Without it the chain learns one telling spot per attack, and ignores the rest."""


PRIOR = Prior()
_ITERATIONS = 60
"""Enough where the chain can tell the classes apart. Where it cannot, more only memorise the training set."""
_LOSS_KNEE = 10.0
"""Past this, a bag's loss grows only as a logarithm: a mislabelled one must not decide the fit."""


class ChainFitter:
    """Prepares a corpus once, for fits on any part of it."""

    def __init__(self, corpus: Corpus, bags: Bags, solver: Solver) -> None:
        self.corpus, self.bags, self.solver = corpus, bags, solver
        # The CRF sees each sequence once per label. Its rows depend on the label, since a normal trace
        # must not make its own windows familiar.
        contents = bags.contents
        keys = 2 * contents.indices + np.repeat(bags.intrusive, np.diff(contents.indptr))
        keys, columns = np.unique(keys, return_inverse=True)
        self.bags_by_chains = csr_array((contents.data, columns, contents.indptr))
        sequences, labels = np.divmod(keys, 2)
        counts = corpus.sequences.counts[sequences]
        used = np.zeros((2, corpus.index.size), bool)
        used[np.repeat(labels, np.diff(counts.indptr)), counts.indices] = True
        self.row_labels, self.row_nodes = np.nonzero(used)
        windows = corpus.sequences.windows(sequences)
        _relabel(windows.rows, windows.offsets, labels, (np.cumsum(used, dtype=np.int32) - 1).reshape(2, -1))
        self.chains = Chains(windows.rows, windows.offsets)

    def fit(self, members: NDArray[np.bool_]) -> Chain:
        """Maximises the posterior, given the labels of the member bags."""
        corpus, index, device = self.corpus, self.corpus.index, self.solver.device
        traces = members[self.bags.bag_of_trace]
        normal, attack = (corpus.group_frequencies(traces & (corpus.labels == label)) for label in (0, 1))
        weighted = (attack > 0) | (normal > 1)
        familiar = np.stack([_familiar_orders(index, normal > 1), _familiar_orders(index, normal > 0)])
        matrix = _features(index, weighted, self.row_nodes, familiar[self.row_labels, self.row_nodes])
        features, bags = SparseMatrix(matrix, device), SparseMatrix(self.bags_by_chains[members], device)

        intrusive, importance = self.bags.intrusive[members], self.bags.weights[members]
        importance[intrusive] *= np.sqrt(importance[~intrusive].sum() / importance[intrusive].sum())
        arrays = (
            np.where(intrusive, -1.0, 1.0),
            importance,
            *_prior(index.n, normal[weighted], attack[weighted]),
        )
        signs, weights, means, spreads, contrasts = (torch.from_numpy(array).to(device) for array in arrays)
        deviations = torch.zeros_like(means, requires_grad=True)

        def current() -> Tensor:
            values = means + spreads * deviations
            return values[:-1] + contrasts * values[-1]

        def loss() -> Tensor:
            values = current()
            table = pad(features.times(values[:-2])[:, None], (1, 0))
            log_z = bags.times(log_partition(table, self.chains, *chain_scores(values[-2], values[-1])))
            log_odds = log_z + torch.log(-torch.expm1(-log_z.clamp(min=1e-100)))
            losses = _LOSS_KNEE * torch.log1p(softplus(signs * log_odds) / _LOSS_KNEE)
            return weights @ losses + deviations @ deviations / 2

        self.solver.minimize([deviations], loss, _ITERATIONS)
        values = current().detach().cpu()
        chain = Chain(index)
        chain.embedding.weight[np.append(weighted, np.ones(index.n, bool)), 0] = values[:-2]
        chain.familiar_orders.copy_(torch.from_numpy(familiar[1]))
        chain.set_transitions(*values[-2:].tolist())
        return chain

    def held_out_scores(self, members: NDArray[np.bool_]) -> NDArray[np.float64]:
        """The scores of the member bags, from a fit on the others."""
        chain = self.fit(~members)
        chosen = np.unique(self.bags.contents[members].indices)
        windows = self.corpus.sequences.windows(chosen)
        peaks = np.zeros(len(self.corpus.sequences))
        for part in batches(windows.offsets):
            states = np.zeros(part.stop - part.start, STATE)
            chain.advance(states, windows.part(part))
            peaks[chosen[part]] = chain.peaks(states)
        return self.bags.highest(peaks)[members]


def _prior(n: int, normal: NDArray, attack: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Means and spreads of: n-grams, novelty, enter, stay, contrast. Then each one's share of the last."""
    ngrams = np.tile([0.0, PRIOR.window / np.sqrt(n)], (len(normal), 1))
    novelty = np.tile(PRIOR.novelty / np.array([n, np.sqrt(n)]), (n, 1))
    novelty[0, 0] += PRIOR.unknown_call
    means, spreads = np.vstack([ngrams, novelty, PRIOR.enter, PRIOR.stay, PRIOR.contrast]).T.copy()
    in_normal, in_attack = (np.log1p(counts) / np.log1p(counts.max(initial=1)) for counts in (normal, attack))
    return means, spreads, np.pad(in_attack * (1 - in_normal) ** 2 / n, (0, n + 2))


def _familiar_orders(index: NgramIndex, familiar: NDArray[np.bool_]) -> NDArray[np.uint8]:
    longest = index.longest_suffix(familiar)
    return np.where(longest == np.arange(index.size), index.n, index.orders[longest]).astype(np.uint8)


def _features(
    index: NgramIndex, weighted: NDArray[np.bool_], nodes: NDArray, familiar_orders: NDArray
) -> csr_array:
    """Windows by weights: those of the weighted n-grams, then the novelty weight of each order."""
    column_of = np.where(weighted, np.cumsum(weighted) - 1, -1).astype(np.int32)
    first_novelty = np.count_nonzero(weighted)
    columns = np.empty((len(nodes), 2 * index.n), np.int32)
    for place in reversed(range(index.n)):
        columns[:, place] = column_of[nodes]
        columns[:, index.n + place] = np.where(place >= familiar_orders, first_novelty + place, -1)
        nodes = index.suffixes[nodes]
    present = columns >= 0
    starts = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
    return csr_array((np.ones(starts[-1]), columns[present], starts), (len(columns), first_novelty + index.n))


@kernel
def _relabel(rows: NDArray, offsets: NDArray, labels: NDArray, row_of: NDArray) -> None:
    for chain in range(len(labels)):
        table = row_of[labels[chain]]
        for position in range(np.uint64(offsets[chain]), np.uint64(offsets[chain + 1])):
            rows[position] = table[np.uint32(rows[position])]
