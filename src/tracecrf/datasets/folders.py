"""Where data sets and the parse cache are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return _from_environment("TRACECRF_CACHE") or user_cache_path("tracecrf", appauthor=False)


def own_data_folder() -> Path | None:
    """The folder of named data sets, if the user keeps one."""
    return _from_environment("TRACECRF_DATA")


def _from_environment(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser() if value else None
