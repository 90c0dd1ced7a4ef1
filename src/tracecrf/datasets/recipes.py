"""A `data` config, checked and with its files found."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tracecrf.datasets.downloads import fetch_files
from tracecrf.errors import TracecrfError
from tracecrf.readers.options import parse_columns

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
SAMPLE_FOLDER = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class Part:
    role: str
    paths: tuple[str, ...]
    members: str | None
    """A regular expression: only the files and archive members that it matches are used."""


@dataclass(frozen=True)
class Recipe:
    parts: tuple[Part, ...]
    architecture: str | None
    group_pattern: str | None
    format: str | None
    columns: dict[str, str]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Recipe":
        """Downloads the files that the config lists, unless they are there."""
        members = config["members"]
        if not isinstance(members, Mapping) or not members.keys() <= ROLE_LABELS.keys():
            raise TracecrfError(f"data.members must map some of {', '.join(ROLE_LABELS)} to a pattern")
        own_files = fetch_files(config) | {name: SAMPLE_FOLDER / name for name in config["bundled"]}
        parts = tuple(
            Part(role, _find(role, config[role], own_files), _pattern(f"members.{role}", members.get(role)))
            for role in ROLE_LABELS
            if config[role] not in (None, [])
        )
        if not parts:
            raise TracecrfError(
                "no traces to train on: set data.normal=PATH and data.intrusion=PATH, "
                "or data.labelled=PATH for a table with a label column"
            )
        architecture, format = (
            None if config[key] is None else str(config[key]) for key in ("architecture", "format")
        )
        if not isinstance(columns := config["columns"], str | Mapping | None):
            raise TracecrfError("data.columns must map roles to columns, as in {call: name, process: tid}")
        pattern = _pattern("group_pattern", config["group_pattern"])
        return cls(parts, architecture, pattern, format, parse_columns(columns))

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for part in self.parts for path in part.paths))


def _find(role: str, entries: Any, own_files: Mapping[str, Path]) -> tuple[str, ...]:
    paths: list[str] = []
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if not isinstance(entry, str | int | Path) or entry == "":
            raise TracecrfError(f"data.{role} must be a path or a list of paths, not {entry!r}")
        named = [str(path) for name, path in own_files.items() if fnmatchcase(name, str(entry))]
        paths += named or [str(entry)]
    return tuple(sorted(paths, key=os.path.realpath))  # Calls are numbered in the order of reading.


def _pattern(option: str, pattern: Any) -> str | None:
    try:
        return None if pattern is None else re.compile(str(pattern)).pattern
    except re.error as error:
        raise TracecrfError(f"data.{option} is no regular expression: {error}") from error
