"""Brings the description of an earlier format up to the current one."""

from typing import Any

_CONSTANTS_OF_FORMAT_1: dict[str, dict[str, Any]] = {"stide": {"spread_frames": 4}}
"""Format 1 left these to the code."""


def migrated(description: dict[str, Any], version: int) -> dict[str, Any]:
    """Any other field that an earlier format lacks takes its default from `Description`."""
    if version < 2:
        constants = _CONSTANTS_OF_FORMAT_1.get(description["model"], {})
        description |= {"longest_skip": 8, "options": constants | description["options"]}
    if version < 4:
        description = {"only_objects": False} | description | {"first_format": version}
        if description["model"] == "crf":
            description["model"] = "crf_format1" if version == 1 else "ensemble"
        if profile := description.get("profile"):
            profile |= {"salt": int(profile["salt"], 16), "format": 3}
    return description
