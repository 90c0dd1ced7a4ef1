"""The parts that a log was rotated into: `LOG.1`, `LOG.2.gz`, `LOG-20240131`, `STEM.1.log` and the like."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tracecrf.capture.chunks import CHUNK, Gap
from tracecrf.readers.files.compression import COMPRESSED, decompressed

_LONGEST_COUNT = 5
_COARSE_SECONDS = 2.0
"""How far compression may round a file's time down."""


@dataclass(frozen=True)
class Part:
    path: Path
    status: os.stat_result
    label: str = ""
    """Its number or date; empty for the log itself."""
    packing: str = ""
    """The suffix of its compression."""

    @property
    def number(self) -> int | None:
        return int(self.label) if self.label.isdecimal() and len(self.label) <= _LONGEST_COUNT else None

    @property
    def rank(self) -> tuple[int, str]:
        """Oldest first, going by the name: numbers count down, and dates up."""
        return -(self.number or 0), self.label

    def is_newer(self, time: float) -> bool:
        """Whether it may have been written since."""
        return self.status.st_mtime > time - _COARSE_SECONDS


def content(file: BinaryIO, start: int, end: int | None) -> Iterator[bytes]:
    """A stretch of a file's text, which may have to be unpacked."""
    is_packed = os.pread(file.fileno(), 8, 0).startswith(COMPRESSED)
    position = os.lseek(file.fileno(), 0 if is_packed else start, os.SEEK_SET)
    size = CHUNK if is_packed or end is None else min(CHUNK, end - start)
    blocks = iter(partial(os.read, file.fileno(), size), b"")
    for block in decompressed(blocks) if is_packed else blocks:
        if data := block[max(start - position, 0) : None if end is None else end - position]:
            yield data
        position += len(block)
        if end is not None and position >= end:
            return


def rotated_parts(log: Path, other_folder: Path) -> list[Part]:
    """Oldest first, going by their names. Of a part that is being compressed, the plain file."""
    return _named_after(log, other_folder) or _named_after(log.resolve(), other_folder)


def missing_part(log: Path, own: Part, parts: list[Part]) -> Gap | None:
    """If the numbers between this part and the log have a hole."""
    if set(range(1, own.number or 0)) <= {part.number for part in parts}:
        return None
    return Gap(f"{log} was rotated more than once, and a part is gone", certain=False)


def later_parts(parts: list[Part], own: Part | None, written_at: float) -> list[Part]:
    """Times are coarse, and names may follow another scheme, so either is reason enough to read a part."""
    since = own.status.st_mtime if own else written_at
    later = [
        part
        for part in parts
        if part is not own
        and part.status.st_size
        and (part.is_newer(since) if own and part.rank > own.rank else part.status.st_mtime > since)
    ]
    if own and all(part.rank > own.rank for part in later):
        return later
    return sorted(later, key=lambda part: part.status.st_mtime)


def _named_after(log: Path, other_folder: Path) -> list[Part]:
    name, stem, suffix = map(re.escape, (log.name, log.stem, log.suffix))
    label = r"[-._]([0-9][-._0-9T:]*?)"
    pattern = re.compile(rf"(?:{name}{label}|{stem}{label}{suffix})(\.gz|\.bz2|\.xz|\.zst)?")
    folders = [folder for folder in {log.parent.resolve(), other_folder} if os.access(folder, os.R_OK)]
    parts: dict[tuple[Path, str], Part] = {}
    for path in sorted(path for folder in folders for path in folder.iterdir()):
        with suppress(FileNotFoundError):
            if (match := pattern.fullmatch(path.name)) and path.is_file():
                part = Part(path, path.stat(), match[1] or match[2], match[3] or "")
                parts.setdefault((path.parent, part.label), part)
    return sorted(parts.values(), key=lambda part: part.rank)
