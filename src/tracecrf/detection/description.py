"""What a detector file says of itself, beside its arrays."""

from typing import Annotated, Any

from numpy.typing import NDArray
from pydantic import Field

from tracecrf.detection.legacy.profile import Format3Profile
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.rules.exceptions import Schema
from tracecrf.rules.profile import Profile

Small = Annotated[int, Field(ge=0, lt=1 << 31)]


class Description(Schema):
    model: str
    options: dict[str, Any]
    ngram: Small
    vocabulary: tuple[str, ...]
    incidental: tuple[str, ...]
    longest_skip: Small
    threshold: float
    alert_margin: float
    error_names: bool
    architectures: tuple[str, ...]
    only_objects: bool
    accepted_calls: tuple[str, ...]
    profile: dict[str, Any] | None
    first_format: int
    rules_alone: bool = False

    def read_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.vocabulary, self.ngram, self.incidental, self.longest_skip)

    def read_profile(self, arrays: dict[str, NDArray]) -> Profile | None:
        if self.profile is None:
            return None
        kind = Format3Profile if "format" in self.profile else Profile
        return kind.model_validate(self.profile | {name: arrays[f"profile.{name}"] for name in kind.arrays})
