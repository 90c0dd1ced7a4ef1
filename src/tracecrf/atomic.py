"""Files that appear whole or not at all, and that replace only what we wrote."""

import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracecrf.errors import TracecrfError

_HEAD = 1 << 16


def write_atomically(path: Path, content: bytes | str, private: bool = False) -> None:
    with replacing(path, private) as partial:
        write_through(partial, content)


def write_through(path: Path, content: bytes | str) -> None:
    with path.open("wb") as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        file.flush()
        if not is_stream(path):
            os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Gives a file to fill, which takes the place of `path` if the block succeeds.

    A symlink stays, and leads to the new file. That has the old one's mode and, where we may give it, its
    owner. A `private` file is its owner's alone from the start. A pipe or device is never replaced: it is
    given as it is.
    """
    with _writing(path):
        if is_stream(path):
            yield path
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{secrets.token_hex(6)}.partial")
        try:
            old = target.stat() if target.exists() else None
            if old or private:
                partial.touch(0o600, exist_ok=False)
            if old:
                with suppress(PermissionError):
                    os.chown(partial, old.st_uid, old.st_gid)
                partial.chmod(0o600 if private else stat.S_IMODE(old.st_mode))
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def head_of(path: Path) -> bytes:
    """The start of what an output would replace or add to. Refuses a path that could not be written."""
    with _writing(path):
        if is_stream(path):
            return b""
        if not os.path.lexists(target := Path(os.path.realpath(path))):
            if not target.parent.is_dir():
                raise TracecrfError(f"cannot write {path}: there is no folder {target.parent}")
            if not os.access(target.parent, os.W_OK):
                raise TracecrfError(f"cannot write {path}: its folder is read-only")
            return b""
        if not stat.S_ISREG(target.stat().st_mode):
            raise TracecrfError(f"cannot write {path}: it is not a file")
        if not os.access(target, os.W_OK):
            raise TracecrfError(f"cannot write {path}: it is read-only")
        with target.open("rb") as file:
            return file.read(_HEAD)


def require_ours(path: Path, signature: bytes) -> None:
    """Refuses a file that holds something, unless it starts as the regular expression says that ours do."""
    if (head := head_of(path)) and not re.match(signature, head, re.DOTALL):
        raise TracecrfError(
            f"will not replace {path}, which is not what tracecrf writes there: move it, or write elsewhere"
        )


def require_no_input(path: Path, inputs: Iterable[str | Path]) -> None:
    """Refuses an output that is one of the inputs, under whatever name."""
    for other in inputs if path.exists() and not path.is_char_device() else ():
        with suppress(OSError, ValueError):
            if path.samefile(os.path.expanduser(other)):  # noqa: PTH111 (pathlib raises for an unknown user)
                raise TracecrfError(f"will not write to {path}, which is also an input")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TracecrfError(f"cannot write {path}: {error.strerror}") from error
