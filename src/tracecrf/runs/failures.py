"""Gets errors to the user in one line."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.override_parser.types import Quote
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from tracecrf.errors import TracecrfError
from tracecrf.runs.options import describe_unknown
from tracecrf.runs.overrides import quoted


@contextmanager
def exits_as_interrupts() -> Iterator[None]:
    """Lightning answers Ctrl-C and SIGTERM by exiting, after SIGTERM with status 0.

    Any other status is submitit's, as it puts a job back in the queue.
    """
    try:
        yield
    except SystemExit as stop:
        if stop.code not in (None, 0, 1):
            raise
        raise KeyboardInterrupt from stop


def describe_error(error: BaseException) -> str:
    match error:
        case TracecrfError():
            return str(error)
        case OSError(strerror=str(reason)):
            return f"{reason}: {error.filename}" if error.filename else reason
        case MemoryError():
            return "out of memory"
        case OverrideParseException(override=override) if "=" not in override:
            return f"cannot read the option {override}: write it as NAME=VALUE"
        case OverrideParseException(override=override):
            key, _, value = override.removeprefix("++").partition("=")
            exact = shlex.quote(f"{key}={quoted(value, Quote.double)}")
            return f"cannot read the option {override}: to pass its value as text, type {exact}"
        case MissingConfigException(missing_cfg_file=str(name), options=choices):
            return f"there is no config {name}" + (f"; choose from {', '.join(choices)}" if choices else "")
        # Hydra would suggest adding it with a +, for nothing to read.
        case HydraException(
            __cause__=ConfigAttributeError(full_key=str(key)) | ConfigKeyError(full_key=str(key))
        ):
            return describe_unknown(key)
        case OmegaConfBaseException():
            # An error of ours comes wrapped if it arose while the name of the run's folder was resolved.
            ours = error.__context__
            while ours and not isinstance(ours, TracecrfError):
                ours = ours.__context__
            return str(ours or error).partition("\n")[0]
    message = " ".join(str(error).split())
    return message if isinstance(error, HydraException) else f"{type(error).__name__}: {message}"
