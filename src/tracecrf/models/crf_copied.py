"""The plain reading of the paper's CRF: every position takes the label of its trace."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tracecrf.crf.lookup import Chains, log_partition
from tracecrf.features.ngrams import NgramIndex
from tracecrf.models.additive import AdditiveModel
from tracecrf.models.base import Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.sparse import SparseMatrix


class CopiedLabels(AdditiveModel):
    """The chain is shown two taggings only, all normal and all intrusive. The score is their log-odds."""

    iterative = True
    switches: Tensor

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(index)
        self.register_buffer("switches", torch.zeros(2, dtype=torch.float64))

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        corpus, device = corpus.suspects, solver.device
        chains = Chains(corpus.sequences.nodes(), corpus.sequences.offsets)
        counts = SparseMatrix(self.ngram_counts(corpus), device)
        normal, attack = (torch.from_numpy(corpus.copies(label)).to(self.weights) for label in (0, 1))
        # Counts differ by many orders of magnitude, and L-BFGS needs the weights on one scale.
        scales = pad(counts.transposed_times(normal + attack), (0, 3)).add(1).pow(-0.25)
        scaled = torch.zeros_like(scales, requires_grad=True)
        shorter = self.index.level(self.index.n).start

        def loss() -> Tensor:
            values = scales * scaled
            weights, bias = values[:-3], values[-3:-2]
            table = pad(weights[:, None], (1, 0, shorter, 0))
            log_z = log_partition(
                table, chains, pad(bias, (1, 0)), _transitions(values[-2:]), values.new_zeros(2)
            )
            return (normal + attack) @ log_z - attack @ (counts.times(weights) + bias) + values @ values / 2

        solver.minimize([scaled], loss)
        values = (scales * scaled).detach()
        self.ngram_weights.copy_(values[:-3])
        self.bias.copy_(values[-3])
        self.switches.copy_(values[-2:])

    def transitions(self) -> NDArray[np.float64]:
        return _transitions(self.switches).numpy(force=True)


def _transitions(switches: Tensor) -> Tensor:
    return pad(switches, (1, 1)).view(2, 2)
