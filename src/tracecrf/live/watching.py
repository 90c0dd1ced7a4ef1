"""The `watch` command."""

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import TextIO

import numpy as np

from tracecrf.detection.compatibility import blind_reason, is_blind
from tracecrf.detection.detector import Detector, finding
from tracecrf.detection.monitor import Alert, Monitor
from tracecrf.detection.outcome import Outcome
from tracecrf.errors import TracecrfError
from tracecrf.live.alerts import alert_json, alert_line, trace_name
from tracecrf.live.feeds import CHUNK, NEW_FILE, Feed
from tracecrf.models.base import batches
from tracecrf.readers.scanning import Scanner
from tracecrf.readers.streaming import Piece, StreamReader
from tracecrf.terminal import tell, write_lines

_REHEARSAL = b"1 1.0 read(0) = 0\n" * (Scanner.patience // 10)
_HOLD_SECONDS = 0.25
_ENDED_AT_ONCE = 2048


def watch(
    detector_path: Path,
    feed: Feed,
    output: Path | None,
    as_json: bool,
    verdicts: Path | None,
    max_processes: int,
    architecture: str | None,
) -> int:
    """Returns the exit status."""
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(_stopped_by_signals())
        detector = Detector.load(detector_path)
        _rehearse(detector)
        alerts_file, verdicts_file = (
            cleanup.enter_context(path.open("a", encoding="utf-8")) if path else None
            for path in (output, verdicts)
        )
        reader = StreamReader(feed.name, architecture=architecture, kind=feed.kind)
        watcher = Watcher(
            Monitor(detector),
            reader,
            feed.name,
            stop,
            max_processes,
            as_json,
            alerts_file or sys.stdout,
            verdicts_file,
        )
        try:
            flush_at = time.monotonic() + _HOLD_SECONDS
            for chunk in cleanup.enter_context(closing(feed.open(stop))):
                if chunk is NEW_FILE:
                    watcher.take(reader.restart())
                elif isinstance(chunk, bytes):
                    watcher.take(reader.feed(chunk))
                # Audit records are held to put them in order; only a backlog is worth holding them for.
                if time.monotonic() > flush_at and not (isinstance(chunk, bytes) and len(chunk) >= CHUNK):
                    watcher.take(reader.flush())
                    flush_at = time.monotonic() + _HOLD_SECONDS
            skipped = reader.skipped
            watcher.take(reader.close())
            # Stopping in the middle of a line is the user's doing, not damage.
            watcher.outcome.note_skipped(skipped if stop.is_set() else reader.skipped)
        except TracecrfError as error:
            watcher.outcome.fail(str(error))
            watcher.end(watcher.monitor.idlest(len(watcher.monitor)))
        return watcher.outcome.finish()


@dataclass
class Watcher:
    monitor: Monitor
    reader: StreamReader
    source: str
    stop: Event
    max_processes: int
    as_json: bool
    alerts: TextIO
    verdicts: TextIO | None
    outcome: Outcome = field(default_factory=Outcome)
    _suited: bool = False
    _evicting: bool = False

    def take(self, piece: Piece) -> None:
        if len(piece.traces):
            self._check_suited(piece)
        ended = set(piece.ended.tolist())
        for part in batches(piece.traces.offsets):
            self._raise(self.monitor.advance(piece.traces.part(part), piece.ids[part]))
            self.end([serial for serial in piece.ids[part].tolist() if serial in ended])
        self.end(piece.ended.tolist())
        if (excess := len(self.monitor) - self.max_processes) > 0:
            if not self._evicting:
                tell(f"More than {self.max_processes:,} processes are open, so the idlest are being closed.")
            self._evicting = True
            idle = self.monitor.idlest(excess + self.max_processes // 10)
            self.reader.forget(idle)
            self.end(idle)

    def end(self, serials: list[int]) -> None:
        for first in range(0, len(serials), _ENDED_AT_ONCE):
            ended = self.monitor.end(serials[first : first + _ENDED_AT_ONCE])
            self._raise(ended.alerts)
            blind = is_blind(ended.unknown, ended.calls, ended.scores)
            for at in np.flatnonzero(blind):
                self.outcome.fail(blind_reason(trace_name(self.source, ended.processes[at])))
            self.outcome.count(ended.scores[~blind])
            for at in np.flatnonzero(~blind) if self.verdicts else ():
                name = trace_name(self.source, ended.processes[at])
                fields = finding(name, int(ended.calls[at]), float(ended.scores[at])).items()
                print(json.dumps({key: value for key, value in fields if key != "spans"}), file=self.verdicts)
        if self.verdicts:
            self.verdicts.flush()

    def _check_suited(self, piece: Piece) -> None:
        """Once the stream has passed, a stretch of odd calls is for the model to judge."""
        if not self._suited:
            for reason in self.monitor.detector.incompatibilities(piece.traces).values():
                raise TracecrfError(reason)
            self._suited = True

    def _raise(self, alerts: list[Alert]) -> None:
        describe = alert_json if self.as_json else alert_line
        if alerts and not write_lines((describe(alert, self.source) for alert in alerts), self.alerts):
            self.stop.set()


def _rehearse(detector: Detector) -> None:
    """Loads the kernels, so that the first alert does not wait for them."""
    piece = StreamReader("", kind="strace").feed(_REHEARSAL)
    monitor = Monitor(replace(detector, alert_margin=-np.inf))
    monitor.advance(piece.traces, piece.ids)
    monitor.end(piece.ids.tolist())


@contextmanager
def _stopped_by_signals() -> Iterator[Event]:
    stop = Event()
    handlers = {
        number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
