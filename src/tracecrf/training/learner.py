"""A model's class and options, which fit any corpus."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus
from tracecrf.models.registry import find_model
from tracecrf.training.setup import FitSetup
from tracecrf.training.solver import LocalSolver
from tracecrf.training.thresholds import fit_within_budget


class Learner:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.name = config["name"]
        self.model_class = find_model(self.name)
        self.options = self.model_class.read_options({key: config[key] for key in config if key != "name"})

    def check_classes(self, labels: NDArray[np.int8]) -> None:
        if labels.all():
            raise TracecrfError("there are no normal traces to train on")
        if self.model_class.supervised and self.model_class.needs_attacks and not labels.any():
            raise TracecrfError(
                f"model={self.name} needs intrusions to train on, and there are none: "
                "model=crf, model=knn and model=stide learn from normal traces alone"
            )

    def repays_a_gpu(self, corpus: Corpus) -> bool:
        return self.model_class.repays_a_gpu(corpus, self.options)

    def fit(self, corpus: Corpus, setup: FitSetup, budget: float | None) -> tuple[Model, float]:
        """A model and its threshold. `budget` is the alarm budget, if the user named one."""
        train = partial(self._train, setup=setup)
        if budget is None and corpus.labels.any():
            return train(corpus), 0.0
        return fit_within_budget(corpus, train, budget, setup.seed, setup.note)

    def _train(self, corpus: Corpus, setup: FitSetup) -> Model:
        torch.manual_seed(setup.seed)
        model = self.model_class.fitted(corpus, LocalSolver(setup), **self.options)
        return model.to(setup.device if model.scores_on_device else "cpu").eval().requires_grad_(False)
