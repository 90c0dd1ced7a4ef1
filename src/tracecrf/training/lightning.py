"""The Lightning module that trains any detector."""

import logging
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor

from tracecrf.datasets.splits import grouped_folds
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus

_ITERATIONS_PER_CHECK = 10
_LEAST_PROGRESS = 0.01


class DetectorModule(LightningModule):
    """The models are fitted in full batch, so the one training step is the whole fit."""

    def __init__(self, model: Model, corpus: Corpus, seed: int, on_step: Callable[[float], None]) -> None:
        super().__init__()
        self.model, self.corpus, self.seed, self.on_step = model, corpus, seed, on_step
        self.automatic_optimization = False

    def train_dataloader(self) -> range:
        return range(1)

    def configure_optimizers(self) -> None:
        """Each call of `minimize` has an optimiser of its own."""

    def training_step(self, *_: object) -> None:
        self.model.fit(self.corpus, self)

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
        self.on_step(loss)

    def folds(self, labels: NDArray, groups: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        return grouped_folds(labels, groups, count, self.seed)


def train(
    model: Model, corpus: Corpus, *, seed: int, device: torch.device, on_step: Callable[[float], None]
) -> None:
    """Fits the model on one device, and leaves it on the CPU."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            # Under Slurm each job is a run of its own, not a rank of one.
            plugins=[LightningEnvironment()],
            max_epochs=1,
            barebones=True,
        )
        module = DetectorModule(model, corpus, seed, on_step)
        trainer.fit(module)
    # The trainer and the module refer to each other, and would hold all this until the next collection.
    del module.model, module.corpus, module.on_step
    model.cpu().eval().requires_grad_(False)
