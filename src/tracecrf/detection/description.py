"""What a detector file says of itself, beside its arrays."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import ConfigDict, Field, with_config

from tracecrf.detection.storage import FORMAT_VERSION

_Small = Annotated[int, Field(ge=0, lt=1 << 31)]


@dataclass(eq=False, kw_only=True)
class DetectorSettings:
    """The fields of a `Detector` that its file holds as they are."""

    options: dict[str, Any] = field(default_factory=dict)
    threshold: float = 0.0
    alert_margin: float = 0.0
    """How far above the threshold a running process must get for an alert before it ends."""
    error_names: bool = False
    architectures: tuple[str, ...] = ()
    only_objects: bool = False
    """Whether it learned from recordings without the calls that have no object."""
    accepted_calls: tuple[str, ...] = ()
    """Those that `accept` has added to the model's."""
    rules_alone: bool = False
    """Whether the model stays out of the verdicts: it knows no attacks, and the rules judge what is new."""
    first_format: int = FORMAT_VERSION
    """The one in which it was first saved."""

    def settings(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(DetectorSettings)}


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(kw_only=True)
class Description(DetectorSettings):
    model: str
    ngram: _Small
    vocabulary: tuple[str, ...]
    incidental: tuple[str, ...]
    longest_skip: _Small
    profile: dict[str, Any] | None = None
