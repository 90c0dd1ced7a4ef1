"""From labelled traces to a detector."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import with_error_names
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus, Sequences
from tracecrf.models.registry import check_options, find_model
from tracecrf.training.lightning import train
from tracecrf.training.thresholds import DEFAULT_BUDGET, fit_within_budget

_HEAVY_INDEX = 100_000


class Fitter:
    """Indexes the data once. Each fit then takes the part of the index that its own traces would give."""

    def __init__(
        self,
        data: LabelledTraces,
        *,
        model: Mapping[str, Any],
        ngram: int,
        error_names: bool = False,
        alarm_budget: float | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.options = dict(model)
        self.name = self.options.pop("name")
        check_options(self.name, self.options)
        self.model_class = find_model(self.name)
        self._check_classes(data.labels)
        self.alarm_budget = self._named_budget = alarm_budget
        if alarm_budget is None and not self.model_class.supervised:
            self.alarm_budget = DEFAULT_BUDGET
        self.data, self.seed, self.device = data, seed, torch.device(device)
        self.notes: list[str] = []
        self._is_recording = np.array([source.capture is not None for source in data.traces.sources])

        self.error_names = error_names and data.traces.errors is not None
        traces = with_error_names(data.traces) if self.error_names else data.traces
        _, distinct = np.unique(traces.sequence_ids, return_index=True)
        sequences = Sequences.of(traces.take(distinct), ngram, self.model_class.incidental)
        self.corpus = Corpus(sequences, traces.sequence_ids, data.labels, data.groups, data.captures)

    @property
    def is_heavy(self) -> bool:
        """Repetitive traces have few distinct n-grams, and fit on a CPU before CUDA has started."""
        return self.model_class.iterative and self.corpus.index.size >= _HEAVY_INDEX

    def fit(self, chosen: NDArray[np.int64], on_step: Callable[[int, float], None] | None = None) -> Detector:
        steps = count()

        def report(loss: float) -> None:
            if on_step:
                on_step(next(steps), loss)

        corpus = self._training_corpus(chosen)
        self._check_classes(corpus.labels)
        if self.alarm_budget is None:
            model, threshold = self._train(corpus, report), 0.0
        else:
            model, threshold = fit_within_budget(
                corpus, partial(self._train, report=report), self._named_budget, self.seed, self.notes.append
            )
        sources = [
            self.data.traces.sources[source] for source in np.unique(self.data.traces.source_ids[chosen])
        ]
        architectures = {name for source in sources for name in source.architectures}
        return Detector(
            model,
            name=self.name,
            options=self.options,
            threshold=threshold,
            error_names=self.error_names,
            architectures=tuple(sorted(architectures)) if all(s.architectures for s in sources) else (),
        )

    def prepare_to_watch(self, detector: Detector, chosen: NDArray[np.int64]) -> None:
        """A running sum may pass the threshold and fall back. Finds how high normal traces get on the way."""
        model = detector.model
        if model.monotone:
            return
        normal = chosen[self.data.labels[chosen] == 0]
        _, distinct = np.unique(self.corpus.sequence_ids[normal], return_index=True)
        for traces in detector.in_batches(self.data.traces.take(normal[distinct])):
            states = np.zeros(len(traces), model.state_type)
            peaks = np.maximum.reduceat(model.advance(states, traces), traces.offsets[:-1])
            highest = peaks[model.score(states) <= detector.threshold].max(initial=-np.inf)
            detector.alert_margin = max(detector.alert_margin, float(highest - detector.threshold))

    def _check_classes(self, labels: NDArray[np.int8]) -> None:
        if labels.all():
            raise TracecrfError("there are no normal traces to train on")
        if self.model_class.supervised and not labels.any():
            raise TracecrfError(
                f"model={self.name} needs intrusions to train on, and there are none: "
                "model=stide learns from normal traces alone"
            )

    def _training_corpus(self, chosen: NDArray[np.int64]) -> Corpus:
        normal = self.data.labels[chosen] == 0
        if not self.model_class.supervised:
            return self.corpus.take(chosen[normal])[0]
        # A process of an intrusive capture is innocent if a normal capture has the very same.
        sequences, sources = self.corpus.sequence_ids[chosen], self.data.traces.source_ids[chosen]
        innocent = self._is_recording[sources] & np.isin(sequences, sequences[normal])
        kept = normal | ~innocent
        return self.corpus.take(chosen[kept] if (kept > normal).any() else chosen)[0]

    def _train(self, corpus: Corpus, report: Callable[[float], None]) -> Model:
        torch.manual_seed(self.seed)
        model = self.model_class.for_corpus(corpus, **self.options)
        train(model, corpus, seed=self.seed, device=self.device, on_step=report)
        return model
