"""Terminal output that never ends a run: once nobody reads it, the work goes on in silence."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, TextIO

from tracecrf.escaping import printable


def write_lines(lines: Iterable[str], stream: TextIO | None = None) -> bool:
    """Writes text as it is, by default to standard output. Returns False if the reader has gone."""
    if not (stream := stream or sys.stdout):
        return False
    encoding = stream.encoding or "utf-8"
    try:
        stream.writelines(f"{line}\n".encode(encoding, "backslashreplace").decode(encoding) for line in lines)
        stream.flush()
    except BrokenPipeError:
        silence(stream)
        return False
    return True


def silence(stream: IO[str]) -> None:
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def tell(message: str) -> None:
    """Progress, notes and errors, on standard error."""
    with suppress(OSError):
        if sys.stderr:
            write_lines([printable(message)], sys.stderr)
