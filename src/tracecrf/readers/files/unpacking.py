"""Unpacks compressed files and archives, nested ones included, as streams."""

import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any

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
        self.path = path
        self.charge = charge
        self.container = ""
        """`Parquet` or `xlsx` for a file that is no stream, and is read from `file`."""
        self.file: Any = None
        self._blocks = blocks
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
            self.charge(len(more))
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

    @property
    def position(self) -> int:
        return self._passed + self._used

    def skip_to(self, position: int) -> None:
        while position > self._passed + len(self._block):
            self._used = len(self._block)
            if not self._extend():
                return
        self._used = position - self._passed


class TarInput:
    """Lets `tarfile` read the headers in a stream. It takes a damaged or missing one for the end."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.is_at_end_marker = False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_TAR_HEADER:
            raise ValueError("damaged header")
        data = self._stream.read(size)
        self.is_at_end_marker = data == bytes(tarfile.BLOCKSIZE)
        return data

    def tell(self) -> int:
        return self._stream.position

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise ValueError("damaged header")
        self._stream.skip_to(position)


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
        headers: Any = TarInput(stream)
        with _blaming(stream.path), tarfile.TarFile(fileobj=headers) as archive:
            for member in iter(archive.next, None):
                if member.issparse():
                    raise NotImplementedError
                if member.isfile():
                    self._member(stream.path, member.name, stream.blocks(max(0, member.size)), layers)
        # Reading to the end makes the decompressor verify its checksum.
        if any(block.strip(b"\0") for block in stream.blocks()) or not headers.is_at_end_marker:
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
