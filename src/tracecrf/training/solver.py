"""What a model can ask for while it fits: full-batch L-BFGS, or Lightning's epochs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracecrf.models.corpus import Corpus
from tracecrf.training.setup import FitSetup

_ITERATIONS_PER_CHECK = 10
_LEAST_PROGRESS = 0.01


class LocalSolver:
    def __init__(self, setup: FitSetup) -> None:
        self.setup, self.device = setup, setup.device

    def minimize(
        self, parameters: Sequence[Tensor], loss: Callable[[], Tensor], iterations: int = 200
    ) -> None:
        optimizer = torch.optim.LBFGS(
            parameters,
            max_iter=_ITERATIONS_PER_CHECK,
            max_eval=10 * _ITERATIONS_PER_CHECK,
            history_size=10,
            line_search_fn="strong_wolfe",
        )
        lowest = np.inf

        def closure() -> Tensor:
            nonlocal lowest
            optimizer.zero_grad()
            value = loss()
            value.backward()
            if (reached := value.item()) < lowest:
                lowest = reached
                self.report(reached)
            return value.detach()

        for _ in range(0, iterations, _ITERATIONS_PER_CHECK):
            before = float(optimizer.step(closure))
            if before - lowest < _LEAST_PROGRESS * max(before, 1):
                break

    def report(self, loss: float) -> None:
        self.setup.on_loss(loss)

    def train(self, kind: Any, options: Mapping[str, Any], corpus: Corpus) -> Any:
        from tracecrf.training.tagger_fit import fit_tagger  # Lightning takes a second to load.

        return fit_tagger(kind, options, corpus, self.setup)
