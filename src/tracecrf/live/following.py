"""Follows a growing log through rotation, truncation and restarts, and says what it may have missed."""

import os
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from threading import Event
from typing import BinaryIO

from tracecrf.capture.chunks import CHUNK, IDLE, NEW_FILE, POLL_SECONDS, Chunks, Gap
from tracecrf.live.rotation import COARSE_SECONDS, Part, content, later_parts, missing_part, rotated_parts
from tracecrf.readers.files.compression import FAULTS
from tracecrf.terminal import tell

RESUMED = object()
"""What came before this was judged by an earlier run, and is read only to know its processes."""
_TAIL = 256
_LAG_SECONDS = 0.5
"""No log is rotated twice in less."""
_PATIENCE_SECONDS = 2.0
_FILES, _BYTES = 20, 1 << 30
"""How much a restart reads again, besides the last two files."""


@dataclass(frozen=True)
class Bookmark:
    """How far a file has been read. It is known by its content, which outlasts rotation."""

    inode: int
    written_at: float
    """The file's time when we last knew that nothing had passed us."""
    size: int = 0
    tail: str = ""
    """A digest of the last bytes read. A log that is cut and refilled may be no shorter, but these differ."""

    def is_in(self, file: BinaryIO) -> bool:
        start, text = max(self.size - _TAIL, 0), b""
        with suppress(*FAULTS):
            text = b"".join(content(file, start, self.size))
        return not self.size or _digest(text) == self.tail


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


class Follower:
    """`bookmarks` has one for each file that was read, and the last is at the end of what has been given."""

    def __init__(self, path: Path) -> None:
        self.bookmarks: list[Bookmark] = []
        self._path, self._tail = path, b""
        self._file: BinaryIO
        self._current_at = time.monotonic()
        """When that file was last seen to be the newest part."""

    def chunks(self, stop: Event, earlier: list[Bookmark] | None = None, is_strict: bool = True) -> Chunks:
        """Goes on after an earlier run's bookmarks, if it is given any.

        A log that has lost that place is a gap if `is_strict`, and otherwise taken for a new one.
        """
        self._file = self._path.open("rb")
        try:
            if earlier is not None:
                yield from self._resume(earlier, is_strict)
            if not self.bookmarks:
                yield from self._enter(os.fstat(self._file.fileno()))
            yield from self._follow(stop)
        finally:
            self._file.close()

    def _resume(self, earlier: list[Bookmark], is_strict: bool) -> Chunks:
        """To the follower, a log whose place has moved into a compressed part is one that was truncated."""
        with ExitStack() as opened:
            known = self._find(earlier, opened)
            for bookmark, (part, file) in known:
                yield from self._enter(part.status)
                yield from self._read(part, file, bookmark.written_at, bookmark.size)
            yield RESUMED
            if known:
                tell(f"Going on in {part.path} after byte {bookmark.size:,}. No alert is raised again.")
                if not part.packing:
                    self._take(file)
            elif earlier and not earlier[-1].size:  # The file that we had just begun is yet to be read.
                self.bookmarks = [replace(earlier[-1], written_at=earlier[-1].written_at - 1e-6)]
            elif is_strict:
                self.bookmarks = earlier[-1:]
            elif earlier:
                tell(f"{self._path} is not the log that it was, so it is read from its start.")

    def _find(
        self, earlier: list[Bookmark], opened: ExitStack
    ) -> list[tuple[Bookmark, tuple[Part, BinaryIO]]]:
        """The last files that were read, as far back as none is missing."""
        files = {Part(self._path, os.fstat(self._file.fileno())): self._file}
        for part in self._parts() if earlier else ():
            with suppress(FileNotFoundError):
                if part.status.st_mtime > earlier[0].written_at - COARSE_SECONDS:
                    files[part] = opened.enter_context(part.path.open("rb"))
        known = []
        for bookmark in (bookmark for bookmark in reversed(earlier) if bookmark.size):
            since = bookmark.written_at - COARSE_SECONDS
            recent = [part for part in files if part.status.st_mtime > since or not part.label]
            recent.sort(key=lambda part: part.status.st_ino != bookmark.inode)
            if not (found := next((part for part in recent if bookmark.is_in(files[part])), None)):
                break
            known.append((bookmark, (found, files.pop(found))))
        return known[::-1]

    def _follow(self, stop: Event) -> Chunks:
        failing_since, has_failed, stop_at = None, False, None
        while True:
            stopping, status = stop.is_set(), os.fstat(self._file.fileno())
            data = self._peek()  # Before the look, which shows that these bytes follow the last ones.
            with ExitStack() as opened:
                try:
                    turn = self._look(stopping, opened)
                    failing_since, has_failed = None, False
                except OSError as error:  # Its files may not be ours to read yet.
                    turn, failing_since = None, failing_since or time.monotonic()
                    if not has_failed and (stopping or time.monotonic() > failing_since + _PATIENCE_SECONDS):
                        has_failed = True
                        yield Gap(f"cannot read {error.filename or self._path}: {error.strerror}")
                if turn:
                    yield from self._catch_up(turn)
                    stop_at = None
                    continue
            if data:
                yield self._advance(data, status.st_mtime)
            if stopping:  # What the log holds by now is still read, however fast it grows.
                stop_at = status.st_size if stop_at is None else stop_at
                if not data or self.bookmarks[-1].size >= stop_at:
                    return
            elif not data:
                yield IDLE
                time.sleep(POLL_SECONDS)

    def _catch_up(self, turn: _Turn) -> Chunks:
        while not turn.truncated and (data := self._peek()):
            yield self._advance(data, self.bookmarks[-1].written_at)
        yield from turn.gaps
        for part, file in zip(turn.parts[:-1], turn.files, strict=False):
            if part is not turn.copy:
                yield from self._enter(part.status)
            yield from self._read(part, file, part.status.st_mtime)
        self._take(turn.files[-1])
        yield from self._enter(turn.parts[-1].status)

    def _take(self, file: BinaryIO) -> None:
        with closing(self._file):
            self._file, self._current_at = os.fdopen(os.dup(file.fileno()), "rb"), time.monotonic()

    def _enter(self, status: os.stat_result) -> Chunks:
        is_first, kept = (
            not self.bookmarks,
            [bookmark for bookmark in self.bookmarks if bookmark.size][-_FILES:],
        )
        while sum(bookmark.size for bookmark in kept[:-1]) > _BYTES:
            del kept[0]
        self.bookmarks, self._tail = [*kept, Bookmark(status.st_ino, status.st_mtime)], b""
        if not is_first:
            yield NEW_FILE

    def _read(self, part: Part, file: BinaryIO, written_at: float, end: int | None = None) -> Chunks:
        try:
            for data in content(file, self.bookmarks[-1].size, end):
                yield self._advance(data, written_at)
        except FAULTS as error:
            yield Gap(f"cannot read all of {part.path}: {str(error) or 'it is cut off'}")

    def _advance(self, data: bytes, written_at: float) -> bytes:
        *earlier, place = self.bookmarks
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        place = replace(place, written_at=written_at, size=place.size + len(data), tail=_digest(self._tail))
        self.bookmarks = [*earlier, place]
        return data

    def _peek(self) -> bytes | None:
        """The next bytes, or None if the file was truncated."""
        place = self.bookmarks[-1]
        known = min(place.size, _TAIL)
        data = os.pread(self._file.fileno(), known + CHUNK, place.size - known)
        return data[known:] if not known or _digest(data[:known]) == place.tail else None

    def _look(self, stopping: bool, opened: ExitStack) -> _Turn | None:
        """None while our file is the one to read. Tries again if a rotation is under way."""
        now, place = time.monotonic(), self.bookmarks[-1]
        current, ours = self._current(), os.fstat(self._file.fileno())
        # An empty log that has changed may have been filled, copied and truncated.
        is_same = place.is_in(self._file) if place.size else ours.st_mtime == place.written_at
        if is_same and current and os.path.samestat(current.status, ours):
            self._current_at = now
            return None
        while True:
            parts = self._parts()
            try:
                if turn := self._choose(parts, stopping):
                    turn.files = [opened.enter_context(part.path.open("rb")) for part in turn.parts]
            except FileNotFoundError:
                continue
            if _inodes(parts) == _inodes(self._parts()):
                return turn
            opened.close()

    def _current(self) -> Part | None:
        with suppress(FileNotFoundError):
            return Part(self._path, self._path.stat())
        return None

    def _parts(self) -> list[Part]:
        """On Linux, the descriptor also leads to parts that are kept in another folder."""
        return rotated_parts(self._path, Path(f"/proc/self/fd/{self._file.fileno()}").resolve().parent)

    def _choose(self, parts: list[Part], stopping: bool) -> _Turn | None:
        now, path, place = time.monotonic(), self._path, self.bookmarks[-1]
        current, ours, truncated = self._current(), os.fstat(self._file.fileno()), not place.is_in(self._file)
        in_place = current is not None and os.path.samestat(current.status, ours)
        parts = [part for part in parts if not (current and os.path.samestat(part.status, current.status))]
        own = _own_part(parts, place, None if truncated else ours)
        later = later_parts(parts, own, place.written_at if truncated or in_place else ours.st_mtime)
        if in_place and not truncated and not later:
            return None

        gaps = []
        if own and (gap := missing_part(path, own, parts)):
            gaps.append(gap)
        elif truncated and not own:
            gaps.append(
                Gap(f"{path} was truncated, and its last lines may not have been read", certain=False)
            )
        elif not own and not in_place and (later or now > self._current_at + _LAG_SECONDS):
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
            self._current_at = now
        return None


def _own_part(parts: list[Part], place: Bookmark, ours: os.stat_result | None) -> Part | None:
    """Our file under its new name, or else a copy of it. `ours` is None if it was truncated."""
    for part in parts:
        if ours and os.path.samestat(part.status, ours):
            return part
    recent = [part for part in parts if part.status.st_mtime > place.written_at - COARSE_SECONDS]
    for part in recent if place.size else ():
        with part.path.open("rb") as file:
            if place.is_in(file):
                return part
    packed = [part for part in recent if part.packing and ours and not ours.st_nlink]
    return next((part for part in packed if ours and part.status.st_mtime_ns == ours.st_mtime_ns), None)


def _inodes(parts: list[Part]) -> dict[Path, int]:
    return {part.path: part.status.st_ino for part in parts}


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]
