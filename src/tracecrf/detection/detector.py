"""A trained model, a profile or both, with all that scoring needs."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from tracecrf.atomic import require_ours
from tracecrf.detection import compatibility, storage
from tracecrf.detection.description import Description, DetectorSettings
from tracecrf.detection.findings import Finding, Verdicts
from tracecrf.detection.legacy.profile import Format3Profile
from tracecrf.detection.legacy.rules import Format3Judge
from tracecrf.detection.no_model import NO_MODEL, no_model
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary, with_error_names
from tracecrf.hashing import hash_file
from tracecrf.rules.judge import Judge, Observation
from tracecrf.rules.profile import Profile
from tracecrf.traces import Traces, batches

if TYPE_CHECKING:
    import torch

    from tracecrf.models.base import Model


@dataclass(eq=False)
class Detector(DetectorSettings):
    model: "Model"
    name: str
    """The model's entry point."""
    profile: Profile | None = None
    checksum: str = ""
    """The SHA-256 of the file that it was loaded from."""

    @property
    def arguments(self) -> bool:
        """Whether it has any use for the programs and objects of a capture."""
        return bool(self.profile and self.profile.has_rules) or self.model.reads_objects

    @property
    def scorer(self) -> "Model":
        """The model, if it has a part in the verdicts."""
        return no_model(self.model.vocabulary) if self.rules_alone else self.model

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """With the accepted calls, so its tokens are not the model's."""
        return replace(self.model.vocabulary, names=self.model.vocabulary.names + self.accepted_calls)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: "torch.device | str" = "cpu",
        *,
        only_to_judge: bool = False,
    ) -> Self:
        """`device` is where the model scores, if it can use a GPU for that.

        `only_to_judge` leaves out a model that has no part in the verdicts, which spares loading torch.
        """
        fields, arrays = storage.read(path := Path(path).expanduser())
        try:
            saved = TypeAdapter(Description).validate_python(fields)
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise ValueError("it holds a number that is not finite")
            vocabulary = Vocabulary(saved.vocabulary, saved.ngram, saved.incidental, saved.longest_skip)
            has_model = saved.model != NO_MODEL and not (only_to_judge and saved.rules_alone)
            model = _load_model(saved, vocabulary, arrays) if has_model else no_model(vocabulary)
            profile = None if saved.profile is None else _load_profile(saved.profile, arrays)
        except (KeyError, ValueError, TypeError, IndexError, RuntimeError, OverflowError) as error:
            raise storage.DamagedError(path, repr(error)) from error
        if model.scores_on_device:
            model.to(device)
        return cls(model, saved.model, profile, hash_file(path), **saved.settings())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces no file but another detector. One that holds readable names is for its owner alone."""
        require_ours(path := Path(path).expanduser(), storage.SIGNATURE)
        vocabulary, profile = self.model.vocabulary, self.profile
        description = Description(
            model=self.name,
            ngram=vocabulary.ngram,
            vocabulary=vocabulary.names,
            incidental=vocabulary.incidental,
            longest_skip=vocabulary.longest_skip,
            profile=profile.model_dump(exclude_defaults=True) if profile else None,
            **self.settings(),
        )
        keys = {f"profile.{name}": getattr(profile, name) for name in profile.arrays} if profile else {}
        weights = {
            f"model.{key}": _compact(tensor.contiguous().numpy(force=True))
            for key, tensor in self.model.state_dict().items()
        }
        is_private = bool(profile and profile.workloads and not profile.salt)
        storage.write(path, vars(description), weights | self.model.saved_features() | keys, is_private)

    def score(self, traces: Traces, *, check: bool = True) -> NDArray[np.float64]:
        """One margin per trace; above 0 is an intrusion.

        With `check`, input that the detector cannot judge, such as names for a model of numbers, is an error.
        """
        return self._checked_verdicts(traces, check).scores

    def scan(self, traces: Traces) -> list[Finding]:
        """A finding per trace, in their order."""
        return self._checked_verdicts(traces).findings()

    def marginals(self, traces: Traces) -> list[NDArray[np.float64]]:
        """For each trace, each call's chance of being intrusive; 1 where a rule blames the call."""
        chances = []
        for details in self._checked_verdicts(traces).details(np.arange(len(traces))):
            by_model = self.model.marginals(details.tokens, self.threshold)
            chances += np.split(np.maximum(by_model, details.rule_weights > 0), details.tokens.offsets[1:-1])
        return chances

    def judge(self, traces: Traces) -> Verdicts:
        traces = self.selected(traces)
        judge, seen = self._observe(traces)
        shown, margins = seen.for_model if seen else traces, np.empty(len(traces))
        for part in batches(traces.offsets):
            margins[part] = self.scorer.score_whole(self.tokenised(shown.part(part))) - self.threshold
        by_model, scores = judge.scores(margins, seen.calls.ids) if seen else (margins, margins)
        return Verdicts(self, traces, by_model, scores, seen)

    def new_judge(self) -> Judge:
        kind = Format3Judge if isinstance(self.profile, Format3Profile) else Judge
        return kind(self.profile or Profile.model_construct())

    def highest_on_the_way(self, traces: Traces) -> float:
        """A running sum may pass the threshold and fall back: how far traces get that end normal."""
        if self.scorer.monotone:
            return 0.0
        traces = traces if traces.lengths.all() else traces.take(traces.lengths > 0)
        judge, seen = self._observe(traces)
        shown, (peaks, margins) = seen.for_model if seen else traces, np.zeros((2, len(traces)))
        for part in batches(traces.offsets):  # One pass gives both.
            tokens = self.tokenised(shown.part(part))
            states = np.zeros(len(tokens), self.model.state_type)
            peaks[part] = np.maximum.reduceat(self.model.advance(states, tokens), tokens.offsets[:-1])
            margins[part] = self.model.score(states) - self.threshold
        by_model = judge.scores(margins, seen.calls.ids)[0] if seen else margins
        return float(np.max(peaks[by_model <= 0] - self.threshold, initial=0.0))

    def tokenised(self, traces: Traces) -> Traces:
        return with_error_names(traces) if self.error_names else traces

    @property
    def selects_calls(self) -> bool:
        """Whether it judges a full recording by the calls that `--only-objects` would have kept."""
        return self.only_objects and self.name == NO_MODEL

    def selected(self, traces: Traces) -> Traces:
        return compatibility.with_selected_calls(traces) if self.selects_calls else traces

    def incompatibilities(self, traces: Traces) -> dict[int, str]:
        """Why the detector cannot judge a source, by its number."""
        return compatibility.incompatibilities(self, traces)

    def require_fit(self, traces: Traces) -> None:
        for reason in self.incompatibilities(traces).values():
            raise TracecrfError(reason)

    def _observe(self, traces: Traces) -> tuple[Judge, Observation | None]:
        judge, ids = self.new_judge(), list(range(len(traces)))
        return judge, judge.advance(traces, ids) if self.profile and ids else None

    def _checked_verdicts(self, traces: Traces, check_fit: bool = True) -> Verdicts:
        if check_fit:
            self.require_fit(traces)
        verdicts = self.judge(traces)
        if np.isnan(verdicts.scores).any():  # Never above 0, so it would pass for normal.
            raise TracecrfError("the model scored some traces as NaN")
        return verdicts


def _load_model(saved: Description, vocabulary: Vocabulary, arrays: dict[str, NDArray]) -> "Model":
    import torch

    from tracecrf.models.registry import find_model

    features = {key: arrays[key] for key in arrays if not key.startswith(("model.", "profile."))}
    weights = {key.removeprefix("model."): arrays[key] for key in arrays if key.startswith("model.")}
    model = find_model(saved.model).for_saved(vocabulary, features, **saved.options)
    model.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    model.eval().requires_grad_(False)
    # Models prepare their tables on first use, and that is when a wrong shape shows.
    if np.isnan(model.score_whole(Traces.from_calls([saved.vocabulary[:8]]))).any():
        raise ValueError("its model gives no score")
    return model


def _load_profile(fields: dict[str, Any], arrays: dict[str, NDArray]) -> Profile:
    kind = Format3Profile if "format" in fields else Profile
    return kind.model_validate(fields | {name: arrays[f"profile.{name}"] for name in kind.arrays})


def _compact(array: NDArray) -> NDArray:
    """In 32 bits where that loses nothing, as with weights that were trained in them."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32) if array.dtype == np.float64 else array
    return narrow if np.array_equal(narrow, array) else array
