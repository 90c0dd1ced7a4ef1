"""Follows a growing log through rotation, truncation and restarts, and says what it may have missed."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from threading import Event
from typing import BinaryIO, TypeVar

from tracecrf.capture.chunks import CHUNK, IDLE, NEW_FILE, POLL_SECONDS, Chunks, Gap
from tracecrf.live.rotation import Part, content, later_parts, missing_part, rotated_parts
from tracecrf.readers.files.compression import FAULTS
from tracecrf.terminal import tell

Result = TypeVar("Result")
RESUMED = object()
"""What came before this was judged by an earlier run, and is read only to know its processes."""
_TAIL = 256
_LAG_SECONDS = 0.5
"""No log is rotated twice in less."""
_UNREADABLE_SECONDS = 2.0
"""How long a new file may be unreadable, as until logrotate has set its mode."""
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

    def find(self, parts: list[Part]) -> Part | None:
        """The part that holds what was read: the same file if it still does, or else a copy."""
        recent = [part for part in parts if not part.label or part.is_newer(self.written_at)]
        for part in sorted(recent, key=lambda part: part.status.st_ino != self.inode) if self.size else ():
            with part.path.open("rb") as file:
                if self.is_in(file):
                    return part
        return None


@dataclass
class _Rotation:
    """What to read, now that the log has been rotated."""

    files: Mapping[Part, BinaryIO]
    """In order. The last is followed."""
    gaps: list[Gap]
    truncated: bool
    copy: Part | None
    """Of the truncated file. It is then the first of the files."""


class Follower:
    """`bookmarks` has one for each file that was read, and the last is at the end of what has been given."""

    def __init__(self, path: Path) -> None:
        self.bookmarks: list[Bookmark] = []
        self._path, self._tail = path, b""
        self._file: BinaryIO
        self._current_at = time.monotonic()
        """When that file was last seen to be the newest part."""
        self._earlier: list[Bookmark] | None = None
        self._is_strict = True

    def resume_after(self, earlier: list[Bookmark], is_strict: bool = True) -> None:
        """If the place is lost, that is a gap if `is_strict`, and otherwise the log counts as a new one."""
        self._earlier, self._is_strict = earlier, is_strict

    def chunks(self, stop: Event) -> Chunks:
        self._file = self._path.open("rb")
        try:
            if self._earlier is not None:
                yield from self._reread(self._earlier)
            if not self.bookmarks:
                yield from self._enter(os.fstat(self._file.fileno()))
            yield from self._follow(stop)
        finally:
            self._file.close()

    def _reread(self, earlier: list[Bookmark]) -> Chunks:
        """Reads the last files of an earlier run again, as far back as none is missing.

        A place that is now in a compressed part is then followed as that of a log that was truncated.
        """
        with ExitStack() as opened:
            read = [bookmark for bookmark in earlier if bookmark.size]
            known = (
                self._when_stable(lambda parts: self._open_known(read, parts, opened), opened) if read else []
            )
            for bookmark, part, file in known:
                yield from self._enter(part.status)
                yield from self._read(part, file, bookmark.written_at, bookmark.size)
            yield RESUMED
            if known:
                tell(f"Going on in {part.path} after byte {bookmark.size:,}. No alert is raised again.")
                if not part.packing:
                    self._take(file)
            elif earlier and not earlier[-1].size:  # The file that we had just begun is yet to be read.
                self.bookmarks = [replace(earlier[-1], written_at=earlier[-1].written_at - 1e-6)]
            elif self._is_strict:
                self.bookmarks = earlier[-1:]
            elif earlier:
                tell(f"{self._path} is not the log that it was, so it is read from its start.")

    def _open_known(
        self, bookmarks: list[Bookmark], parts: list[Part], opened: ExitStack
    ) -> list[tuple[Bookmark, Part, BinaryIO]]:
        known: list[tuple[Bookmark, Part, BinaryIO]] = []
        left = list(filter(None, [self._current(), *parts]))
        for bookmark in reversed(bookmarks):
            if not (part := bookmark.find(left)):
                break
            left.remove(part)
            known.append((bookmark, part, opened.enter_context(part.path.open("rb"))))
        return known[::-1]

    def _follow(self, stop: Event) -> Chunks:
        failing_since, has_failed, stop_at = None, False, None
        while True:
            stopping, status = stop.is_set(), os.fstat(self._file.fileno())
            data = self._peek()  # Read first: a look that then finds no rotation proves that they follow on.
            with ExitStack() as opened:
                try:
                    rotation = self._look(stopping, opened)
                    failing_since, has_failed = None, False
                except OSError as error:
                    rotation, failing_since = None, failing_since or time.monotonic()
                    if not has_failed and (
                        stopping or time.monotonic() > failing_since + _UNREADABLE_SECONDS
                    ):
                        has_failed = True
                        yield Gap(f"cannot read {error.filename or self._path}: {error.strerror}")
                if rotation:
                    yield from self._catch_up(rotation)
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

    def _catch_up(self, rotation: _Rotation) -> Chunks:
        while not rotation.truncated and (data := self._peek()):
            yield self._advance(data, self.bookmarks[-1].written_at)
        yield from rotation.gaps
        *whole, newest = rotation.files
        for part in whole:
            if part is not rotation.copy:
                yield from self._enter(part.status)
            yield from self._read(part, rotation.files[part], part.status.st_mtime)
        self._take(rotation.files[newest])
        yield from self._enter(newest.status)

    def _take(self, file: BinaryIO) -> None:
        with closing(self._file):
            self._file, self._current_at = os.fdopen(os.dup(file.fileno()), "rb"), time.monotonic()

    def _enter(self, status: os.stat_result) -> Chunks:
        is_first = not self.bookmarks
        kept = [bookmark for bookmark in self.bookmarks if bookmark.size][-_FILES:]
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

    def _look(self, stopping: bool, opened: ExitStack) -> _Rotation | None:
        """None while our file is the one to read."""
        now, place = time.monotonic(), self.bookmarks[-1]
        current, ours = self._current(), os.fstat(self._file.fileno())
        # An empty log that has changed may have been filled, copied and truncated.
        is_same = place.is_in(self._file) if place.size else ours.st_mtime == place.written_at
        if is_same and current and os.path.samestat(current.status, ours):
            self._current_at = now
            return None
        return self._when_stable(lambda parts: self._choose(parts, stopping, opened), opened)

    def _when_stable(self, open_files: Callable[[list[Part]], Result], opened: ExitStack) -> Result:
        """Opens files from among the log's parts, and tries again if these were rotated meanwhile."""
        while True:
            parts = self._parts()
            with suppress(FileNotFoundError):
                result = open_files(parts)
                if _inodes(parts) == _inodes(self._parts()):
                    return result
            opened.close()

    def _current(self) -> Part | None:
        with suppress(FileNotFoundError):
            return Part(self._path, self._path.stat())
        return None

    def _parts(self) -> list[Part]:
        """On Linux, the descriptor also leads to parts that are kept in another folder."""
        return rotated_parts(self._path, Path(f"/proc/self/fd/{self._file.fileno()}").resolve().parent)

    def _choose(self, parts: list[Part], stopping: bool, opened: ExitStack) -> _Rotation | None:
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
        # The writer keeps a renamed file until it reopens, so the new one counts once it holds something.
        truncated = truncated or in_place
        is_due = truncated or (stopping and gaps) or (later and later[-1].packing)
        if current and (is_due or current.status.st_size):
            later.append(current)
        elif not later or later[-1].packing:
            if not gaps:
                self._current_at = now
            return None
        files = {part: opened.enter_context(part.path.open("rb")) for part in filter(None, [copy, *later])}
        return _Rotation(files, gaps, truncated, copy)


def _own_part(parts: list[Part], place: Bookmark, ours: os.stat_result | None) -> Part | None:
    """Our file under its new name, or else a copy of it. `ours` is None if it was truncated."""
    if not ours:
        return place.find(parts)
    renamed = next((part for part in parts if os.path.samestat(part.status, ours)), None)
    if found := renamed or place.find(parts):
        return found
    packed = [part for part in parts if part.packing and not ours.st_nlink]
    return next((part for part in packed if part.status.st_mtime_ns == ours.st_mtime_ns), None)


def _inodes(parts: list[Part]) -> dict[Path, int]:
    return {part.path: part.status.st_ino for part in parts}


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]
