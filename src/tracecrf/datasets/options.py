"""The `data` and `split` options. `conf/config.yaml` has their defaults."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from tracecrf.schemas import Options, Switch

FROM_COLUMN = -1
ROLE_LABELS = {
    "normal": 0,
    "intrusion": 1,
    "labelled": FROM_COLUMN,
    "test_normal": 0,
    "test_intrusion": 1,
    "test_labelled": FROM_COLUMN,
}
"""The options that take paths, with the label that each gives its traces."""


def _as_paths(value: Any) -> list[Any]:
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if "" in entries:
        raise ValueError("an empty path")
    return [str(entry) if isinstance(entry, Path) else entry for entry in entries]


Name = Annotated[str | None, Field(description="a name")]
Pattern = Annotated[re.Pattern[str] | None, Field(description="a regular expression")]
Paths = Annotated[list[str], BeforeValidator(_as_paths), Field(description="a path or a list of paths")]


class Download(Options, extra="forbid"):
    url: str
    sha256: str


class DataOptions(Options):
    name: str = Field(description="a name")
    normal: Paths
    intrusion: Paths
    labelled: Paths
    test_normal: Paths
    test_intrusion: Paths
    test_labelled: Paths
    pool_test: Switch
    architecture: Name
    format: Name
    columns: str | dict[str, Any] | None = Field(description="a map of roles to columns, as in {call: name}")
    members: dict[Literal[*ROLE_LABELS], re.Pattern[str]] = Field(  # type: ignore[valid-type]
        description=f"a map of some of {', '.join(ROLE_LABELS)} to a regular expression"
    )
    group_pattern: Pattern
    kind_pattern: Pattern
    source: Name
    terms: Name
    downloads: dict[str, Download] = Field(description="a map of each file's name to its url and sha256")
    bundled: Paths

    @property
    def paths(self) -> dict[str, list[str]]:
        """By role, of the roles that have any."""
        return {role: paths for role in ROLE_LABELS if (paths := getattr(self, role))}


class SplitOptions(Options):
    name: Literal["holdout", "cv", "paper", "given", "leave_kind_out"] = Field(
        description="one of holdout, cv, paper, given, leave_kind_out"
    )
    folds: StrictInt = Field(ge=2, description="a whole number, 2 or more")
    sample: StrictInt | None = Field(None, gt=0, description="a number of traces")
    padding: StrictInt = Field(0, ge=0, description="a number of calls")
