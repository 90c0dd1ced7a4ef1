"""Loads a detector, and on request loads it anew while the old one goes on judging."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np

from tracecrf.capture.selection import ONLY_OBJECTS, selection_for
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

_SAMPLE = b'1 1.0 execve("/sample") = 0\n1 1.0 openat(AT_FDCWD, "/sample", O_RDONLY) = -1 ENOENT\n'
_SAMPLE += b"2 1.0 read(0) = 0\n" * 8


class Reloader:
    def __init__(self, path: Path, feed: Feed, request: Event) -> None:
        self._path, self._feed, self._request = path, feed, request
        self._executor = ThreadPoolExecutor(1)
        self._loading: Future[Detector | None] | None = None

    def poll(self, watcher: Watcher, reporter: Reporter) -> None:
        if self._loading and self._loading.done():
            loading, self._loading = self._loading, None
            try:
                if loaded := loading.result():
                    watcher.switch(loaded)
                tell(
                    f"Now judging with the new {self._path}." if loaded else f"{self._path} has not changed."
                )
            except Exception as error:  # Whatever is wrong with the new one, the old one works.
                reporter.not_reloaded(str(error) if isinstance(error, TracecrfError) else repr(error))
        if self._request.is_set() and not self._loading:
            self._request.clear()
            for sink in reporter.sinks.values():  # The same signal follows their rotation.
                sink.reopen()
            self._loading = self._executor.submit(self._load_if_changed, reporter.checksum)

    def _load_if_changed(self, checksum: str) -> Detector | None:
        is_same = (path := self._path.expanduser()).is_file() and hash_file(path) == checksum
        return None if is_same else load(self._path, self._feed)


def load(path: Path, feed: Feed) -> Detector:
    """Refuses one that could not judge what we trace. Loads its kernels too, so no alert waits for them."""
    detector = Detector.load(path, only_to_judge=True)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its threads spin as they wait, which is ten times slower on a busy host.
    Scanner.patience = 0  # From the first line on, the reader uses its compiled scanners.
    reader = StreamReader(feed.name, format="strace", arguments=detector.arguments)
    piece = reader.feed(note(1, ONLY_OBJECTS, 1.0) * detector.only_objects + _SAMPLE)
    monitor = Monitor(replace(detector, alert_margin=-np.inf))  # Under this margin, the sample raises alerts.
    if feed.targets:
        if selection_for(detector.only_objects, detector.first_format) != feed.selected:
            raise TracecrfError("the new one needs other calls than are being traced: restart watch for it")
        for reason in detector.incompatibilities(piece.traces).values():
            raise TracecrfError(reason)
    monitor.advance(piece.traces, piece.ids)
    monitor.end(piece.ids.tolist())
    return detector
