"""Loads a detector, and on request loads it anew while the old one goes on judging."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from tracecrf.capture.selection import FORMAT_3_CALLS, ONLY_OBJECTS, SELECTED_CALLS
from tracecrf.capture.syntax import note
from tracecrf.detection.detector import Detector
from tracecrf.detection.monitor import Monitor
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_file
from tracecrf.live.feeds import Feed
from tracecrf.live.reporting import Reporter
from tracecrf.live.watcher import Watcher
from tracecrf.readers.pipeline.scanning import Scanner
from tracecrf.readers.streaming import StreamReader
from tracecrf.terminal import tell

_REHEARSAL = (
    b'1 1.0 execve("/rehearsal", [], 0) = 0\n'
    + b'1 1.0 openat(AT_FDCWD, "/rehearsal", O_RDONLY) = -1 ENOENT\n'
    + b"1 1.0 read(0) = 0\n" * (Scanner.patience // 10)
)


def selection_for(detector: Detector) -> frozenset[str] | None:
    """The calls that it was trained on, if not all."""
    if not detector.only_objects:
        return None
    return FORMAT_3_CALLS if detector.first_format <= 3 else SELECTED_CALLS


class Reloader:
    def __init__(self, path: Path, feed: Feed) -> None:
        self._path, self._feed = path, feed
        self._digest, self.detector = self._file_digest(), self._load()
        """The first detector, which the feed and its reader are set up for."""
        self._is_wanted = False
        self._loading: Future[tuple[str, Detector] | None] | None = None

    def request(self) -> None:
        self._is_wanted = True

    def poll(self, watcher: Watcher, reporter: Reporter) -> None:
        if self._loading and self._loading.done():
            loading, self._loading = self._loading, None
            try:
                if loaded := loading.result():
                    watcher.switch(self._checked(loaded[1]))
                    self._digest = loaded[0]
                tell(
                    f"Now judging with the new {self._path}." if loaded else f"{self._path} has not changed."
                )
            except Exception as error:  # Whatever is wrong with the new one, the old one works.
                reporter.not_reloaded(str(error) if isinstance(error, TracecrfError) else repr(error))
        if self._is_wanted and not self._loading:
            executor = ThreadPoolExecutor(1)
            self._is_wanted, self._loading = False, executor.submit(self._reload)
            executor.shutdown(wait=False)

    def _checked(self, new: Detector) -> Detector:
        if self._feed.is_traced and selection_for(new) != selection_for(self.detector):
            raise TracecrfError("the new one needs other calls than are being traced: restart watch for it")
        if new.arguments and not self.detector.arguments:
            raise TracecrfError(
                "the new one needs the calls' objects, which are not being read: restart watch"
            )
        return new

    def _reload(self) -> tuple[str, Detector] | None:
        return None if (digest := self._file_digest()) == self._digest else (digest, self._load())

    def _file_digest(self) -> str:
        return hash_file(path) if (path := self._path.expanduser()).is_file() else ""

    def _load(self) -> Detector:
        """Loads the kernels too, so that no alert waits for them, and starts no command in vain."""
        detector = Detector.load(self._path)
        reader = StreamReader(self._feed.name, format="strace", arguments=detector.arguments)
        piece = reader.feed(note(1, ONLY_OBJECTS, 1.0) * detector.only_objects + _REHEARSAL)
        for reason in detector.incompatibilities(piece.traces).values() if self._feed.is_traced else ():
            raise TracecrfError(reason)
        monitor = Monitor(replace(detector, alert_margin=-np.inf))
        monitor.advance(piece.traces, piece.ids)
        monitor.end(piece.ids.tolist())
        return detector
