"""The `record` command."""

import bz2
import gzip
import lzma
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from threading import Event

from backports import zstd

from tracecrf.atomic import head_of, is_stream, require_no_input, require_ours
from tracecrf.capture.chunks import CHUNK, Gap, Gone, set_by
from tracecrf.capture.selection import SELECTED_CALLS
from tracecrf.capture.targets import Targets
from tracecrf.capture.tracer import trace
from tracecrf.errors import FAILED, TracecrfError
from tracecrf.readers.files.compression import FAULTS, decompressed
from tracecrf.readers.pipeline.parser import SIGNATURE
from tracecrf.terminal import tell

_FIRST_LINE = SIGNATURE + b"\n"
_LOST = re.compile(rb"^\d+ +[\d.]+ \+\+\+ lost (\d+) events", re.MULTILINE)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".zst": zstd.compress,
    ".gz": partial(gzip.compress, compresslevel=3),
    ".xz": partial(lzma.compress, preset=0),
    ".bz2": partial(bz2.compress, compresslevel=1),
}
_FRAME_SECONDS = 1.0


class _Recording:
    """It is compressed in frames that each stand alone, so that it can be read even if we are killed."""

    def __init__(self, path: Path) -> None:
        """Makes a new file, since others may own the old one, or hold it open."""
        if is_stream(path):
            self._file = FileIO(path, "w")
        else:
            (target := Path(os.path.realpath(path))).unlink(missing_ok=True)
            self._file = FileIO(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w")
        self._name, self._compress = path, _COMPRESSORS.get(path.suffix.lower())
        self._waiting, self._due_at = bytearray(_FIRST_LINE), 0.0

    def write(self, text: bytes, final: bool = False) -> None:
        self._waiting += text
        is_due = final or not self._compress or len(self._waiting) > CHUNK or time.monotonic() > self._due_at
        if self._waiting and is_due:
            data, self._waiting = (self._compress or bytes)(bytes(self._waiting)), bytearray()
            self._due_at = time.monotonic() + _FRAME_SECONDS
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                raise TracecrfError(f"cannot write {self._name}: {error.strerror}") from error

    def close(self) -> None:
        with self._file:
            self.write(b"", final=True)


def record(targets: Targets, output: Path, only_objects: bool, seconds: float | None = None) -> int:
    """Returns the exit status. An earlier recording stays until there is something to put in its place."""
    output.parent.mkdir(parents=True, exist_ok=True)
    require_no_input(output, targets.inputs)
    if not _is_recording(output):
        require_ours(output, re.escape(_FIRST_LINE))
    file, last, lines, lost, is_whole = None, b"", 0, 0, True
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(set_by(Event(), signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        chunks = trace(targets, stop, SELECTED_CALLS if only_objects else None, seconds)
        for chunk in cleanup.enter_context(closing(chunks)):
            if isinstance(chunk, Gap):
                tell(f"error: {chunk.reason}")
                is_whole = False
            elif isinstance(chunk, Gone):
                tell(f"warning: {chunk.message}")
            elif isinstance(chunk, bytes):
                file = file or cleanup.enter_context(closing(_Recording(output)))
                file.write(chunk)
                last, lines = chunk, lines + chunk.count(b"\n")
                if b"+++ lost " in chunk and (count := sum(map(int, _LOST.findall(chunk)))):
                    if not lost:
                        tell("warning: events are being lost, as they come faster than they can be written")
                    lost += count
            elif file:
                file.write(b"")
    if not lines:
        raise TracecrfError("nothing was recorded")
    tell(f"Wrote {lines:,} line{'s' * (lines > 1)} to {output}.")
    if lost:
        raise TracecrfError(f"{lost:,} events were lost; the recording says where")
    if not stop.is_set() and not re.search(rb" \+\+\+ (exited|killed)[ \w()]* \+\+\+\n\Z", last[-80:]):
        raise TracecrfError("the tracer has ended before the program, which may run on")
    return 0 if is_whole else FAILED


def _is_recording(path: Path) -> bool:
    with suppress(*FAULTS):
        return next(decompressed([head_of(path)]), b"").startswith(_FIRST_LINE)
    return False
