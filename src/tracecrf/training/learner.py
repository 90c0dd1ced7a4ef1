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
from tracecrf.models.registry import check_options, find_model
from tracecrf.models.tagger.model import Tagger
from tracecrf.training.context import FitContext
from tracecrf.training.devices import GPU_WORK, step_work
from tracecrf.training.settings import Settings, read_tagger_options, unregistered_parts
from tracecrf.training.solver import FullBatchSolver
from tracecrf.training.thresholds import fit_within_budget

_HEAVY_INDEX = 100_000


class Learner:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.options = dict(config)
        self.name = self.options.pop("name")
        self.model_class = find_model(self.name)
        self.notes: list[str] = []
        self.settings: Settings | None = None
        if issubclass(self.model_class, Tagger):
            self.options, self.settings = read_tagger_options(self.options)
            self.notes += unregistered_parts(self.options)
        else:
            check_options("model", self.model_class, self.options, 1)

    def check_classes(self, labels: NDArray[np.int8]) -> None:
        if labels.all():
            raise TracecrfError("there are no normal traces to train on")
        if self.model_class.supervised and not self.settings and not labels.any():
            raise TracecrfError(
                f"model={self.name} needs intrusions to train on, and there are none: "
                "model=crf, model=knn and model=stide learn from normal traces alone"
            )

    def repays_a_gpu(self, corpus: Corpus) -> bool:
        """A full-batch fit on few distinct n-grams ends before CUDA has started."""
        if self.settings:
            return step_work(corpus, self.options["encoder"].get("_target_"), self.settings) >= GPU_WORK
        model = self.model_class
        return model.scores_on_device or (model.iterative and corpus.index.size >= _HEAVY_INDEX)

    def fit(self, corpus: Corpus, context: FitContext, budget: float | None) -> tuple[Model, float]:
        """A model and its threshold. `budget` is the alarm budget, if the user named one."""
        train = partial(self._train, context=context, budget=budget)
        # With no attacks, the tagger meets the budget itself, and needs no further fits for it.
        if budget is None if corpus.labels.any() else self.settings:
            return train(corpus), 0.0
        return fit_within_budget(corpus, train, budget, context.seed, context.note)

    def _train(self, corpus: Corpus, context: FitContext, budget: float | None) -> Model:
        if self.settings and issubclass(self.model_class, Tagger):
            from tracecrf.training.tagger_fit import fit_tagger

            return fit_tagger(self.model_class, self.options, self.settings, corpus, context, budget)
        torch.manual_seed(context.seed)
        model = self.model_class.for_corpus(corpus, **self.options).to(context.device)
        model.fit(corpus, FullBatchSolver(context.device, context.on_loss))
        return model.to(context.device if model.scores_on_device else "cpu").eval().requires_grad_(False)
