"""A trained model, a profile or both, with all that scoring needs."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from tracecrf.atomic import require_ours
from tracecrf.detection import storage
from tracecrf.detection.compatibility import incompatibilities, unknown_calls
from tracecrf.detection.description import Description
from tracecrf.detection.findings import Finding, Verdicts
from tracecrf.detection.no_model import NO_MODEL, NoModel
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary, with_error_names
from tracecrf.hashing import hash_file
from tracecrf.rules.judge import Judge
from tracecrf.rules.profile import Profile
from tracecrf.traces import Traces, batches

if TYPE_CHECKING:
    import torch

    from tracecrf.models.base import Model


_PLAIN_FIELDS = (
    "options",
    "threshold",
    "alert_margin",
    "error_names",
    "architectures",
    "only_objects",
    "accepted_calls",
    "first_format",
    "rules_alone",
)
"""Of a detector, which its description holds as they are."""


def _load_model(description: Description, arrays: dict[str, NDArray]) -> "Model":
    """Only a detector with a model loads torch."""
    if description.model == NO_MODEL:
        return cast("Model", NoModel(description.read_vocabulary()))
    import torch

    from tracecrf.models.registry import find_model

    features = {key: arrays[key] for key in arrays if not key.startswith(("model.", "profile."))}
    model = find_model(description.model).for_saved(
        description.read_vocabulary(), features, **description.options
    )
    weights = {
        key.removeprefix("model."): torch.tensor(arrays[key]) for key in arrays if key.startswith("model.")
    }
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


def _without_nan(verdicts: Verdicts) -> Verdicts:
    if np.isnan(verdicts.scores).any():  # Never above 0, so it would pass for normal.
        raise TracecrfError("the model scored some traces as NaN")
    return verdicts


def _compact(array: NDArray) -> NDArray:
    """In 32 bits where that loses nothing, as with weights that were trained in them."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32) if array.dtype == np.float64 else array
    return narrow if np.array_equal(narrow, array) else array


@dataclass(eq=False)
class Detector:
    model: "Model"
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
    rules_alone: bool = False
    """Whether the model stays out of the verdicts: it knows no attacks, and the rules judge what is new."""
    first_format: int = storage.FORMAT_VERSION
    """The one in which it was first saved."""
    checksum: str = ""
    """The SHA-256 of the file that it was loaded from."""

    @property
    def arguments(self) -> bool:
        """Whether it has any use for the programs and objects of a capture."""
        return bool(self.profile and self.profile.has_rules) or self.model.reads_objects

    @property
    def scorer(self) -> "Model":
        """The model, if it has a part in the verdicts."""
        return cast("Model", NoModel(self.model.vocabulary)) if self.rules_alone else self.model

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """With the accepted calls, so its tokens are not the model's."""
        return replace(self.model.vocabulary, names=self.model.vocabulary.names + self.accepted_calls)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: "torch.device | str" = "cpu") -> Self:
        """`device` is where the model scores, if it can use a GPU for that."""
        path = Path(path).expanduser()
        fields, arrays = storage.read(path)
        try:
            description = Description.model_validate(fields)
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise ValueError("it holds a number that is not finite")
            detector = cls(
                model := _load_model(description, arrays),
                description.model,
                profile=description.read_profile(arrays),
                checksum=hash_file(path),
                **{name: getattr(description, name) for name in _PLAIN_FIELDS},
            )
            # Models prepare their tables on first use, and that is when a wrong shape shows.
            detector.score(Traces.from_calls([description.vocabulary[:8]]), check=False)
        except (KeyError, ValueError, TypeError, IndexError, RuntimeError, OverflowError) as error:
            raise storage.DamagedError(path, repr(error)) from error
        if model.scores_on_device:
            model.to(device)
        return detector

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces no file but another detector. One that holds readable names is for its owner alone."""
        require_ours(path := Path(path).expanduser(), storage.SIGNATURE)
        vocabulary, profile = self.model.vocabulary, self.profile
        description = {
            "model": self.name,
            "ngram": vocabulary.ngram,
            "vocabulary": vocabulary.names,
            "incidental": vocabulary.incidental,
            "longest_skip": vocabulary.longest_skip,
            "profile": profile and profile.model_dump(exclude_defaults=True),
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        }
        keys = {f"profile.{name}": getattr(profile, name) for name in profile.arrays} if profile else {}
        weights = {
            f"model.{key}": _compact(tensor.contiguous().numpy(force=True))
            for key, tensor in self.model.state_dict().items()
        }
        is_private = bool(profile and profile.workloads and not profile.salt)
        storage.write(path, description, weights | self.model.saved_features() | keys, is_private)

    def score(self, traces: Traces, *, check: bool = True) -> NDArray[np.float64]:
        """One margin per trace; above 0 is an intrusion.

        With `check`, input that the detector cannot judge, such as names for a model of numbers, is an error.
        """
        if check:
            self.require_fit(traces)
        return _without_nan(self.judge(traces)).scores

    def scan(self, traces: Traces) -> list[Finding]:
        """A finding per trace, in their order."""
        self.require_fit(traces)
        return _without_nan(self.judge(traces)).findings()

    def marginals(self, traces: Traces) -> list[NDArray[np.float64]]:
        """For each trace, each call's chance of being intrusive; 1 where a rule blames the call."""
        self.require_fit(traces)
        chances = []
        for details in self.judge(traces).details(np.arange(len(traces))):
            joined = np.maximum(
                self.model.marginals(details.tokens, self.threshold), details.rule_weights > 0
            )
            chances += np.split(joined, details.tokens.offsets[1:-1])
        return chances

    def judge(self, traces: Traces) -> Verdicts:
        judge, ids = Judge(self.profile) if self.profile else None, list(range(len(traces)))
        seen = judge.advance(traces, ids) if judge and len(traces) else None
        shown = seen.shown if seen else traces
        scores = [
            self.scorer.score_whole(self.tokenised(shown.part(part))) for part in batches(traces.offsets)
        ]
        margins = self.margins(np.concatenate([[], *scores]), judge, ids)
        return Verdicts(self.scorer, self.threshold, self.tokenised, traces, *margins, seen)

    def margins(
        self, scores: NDArray[np.float64], judge: Judge | None, ids: list[int]
    ) -> tuple[NDArray, NDArray]:
        """From the model's scores of some processes: its own margins, and those with the rules."""
        margins = scores - self.threshold
        if not judge:
            return margins, margins
        margins = np.where(judge.overrules(ids), np.minimum(margins, 0.0), margins)
        return margins, np.maximum(margins, judge.scores(ids))

    def highest_on_the_way(self, traces: Traces) -> float:
        """A running sum may pass the threshold and fall back: how far traces get that end normal."""
        if self.scorer.monotone:
            return 0.0
        traces = traces if traces.lengths.all() else traces.take(traces.lengths > 0)
        judge, ids = Judge(self.profile) if self.profile else None, list(range(len(traces)))
        shown = judge.advance(traces, ids).shown if judge and ids else traces
        peaks, scores = np.zeros((2, len(traces)))
        for part in batches(traces.offsets):  # One pass gives both.
            tokens, states = self.tokenised(shown.part(part)), np.zeros(len(ids[part]), self.model.state_type)
            peaks[part] = np.maximum.reduceat(self.model.advance(states, tokens), tokens.offsets[:-1])
            scores[part] = self.model.score(states)
        return float(np.max(peaks[self.margins(scores, judge, ids)[0] <= 0] - self.threshold, initial=0.0))

    def tokenised(self, traces: Traces) -> Traces:
        return with_error_names(traces) if self.error_names else traces

    def incompatibilities(self, traces: Traces) -> dict[int, str]:
        """Why the detector cannot judge a source, by its number."""
        return incompatibilities(
            traces, self.vocabulary, self.architectures, self.error_names, self.only_objects
        )

    def unknown_calls(self, traces: Traces) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Per trace: the calls that nothing can judge, and those of them that act on the system."""
        profile = self.profile
        if profile and profile.workloads and profile.unknown_programs == "judged":  # By the rule new_call.
            return np.zeros(len(traces), np.int64), np.zeros(len(traces), np.int64)
        return unknown_calls(traces, self.vocabulary)

    def require_fit(self, traces: Traces) -> None:
        for reason in self.incompatibilities(traces).values():
            raise TracecrfError(reason)
