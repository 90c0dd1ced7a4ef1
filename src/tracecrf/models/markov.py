"""Naive Bayes augmented with n-grams: one Markov chain of order n - 1 per class."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.models.additive import AdditiveModel
from tracecrf.models.base import Solver
from tracecrf.models.corpus import Corpus


class MarkovChains(AdditiveModel):
    """Witten-Bell smoothing. With h' the context h less its first call, and t(h) the kinds of call after h:

        P(x | h) = (c(h x) + t(h) P(x | h')) / (c(h) + t(h))

    For an unknown `h x` this is the probability of its longest known suffix, times `t / (c + t)` for each
    context passed over. `escapes` sums the logs of those factors from a context down to the empty one, so a
    call's log probability is `weights[its node] + escapes[its context]`. Both are stored as intrusion less
    normal. Unknown calls share one extra entry of the uniform distribution at the bottom.
    """

    escapes: Tensor

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(index)
        self.register_buffer("escapes", torch.zeros(index.size, dtype=torch.float64))

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        corpus = corpus.suspects
        index, device = self.index, solver.device
        copies = np.stack([corpus.copies(0), corpus.copies(1)])
        windows = copies @ corpus.sequences.counts
        counts = torch.from_numpy(np.stack([index.sum_into_suffixes(row) for row in windows])).to(device)
        parents, suffixes = (
            torch.from_numpy(ids).long().to(device) for ids in (index.parents, index.suffixes)
        )
        totals = torch.zeros_like(counts).index_add_(1, parents[1:], counts[:, 1:])
        kinds = torch.zeros_like(counts).index_add_(1, parents[1:], counts[:, 1:].sign())
        left_over = torch.where(totals > 0, kinds / (totals + kinds), 1.0)

        own_share = counts / (totals + kinds).clamp(min=1)[:, parents]
        log_probabilities = torch.full_like(counts, -np.log(len(index.vocabulary.names) + 1))
        escapes = left_over.log()
        for order in range(1, index.n + 1):
            level = index.level(order)
            shorter = left_over[:, parents[level]].log() + log_probabilities[:, suffixes[level]]
            log_probabilities[:, level] = torch.logaddexp(own_share[:, level].log(), shorter)
            escapes[:, level] += escapes[:, suffixes[level]]
        weights = log_probabilities - escapes[:, parents]
        weights[:, 0] = 0
        # After a whole window, the context is that window less its first call.
        whole = index.level(index.n)
        escapes[:, whole] = escapes[:, suffixes[whole]]

        self.weights.copy_(weights[1] - weights[0])
        self.escapes.copy_(escapes[1] - escapes[0])
        self.bias.fill_(np.log(copies[1].sum() / copies[0].sum()))
        seen = torch.from_numpy(windows).to(device)[:, 1:]
        solver.report(float(-(seen * log_probabilities[:, 1:]).sum() / seen.sum().clamp(min=1)))

    def window_evidence(self, windows: Windows) -> NDArray[np.float64]:
        nodes = windows.rows % self.index.size
        before = np.roll(nodes, 1)
        started = np.diff(windows.offsets) > 0
        before[windows.offsets[:-1][started]] = windows.rows_before[started] % self.index.size
        gaps = windows.rows == 0
        return np.where(gaps, 0.0, self.weights.numpy()[nodes] + self.escapes.numpy()[before])
