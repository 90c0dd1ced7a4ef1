"""Gets errors to the user in one line."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.core.override_parser.types import Quote
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import OverrideParseException

from tracecrf.errors import TracecrfError
from tracecrf.runs.options import describe_unknown
from tracecrf.runs.overrides import quoted


class CarriedError(BaseException):
    """Holds its cause while it passes through Hydra, which catches every `Exception`."""


@contextmanager
def carried_past_hydra() -> Iterator[None]:
    """Hydra would reduce a callback's error to a warning, and add a line of its own to a job's."""
    try:
        yield
    except Exception as error:
        raise CarriedError from error


@contextmanager
def interrupts_as_such() -> Iterator[None]:
    """Lightning answers Ctrl-C and SIGTERM by exiting, after SIGTERM with status 0.

    Any other status is submitit's, as it puts a job back in the queue.
    """
    try:
        yield
    except SystemExit as stop:
        if stop.code not in (None, 0, 1):
            raise
        raise KeyboardInterrupt from stop


def failed_job(overrides: Sequence[str], reason: str) -> JobReturn:
    result = JobReturn(overrides=list(overrides), status=JobStatus.FAILED)
    result.return_value = TracecrfError(reason)
    return result


def _describe_unreadable(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals:
        return f"cannot read the option {override}: write it as NAME=VALUE"
    exact = shlex.quote(f"{key.lstrip('+') if key.startswith('++') else key}={quoted(value, Quote.double)}")
    return f"cannot read the option {override}: to pass its value as text, type {exact}"


def describe_error(error: BaseException) -> str:
    if isinstance(error, TracecrfError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OverrideParseException):
        return _describe_unreadable(error.override)
    # Hydra would suggest adding it with a +, for nothing to read.
    if unknown := re.match(r"(?:In '.*': )?Could not override '(?!hydra)(.+?)'.*To append", str(error), re.S):
        return describe_unknown(unknown[1])
    gist = re.split(r"Config search path:|\n\s+full_key:", str(error))[0]
    gist = re.sub(r"\w+ raised while resolving interpolation: ", "", gist)
    message = " ".join(re.sub(r"(?<![.:\s])\n+(?=[A-Z0-9])", ". ", gist).split())
    is_config_error = type(error).__module__.startswith(("hydra", "omegaconf"))
    return message if is_config_error else f"{type(error).__name__}: {message}"
