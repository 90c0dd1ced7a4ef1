"""Follows a growing log through rotation and truncation, and says where it may have missed a part."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import BinaryIO

from tracecrf.capture.chunks import CHUNK, IDLE, NEW_FILE, POLL_SECONDS, Chunks, Gap
from tracecrf.live.rotation import (
    COARSE_SECONDS,
    READ_ERRORS,
    Part,
    holds,
    later_parts,
    missing_part,
    rotated_parts,
)

_REMEMBERED = 256
_LAG_SECONDS = 0.5
"""No log is rotated twice in less."""
_PATIENCE_SECONDS = 2.0

Entering = Callable[[os.stat_result], None]
"""Hears of each further file, just before its NEW_FILE."""


@dataclass
class Cursor:
    """Our place in the file that is growing."""

    file: BinaryIO
    written_at: float
    """The file's time when we last knew that nothing had passed us."""
    position: int = 0
    last: bytes = b""
    """A log that is cut and refilled between two looks may be no shorter, but these bytes then differ."""
    current_at: float = field(default_factory=time.monotonic)
    """When it was last seen to be the newest part."""

    @property
    def status(self) -> os.stat_result:
        return os.fstat(self.file.fileno())

    @property
    def is_truncated(self) -> bool:
        return os.pread(self.file.fileno(), len(self.last), self.position - len(self.last)) != self.last

    def peek(self) -> bytes | None:
        """The next bytes, or None if the file was truncated."""
        known = len(self.last)
        data = os.pread(self.file.fileno(), known + CHUNK, self.position - known)
        return data[known:] if data.startswith(self.last) else None

    def advance(self, data: bytes, written_at: float) -> None:
        self.position += len(data)
        self.last, self.written_at = (self.last + data[-_REMEMBERED:])[-_REMEMBERED:], written_at


@dataclass
class _Turn:
    """What to read, now that the log has been rotated."""

    parts: list[Part]
    """The last is followed."""
    gaps: list[Gap]
    truncated: bool
    copy: Part | None
    """Of the truncated file. It is then the first of the parts."""
    files: list[BinaryIO] = field(default_factory=list)


def follow(path: Path, stop: Event) -> Chunks:
    written_at = path.stat().st_mtime
    yield from follow_from(path, Cursor(path.open("rb"), written_at), stop, lambda _: None)


def follow_from(path: Path, cursor: Cursor, stop: Event, entering: Entering) -> Chunks:
    failing_since, has_failed, stop_at = None, False, None
    try:
        while True:
            stopping, status = stop.is_set(), cursor.status
            data = cursor.peek()  # Before the look, which shows that these bytes follow the last ones.
            with ExitStack() as opened:
                try:
                    turn = _look(path, cursor, stopping, opened)
                    failing_since, has_failed = None, False
                except OSError as error:  # Its files may not be ours to read yet.
                    turn, failing_since = None, failing_since or time.monotonic()
                    if not has_failed and (stopping or time.monotonic() > failing_since + _PATIENCE_SECONDS):
                        has_failed = True
                        yield Gap(f"cannot read {error.filename or path}: {error.strerror}")
                if turn:
                    successor = os.fdopen(os.dup(turn.files[-1].fileno()), "rb")
                    cursor, left, stop_at = Cursor(successor, turn.parts[-1].status.st_mtime), cursor, None
                    with left.file:
                        yield from _catch_up(left, turn, entering)
                    continue
            if data:
                cursor.advance(data, status.st_mtime)
                yield data
            if stopping:  # What the log holds by now is still read, however fast it grows.
                stop_at = status.st_size if stop_at is None else stop_at
                if not data or cursor.position >= stop_at:
                    return
            elif not data:
                yield IDLE
                time.sleep(POLL_SECONDS)
    finally:
        cursor.file.close()


def _catch_up(cursor: Cursor, turn: _Turn, entering: Entering) -> Chunks:
    while not turn.truncated and (data := cursor.peek()):
        cursor.advance(data, cursor.written_at)
        yield data
    yield from turn.gaps
    for part, file in zip(turn.parts[:-1], turn.files, strict=False):
        if part is not turn.copy:
            entering(part.status)
            yield NEW_FILE
        yield from read_part(part, file, cursor.position if part is turn.copy else 0)
    entering(turn.parts[-1].status)
    yield NEW_FILE


def read_part(part: Part, file: BinaryIO, start: int) -> Chunks:
    try:
        text = part.unpacked(file)
        text.seek(start)
        while data := text.read(CHUNK):
            yield data
    except READ_ERRORS as error:
        yield Gap(f"cannot read all of {part.path}: {error}")


def _look(path: Path, cursor: Cursor, stopping: bool, opened: ExitStack) -> _Turn | None:
    """None while the cursor's file is the one to read. Tries again if a rotation is under way."""
    now = time.monotonic()
    current, ours = _current(path), cursor.status
    # An empty log that has changed may have been filled, copied and truncated.
    is_same = not cursor.is_truncated if cursor.position else ours.st_mtime == cursor.written_at
    if is_same and current and os.path.samestat(current.status, ours):
        cursor.current_at = now
        return None
    while True:
        parts = _parts(path, cursor)
        try:
            if turn := _choose(path, cursor, parts, stopping):
                turn.files = [opened.enter_context(part.path.open("rb")) for part in turn.parts]
        except FileNotFoundError:
            continue
        if _inodes(parts) == _inodes(_parts(path, cursor)):
            return turn
        opened.close()


def _current(path: Path) -> Part | None:
    with suppress(FileNotFoundError):
        return Part(path, path.stat())
    return None


def _parts(path: Path, cursor: Cursor) -> list[Part]:
    """On Linux, the descriptor also leads to parts that are kept in another folder."""
    moved_to = Path(f"/proc/self/fd/{cursor.file.fileno()}").resolve().parent
    return rotated_parts(path, moved_to)


def _inodes(parts: list[Part]) -> dict[Path, int]:
    return {part.path: part.status.st_ino for part in parts}


def _choose(path: Path, cursor: Cursor, parts: list[Part], stopping: bool) -> _Turn | None:
    now, current, ours, truncated = time.monotonic(), _current(path), cursor.status, cursor.is_truncated
    in_place = current is not None and os.path.samestat(current.status, ours)
    parts = [part for part in parts if not (current and os.path.samestat(part.status, current.status))]
    own = _own_part(parts, cursor, truncated)
    later = later_parts(parts, own, cursor.written_at if truncated or in_place else ours.st_mtime)
    if in_place and not truncated and not later:
        return None

    gaps = []
    if own and (gap := missing_part(path, own, parts)):
        gaps.append(gap)
    elif truncated and not own:
        gaps.append(Gap(f"{path} was truncated, and its last lines may not have been read", certain=False))
    elif not own and not in_place and (later or now > cursor.current_at + _LAG_SECONDS):
        gaps.append(Gap(f"{path} was replaced while we lagged, perhaps more than once", certain=False))

    copy = own if truncated else None
    parts = [copy, *later] if copy else later
    # The writer keeps a renamed file until it reopens, so the new one counts once it holds something.
    truncated = truncated or in_place
    is_due = truncated or (stopping and gaps) or (later and later[-1].packing)
    if current and (is_due or current.status.st_size):
        return _Turn([*parts, current], gaps, truncated, copy)
    if later and not later[-1].packing:
        return _Turn(parts, gaps, truncated, copy)
    if not gaps:
        cursor.current_at = now
    return None


def _own_part(parts: list[Part], cursor: Cursor, truncated: bool) -> Part | None:
    """The cursor's file under its new name, or else a copy of it."""
    ours = cursor.status
    for part in parts if not truncated else ():
        if os.path.samestat(part.status, ours):
            return part
    recent = [part for part in parts if part.status.st_mtime > cursor.written_at - COARSE_SECONDS]
    for part in recent if cursor.last else ():
        if holds(part, cursor.last, cursor.position):
            return part
    packed = [part for part in recent if part.packing and not truncated and not ours.st_nlink]
    return next((part for part in packed if part.status.st_mtime_ns == ours.st_mtime_ns), None)
