"""Gets errors to the user in one line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import OverrideParseException

from tracecrf.errors import TracecrfError
from tracecrf.runs.options import describe_unknown


class CarriedError(BaseException):
    """Holds its cause while it passes through Hydra, which catches every `Exception`."""


@contextmanager
def carried_past_hydra() -> Iterator[None]:
    """Hydra would reduce a callback's error to a warning, and add a line of its own to a job's."""
    try:
        yield
    except Exception as error:
        raise CarriedError from error


def describe_error(error: BaseException) -> str:
    if isinstance(error, TracecrfError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OverrideParseException):
        return f"cannot read the option {error.override}: write it as NAME=VALUE, or \"NAME='VALUE'\""
    # Hydra would suggest adding it with a +, for nothing to read.
    if unknown := re.match(r"(?:In '.*': )?Could not override '(?!hydra)(.+?)'.*To append", str(error), re.S):
        return describe_unknown(unknown[1])
    gist = re.split(r"Config search path:|\n\s+full_key:", str(error))[0]
    gist = re.sub(r"\w+ raised while resolving interpolation: ", "", gist)
    message = " ".join(re.sub(r"(?<![.:\s])\n+(?=[A-Z0-9])", ". ", gist).split())
    is_config_error = type(error).__module__.startswith(("hydra", "omegaconf"))
    return message if is_config_error else f"{type(error).__name__}: {message}"
