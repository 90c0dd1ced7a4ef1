"""Follows a growing log through rotation and truncation, and says where it may have missed a part."""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import BinaryIO

from tracecrf.live.chunks import CHUNK, IDLE, NEW_FILE, POLL_SECONDS, Chunks, Gap
from tracecrf.live.rotation import READ_ERRORS, Part, holds, rotated_parts

_REMEMBERED = 256
_LAG_SECONDS = 0.5
"""No log is rotated twice in less."""
_COARSE_SECONDS = 2.0
"""How far compression may round a file's time down."""
_PATIENCE_SECONDS = 2.0


@dataclass
class _Cursor:
    """Our place in the file that is growing."""

    file: BinaryIO
    position: int = 0
    last: bytes = b""
    """A log that is cut and refilled between two looks may be no shorter, but these bytes then differ."""
    written_at: float = 0.0
    current_at: float = field(default_factory=time.monotonic)
    """When it was last seen to be the newest part."""

    def __post_init__(self) -> None:
        self.written_at = self.status.st_mtime

    @property
    def status(self) -> os.stat_result:
        return os.fstat(self.file.fileno())

    def read(self) -> bytes | None:
        """The next bytes, or None if the file was truncated."""
        written_at, known = self.status.st_mtime, len(self.last)
        data = os.pread(self.file.fileno(), known + CHUNK, self.position - known)
        if not data.startswith(self.last):
            return None
        self.position += len(data) - known
        self.last, self.written_at = data[-_REMEMBERED:], written_at
        return data[known:]


@dataclass
class _Turn:
    """What to read, now that the log has been rotated."""

    parts: list[Part]
    """The last is followed."""
    gaps: list[Gap]
    truncated: bool
    copy: Part | None = None
    """Of the truncated file. It is then the first of the parts."""


def follow(path: Path, stop: Event) -> Chunks:
    cursor, failing_since, has_failed = _Cursor(path.open("rb")), None, False
    try:
        while True:
            stopping = stop.is_set()
            with ExitStack() as opened:
                try:
                    turn = _look(path, cursor, stopping)
                    files = [opened.enter_context(part.open()) for part in turn.parts] if turn else []
                    failing_since, has_failed = None, False
                except OSError as error:  # A rotation is under way, or its files are not ours to read.
                    turn, failing_since = None, failing_since or time.monotonic()
                    if not has_failed and (stopping or time.monotonic() > failing_since + _PATIENCE_SECONDS):
                        has_failed = True
                        yield Gap(f"cannot read {error.filename or path}: {error.strerror or 'it has moved'}")
                if turn:
                    successor = _Cursor(os.fdopen(os.dup(files[-1].fileno()), "rb"))
                    with cursor.file:
                        cursor, left = successor, cursor
                        yield from _catch_up(left, turn, files)
                    continue
            if stopping:
                yield from _rest(cursor)
                return
            # An empty log that has changed may have been copied and truncated, which the next look shows.
            if (cursor.position or cursor.status.st_size) and (data := cursor.read()):
                yield data
            else:
                yield IDLE
                time.sleep(POLL_SECONDS)
    finally:
        cursor.file.close()


def _rest(cursor: _Cursor) -> Chunks:
    """What the file holds by now, however fast it grows."""
    size = cursor.status.st_size
    while cursor.position < size:
        if not (data := cursor.read()):
            yield Gap("the log was truncated before all of it was read")
            return
        yield data


def _catch_up(cursor: _Cursor, turn: _Turn, files: list[BinaryIO]) -> Chunks:
    if not turn.truncated:
        yield from _rest(cursor)
    yield from turn.gaps
    for part, file in zip(turn.parts[:-1], files, strict=False):
        if part is not turn.copy:
            yield NEW_FILE
        try:
            text = part.unpacked(file)
            text.seek(cursor.position if part is turn.copy else 0)
            while data := text.read(CHUNK):
                yield data
        except READ_ERRORS as error:
            yield Gap(f"cannot read all of {part.path}: {error}")
    yield NEW_FILE


def _look(path: Path, cursor: _Cursor, stopping: bool) -> _Turn | None:
    """None while the cursor's file is the one to read."""
    ours, now, known = cursor.status, time.monotonic(), len(cursor.last)
    truncated = os.pread(cursor.file.fileno(), known, cursor.position - known) != cursor.last
    current = None
    with suppress(FileNotFoundError):
        current = Part(path, path.stat())
    in_place = current is not None and os.path.samestat(current.status, ours)
    may_be_copied = not cursor.position and ours.st_mtime != cursor.written_at
    if in_place and not truncated and not may_be_copied:
        cursor.current_at = now
        return None

    # A symlink either moves from part to part, or leads to a log that is rotated in another folder.
    parts = rotated_parts(path) or rotated_parts(path.resolve())
    parts = [part for part in parts if not (current and os.path.samestat(part.status, current.status))]
    own = _own_part(parts, cursor, truncated)
    later = _later_parts(parts, own, cursor.written_at if truncated or in_place else ours.st_mtime)
    if in_place and not truncated and not later:
        cursor.written_at = ours.st_mtime
        return None

    gaps = []
    if own and own.number and not set(range(1, own.number)) <= {part.number for part in parts}:
        gaps.append(Gap(f"{path} was rotated more than once, and a part is gone", certain=False))
    elif truncated and not own:
        gaps.append(Gap(f"{path} was truncated, and its last lines may not have been read", certain=False))
    elif not own and not in_place and (later or now > cursor.current_at + _LAG_SECONDS):
        gaps.append(Gap(f"{path} was replaced while we lagged, perhaps more than once", certain=False))

    copy = own if truncated else None
    parts = [copy, *later] if copy else later
    # The writer keeps a renamed file until it reopens, so the new one counts once it holds something.
    is_due = in_place or truncated or (stopping and gaps) or (later and later[-1].packing)
    if current and (is_due or current.status.st_size):
        return _Turn([*parts, current], gaps, truncated, copy)
    if later and not later[-1].packing:
        return _Turn(parts, gaps, truncated, copy)
    if not gaps:
        cursor.current_at = now
    return None


def _own_part(parts: list[Part], cursor: _Cursor, truncated: bool) -> Part | None:
    """The cursor's file under its new name, or else a copy of it."""
    ours = cursor.status
    for part in parts if not truncated else ():
        if os.path.samestat(part.status, ours):
            return part
    recent = [part for part in parts if part.status.st_mtime > cursor.written_at - _COARSE_SECONDS]
    return next((part for part in recent if cursor.last and holds(part, cursor.last, cursor.position)), None)


def _later_parts(parts: list[Part], own: Part | None, written_at: float) -> list[Part]:
    """Times are coarse, and names may follow another scheme, so either is reason enough to read a part."""
    since = own.status.st_mtime if own else written_at
    later = [
        part
        for part in parts
        if part is not own
        and part.status.st_size
        and part.status.st_mtime > since - (_COARSE_SECONDS if own and part.rank > own.rank else 0)
    ]
    if own and all(part.rank > own.rank for part in later):
        return later
    return sorted(later, key=lambda part: part.status.st_mtime)
