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
from tracecrf.readers.streaming import Piece, StreamReader
from tracecrf.terminal import tell

_SAMPLE = b'1 1.0 execve("/sample") = 0\n1 1.0 openat(AT_FDCWD, "/sample", O_RDONLY) = -1 ENOENT\n'


def selection_for(detector: Detector) -> frozenset[str] | None:
    """The calls that it was trained on, if not all."""
    if not detector.only_objects:
        return None
    return FORMAT_3_CALLS if detector.first_format <= 3 else SELECTED_CALLS


class Reloader:
    def __init__(self, path: Path, feed: Feed) -> None:
        self._path, self._feed = path, feed
        self.detector = self._load()
        """The first detector, which the feed and its reader are set up for."""
        self._checksum, self._is_wanted = self.detector.checksum, False
        self._loading: Future[Detector | None] | None = None

    def request(self) -> None:
        self._is_wanted = True

    def poll(self, watcher: Watcher, reporter: Reporter) -> None:
        if self._loading and self._loading.done():
            loading, self._loading = self._loading, None
            try:
                if loaded := loading.result():
                    watcher.switch(self._checked(loaded))
                    self._checksum = loaded.checksum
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

    def _reload(self) -> Detector | None:
        is_same = (path := self._path.expanduser()).is_file() and hash_file(path) == self._checksum
        return None if is_same else rehearse(self._load())

    def _load(self) -> Detector:
        """Nothing is traced or started for a detector that could not judge it."""
        detector = Detector.load(self._path)
        traces = _sample(detector, 1, self._feed.name).traces
        for reason in detector.incompatibilities(traces).values() if self._feed.is_traced else ():
            raise TracecrfError(reason)
        return detector


def rehearse(detector: Detector) -> Detector:
    """Loads the kernels, so that no alert waits for them."""
    monitor, piece = (
        Monitor(replace(detector, alert_margin=-np.inf)),
        _sample(detector, Scanner.patience // 10),
    )
    monitor.advance(piece.traces, piece.ids)
    monitor.end(piece.ids.tolist())
    return detector


def _sample(detector: Detector, reads: int, name: str = "") -> Piece:
    text = note(1, ONLY_OBJECTS, 1.0) * detector.only_objects + _SAMPLE + b"1 1.0 read(0) = 0\n" * reads
    return StreamReader(name, format="strace", arguments=detector.arguments).feed(text)
