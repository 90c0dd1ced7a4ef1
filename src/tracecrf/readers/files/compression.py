"""Decompresses gzip, bzip2, xz and zstd, which are told by their first bytes."""

import bz2
import lzma
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from backports import zstd
from isal import igzip_lib

BLOCK_SIZE = 1 << 20
DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, memlimit=1 << 30),
    b"\x28\xb5\x2f\xfd": zstd.ZstdDecompressor,
    b"\x50\x2a\x4d\x18": zstd.ZstdDecompressor,  # The skippable frame that pzstd starts with.
}
COMPRESSED = tuple(DECOMPRESSORS)
FAULTS: tuple[Any, ...] = (OSError, EOFError, lzma.LZMAError, igzip_lib.IsalError, zstd.ZstdError)
"""What reading a damaged or cut-off file raises."""


def decompressed(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The content of a file, which may also be plain. The first block must hold its first six bytes.

    This is leaner than the libraries' file classes, whose set-up costs more than a small file's content.
    """
    blocks = iter(blocks)
    head = next(blocks, b"")
    start = next((start for magic, start in DECOMPRESSORS.items() if head.startswith(magic)), None)
    if start is None:
        yield from filter(None, chain([head], blocks))
        return
    decompressor = start()
    for data in chain([head], blocks):
        while data or not (decompressor.eof or decompressor.needs_input):
            if decompressor.eof:
                if not (data := data.lstrip(b"\0")):
                    break
                decompressor = start()
            if block := decompressor.decompress(data, BLOCK_SIZE):
                yield block
            data = decompressor.unused_data if decompressor.eof else b""
    if not decompressor.eof:
        raise EOFError
