"""Unpacks compressed files and archives, nested ones included, as streams."""

import bz2
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from isal import igzip_lib

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.parser import BLOCK_SIZE
from tracecrf.readers.sources import CLUTTER_FOLDERS, ErrorHandler
from tracecrf.readers.tar import RECORD, is_tar, walk_tar

MAX_LAYERS = 8
MAX_EXPANSION = 500
ALWAYS_ALLOWED = 1 << 30
"""A file may unpack to this many bytes, or to MAX_EXPANSION times its size if that is more."""
MEMBER_COST = 4096

DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, memlimit=1 << 30),
}
COMPRESSED = tuple(DECOMPRESSORS)
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
FAULTS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,
    lzma.LZMAError,
    zlib.error,
    igzip_lib.IsalError,
    zipfile.BadZipFile,
)


class Broken(TracecrfError):
    """A file or archive that cannot be read on. The message names it."""


class TooLarge(Broken):
    pass


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as fault:
        raise _broken(path, fault) from None


def _broken(path: str, fault: Exception) -> Broken:
    # Libraries quote the bytes that they stumble on, which may be secrets.
    if isinstance(fault, OSError) and fault.strerror:
        return Broken(f"{printable(path)}: cannot be read: {fault.strerror}")
    if isinstance(fault, RuntimeError):
        return Broken(f"{printable(path)}: encrypted, or packed by a method that we cannot unpack")
    return Broken(f"{printable(path)}: the archive is damaged or cut off")


class Stream:
    """A file that is read forwards only, with a look ahead. What precedes a fault is read first."""

    def __init__(self, path: str, blocks: Iterator[bytes], charge: Callable[[int], None]) -> None:
        self.path = path
        self._blocks = blocks
        self._charge = charge
        self._block = b""
        self._used = 0
        self._passed = 0
        self._fault: Broken | None = None

    def _extend(self) -> bool:
        try:
            more = b"" if self._fault else next(self._blocks, b"")
        except FAULTS as fault:
            more, self._fault = b"", _broken(self.path, fault)
        except TooLarge:
            raise
        except Broken as fault:
            more, self._fault = b"", fault
        if more:
            self._charge(len(more))
            self._passed += self._used
            self._block, self._used = self._block[self._used :] + more, 0
        return bool(more)

    def peek(self, size: int) -> bytes:
        while len(self._block) - self._used < size and self._extend():
            pass
        return self._block[self._used : self._used + size]

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self._used += len(data)
        return data

    def blocks(self, size: int | None = None) -> Iterator[bytes]:
        """The rest of the file, or exactly `size` bytes of it."""
        while size != 0 and (self._used < len(self._block) or self._extend()):
            block = self._block[self._used : None if size is None else self._used + size]
            self._used += len(block)
            size = None if size is None else size - len(block)
            yield block
        if size or (self._fault and size is None):
            raise self._fault or _broken(self.path, EOFError())

    def skip_to(self, position: int) -> None:
        while position > self._passed + len(self._block):
            self._used = len(self._block)
            if not self._extend():
                return
        self._used = position - self._passed


def _blocks_of(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(partial(read, BLOCK_SIZE), b"")


def _decompress(stream: Stream, start: Callable[[], Any]) -> Iterator[bytes]:
    """Leaner than the libraries' file classes, whose set-up costs more than a typical member's content."""
    decompressor = start()
    for data in stream.blocks():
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


class Unpacker:
    """Hands each plain file within one file on disk to `visit`."""

    def __init__(self, path: str, visit: Callable[[Stream], None], on_error: ErrorHandler) -> None:
        self._path = path
        self._visit = visit
        self._on_error = on_error
        self._limit = self._unpacked = 0

    def run(self) -> None:
        try:
            with _blaming(self._path):
                file = open(self._path, "rb", buffering=0)  # noqa: PTH123, SIM115
            with file:
                size = os.fstat(file.fileno()).st_size
                self._limit = max(ALWAYS_ALLOWED, MAX_EXPANSION * size)
                stream = Stream(self._path, _blocks_of(file.read), lambda size: None)
                self._unpack(stream, 0, file if file.seekable() else None)
        except Broken as error:
            self._on_error(error)

    def _charge(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > self._limit:
            raise TooLarge(
                f"{printable(self._path)}: unpacks to more than the limit of {self._limit >> 20:,} MiB;"
                " if you trust it, unpack it yourself"
            )

    def _unpack(self, stream: Stream, layers: int, file: Any = None) -> None:
        head = stream.peek(RECORD)
        if not is_tar(head) and not head.startswith(COMPRESSED + ZIP):
            self._visit(stream)
        elif layers >= MAX_LAYERS:
            raise TooLarge(f"{printable(self._path)}: archives are nested more than {MAX_LAYERS} deep")
        elif is_tar(head):
            self._untar(stream, layers + 1)
        elif head.startswith(COMPRESSED):
            start = next(start for magic, start in DECOMPRESSORS.items() if head.startswith(magic))
            self._unpack(Stream(stream.path, _decompress(stream, start), self._charge), layers + 1)
        elif file:
            self._unzip(stream.path, file, layers + 1)
        else:
            with _blaming(stream.path), tempfile.SpooledTemporaryFile(16 << 20) as copy:
                for block in stream.blocks():
                    copy.write(block)
                self._unzip(stream.path, copy, layers + 1)

    def _untar(self, stream: Stream, layers: int) -> None:
        with _blaming(stream.path):
            for name, size in walk_tar(stream.read, stream.skip_to):
                self._member(stream.path, name, stream.blocks(size), layers)
        # Reading to the end makes the decompressor verify its checksum.
        if any(block.strip(b"\0") for block in stream.blocks()):
            raise _broken(stream.path, ValueError())

    def _unzip(self, path: str, file: Any, layers: int) -> None:
        with _blaming(path), zipfile.ZipFile(file) as archive:
            for member in sorted(archive.infolist(), key=lambda member: member.filename):
                if member.filename.endswith("/"):
                    continue
                try:
                    inner: Any = archive.open(member)
                except FAULTS as fault:
                    self._on_error(_broken(f"{path}/{member.filename}", fault))
                    continue
                with inner:
                    self._member(path, member.filename, _blocks_of(inner.read1), layers)

    def _member(self, archive: str, name: str, blocks: Iterator[bytes], layers: int) -> None:
        self._charge(MEMBER_COST)
        if not CLUTTER_FOLDERS.isdisjoint(name.split("/")):
            return
        try:
            self._unpack(Stream(f"{archive}/{name.removeprefix('./')}", blocks, self._charge), layers)
        except TooLarge:
            raise
        except Broken as error:
            self._on_error(error)
