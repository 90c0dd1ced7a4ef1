"""Unpacks compressed files and archives, nested ones included, as streams."""

import os
import tarfile
import tempfile
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any, cast

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.files import compression
from tracecrf.readers.files.compression import BLOCK_SIZE, COMPRESSED, decompressed
from tracecrf.readers.files.finding import CLUTTER_FOLDERS, ErrorHandler

MAX_LAYERS = 8
MAX_EXPANSION = 500
ALWAYS_ALLOWED = 1 << 30
"""A file may unpack to this many bytes, or to MAX_EXPANSION times its size if that is more."""
MEMBER_COST = 4096
MAX_TAR_HEADER = 1 << 20

ZIP = (b"PK\x03\x04", b"PK\x05\x06")
PARQUET = b"PAR1"
ARCHIVE_FAULTS = (ValueError, OverflowError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
FAULTS: tuple[Any, ...] = (*compression.FAULTS, *ARCHIVE_FAULTS)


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
        self.path, self.charge, self._blocks = path, charge, blocks
        self.container = ""
        """`Parquet` or `xlsx` for a file that is no stream, and is read from `file`."""
        self.file: Any = None
        self.last_read = b""
        self._ahead, self._position = memoryview(b""), 0
        self._fault: Broken | None = None

    def _extend(self) -> bool:
        try:
            more = b"" if self._fault else next(self._blocks, b"")
        except TooLarge:
            raise
        except (Broken, *FAULTS) as fault:
            more, self._fault = b"", fault if isinstance(fault, Broken) else _broken(self.path, fault)
        if more:
            self.charge(len(more))
            self._ahead = memoryview(bytes(self._ahead) + more)
        return bool(more)

    def _advance(self, data: bytes) -> bytes:
        self._ahead, self._position = self._ahead[len(data) :], self._position + len(data)
        return data

    def peek(self, size: int) -> bytes:
        while len(self._ahead) < size and self._extend():
            pass
        return bytes(self._ahead[:size])

    def blocks(self, size: int | None = None) -> Iterator[bytes]:
        """The rest of the file, or exactly `size` bytes of it."""
        while size != 0 and (self._ahead or self._extend()):
            yield (block := self._advance(bytes(self._ahead[:size])))
            size = size and size - len(block)
        if size or (self._fault and size is None):
            raise self._fault or _broken(self.path, EOFError())

    # `tarfile` reads the headers through these three.
    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_TAR_HEADER:
            raise ValueError("damaged header")
        self.last_read = self._advance(self.peek(size))
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("damaged header")
        deque(self.blocks(position - self._position), maxlen=0)


def _blocks_of(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(partial(read, BLOCK_SIZE), b"")


@contextmanager
def _copy_of(stream: Stream) -> Iterator[IO[bytes]]:
    with tempfile.SpooledTemporaryFile(16 << 20) as copy:
        for block in stream.blocks():
            copy.write(block)
        yield copy


class Unpacker:
    """Hands each plain file within one file on disk to `visit`."""

    def __init__(self, path: str, visit: Callable[[Stream], None], on_error: ErrorHandler) -> None:
        self._path, self._visit, self._on_error = path, visit, on_error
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
        head = stream.peek(tarfile.BLOCKSIZE)
        is_tar = head[257:263] in (b"ustar\0", b"ustar ")
        if not is_tar and not head.startswith((*COMPRESSED, *ZIP, PARQUET)):
            self._visit(stream)
        elif layers >= MAX_LAYERS:
            raise TooLarge(f"{printable(self._path)}: archives are nested more than {MAX_LAYERS} deep")
        elif is_tar:
            self._untar(stream, layers + 1)
        elif head.startswith(COMPRESSED):
            self._unpack(Stream(stream.path, decompressed(stream.blocks()), self._charge), layers + 1)
        else:
            with _blaming(stream.path), nullcontext(file) if file else _copy_of(stream) as seekable:
                archive = zipfile.ZipFile(seekable) if head.startswith(ZIP) else None
                if archive and "xl/workbook.xml" not in archive.namelist():
                    self._unzip(stream.path, archive, layers + 1)
                    return
                self._charge(sum(member.file_size for member in archive.infolist()) if archive else 0)
                table = Stream(stream.path, iter(()), self._charge)
                table.container, table.file = "xlsx" if archive else "Parquet", seekable
                self._visit(table)

    def _untar(self, stream: Stream, layers: int) -> None:
        with _blaming(stream.path), tarfile.TarFile(fileobj=cast(Any, stream)) as archive:
            for member in iter(archive.next, None):
                if member.issparse():
                    raise NotImplementedError
                if member.isfile():
                    self._member(stream.path, member.name, stream.blocks(max(0, member.size)), layers)
        # `tarfile` takes a damaged header for the end. Reading on also makes a decompressor check its sum.
        has_ended = stream.last_read == bytes(tarfile.BLOCKSIZE)
        if any(block.strip(b"\0") for block in stream.blocks()) or not has_ended:
            raise _broken(stream.path, ValueError())

    def _unzip(self, path: str, archive: zipfile.ZipFile, layers: int) -> None:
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
