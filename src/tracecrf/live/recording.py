"""The `record` command."""

import os
import re
import signal
from contextlib import ExitStack, closing
from io import FileIO
from pathlib import Path

from tracecrf.atomic import is_stream, require_no_input, require_ours
from tracecrf.capture.chunks import Gap
from tracecrf.capture.signals import set_by
from tracecrf.errors import FAILED, TracecrfError
from tracecrf.live.feeds import Feed
from tracecrf.readers.pipeline.parser import SIGNATURE
from tracecrf.terminal import tell

_FIRST_LINE = SIGNATURE + b"\n"
_LOST = re.compile(rb"^\d+ +[\d.]+ \+\+\+ lost (\d+) events", re.MULTILINE)


def record(feed: Feed, output: Path, only_objects: bool) -> int:
    """Returns the exit status. An earlier recording stays until there is something to put in its place."""
    require_no_input(output, feed.inputs)
    require_ours(output, re.escape(_FIRST_LINE))
    file, last, lines, lost, is_whole = None, b"", 0, 0, True
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(set_by(signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        for chunk in cleanup.enter_context(closing(feed.open(stop, only_objects=only_objects))):
            if isinstance(chunk, Gap):
                tell(f"error: {chunk.reason}")
                is_whole = False
            elif isinstance(chunk, bytes):
                try:
                    file = file or cleanup.enter_context(_create(output))
                    _write(file, chunk if lines else _FIRST_LINE + chunk)
                except OSError as error:
                    raise TracecrfError(f"cannot write {output}: {error.strerror}") from error
                last, lines = chunk, lines + chunk.count(b"\n")
                if b"+++ lost " in chunk and (count := sum(map(int, _LOST.findall(chunk)))):
                    if not lost:
                        tell("warning: events are being lost, as they come faster than they can be written")
                    lost += count
    if not lines:
        raise TracecrfError("nothing was recorded")
    tell(f"Wrote {lines:,} lines to {output}.")
    if lost:
        raise TracecrfError(f"{lost:,} events were lost; the recording says where")
    if not stop.is_set() and not re.search(rb" \+\+\+ (exited|killed)[ \w()]* \+\+\+\n\Z", last[-80:]):
        raise TracecrfError("the tracer has ended before the program, which may run on")
    return 0 if is_whole else FAILED


def _create(path: Path) -> FileIO:
    """A new file, since others may own the old one, or hold it open."""
    if is_stream(path):
        return FileIO(path, "w")
    (target := Path(os.path.realpath(path))).unlink(missing_ok=True)
    return FileIO(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w")


def _write(file: FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
