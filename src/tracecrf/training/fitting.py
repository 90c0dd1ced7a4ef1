"""From labelled traces to a detector."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.detection.detector import Detector
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import with_error_names
from tracecrf.hashing import hash_values
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus, Sequences
from tracecrf.models.registry import (
    check_options,
    find_model,
)
from tracecrf.models.tagger.model import Tagger
from tracecrf.programs.profile import STRANGERS, Profile
from tracecrf.traces import ACTIONS, Traces
from tracecrf.training.context import FitContext
from tracecrf.training.devices import GPU_WORK, step_work
from tracecrf.training.profiles import fit_profile
from tracecrf.training.settings import Settings, read_tagger_options, unregistered_parts
from tracecrf.training.solver import FullBatchSolver
from tracecrf.training.thresholds import DEFAULT_BUDGET, fit_within_budget

_HEAVY_INDEX = 100_000
_CHECKED_CALLS = 500
_MANY_PROGRAMS = 30
_TOLERATED = {True: 0.05, False: 0.5}
"""Of normal recordings, by one kind of the profile's evidence: with attacks to learn from, and without."""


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
        normal_only: bool = False,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.options = dict(model)
        self.name = self.options.pop("name")
        self.model_class = find_model(self.name)
        self.notes: list[str] = []
        self._identity = (data.digest, dict(model), ngram, error_names, alarm_budget, normal_only, seed)
        self.settings: Settings | None = None
        if issubclass(self.model_class, Tagger):
            self.options, self.settings = read_tagger_options(self.options)
            self.notes += unregistered_parts(self.options)
        else:
            check_options("model", self.model_class, self.options, 1)
        self.normal_only = normal_only or not self.model_class.supervised
        self._check_classes(data.labels)
        self.alarm_budget = self._named_budget = alarm_budget
        self.data, self.seed, self.device = data, seed, torch.device(device)
        self._is_recording = np.array([source.capture is not None for source in data.traces.sources])

        if (
            len({data.traces.sources[source].only_objects for source in np.unique(data.traces.source_ids)})
            > 1
        ):
            raise TracecrfError("only some of the recordings were made with --only-objects: make all one way")
        if error_names:
            _require_error_names(data.traces)
        self.error_names = error_names
        traces = with_error_names(data.traces) if self.error_names else data.traces
        _, distinct = np.unique(traces.sequence_ids, return_index=True)
        sequences = Sequences.of(traces.take(distinct), ngram, self.model_class.incidental)
        self._actions = ACTIONS if self.settings else self.model_class.actions
        recorded = bool(self._actions and self._is_recording[traces.source_ids].all())
        self.corpus = Corpus(
            sequences, traces.sequence_ids, data.labels, data.groups, data.captures, recorded
        )

    @property
    def repays_a_gpu(self) -> bool:
        """A full-batch fit on few distinct n-grams ends before CUDA has started."""
        if self.settings:
            return step_work(self.corpus, self.options["encoder"].get("_target_"), self.settings) >= GPU_WORK
        model = self.model_class
        return model.scores_on_device or (model.iterative and self.corpus.index.size >= _HEAVY_INDEX)

    def fingerprint(self, chosen: NDArray[np.int64]) -> str:
        return hash_values(*self._identity, chosen)

    def fit(self, chosen: NDArray[np.int64], context: FitContext | None = None) -> Detector:
        """The seed and device are the fitter's own, whatever the context has."""
        context = replace(
            context or FitContext(),
            seed=self.seed,
            device=self.device,
            fingerprint=self.fingerprint(chosen),
            note=self.notes.append,
        )
        corpus = self._training_corpus(chosen)
        self._check_classes(corpus.labels)
        if self._named_budget is None:
            self.alarm_budget = None if corpus.labels.any() else DEFAULT_BUDGET
        profile = self._profile(chosen, bool(corpus.labels.any()), context.note)
        # Recordings of ever new programs are samples of a population, not runs of a service.
        if is_population := bool(
            profile and STRANGERS in profile.muted and corpus.groups.max() >= _MANY_PROGRAMS
        ):
            corpus = replace(corpus, recorded=False)
        # With no attacks, the tagger meets the budget itself, and needs no further fits for it.
        if self.alarm_budget is None or (self.settings and not corpus.labels.any()):
            model, threshold = self._train(corpus, context), 0.0
        else:
            train = partial(self._train, context=context)
            model, threshold = fit_within_budget(corpus, train, self._named_budget, self.seed, context.note)
        if threshold >= model.highest_score():
            raise TracecrfError(
                f"normal traces differ so much from each other that the threshold would be {threshold:.3g}, "
                "which nothing could pass: record more of each kind of run, or set a higher alarm_budget"
            )
        sources = [
            self.data.traces.sources[source] for source in np.unique(self.data.traces.source_ids[chosen])
        ]
        architectures = {name for source in sources for name in source.architectures}
        is_free = self._named_budget is None and not corpus.labels.any() and not is_population
        if is_free and isinstance(model, Tagger) and profile and profile.actions:
            profile, threshold = replace(profile, hides_noise=True), _margin_beside_objects(model)
        return Detector(
            model,
            name=self.name,
            options=model.saved_options(self.options),
            threshold=threshold,
            error_names=self.error_names,
            architectures=tuple(sorted(architectures)) if all(s.architectures for s in sources) else (),
            only_objects=sources[0].only_objects,
            profile=profile,
        )

    def prepare_to_watch(self, detector: Detector, chosen: NDArray[np.int64]) -> None:
        sample = self.data.traces.take(chosen[:: max(len(chosen) // 8, 1)])
        _check_streaming(detector.model, detector.tokenised(sample))
        if not detector.model.monotone:
            normal = chosen[self.data.labels[chosen] == 0]
            _, distinct = np.unique(self.corpus.sequence_ids[normal], return_index=True)
            detector.alert_margin = detector.highest_on_the_way(self.data.traces.take(normal[distinct]))

    def _profile(
        self, chosen: NDArray[np.int64], supervised: bool, note: Callable[[str], None]
    ) -> Profile | None:
        if not self._actions or self.data.traces.process_table is None:
            return None
        normal = chosen[self.data.labels[chosen] == 0]
        tolerated = _TOLERATED[supervised] if self._named_budget is None else self._named_budget
        return fit_profile(
            self.data.traces.take(normal), self.data.captures[normal], self._actions, tolerated, note
        )

    def _check_classes(self, labels: NDArray[np.int8]) -> None:
        if labels.all():
            raise TracecrfError("there are no normal traces to train on")
        if self.model_class.supervised and not self.settings and not labels.any():
            raise TracecrfError(
                f"model={self.name} needs intrusions to train on, and there are none: "
                "model=crf, model=knn and model=stide learn from normal traces alone"
            )

    def _training_corpus(self, chosen: NDArray[np.int64]) -> Corpus:
        normal = self.data.labels[chosen] == 0
        if self.normal_only:
            return self.corpus.take(chosen[normal])
        # A process of an intrusive capture is innocent if a normal capture has the very same.
        sequences, sources = self.corpus.sequence_ids[chosen], self.data.traces.source_ids[chosen]
        innocent = self._is_recording[sources] & np.isin(sequences, sequences[normal])
        kept = normal | ~innocent
        return self.corpus.take(chosen[kept] if (kept > normal).any() else chosen)

    def _train(self, corpus: Corpus, context: FitContext) -> Model:
        if self.settings and issubclass(self.model_class, Tagger):
            from tracecrf.training.tagger_fit import fit_tagger

            return fit_tagger(
                self.model_class, self.options, self.settings, corpus, context, self._named_budget
            )
        torch.manual_seed(self.seed)
        model = self.model_class.for_corpus(corpus, **self.options).to(self.device)
        model.fit(corpus, FullBatchSolver(self.device, context.on_loss))
        return model.to(self.device if model.scores_on_device else "cpu").eval().requires_grad_(False)


def _margin_beside_objects(tagger: Tagger) -> float:
    """The profile judges each program's own calls and objects, so the tagger need not risk false alerts.

    It must find twice the evidence, and more than a stray call gives, which spoils n windows. Its guard,
    which scores below 1, leaves new calls to the profile.
    """
    return max(float(tagger.threshold) - tagger.transitions()[0, 1].item(), 2.0 * tagger.vocabulary.ngram)


def _require_error_names(traces: Traces) -> None:
    """Otherwise the lack of errors in some files would pass for a feature of their class."""
    sources = [traces.sources[source] for source in np.unique(traces.source_ids)]
    lacking = [source for source in sources if traces.errors is None or not source.has_errors]
    if lacking:
        raise TracecrfError(
            f"error_names=true, but {lacking[0].path} has no error names: leave the option out"
        )


def _check_streaming(model: Model, traces: Traces) -> None:
    """`watch` gives a model each process in pieces. That must not change its score."""
    for start, stop in pairwise(traces.offsets):
        calls = [traces.vocabulary[call] for call in traces.calls[start:stop][:_CHECKED_CALLS]]
        whole, states = model.score_whole(Traces.from_calls([calls])), np.zeros(1, model.state_type)
        for piece in (calls[: len(calls) // 2], calls[len(calls) // 2 :]):
            if piece:
                model.advance(states, Traces.from_calls([piece]))
        if not np.allclose(model.score(states), whole, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise TracecrfError(
                f"{type(model).__name__} scores a trace differently when it arrives in pieces, so watch "
                "would disagree with scan: keep all that it needs in its state, or subclass WholeTraceModel"
            )
