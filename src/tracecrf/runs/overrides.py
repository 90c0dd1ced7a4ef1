"""Turns a command line as users type it into one that Hydra takes."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from tracecrf.datasets.options import ROLE_LABELS
from tracecrf.errors import TracecrfError

_FILE_OPTIONS = {f"data.{role}" for role in ROLE_LABELS} | {"ckpt_path", "init_from"}
_FOLDER_OPTIONS = {"hydra.run.dir", "hydra.sweep.dir"}
_OPEN_OPTION = re.compile(r"^\+*(?=(trainer|callbacks\.\w+|logger\.\w+|data\.members)\.\w+=)")


def for_hydra(overrides: Sequence[str], sweeping: bool = False) -> list[str]:
    """Quotes paths, in which Hydra's grammar rejects `~`, `=`, commas and accents.

    Lightning's arguments that the config leaves out need no `+`: they are checked against its classes.
    """
    return [_OPEN_OPTION.sub("++", _quote_argument(override, sweeping)) for override in overrides]


def search_path(config_dir: str | os.PathLike[str] | None) -> list[str]:
    if config_dir is None:
        return []
    if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
        raise TracecrfError(f"there is no config folder {config_dir}")
    return [f"hydra.searchpath=[{quoted(f'file://{folder}')}]"]


def _quote_argument(argument: str, sweeping: bool) -> str:
    key, _, value = argument.partition("=")
    option = key.lstrip("+")
    if option not in _FILE_OPTIONS | _FOLDER_OPTIONS or value in ("", "null"):
        return argument
    if _exists(value):
        return f"{key}={_quote(value)}"
    if value.lstrip("[ ").startswith(("'", '"')):
        return argument
    if option in _FOLDER_OPTIONS:
        return f"{key}={_quote(value)}"
    if value.startswith("[") and value.endswith("]"):
        lists = value[1:-1].split("],[") if sweeping else [value[1:-1]]
        return f"{key}={','.join(f'[{_quote_each(paths)}]' for paths in lists)}"
    return f"{key}={_quote_each(value) if sweeping else _quote(value)}"


def _quote_each(paths: str) -> str:
    """Splits at commas, except those within a path that exists."""
    pieces, done = paths.split(",") if paths else [], []
    while pieces:
        taken = next((n for n in range(len(pieces), 1, -1) if _exists(",".join(pieces[:n]).strip())), 1)
        done.append(_quote(",".join(pieces[:taken]).strip()))
        del pieces[:taken]
    return ",".join(done)


def _quote(path: str) -> str:
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", path) if _exists(path) else path
    return quoted(os.path.expanduser(text))  # noqa: PTH111


def quoted(text: str, quote: Quote = Quote.single) -> str:
    return QuotedString(text, quote).with_quotes()


def _exists(path: str) -> bool:
    path = os.path.expanduser(path)  # noqa: PTH111
    is_glob = "*" in path or "?" in path
    return os.path.lexists(path) or (is_glob and any(glob.iglob(path, recursive=True)))  # noqa: PTH207
