"""Where alerts and verdicts go. A line that cannot be written goes to standard error."""

import errno
import os
import re
import select
import stat
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tracecrf.atomic import head_of, require_no_input
from tracecrf.capture.chunks import POLL_SECONDS
from tracecrf.errors import TracecrfError
from tracecrf.live.feeds import Feed
from tracecrf.readers.streaming import StreamReader
from tracecrf.terminal import tell

_OUR_LINE = re.compile(
    rb'\{"time": ".*"tags": \["tracecrf"\]|\{"trace": |[^(\n]* (intrusion in|(judged|reloaded|gone):) '
)
_STALLED_SECONDS = 2.0
_MOST_UNWRITTEN = 1000


def require_appendable(path: Path, inputs: Iterable[str | Path]) -> None:
    """Lines may follow any text, but they would damage a capture or a binary file."""
    require_no_input(path, inputs)
    if (head := head_of(path)) and not _OUR_LINE.match(head) and (b"\0" in head or _holds_calls(head)):
        raise TracecrfError(f"will not append to {path}, which is a capture or a binary file")


def last_incident(alerts: Path | None) -> int:
    """The highest number in a file that we append to, so that `accept --incident` can mean only one."""
    if not alerts or not alerts.is_file():
        return 0
    with alerts.open("rb") as file:
        found = (re.search(rb'"tracecrf.incident": (\d+)', line) for line in file)
        return max((int(match[1]) for match in found if match), default=0)


def _holds_calls(head: bytes) -> bool:
    reader = StreamReader("")
    with suppress(TracecrfError):
        return any([len(reader.feed(head).traces), len(reader.close().traces)])
    return False


class Sink:
    """A file, which is followed through rotation, or standard output. A named pipe is waited for."""

    def __init__(self, path: Path | None, feed: Feed) -> None:
        self.path, self._feed = path, feed
        self.waiting: list[str] = []
        """The lines for the next `flush`."""
        self.unwritten: list[str] = []
        """The first lines that could not be written. A state file keeps them for the next run."""
        self.has_failed = self._failing = self._mid_line = False
        self._encoding = "utf-8" if path or not sys.stdout else sys.stdout.encoding
        self._descriptor = -1 if path or not sys.stdout else sys.stdout.fileno()
        self._mode = 0o600
        while path and self._descriptor < 0 and not feed.stop.is_set():
            try:
                self._open(path)
            except OSError as error:
                if error.errno != errno.ENXIO or not path.is_fifo():
                    raise
                time.sleep(POLL_SECONDS)

    def close(self) -> None:
        if self.path and self._descriptor >= 0:
            os.close(self._descriptor)

    def reopen(self) -> None:
        """If the name has passed to another file. Should that fail, the old one is better than none."""
        if not self.path:
            return
        with suppress(OSError):
            if os.path.samestat(self.path.stat(), os.fstat(self._descriptor)):
                return
        with suppress(OSError):
            self._open(self.path)

    def sync(self) -> None:
        with suppress(OSError):  # A pipe or a terminal has no disk.
            os.fsync(self._descriptor)

    def last_lines(self, size: int) -> set[str]:
        """Those in a file's last `size` bytes."""
        with suppress(OSError):
            if self.path and self.path.is_file():
                with self.path.open("rb") as file:
                    file.seek(max(self.path.stat().st_size - size, 0))
                    return set(file.read().decode(errors="replace").split("\n"))
        return set()

    def flush(self) -> None:
        text, self.waiting = "".join(f"{line}\n" for line in self.waiting), []
        if not text:
            return
        self.reopen()
        data, done = b"\n" * self._mid_line + text.encode(self._encoding, "backslashreplace"), 0
        try:
            if self.path and self._descriptor >= 0 and not os.fstat(self._descriptor).st_nlink:
                raise FileNotFoundError(errno.ENOENT, "it was deleted, and cannot be made again")
            while done < len(data):
                self._wait_for_room()
                # A pipe takes so much whole and without blocking, even beside a command's own output.
                limit = done + select.PIPE_BUF
                done += os.write(self._descriptor, data[done : data.rfind(b"\n", done, limit) + 1 or limit])
                self._mid_line = data[done - 1 : done] != b"\n"
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._explain(error)
            self._failing = True
            rest = data[data.rfind(b"\n", 0, done) + 1 :].decode(self._encoding)
            for line in (unwritten := list(filter(None, rest.split("\n")))):
                tell(line)
            self.unwritten = (self.unwritten + unwritten)[:_MOST_UNWRITTEN]

    def _explain(self, error: OSError) -> None:
        if self.path is None and isinstance(error, BrokenPipeError):
            tell("Standard output is closed, so alerts go to standard error.")
            if self._feed.follower:  # As in `watch LOG | head`. Leaving any other feed would hurt its writer.
                self._feed.stop.set()
        else:
            self.has_failed, name = True, self.path or "standard output"
            tell(
                f"error: cannot write {name}: {error.strerror}. Until we can, its lines go to standard error"
            )

    def _open(self, path: Path) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, self._mode)
        self.close()
        self._descriptor, status = descriptor, os.fstat(descriptor)
        self._mode, self._mid_line = stat.S_IMODE(status.st_mode), False
        if status.st_size:
            with suppress(OSError), path.open("rb") as file:
                self._mid_line = os.pread(file.fileno(), 1, status.st_size - 1) != b"\n"

    def _wait_for_room(self) -> None:
        """Gives up on a stalled reader only if waiting would lose a target's calls, or delay a stop."""
        if self._descriptor < 0:
            raise OSError(errno.EBADF, "it is not open")
        deadline = time.monotonic() + _STALLED_SECONDS
        while not select.select([], [self._descriptor], [], 0 if self._failing else POLL_SECONDS)[1]:
            if self._failing or (
                time.monotonic() > deadline and (self._feed.targets or self._feed.stop.is_set())
            ):
                raise TimeoutError(errno.ETIMEDOUT, "nobody is reading it")
