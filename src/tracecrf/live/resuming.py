"""Finds the place where an earlier run stopped in a log, whatever has become of its files since."""

import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from threading import Event
from typing import BinaryIO

from tracecrf.capture.chunks import CHUNK, NEW_FILE, Chunks, Gap
from tracecrf.live.bookmarks import Bookmark, Trail
from tracecrf.live.following import Cursor, follow_from, read_part
from tracecrf.live.rotation import COARSE_SECONDS, READ_ERRORS, Part, later_parts, missing_part, rotated_parts
from tracecrf.terminal import tell

RESUMED = object()
"""What came before this was judged by an earlier run, and is read only to know its processes."""

Files = dict[Part, BinaryIO]


def resume(path: Path, stop: Event, bookmarks: list[Bookmark], trail: Trail, is_strict: bool) -> Chunks:
    """Follows a log, and keeps `trail` at the end of what was given.

    A log that has lost the place is a gap if `is_strict`, and otherwise taken for a new one.
    """
    with closing(_resume(path, stop, bookmarks, trail, is_strict)) as chunks:
        for chunk in chunks:
            if isinstance(chunk, bytes):
                trail.add(chunk)
            yield chunk


def _resume(path: Path, stop: Event, bookmarks: list[Bookmark], trail: Trail, is_strict: bool) -> Chunks:
    with ExitStack() as opened:
        files = _open_parts(path, bookmarks, opened)
        *rotated, current = files
        known = _known_parts(bookmarks, files)
        own = next(reversed(known)) if known and bookmarks[-1].size else None
        is_lost = bool(bookmarks and bookmarks[-1].size and not own)
        if is_lost and not is_strict:
            tell(f"{path} is not the log that it was, so it is read from its start.")
        if not bookmarks or (is_lost and not is_strict) or own is current:
            later = []
        else:
            later = _unread([part for part in rotated if part not in known], own, bookmarks[-1], files)

        for part, bookmark in known.items():
            yield from _enter(part, trail)
            text = part.unpacked(files[part])
            while data := text.read(min(CHUNK, bookmark.size - trail.size)):
                yield data
        yield RESUMED
        if own:
            tell(f"Going on in {own.path} after byte {trail.size:,}. Earlier alerts are not raised again.")
        if is_lost and is_strict:
            yield Gap(f"{path} was truncated or replaced while watch was not running", certain=False)
        if own and own.packing and (gap := missing_part(path, own, rotated)):
            yield gap

        # A plain file can be followed, which also finds the parts after it.
        for part in [own, *later, current] if own else [*later, current]:
            if part is not own:
                yield from _enter(part, trail)
            if not part.packing:
                break
            yield from read_part(part, files[part], trail.size)
        file = os.fdopen(os.dup(files[part].fileno()), "rb")
    yield from follow_from(
        path, Cursor(file, part.status.st_mtime, trail.size, trail.tail), stop, trail.enter
    )


def _enter(part: Part, trail: Trail) -> Chunks:
    is_first = not trail.bookmarks
    trail.enter(part.status)
    if not is_first:
        yield NEW_FILE


def _open_parts(path: Path, bookmarks: list[Bookmark], opened: ExitStack) -> Files:
    """Those written since the first bookmark, then the log itself. Tries again if a rotation is under way."""

    def listing() -> list[Part]:
        if not bookmarks:
            return []
        parts = rotated_parts(path, path.resolve().parent)
        return [part for part in parts if part.status.st_mtime > bookmarks[0].written_at - COARSE_SECONDS]

    while True:
        current, parts = Part(path, path.stat()), listing()
        with suppress(FileNotFoundError):
            parts = [part for part in parts if not os.path.samestat(part.status, current.status)]
            files: Files = {part: opened.enter_context(part.path.open("rb")) for part in [*parts, current]}
            if all(os.path.samestat(part.status, os.fstat(file.fileno())) for part, file in files.items()):
                return files
        opened.close()


def _known_parts(bookmarks: list[Bookmark], files: Files) -> dict[Part, Bookmark]:
    """The last files that were read, as far back as none is missing."""
    known: dict[Part, Bookmark] = {}
    for bookmark in (bookmark for bookmark in reversed(bookmarks) if bookmark.size):
        for part in sorted(files, key=lambda part: part.status.st_ino != bookmark.inode):
            is_recent = part.status.st_mtime > bookmark.written_at - COARSE_SECONDS
            if part not in known and is_recent and _holds(part, bookmark, files):
                known[part] = bookmark
                break
        else:
            break
    return dict(reversed(known.items()))


def _unread(parts: list[Part], own: Part | None, last: Bookmark, files: Files) -> list[Part]:
    """A copy that was made before we stopped is shorter than what we read, and holds nothing new."""
    if own:
        return later_parts(parts, own, last.written_at)
    parts = [part for part in parts if not (last.size and _holds(part, last, files, whole=False))]
    return later_parts(parts, None, last.written_at - (0 if last.size else 1e-6))


def _holds(part: Part, bookmark: Bookmark, files: Files, whole: bool = True) -> bool:
    with suppress(*READ_ERRORS):
        text = part.unpacked(files[part])
        return bookmark.starts(text) and (not whole or bookmark.ends(text))
    return False
