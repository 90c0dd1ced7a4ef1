"""From labelled traces to a detector."""

import math
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.models.base import Model, batches
from tracecrf.models.corpus import Corpus, Sequences
from tracecrf.models.registry import check_options, find_model
from tracecrf.ngrams import with_error_names
from tracecrf.training.labelled import LabelledTraces
from tracecrf.training.lightning import train
from tracecrf.training.splits import grouped_folds

DEFAULT_BUDGET = 0.01
"""For models that have no threshold of their own."""
_BUDGET_FOLDS = 5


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
        self.alarm_budget = alarm_budget
        if alarm_budget is None and not self.model_class.supervised:
            self.alarm_budget = DEFAULT_BUDGET
        self.data, self.seed, self.device = data, seed, torch.device(device)
        self.notes: list[str] = []

        self.error_names = error_names and data.traces.errors is not None
        traces = with_error_names(data.traces) if self.error_names else data.traces
        _, distinct = np.unique(traces.sequence_ids, return_index=True)
        sequences = Sequences.of(traces.take(distinct), ngram)
        self.corpus = Corpus(sequences, traces.sequence_ids, data.labels, data.groups, data.captures)

    def fit(self, chosen: NDArray[np.int64], on_step: Callable[[int, float], None] | None = None) -> Detector:
        steps = count()

        def report(loss: float) -> None:
            if on_step:
                on_step(next(steps), loss)

        if not self.model_class.supervised:
            chosen = chosen[self.data.labels[chosen] == 0]
        corpus, _ = self.corpus.take(chosen)
        if not (corpus.labels == 0).any():
            raise TracecrfError("there are no normal traces to train on")
        if self.model_class.supervised and not corpus.labels.any():
            raise TracecrfError(
                f"model={self.name} needs intrusions to train on, and there are none: "
                "model=stide learns from normal traces alone"
            )
        model = self._train(corpus, report)
        sources = [
            self.data.traces.sources[source] for source in np.unique(self.data.traces.source_ids[chosen])
        ]
        architectures = {name for source in sources for name in source.architectures}
        return Detector(
            model,
            name=self.name,
            options=self.options,
            threshold=self._threshold(model, corpus, report),
            error_names=self.error_names,
            architectures=tuple(sorted(architectures)) if all(s.architectures for s in sources) else (),
        )

    def prepare_to_watch(self, detector: Detector, chosen: NDArray[np.int64]) -> None:
        """A running sum may pass the threshold and fall back. Finds how high normal traces get on the way."""
        model = detector.model
        if model.monotone:
            return
        corpus, _ = self.corpus.take(chosen)
        if corpus.index.size != model.index.size:
            corpus, _ = self.corpus.take(chosen[self.data.labels[chosen] == 0])
        windows = corpus.sequences.windows(np.flatnonzero(corpus.copies(0)))
        for part in batches(windows.offsets):
            states, piece = np.zeros(part.stop - part.start, model.state_type), windows.part(part)
            peaks = np.maximum.reduceat(model.advance(states, piece), piece.offsets[:-1]) - detector.threshold
            passed = model.score(states) <= detector.threshold
            detector.alert_margin = max(detector.alert_margin, float(peaks[passed].max(initial=0)))

    def _train(self, corpus: Corpus, report: Callable[[float], None]) -> Model:
        torch.manual_seed(self.seed)
        model = self.model_class(corpus.index, **self.options)
        train(model, corpus, seed=self.seed, device=self.device, on_step=report)
        return model

    def _threshold(self, model: Model, corpus: Corpus, report: Callable[[float], None]) -> float:
        """With k of m held-out scores above it, a new normal trace passes it with chance (k + 1) / (m + 1)."""
        if self.alarm_budget is None:
            return 0.0
        scores = np.sort(self._held_out_normal_scores(corpus.with_enough_normal_groups(), report))
        allowed = math.floor(self.alarm_budget * (len(scores) + 1) + 1e-9) - 1
        if allowed < 0:
            self.notes.append(
                f"There are too few normal traces to support an alarm budget of {self.alarm_budget:g}, which "
                f"takes {math.ceil(1 / self.alarm_budget) - 1:,}. The threshold is just above every held-out "
                "normal score, and the false alarm rate may be higher than the budget."
            )
        quantile = scores[-1 - max(allowed, 0)] if len(scores) else 0.0
        return float(max(quantile, model.lowest_threshold()))

    def _held_out_normal_scores(self, corpus: Corpus, report: Callable[[float], None]) -> NDArray[np.float64]:
        folds = grouped_folds(corpus.labels, corpus.groups, _BUDGET_FOLDS, self.seed)
        # Every fit needs an intrusion, so groups that hold them all are never held out.
        if len(only := np.unique(folds[corpus.labels == 1])) == 1:
            folds[np.isin(corpus.groups, corpus.groups[corpus.labels == 1]) & (folds == only)] = -1
        scores = [np.zeros(0)]
        for fold in range(_BUDGET_FOLDS):
            held_out = (folds == fold) & (corpus.labels == 0)
            if held_out.any() and (corpus.labels[folds != fold] == 0).any():
                rest, row_of_node = corpus.take(np.flatnonzero(folds != fold))
                sequences, copies = np.unique(corpus.sequence_ids[held_out], return_counts=True)
                windows = corpus.sequences.windows(sequences, row_of_node)
                scores.append(np.repeat(self._train(rest, report).score_whole(windows), copies))
        return np.concatenate(scores)
