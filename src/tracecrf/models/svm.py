"""A linear SVM over n-gram counts."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack
from torch import Tensor

from tracecrf.features.ngrams import NgramIndex
from tracecrf.models.additive import AdditiveModel
from tracecrf.models.base import Solver
from tracecrf.models.corpus import Corpus
from tracecrf.models.sparse import SparseMatrix
from tracecrf.schemas import Positive

_RELATIVE_GAP = 1e-3
_MAX_ROUNDS, _FEWEST_ADDED, _MOST_SUPPORT = 40, 32, 2000
_MAX_NEWTON_STEPS = 500
_MAX_CONJUGATE_STEPS = 250


class LinearSVM(AdditiveModel):
    """Minimises |w|^2 / 2 + C sum max(0, 1 - y w.x)^2, with the bias as a weight, as LIBLINEAR does.

    Raw counts span five orders of magnitude, so this takes Newton steps. The objective is 1-strongly convex,
    which makes |gradient|^2 / 2 a bound on the distance to its minimum.
    """

    iterative = True

    def __init__(self, index: NgramIndex, C: Positive = 1.0) -> None:
        super().__init__(index)
        self.C = C

    def fit(self, corpus: Corpus, solver: Solver) -> None:
        corpus = corpus.suspects
        copies = np.stack([corpus.copies(0), corpus.copies(1)])
        labels, sequences = np.nonzero(copies)
        examples = hstack(
            [self.ngram_counts(corpus)[sequences], np.ones((len(labels), 1))], "csr", np.float64
        )
        examples.data *= np.repeat(2.0 * labels - 1, np.diff(examples.indptr))
        costs = torch.from_numpy(2.0 * self.C * copies[labels, sequences]).to(solver.device)
        weights = _newton(csr_array(examples), costs, solver)
        self.ngram_weights.copy_(weights[:-1])
        self.bias.copy_(weights[-1])


def _warm_start(examples: csr_array, costs: NDArray[np.float64], solver: Solver) -> NDArray[np.float64]:
    """Solves the dual exactly on a guess at the support vectors, and swaps the idle for the worst violators.

    Unless there are very many, this ends at the optimum, which Newton's method nears one example at a time.
    """
    best, lowest = np.zeros(examples.shape[1]), costs.sum() / 2
    support, slack = np.zeros(0, np.int64), np.ones(len(costs))
    for _ in range(_MAX_ROUNDS):
        slack[support] = 0
        count = min(max(_FEWEST_ADDED, len(support) // 2), len(slack))
        worst = np.argpartition(-slack, count - 1)[:count]
        added = worst[slack[worst] > 1e-6]
        if not len(added) or len(support) > _MOST_SUPPORT:
            break
        working = np.concatenate([support, added])
        rows = examples[working]
        duals = _dual_coefficients(
            torch.from_numpy((rows @ rows.T).toarray()), torch.from_numpy(costs[working])
        )
        support, weights = working[duals > 0], duals @ rows
        slack = 1 - examples @ weights
        if (objective := float(np.square(weights).sum() + costs @ slack.clip(min=0) ** 2) / 2) < lowest:
            best, lowest = weights, objective
            solver.report(objective)
    return best


def _dual_coefficients(gram: Tensor, costs: Tensor) -> NDArray[np.float64]:
    """Solves (X X' + 1 / costs) a = 1, leaving out the examples whose coefficient comes out negative."""
    gram.diagonal().mul_(1 + 1e-13).add_(1 / costs)
    kept, duals = torch.arange(len(costs)), torch.zeros_like(costs)
    while True:
        factor, _ = torch.linalg.cholesky_ex(gram[kept][:, kept])
        solved = torch.cholesky_solve(costs.new_ones(len(kept), 1), factor)[:, 0]
        if (solved > 0).all():
            return duals.index_put((kept,), solved).numpy()
        kept = kept[solved > 0]


def _newton(examples: csr_array, costs: Tensor, solver: Solver) -> Tensor:
    everything = SparseMatrix(examples, solver.device)
    weights = torch.from_numpy(_warm_start(examples, costs.numpy(force=True), solver)).to(costs)
    slack = 1 - everything.times(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        violated = slack > 0
        rows = examples[violated.cpu().numpy()]
        active, active_costs = SparseMatrix(rows, solver.device), costs[violated]
        pull = active_costs * slack[violated]
        objective = float(weights @ weights + pull @ slack[violated]) / 2
        gradient = weights - active.transposed_times(pull)
        solver.report(objective)
        if float(gradient @ gradient) / 2 <= _RELATIVE_GAP * objective:
            break
        diagonal = torch.from_numpy(active_costs.cpu().numpy() @ rows.power(2)).to(costs)
        direction = _newton_direction(active, active_costs, 1 + 0.01 * diagonal, gradient)
        gains = everything.times(direction)
        step = _best_step(weights, direction, slack, gains, costs)
        weights += step * direction
        slack -= step * gains
    return weights


def _newton_direction(active: SparseMatrix, costs: Tensor, scales: Tensor, gradient: Tensor) -> Tensor:
    """Solves (I + X' diag(costs) X) d = -gradient by preconditioned conjugate gradients."""
    direction, residual = torch.zeros_like(gradient), -gradient
    search = residual / scales
    size, gained = float(residual @ search), 0.0
    for iteration in range(1, _MAX_CONJUGATE_STEPS + 1):
        curved = active.transposed_times(active.times(search).mul_(costs)).add_(search)
        step = size / float(search @ curved)
        direction.add_(search, alpha=step)
        residual.sub_(curved, alpha=step)
        gained += step * size
        scaled = residual / scales
        previous, size = size, float(residual @ scaled)
        # Nash and Sofer's rule: stop once a step adds little to the quadratic model's gain.
        if iteration * step * previous <= 0.1 * gained or not size:
            break
        search = scaled.add_(search, alpha=size / previous)
    return direction


def _best_step(weights: Tensor, direction: Tensor, slack: Tensor, gains: Tensor, costs: Tensor) -> float:
    """Along a line the slope is piecewise linear and rising: Newton's method, kept inside a bracket."""
    along, length = float(weights @ direction), float(direction @ direction)
    low, high, step = 0.0, np.inf, 1.0
    for _ in range(50):
        left = (slack - step * gains).clamp_(min=0)
        pulls = costs * gains * left.sign()
        slope = along + step * length - float(pulls @ left)
        low, high = (step, high) if slope < 0 else (low, step)
        better = step - slope / (length + float(pulls @ gains))
        if abs(better - step) <= 1e-6 * step:
            break
        step = better if low < better < high else (low + high) / 2
    return step
