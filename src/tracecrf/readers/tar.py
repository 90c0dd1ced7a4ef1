"""Walks a tar stream.

`tarfile` takes a damaged or missing header for the end of the archive, and decoding a header costs it more
than reading a typical trace costs us.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterator

RECORD = 512
MAX_EXTENDED_HEADER = 1 << 20
PAX_FIELD = re.compile(rb"^\d+ ([\w.]+)=(.*)$", re.MULTILINE)
FILE_TYPES = b"0\x007"
LONG_NAME, PAX, SPARSE = b"LxS"


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ")


def walk_tar(read: Callable[[int], bytes], skip_to: Callable[[int], None]) -> Iterator[tuple[str, int]]:
    """The name and size of each regular file, with the stream at its start. Damage raises `ValueError`."""
    position = 0
    overrides: dict[bytes, bytes] = {}
    while (header := read(RECORD)) != bytes(RECORD):
        # Adler-32's low half is one more than the sum of the bytes. The checksum counts itself as spaces.
        total = (zlib.adler32(header[:148] + b" " * 8 + header[156:]) & 0xFFFF) - 1
        if len(header) < RECORD or (total - _number(header[148:156])) % 65_521:
            raise ValueError("damaged header")
        kind, size = header[156], _number(header[124:136])
        if kind in (LONG_NAME, PAX):
            content = read(min(size, MAX_EXTENDED_HEADER))
            overrides |= PAX_FIELD.findall(content) if kind == PAX else [(b"path", content)]
        elif kind == SPARSE or b"GNU.sparse.major" in overrides or b"GNU.sparse.size" in overrides:
            raise NotImplementedError("sparse file")
        elif kind in FILE_TYPES:
            size = abs(int(overrides.get(b"size", size)))
            name = _text(overrides.get(b"path", header[:100]))
            if header[345] and header[262] == 0 and b"path" not in overrides:
                name = f"{_text(header[345:500])}/{name}"
            overrides = {}
            yield name, size
        elif kind != ord("K"):  # The long target of a link, which precedes the link's own header.
            overrides = {}
        position += RECORD + size + -size % RECORD
        skip_to(position)


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[:1] == b"\x80" else abs(int(field.strip(b" \0") or b"0", 8))


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
