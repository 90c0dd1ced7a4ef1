"""Files that appear whole or not at all."""

import os
import secrets
from pathlib import Path

from tracecrf.errors import TracecrfError


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        try:
            with partial.open("wb") as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise TracecrfError(f"cannot write {path}: {error.strerror}") from error
