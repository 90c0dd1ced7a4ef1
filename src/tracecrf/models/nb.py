"""Multinomial Naive Bayes over n-gram counts."""

import numpy as np
import torch

from tracecrf.features.ngrams import NgramIndex
from tracecrf.models.additive import AdditiveModel
from tracecrf.models.base import Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.sparse import SparseMatrix
from tracecrf.schemas import Positive


class NaiveBayes(AdditiveModel):
    def __init__(self, index: NgramIndex, alpha: Positive = 1.0) -> None:
        super().__init__(index)
        self.alpha = alpha

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        corpus = corpus.suspects
        copies = torch.from_numpy(np.stack([corpus.copies(0), corpus.copies(1)])).to(self.weights)
        matrix = SparseMatrix(self.ngram_counts(corpus), solver.device)
        counts = torch.stack([matrix.transposed_times(members) for members in copies])
        smoothed = counts + self.alpha
        log_probabilities = smoothed.log() - smoothed.sum(dim=1, keepdim=True).log()
        self.ngram_weights.copy_(log_probabilities[1] - log_probabilities[0])
        self.bias.copy_((copies[1].sum() / copies[0].sum()).log())
        solver.report(float(-(counts * log_probabilities).sum() / counts.sum().clamp(min=1)))
