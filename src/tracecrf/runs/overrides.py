"""Quotes the paths on a command line, since Hydra's grammar rejects `~`, `=`, commas and accents."""

import glob
import os
from collections.abc import Sequence

from hydra.core.override_parser.types import Quote, QuotedString

from tracecrf.datasets.recipes import ROLE_LABELS

_DATA_OPTIONS = {f"data.{role}" for role in ROLE_LABELS}
_FOLDER_OPTIONS = {"hydra.run.dir", "hydra.sweep.dir"}


def quote_paths(arguments: Sequence[str]) -> list[str]:
    sweeping = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    return [_quote_argument(argument, sweeping) for argument in arguments]


def _quote_argument(argument: str, sweeping: bool) -> str:
    key, _, value = argument.partition("=")
    option = key.lstrip("+")
    if option not in _DATA_OPTIONS | _FOLDER_OPTIONS or value in ("", "null"):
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
    pieces, quoted = paths.split(",") if paths else [], []
    while pieces:
        taken = next((n for n in range(len(pieces), 1, -1) if _exists(",".join(pieces[:n]).strip())), 1)
        quoted.append(_quote(",".join(pieces[:taken]).strip()))
        del pieces[:taken]
    return ",".join(quoted)


def _quote(path: str) -> str:
    text = path.replace("${", r"\${") if _exists(path) else path
    return QuotedString(os.path.expanduser(text), Quote.single).with_quotes()  # noqa: PTH111


def _exists(path: str) -> bool:
    path = os.path.expanduser(path)  # noqa: PTH111
    is_glob = "*" in path or "?" in path
    return os.path.lexists(path) or (is_glob and any(glob.iglob(path, recursive=True)))  # noqa: PTH207
