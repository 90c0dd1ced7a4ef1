"""Full-batch fitting, for models that need no epochs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ITERATIONS_PER_CHECK = 10
_LEAST_PROGRESS = 0.01


@dataclass(frozen=True)
class FullBatchSolver:
    device: torch.device
    on_loss: Callable[[float], None]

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
        self.on_loss(loss)
