"""From labelled traces to a detector."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.detection.compatibility import recorded_alike
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.detector import Detector
from tracecrf.features.vocabulary import with_error_names
from tracecrf.hashing import hash_values
from tracecrf.models.base import Model
from tracecrf.models.corpus import Corpus
from tracecrf.rules.learning import TOLERATED, Learning
from tracecrf.rules.profile import Profile
from tracecrf.traces import Source, Traces
from tracecrf.training.learner import Learner
from tracecrf.training.setup import FitSetup
from tracecrf.training.thresholds import DEFAULT_BUDGET

_CHECKED_CALLS = 500
_MANY_PROGRAMS = 30
_TOLERATED_WITH_ATTACKS = 0.05
_RULES_ALONE = (
    "There are no attacks to learn from, so the rules judge alone, as after `tracecrf learn`. "
    "Set alarm_budget to let the model raise alerts too."
)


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
        self.learner = Learner(model)
        self.notes: list[str] = []
        self._identity = (data.digest, dict(model), ngram, error_names, alarm_budget, normal_only, seed)
        self.normal_only = normal_only or not self.learner.model_class.supervised
        self.learner.check_classes(data.labels)
        self.alarm_budget = self._named_budget = alarm_budget
        self.data, self.seed, self.device = data, seed, torch.device(device)
        self._is_recording = np.array([source.capture is not None for source in data.traces.sources])

        self._profile_notes: list[str] = []
        recorded_alike(_sources(data.traces, slice(None)))
        if error_names:
            _require_error_names(data.traces)
        self.error_names = error_names
        traces = with_error_names(data.traces) if self.error_names else data.traces
        self._actions, incidental = self.learner.model_class.actions, self.learner.model_class.incidental
        recorded = bool(self._actions and self._is_recording[traces.source_ids].all())
        self.corpus = Corpus.of(traces, ngram, incidental, data.labels, data.groups, data.captures, recorded)

    def fingerprint(self, chosen: NDArray[np.int64]) -> str:
        return hash_values(*self._identity, chosen)

    def fit(self, chosen: NDArray[np.int64], setup: FitSetup | None = None) -> Detector:
        """The seed and device are the fitter's own, whatever the setup has."""
        setup = replace(
            setup or FitSetup(),
            seed=self.seed,
            device=self.device,
            fingerprint=self.fingerprint(chosen),
            error_names=self.error_names,
            note=self.notes.append,
        )
        corpus = self._training_corpus(chosen)
        self.learner.check_classes(corpus.labels)
        if self._named_budget is None:
            self.alarm_budget = None if corpus.labels.any() else DEFAULT_BUDGET
        profile = self._profile(chosen, bool(corpus.labels.any()))
        # Where each recording is of another program, the model treats them as unrelated traces.
        if profile and profile.unknown_programs == "ignored" and corpus.groups.max() >= _MANY_PROGRAMS:
            corpus = replace(corpus, recorded=False)
        model, threshold = self.learner.fit(corpus, setup, self._named_budget)
        if threshold >= model.highest_score():
            raise TracecrfError(
                f"normal traces differ so much from each other that the threshold would be {threshold:.3g}, "
                "which nothing could pass: record more of each kind of run, or set a higher alarm_budget"
            )
        architectures, only_objects = recorded_alike(_sources(self.data.traces, chosen))
        # With no attacks to learn from, the model could only judge new windows a second time.
        is_unsupervised = corpus.recorded and not corpus.labels.any() and self._named_budget is None
        if rules_alone := bool(is_unsupervised and profile and "read" in profile.actions):
            self._profile_notes.append(_RULES_ALONE)
        return Detector(
            model,
            name=self.learner.name,
            options=model.saved_options(self.learner.options),
            threshold=0.0 if rules_alone else threshold,
            error_names=self.error_names,
            architectures=architectures,
            only_objects=only_objects,
            profile=profile,
            rules_alone=rules_alone,
        )

    def prepare_to_watch(self, detector: Detector, chosen: NDArray[np.int64]) -> None:
        """For the detector of the last fit, which is the one to be saved."""
        self.notes += self._profile_notes
        sample = self.data.traces.take(chosen[:: max(len(chosen) // 8, 1)])
        _check_streaming(detector.model, detector.tokenised(sample))
        if not detector.scorer.monotone:
            normal = chosen[self.data.labels[chosen] == 0]
            _, distinct = np.unique(self.corpus.sequence_ids[normal], return_index=True)
            detector.alert_margin = detector.highest_on_the_way(self.data.traces.take(normal[distinct]))

    def _profile(self, chosen: NDArray[np.int64], has_attacks: bool) -> Profile | None:
        if not self._actions or self.data.traces.process_table is None:
            return None
        normal = self.data.traces.take(chosen[self.data.labels[chosen] == 0])
        learning = Learning(self._actions, int(hash_values(normal.lengths)[:16], 16) | 1)
        learning.add(normal)
        tolerated = _TOLERATED_WITH_ATTACKS if has_attacks else TOLERATED
        tolerated = tolerated if self._named_budget is None else self._named_budget
        profile, self._profile_notes = learning.profile(tolerated)
        return profile

    def _training_corpus(self, chosen: NDArray[np.int64]) -> Corpus:
        normal = self.data.labels[chosen] == 0
        if self.normal_only:
            return self.corpus.take(chosen[normal])
        # An intrusive capture has innocent processes too. Those that a normal capture also has are left out.
        sequences, sources = self.data.sequence_ids[chosen], self.data.traces.source_ids[chosen]
        innocent = self._is_recording[sources] & np.isin(sequences, sequences[normal])
        kept = normal | ~innocent
        return self.corpus.take(chosen[kept] if (kept > normal).any() else chosen)


def _sources(traces: Traces, chosen: NDArray[np.int64] | slice) -> list[Source]:
    return [traces.sources[source] for source in np.unique(traces.source_ids[chosen])]


def _require_error_names(traces: Traces) -> None:
    """Otherwise the lack of errors in some files would pass for a feature of their class."""
    for source in _sources(traces, slice(None)):
        if traces.errors is None or not source.has_errors:
            raise TracecrfError(
                f"error_names=true, but {source.path} has no error names: leave the option out"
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
