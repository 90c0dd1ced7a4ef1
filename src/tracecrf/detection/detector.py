"""A trained model with all that scoring needs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from tracecrf.detection import storage
from tracecrf.detection.compatibility import incompatibilities
from tracecrf.detection.findings import Finding, Judgement, finding, name_process
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary, with_error_names
from tracecrf.models.base import Model, batches
from tracecrf.models.registry import find_model
from tracecrf.programs.lineage import Stints
from tracecrf.programs.profile import STATE, Observation, Profile
from tracecrf.traces import Traces


def _compact(array: NDArray) -> NDArray:
    """In 32 bits where that loses nothing, as with weights that were trained in them."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32) if array.dtype == np.float64 else array
    return narrow if np.array_equal(narrow, array) else array


@dataclass(eq=False)
class Detector:
    model: Model
    name: str
    """The model's entry point."""
    options: dict[str, Any] = field(default_factory=dict)
    threshold: float = 0.0
    alert_margin: float = 0.0
    """How far above the threshold a running process must get for an alert before it ends."""
    error_names: bool = False
    architectures: tuple[str, ...] = ()
    only_objects: bool = False
    """Whether it learned from recordings without the calls that have no object."""
    profile: Profile | None = None
    accepted_calls: tuple[str, ...] = ()
    """Those that `accept` has added to the model's."""

    @property
    def arguments(self) -> bool:
        """Whether it has any use for the programs and objects of a capture."""
        return bool(self.profile and len(self.profile.programs))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """With the accepted calls, so its tokens are not the model's."""
        return replace(self.model.vocabulary, names=self.model.vocabulary.names + self.accepted_calls)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Detector":
        """`device` is where the model scores, if it can use a GPU for that."""
        path = Path(path).expanduser()
        description, arrays = storage.read(path)
        try:
            vocabulary = Vocabulary(
                tuple(map(str, description["vocabulary"])),
                int(description["ngram"]),
                tuple(map(str, description["incidental"])),
                int(description["longest_skip"]),
            )
            name, options = description["model"], description["options"]
            features = {key: arrays[key] for key in arrays if not key.startswith(("model.", "profile."))}
            model = find_model(name).for_saved(vocabulary, features, **options)
            weights = {
                key.removeprefix("model."): torch.tensor(arrays[key])
                for key in arrays
                if key.startswith("model.")
            }
            model.load_state_dict(weights)
            detector = cls(
                model.eval().requires_grad_(False),
                name,
                options,
                float(description["threshold"]),
                float(description["alert_margin"]),
                bool(description["error_names"]),
                tuple(str(architecture) for architecture in description["architectures"]),
                bool(description["only_objects"]),
                None
                if description["profile"] is None
                else Profile.from_saved(description["profile"], arrays),
                tuple(map(str, description["accepted_calls"])),
            )
            numbers = [detector.threshold, detector.alert_margin]
            if not (
                np.isfinite(numbers).all() and all(np.isfinite(array).all() for array in arrays.values())
            ):
                raise ValueError("it holds a number that is not finite")
            # Models prepare their tables on first use, and that is when a wrong shape shows.
            detector.score(Traces.from_calls([vocabulary.names[:8]]), check=False)
        except (KeyError, ValueError, TypeError, IndexError, RuntimeError, OverflowError) as error:
            raise storage.DamagedError(path, repr(error)) from error
        if model.scores_on_device:
            model.to(device)
        return detector

    def save(self, path: str | os.PathLike[str]) -> None:
        vocabulary = self.model.vocabulary
        profile, keys = self.profile.saved() if self.profile else (None, {})
        description = {
            "model": self.name,
            "options": self.options,
            "ngram": vocabulary.ngram,
            "vocabulary": vocabulary.names,
            "incidental": vocabulary.incidental,
            "longest_skip": vocabulary.longest_skip,
            "threshold": self.threshold,
            "alert_margin": self.alert_margin,
            "error_names": self.error_names,
            "architectures": self.architectures,
            "only_objects": self.only_objects,
            "profile": profile,
            "accepted_calls": self.accepted_calls,
        }
        weights = {
            f"model.{key}": _compact(tensor.contiguous().numpy(force=True))
            for key, tensor in self.model.state_dict().items()
        }
        storage.write(Path(path), description, weights | self.model.saved_features() | keys)

    def score(self, traces: Traces, *, check: bool = True) -> NDArray[np.float64]:
        """One margin per trace; above 0 is an intrusion.

        With `check`, input that the detector cannot judge, such as names for a model of numbers, is an error.
        """
        if check:
            self._require_fit(traces)
        scores = np.concatenate([[], *(judged.scores for judged in self.judgements(traces))])
        if np.isnan(scores).any():  # Never above 0, so it would pass for normal.
            raise TracecrfError("the model scored some traces as NaN")
        return scores

    def scan(self, traces: Traces) -> list[Finding]:
        """A finding per trace, in their order."""
        scores = self.score(traces)
        findings = list(map(finding, traces.names, traces.lengths.tolist(), scores.tolist()))
        if self.arguments and traces.process_table is not None:
            for found, process in zip(findings, Stints.of(traces).latest(), strict=True):
                name_process(found, process)
        flagged = np.flatnonzero((scores > 0) & (traces.lengths > 0))
        waiting = iter(flagged.tolist())
        for judged in self.judgements(traces.take(flagged)):
            for spans in judged.spans(
                self.tokenised(judged.seen.events.traces) if judged.seen else judged.tokens
            ):
                findings[next(waiting)]["spans"] = spans
        return findings

    def marginals(self, traces: Traces) -> list[NDArray[np.float64]]:
        """For each trace, each call's chance of being intrusive; 1 where the profile blames the call."""
        self._require_fit(traces)
        chances = []
        for judged in self.judgements(traces):
            joined = np.maximum(self.model.marginals(judged.tokens, self.threshold), judged.profile_tags)
            chances += np.split(joined, judged.tokens.offsets[1:-1])
        return chances

    def evaluate(
        self,
        traces: Traces | Sequence[Sequence[str | int]] | None = None,
        labels: ArrayLike | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The fields of `metrics.json`, on `traces` with their `labels` (by default `traces.labels`), or on
        the paths in `normal`, `intrusion` and `labelled`."""
        from tracecrf.evaluation.measuring import evaluate

        return evaluate(self, traces, labels, **options)

    def judgements(self, traces: Traces) -> Iterator[Judgement]:
        for part in batches(traces.offsets):
            states = np.zeros(part.stop - part.start, STATE)
            tokens, seen = self.observe(states, traces.part(part))
            scores = self.margins(self.model.score_whole(tokens), states)
            yield Judgement(self.model, self.threshold, tokens, *scores, seen)

    def observe(self, states: NDArray, traces: Traces) -> tuple[Traces, Observation | None]:
        """Moves the profile's states on. Gives the calls to show to the model, and what the profile saw."""
        seen = self.profile.advance(states, traces) if self.profile else None
        return self.tokenised(seen.shown if seen else traces), seen

    def margins(self, scores: NDArray[np.float64], states: NDArray) -> tuple[NDArray, NDArray]:
        """By the model alone, and with the profile: from the model's scores and the profile's states."""
        margins = scores - self.threshold
        if not self.profile:
            return margins, margins
        margins = np.where(self.profile.overrules(states), np.minimum(margins, 0.0), margins)
        return margins, np.maximum(margins, self.profile.score(states))

    def highest_on_the_way(self, traces: Traces) -> float:
        """A running sum may pass the threshold and fall back: how far traces get that end normal."""
        highest = 0.0
        traces = traces if traces.lengths.all() else traces.take(traces.lengths > 0)
        for part in [] if self.model.monotone else batches(traces.offsets):
            states, profiles = (
                np.zeros(part.stop - part.start, kind) for kind in (self.model.state_type, STATE)
            )
            tokens, _ = self.observe(profiles, traces.part(part))
            peaks = (
                np.maximum.reduceat(self.model.advance(states, tokens), tokens.offsets[:-1]) - self.threshold
            )
            highest = float(
                peaks[self.margins(self.model.score(states), profiles)[0] <= 0].max(initial=highest)
            )
        return highest

    def tokenised(self, traces: Traces) -> Traces:
        return with_error_names(traces) if self.error_names else traces

    def incompatibilities(self, traces: Traces) -> dict[int, str]:
        """Why the detector cannot judge a source, by its number."""
        return incompatibilities(
            traces, self.vocabulary, self.architectures, self.error_names, self.only_objects
        )

    def _require_fit(self, traces: Traces) -> None:
        for reason in self.incompatibilities(traces).values():
            raise TracecrfError(reason)
