"""Brings the description of an earlier format up to the current one."""

from typing import Any

_CONSTANTS_OF_FORMAT_1: dict[str, dict[str, Any]] = {"stide": {"spread_frames": 4}}
"""Format 1 left these to the code."""


def migrated(description: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        model = description["model"]
        description = description | {
            "model": "crf_format1" if model == "crf" else model,
            "longest_skip": 8,
            "options": _CONSTANTS_OF_FORMAT_1.get(model, {}) | description["options"],
        }
    if version < 3:
        description = description | {"only_objects": False, "accepted_calls": [], "profile": None}
    if version < 4 and description["model"] == "crf":
        description = description | {"model": "ensemble"}
    if version < 4:
        description = description | {"first_format": version}
    if version < 4 and (profile := description["profile"]):
        description = description | {"profile": profile | {"salt": int(profile["salt"], 16), "format": 3}}
    return description
