"""How far a log has been read. Its files are known by their content, which outlasts rotation."""

import os
from dataclasses import dataclass
from hashlib import sha256
from typing import BinaryIO

_HEAD, _TAIL = 1024, 256
_FILES = 20
_BYTES = 1 << 30
"""Of earlier files, besides the last of them. A restart reads them again."""


@dataclass(frozen=True)
class Bookmark:
    inode: int
    written_at: float
    """The file's time when we began it."""
    size: int
    head: str
    tail: str
    """Digests of the first and the last bytes that were read."""

    def starts(self, text: BinaryIO) -> bool:
        return _digest(text.read(min(self.size, _HEAD))) == self.head

    def ends(self, text: BinaryIO) -> bool:
        text.seek(max(self.size - _TAIL, 0))
        return _digest(text.read(min(self.size, _TAIL))) == self.tail


class Trail:
    """The files that were read, oldest first."""

    def __init__(self) -> None:
        self.size, self.tail, self._head = 0, b"", b""
        self._earlier: list[Bookmark] = []
        self._status: os.stat_result | None = None

    @property
    def bookmarks(self) -> list[Bookmark]:
        if not self._status:
            return []
        ends = _digest(self._head), _digest(self.tail)
        return [*self._earlier, Bookmark(self._status.st_ino, self._status.st_mtime, self.size, *ends)]

    def enter(self, status: os.stat_result) -> None:
        self._earlier = [bookmark for bookmark in self.bookmarks if bookmark.size][-_FILES:]
        while sum(bookmark.size for bookmark in self._earlier[:-1]) > _BYTES:
            del self._earlier[0]
        self._status, self.size, self.tail, self._head = status, 0, b"", b""

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._head += data[: _HEAD - len(self._head)]
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]
