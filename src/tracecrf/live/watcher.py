"""Turns a feed's chunks into alerts and verdicts."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tracecrf.capture.chunks import IDLE, NEW_FILE, Gap, Gone, is_backlog
from tracecrf.detection.compatibility import other_architectures
from tracecrf.detection.detector import Detector
from tracecrf.detection.monitor import Ended, Monitor
from tracecrf.detection.wording import as_date
from tracecrf.errors import TracecrfError
from tracecrf.live.feeds import Feed
from tracecrf.live.following import RESUMED
from tracecrf.live.options import WatchOptions
from tracecrf.live.reporting import Reporter
from tracecrf.live.sinks import last_incident
from tracecrf.readers.pipeline.events import CUT_OFF, SKIP_REASONS
from tracecrf.readers.streaming import Piece, StreamReader
from tracecrf.terminal import tell
from tracecrf.traces import Traces, batches

_HOLD_SECONDS = 0.25
_LOSS_SECONDS = 1.0
"""The least time between two alerts about lost calls."""
_SILENT_SECONDS = 1.0
_ENDED_AT_ONCE = 2048
_ENOUGH_CALLS = 2048
"""For a part of a process to be judged as a whole."""


class Watcher:
    def __init__(self, detector: Detector, feed: Feed, reporter: Reporter, options: WatchOptions) -> None:
        self._monitor = Monitor(detector, last_incident(options.output) + 1)
        reporter.checksum = detector.checksum
        self._feed, self._reporter, self._max_processes = feed, reporter, options.max_processes
        self._reads_objects = detector.arguments
        self._new_reader = partial(
            StreamReader,
            feed.name,
            architecture=options.architecture,
            format="strace" if feed.targets else options.format,
            columns=options.columns,
            arguments=detector.arguments,
        )
        self._reader = self._new_reader()
        self._drained_at = self._fed_at = time.monotonic()
        self._flush_at, self._losses_at = time.monotonic() + _HOLD_SECONDS, 0.0
        self._evicting = False
        self._checked: object = None
        """What the stream looked like when it was last checked against the detector."""
        self._misfit: str | None = None
        """Why the detector could not judge the stream, if it ended here."""
        self._withheld: list[Ended] = []
        self._withheld_count = 0
        self._latest = Traces.from_calls([])
        """The last piece that held calls."""
        self._cut: set[int] = set()
        """The processes that began under an earlier detector."""

    @property
    def is_holding(self) -> bool:
        return self._monitor.holding

    def take(self, chunk: object) -> None:
        if chunk is RESUMED:
            self._resume()
        elif chunk is NEW_FILE:
            self._read(self._reader.restart)
        elif isinstance(chunk, Gap):
            self._reporter.gap(chunk)
        elif isinstance(chunk, Gone):
            self._reporter.gone(chunk)
        elif isinstance(chunk, bytes):
            self._read(lambda: self._reader.feed(chunk))
        # Audit records are held to put them in order; only a backlog is worth holding them for.
        if time.monotonic() > self._flush_at and not is_backlog(chunk):
            self._read(self._reader.flush)
            self._flush_at = time.monotonic() + _HOLD_SECONDS
        self._reporter.intrusions(self._monitor.release())
        if time.monotonic() > self._losses_at:
            told = self._reporter.outcome.failures
            self._reporter.losses(self._reader.skipped)
            if self._reporter.outcome.failures > told:
                self._losses_at = time.monotonic() + _LOSS_SECONDS
        self._note_progress(chunk)

    def settle(self) -> None:
        """Raises all that the input so far gives cause for."""
        self._read(self._reader.flush)
        self._reporter.intrusions(self._monitor.release(everything=True))

    def switch(self, detector: Detector) -> None:
        """The calls so far get the old detector's verdict, and the further ones the new one's."""
        if detector.arguments and not self._reads_objects:
            raise TracecrfError(
                "the new one needs the calls' objects, which are not being read: restart watch"
            )
        if len(self._latest):
            for reason in detector.incompatibilities(_whole_stream(self._latest)).values():
                raise TracecrfError(reason)
        running = self._cut | set(self._monitor.idlest(len(self._monitor)))
        self._cut = set(running)
        self._end_all()
        self._monitor = Monitor(detector, self._monitor.next_incident)
        self._reporter.checksum = detector.checksum
        self._cut, self._checked = running, self._checked and ()

    def close(self) -> None:
        stopped = self._feed.stop.is_set()
        self.settle()
        self._reporter.losses(self._reader.skipped)
        self._reporter.stopping()
        piece = self._reader.close()
        if self._feed.targets and not stopped and (count := len(piece.ended)):
            reason = "the tracer has ended before the processes, which may run on unwatched"
            self._reporter.gap(Gap(f"{reason} ({count:,} of them)"))
        self._judge(piece)
        self._reporter.intrusions(self._monitor.release(everything=True))
        # Stopping in the middle of a line is the user's doing, not damage.
        excused = SKIP_REASONS[CUT_OFF] if stopped else None
        self._reporter.losses(skip for skip in self._reader.skipped if skip.reason != excused)
        self._reporter.outcome.note_skipped([skip for skip in self._reader.skipped if not skip.lost_calls])
        if self._misfit:
            self._reporter.gap(Gap(self._misfit))
        for line in self._monitor.unreported_repeats():
            tell(line)

    def abandon(self, gap: Gap) -> None:
        """After an error that ends the run."""
        self._reporter.intrusions(self._monitor.release(everything=True))
        if self._reporter.is_quiet:
            self._end_all()
        self._reporter.is_quiet = False
        self._reporter.gap(gap)
        self._reporter.stopping()
        self._end_all()

    def _resume(self) -> None:
        """From here on, the input is new."""
        self.settle()
        self._reporter.losses(self._reader.skipped)
        self._reporter.is_quiet = False
        if not len(self._latest):  # The earlier run's processes are not these.
            self._reporter.raised_early.clear()

    def _note_progress(self, chunk: object) -> None:
        """The lag is the age of the newest call or, in a log without dates, of the backlog."""
        now, progress, times = time.monotonic(), self._reporter.progress, self._latest.times
        progress["processes"] = len(self._monitor)
        if not is_backlog(chunk):
            self._drained_at = now
        if isinstance(chunk, bytes):
            newest = None if times is None else float(np.fmax.reduce(times[self._latest.offsets[1:] - 1]))
            age = time.time() - newest if newest and as_date(newest) else 0.0
            progress["lag"], self._fed_at = max(now - self._drained_at, age), now
        elif chunk is IDLE and now > self._fed_at + _SILENT_SECONDS:
            progress["lag"] = 0

    def _end_all(self) -> None:
        self._end(self._monitor.idlest(len(self._monitor)))
        self._reporter.intrusions(self._monitor.release(everything=True))

    def _read(self, step: Callable[[], Piece]) -> None:
        """After an error the reader is replaced, since a stream that once held calls may do so again."""
        try:
            piece = step()
        except TracecrfError as error:
            if self._checked is None:
                raise
            self._reporter.losses(self._reader.skipped)
            self._reporter.gap(Gap(str(error)))
            self._end_all()
            self._cut.clear()
            self._reader, self._reporter.losses_told = self._new_reader(), {}
        else:
            self._judge(piece)

    def _judge(self, piece: Piece) -> None:
        if len(piece.traces):
            self._check_fit(piece.traces)
            self._latest = piece.traces
            self._reporter.progress["calls"] += len(piece.traces.calls)
        ended = set(piece.ended.tolist())
        for part in batches(piece.traces.offsets):
            advanced = self._monitor.advance(piece.traces.part(part), piece.ids[part])
            self._reporter.intrusions(advanced.alerts)
            self._reporter.unfamiliar(advanced.unfamiliar)
            self._reporter.unjudged(advanced.unjudged)
            self._end([serial for serial in piece.ids[part].tolist() if serial in ended])
        self._end(piece.ended.tolist())
        if (excess := len(self._monitor) - self._max_processes) > 0:
            if not self._evicting:
                tell(f"More than {self._max_processes:,} processes are open, so the idlest are being closed.")
            self._evicting = True
            idle = self._monitor.idlest(excess + self._max_processes // 10)
            self._reader.forget(idle)
            self._end(idle)

    def _end(self, serials: list[int]) -> None:
        if self._cut and (cut := self._cut.intersection(serials)):
            self._cut -= cut
            self._conclude([serial for serial in serials if serial in cut], _end_parts)
        self._conclude(serials, Monitor.end)

    def _conclude(self, serials: list[int], end: Callable[[Monitor, list[int]], Ended]) -> None:
        for first in range(0, len(serials), _ENDED_AT_ONCE):
            ended = end(self._monitor, serials[first : first + _ENDED_AT_ONCE])
            self._reporter.intrusions(ended.alerts)
            if not self._misfit:
                self._reporter.verdicts(ended)
            elif ended.processes:
                self._withhold(ended, self._misfit)

    def _withhold(self, ended: Ended, misfit: str) -> None:
        self._withheld.append(ended)
        self._withheld_count += len(ended.processes)
        if self._withheld_count > self._max_processes:
            self._reporter.gap(Gap(misfit))
            self._withheld, self._withheld_count = [], 0

    def _check_fit(self, traces: Traces) -> None:
        """Goes by the whole stream, as `scan` does: a 32-bit process may come first, and others later."""
        detector, look = self._monitor.detector, (traces.vocabulary, traces.sources[0].architectures)
        if look == self._checked:
            return
        foreign = other_architectures(detector, _whole_stream(traces))
        if self._checked is None and not foreign:
            for reason in detector.incompatibilities(traces).values():
                raise TracecrfError(reason)
        self._checked = look
        misfit = f"cannot judge {traces.sources[0].path}: {foreign[0]}" if foreign else None
        if misfit and not self._misfit:
            tell(
                f"warning: so far, {misfit}. Alerts go on, and verdicts wait for calls that suit the detector"
            )
        self._misfit = misfit
        if not misfit:
            for ended in self._withheld:
                self._reporter.verdicts(ended)
            self._withheld, self._withheld_count = [], 0


def _whole_stream(latest: Traces) -> Traces:
    """One trace with every call that the stream has held."""
    so_far = Traces.from_calls([latest.vocabulary])
    errors = None if latest.errors is None else np.zeros_like(so_far.calls)
    return replace(so_far, sources=latest.sources, errors=errors)


def _end_parts(monitor: Monitor, serials: list[int]) -> Ended:
    """Ends processes of which the detector has seen only a part, because another came before or after it.

    A short part may look odd as a whole only for lack of the rest. It then gets no verdict.
    """
    ended = monitor.end(serials)
    alerts = ended.alerts + monitor.release(everything=True)
    odd = {alert.process for alert in alerts if alert.at_end}
    is_odd = ended.blind | np.array([process in odd for process in ended.processes], bool)
    is_kept = ~is_odd | (ended.calls >= _ENOUGH_CALLS)
    if dropped := {ended.processes[at] for at in np.flatnonzero(~is_kept)}:
        tell(f"Processes that the change of detector left too short for a verdict: {len(dropped):,}")
    return replace(
        ended,
        processes=[ended.processes[at] for at in np.flatnonzero(is_kept)],
        alerts=[alert for alert in alerts if not (alert.at_end and alert.process in dropped)],
        **{name: getattr(ended, name)[is_kept] for name in ("calls", "scores", "blind", "unjudged")},
    )
