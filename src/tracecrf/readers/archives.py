"""Unpacks compressed files and archives, nested ones included, as streams."""

import bz2
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from isal import igzip, isal_zlib

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.parser import BLOCK_SIZE
from tracecrf.readers.sources import CLUTTER_FOLDERS, ErrorHandler

MAX_LAYERS = 8
MAX_EXPANSION = 500
ALWAYS_ALLOWED = 1 << 30
"""A file may unpack to this many bytes, or to MAX_EXPANSION times its size if that is more."""
MEMBER_COST = 4096

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda stream: igzip.IGzipFile(fileobj=stream, mode="rb"),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\x00": lzma.LZMAFile,
}
COMPRESSED = tuple(DECOMPRESSORS)
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
FAULTS = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,
    lzma.LZMAError,
    zlib.error,
    isal_zlib.error,
    tarfile.TarError,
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
    """A file that is read forwards only, with a look ahead."""

    def __init__(self, path: str, read: Callable[[int], bytes], charge: Callable[[int], None]) -> None:
        self.path = path
        self._read = read
        self._charge = charge
        self._block = b""
        self._used = 0
        self._position = 0
        self._over = False
        self._fault: Broken | None = None

    def _fill(self, size: int) -> None:
        while len(self._block) - self._used < size and not self._over:
            try:
                more = self._read(BLOCK_SIZE)
            except FAULTS as fault:
                more, self._fault = b"", _broken(self.path, fault)
            self._charge(len(more))
            self._block, self._used, self._over = self._block[self._used :] + more, 0, not more

    def peek(self, size: int) -> bytes:
        self._fill(size)
        return self._block[self._used : self._used + size]

    def read(self, size: int) -> bytes:
        """Up to `size` bytes. What was read before a fault comes first, and the fault on the next call."""
        data = self.peek(size)
        if self._fault and size and not data:
            raise self._fault
        self._used += len(data)
        self._position += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def blocks(self) -> Iterator[bytes]:
        self._fill(1)
        while block := self.read(len(self._block) - self._used or 1):
            yield block
            self._fill(1)

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError
        while position > self._position and self.read(min(position - self._position, BLOCK_SIZE)):
            pass


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        if archive.fileobj.peek(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
            return None
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError:
            raise tarfile.ReadError from None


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
                stream = Stream(self._path, file.read, lambda size: None)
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
        if not is_tar and not head.startswith(COMPRESSED + ZIP):
            self._visit(stream)
        elif layers >= MAX_LAYERS:
            raise TooLarge(f"{printable(self._path)}: archives are nested more than {MAX_LAYERS} deep")
        elif is_tar:
            self._untar(stream, layers + 1)
        elif head.startswith(COMPRESSED):
            unpack = next(unpack for magic, unpack in DECOMPRESSORS.items() if head.startswith(magic))
            with unpack(stream) as inner:
                self._unpack(Stream(stream.path, inner.read1, self._charge), layers + 1)
        elif file:
            self._unzip(stream.path, file, layers + 1)
        else:
            with _blaming(stream.path), tempfile.SpooledTemporaryFile(16 << 20) as copy:
                shutil.copyfileobj(stream, copy, BLOCK_SIZE)
                self._unzip(stream.path, copy, layers + 1)

    def _untar(self, stream: Stream, layers: int) -> None:
        with _blaming(stream.path):
            archive: Any = tarfile.TarFile(fileobj=stream, tarinfo=StrictHeader)  # type: ignore[arg-type]
            while member := archive.next():
                archive.members.clear()
                if member.isfile():
                    self._member(stream.path, member.name, archive.extractfile(member).read1, layers)
        # Reading to the end makes the decompressor verify its checksum.
        if any([block.strip(b"\0") for block in stream.blocks()]):  # noqa: C419
            raise _broken(stream.path, tarfile.ReadError())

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
                    self._member(path, member.filename, inner.read1, layers)

    def _member(self, archive: str, name: str, read: Callable[[int], bytes], layers: int) -> None:
        self._charge(MEMBER_COST)
        if any(folder in CLUTTER_FOLDERS for folder in name.split("/")[:-1]):
            return
        try:
            self._unpack(Stream(f"{archive}/{name.removeprefix('./')}", read, self._charge), layers)
        except TooLarge:
            raise
        except Broken as error:
            self._on_error(error)
