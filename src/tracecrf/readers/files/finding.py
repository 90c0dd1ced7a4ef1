"""Finds the files that a path names."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable

PathLike = str | os.PathLike[str]
ErrorHandler = Callable[[TracecrfError], None]

CLUTTER_FOLDERS = frozenset([".git", "__MACOSX", ".ipynb_checkpoints"])
CLUTTER = re.compile(
    r"(readme|licen[cs]e|copying|changelog|notes?)(\.(txt|rst|html|1st))?|\.ds_store|\._.*|\.git\w+"
    r"|\.keep|thumbs\.db|desktop\.ini|(sha\d+|md5)sums|calls\.txt\.[a-z]+|adfa-ld.syscall.list\.txt",
    re.IGNORECASE,
)


def is_clutter(path: str) -> bool:
    """Whether a file is, by its name, one of those that lie beside captures."""
    return path.endswith(".md") or CLUTTER.fullmatch(path, path.rfind("/") + 1) is not None


def is_notes(path: str) -> bool:
    """Clutter by a name that a capture might be given too."""
    return path.rpartition("/")[2].lower().startswith("note")


def raise_error(error: TracecrfError) -> None:
    raise error from None


def list_files(*paths: PathLike) -> list[Path]:
    """The files on disk that files, folders and globs resolve to, each once, in reading order."""
    files = by_real_path(file for path in paths for file in find_files(path, raise_error))
    return [Path(file) for file in files.values()]


def by_real_path(files: Iterable[str]) -> dict[str, str]:
    """The first name under which each file comes."""
    names: dict[str, str] = {}
    for file in files:
        names.setdefault(os.path.realpath(file), file)
    return names


def find_files(path: PathLike, on_error: ErrorHandler) -> Iterator[str]:
    name = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
    if os.path.lexists(name):
        matches = [name]
    else:
        matches = sorted(glob.glob(name, recursive=True)) if "\0" not in name else []  # noqa: PTH207
    if not matches:
        problem = "no file matches" if glob.has_magic(name) else "no such file or folder"
        on_error(TracecrfError(f"{printable(name) or repr(name)}: {problem}"))
    for match in matches:
        if os.path.isdir(match):  # noqa: PTH112 (pathlib raises where it may not look)
            yield from _walk(str(Path(match)), on_error)
        else:
            yield str(Path(match))


def _walk(top: str, on_error: ErrorHandler) -> Iterator[str]:
    visited: set[str] = set()
    folders = [top]
    while folders:
        folder = folders.pop()
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            inner = [entry.path for entry in entries if entry.is_dir() and entry.name not in CLUTTER_FOLDERS]
            # Pipes and devices would block. A dangling link is kept, to be reported as unreadable.
            files = [
                entry.path
                for entry in entries
                if entry.is_file() or (entry.is_symlink() and not Path(entry).exists())
            ]
        except OSError as error:
            on_error(TracecrfError(f"{printable(folder)}: cannot be read: {error.strerror}"))
            continue
        yield from files
        folders += reversed(inner)
