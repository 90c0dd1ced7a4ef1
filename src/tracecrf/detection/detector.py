"""A trained model with all that scoring needs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from tracecrf.detection import storage
from tracecrf.detection.compatibility import incompatibilities
from tracecrf.detection.spans import Span, find_spans
from tracecrf.errors import TracecrfError
from tracecrf.features.vocabulary import Vocabulary, with_error_names
from tracecrf.models.base import Model, batches
from tracecrf.models.registry import find_model
from tracecrf.traces import Traces


class Finding(TypedDict):
    """One line of `scan --json`."""

    trace: str
    calls: int
    score: float
    verdict: Literal["normal", "intrusion"]
    spans: list[Span]


def finding(trace: str, calls: int, score: float) -> Finding:
    return Finding(
        trace=trace, calls=calls, score=score, verdict="intrusion" if score > 0 else "normal", spans=[]
    )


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
            features = {key: array for key, array in arrays.items() if not key.startswith("model.")}
            model = find_model(name).for_saved(vocabulary, features, **options)
            weights = {
                key.removeprefix("model."): torch.tensor(arrays[key]) for key in arrays.keys() - features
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
        }
        weights = {
            f"model.{key}": _compact(tensor.contiguous().numpy(force=True))
            for key, tensor in self.model.state_dict().items()
        }
        storage.write(Path(path), description, weights | self.model.saved_features())

    def score(self, traces: Traces, *, check: bool = True) -> NDArray[np.float64]:
        """One margin per trace; above 0 is an intrusion.

        With `check`, input that the detector cannot judge, such as names for a model of numbers, is an error.
        """
        if check and (reasons := self.incompatibilities(traces)):
            raise TracecrfError(next(iter(reasons.values())))
        scores = np.concatenate([[], *(self.model.score_whole(batch) for batch in self.in_batches(traces))])
        if np.isnan(scores).any():  # Never above 0, so it would pass for normal.
            raise TracecrfError("the model scored some traces as NaN")
        return scores - self.threshold

    def scan(self, traces: Traces) -> list[Finding]:
        """A finding per trace, in their order."""
        scores = self.score(traces)
        findings = list(map(finding, traces.names, traces.lengths.tolist(), scores.tolist()))
        flagged = np.flatnonzero((scores > 0) & (traces.lengths > 0))
        waiting = iter(flagged.tolist())
        for batch in self.in_batches(traces.take(flagged)):
            tags = self.model.tags(batch, self.threshold)
            for spans in find_spans(batch, self.model.evidence(batch), tags, self.model.vocabulary):
                findings[next(waiting)]["spans"] = spans
        return findings

    def tokenised(self, traces: Traces) -> Traces:
        return with_error_names(traces) if self.error_names else traces

    def in_batches(self, traces: Traces) -> Iterator[Traces]:
        for part in batches(traces.offsets):
            yield self.tokenised(traces.part(part))

    def incompatibilities(self, traces: Traces) -> dict[int, str]:
        """Why the detector cannot judge a source, by its number."""
        return incompatibilities(traces, self.model.vocabulary, self.architectures, self.error_names)
