"""The files of `conf/`, for code that runs outside Hydra or before it."""

from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import yaml


def packaged_config(*path: str) -> dict[str, Any]:
    """A config with its defaults list filled in, as in `packaged_config("model", "crf")`."""
    *group, name = path
    config: dict[str, Any] = {}
    own = yaml.safe_load(files("tracecrf.conf").joinpath(*group, f"{name}.yaml").read_text())
    for entry in own.pop("defaults", []):
        if isinstance(entry, Mapping):
            chosen = {
                key.removeprefix("override "): choice for key, choice in entry.items() if "hydra/" not in key
            }
            config |= {key: packaged_config(*group, key, choice) for key, choice in chosen.items()}
        elif entry != "_self_":
            config |= packaged_config(*group, entry)
    return config | {
        key: config[key] | value if isinstance(config.get(key), dict) else value for key, value in own.items()
    }


def dotted_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}{key}.")
