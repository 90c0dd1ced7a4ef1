"""The `watch` command."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np

from tracecrf.detection.detector import Detector
from tracecrf.detection.monitor import Monitor
from tracecrf.errors import TracecrfError
from tracecrf.live.chunks import Gap
from tracecrf.live.feeds import Feed
from tracecrf.live.reporting import Reporter
from tracecrf.live.sinks import require_appendable
from tracecrf.live.watcher import Watcher
from tracecrf.readers.scanning import Scanner
from tracecrf.readers.streaming import StreamReader

_REHEARSAL = b"1 1.0 read(0) = 0\n" * (Scanner.patience // 10)


def watch(
    detector_path: Path,
    feed: Feed,
    output: Path | None,
    as_json: bool,
    verdicts: Path | None,
    max_processes: int,
    architecture: str | None,
    format: str | None = None,
    columns: str | None = None,
) -> int:
    """Returns the exit status."""
    if feed.is_command and (format not in (None, "strace") or columns):
        raise TracecrfError("a command is read through strace: leave out --format and --columns")
    for path in filter(None, (output, verdicts)):
        require_appendable(path, [detector_path, *feed.inputs])
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(_set_by(signal.SIGINT, signal.SIGTERM))
        # Under nohup the signal stays ignored, since a command inherits that from us.
        hangups = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        hangup = cleanup.enter_context(_set_by(*hangups))
        detector = Detector.load(detector_path)
        _rehearse(detector, feed)
        format = "strace" if feed.is_command else format
        new_reader = partial(
            StreamReader, feed.name, architecture=architecture, format=format, columns=columns
        )
        reporter = Reporter(feed, stop, output, verdicts, as_json)
        watcher = Watcher(detector, new_reader, reporter, max_processes)
        for sink in reporter.sinks:
            cleanup.enter_context(closing(sink)).open(stop.is_set)
        try:
            for chunk in cleanup.enter_context(closing(feed.open(stop))):
                if hangup.is_set():
                    hangup.clear()
                    for sink in reporter.sinks:
                        sink.reopen()
                watcher.take(chunk)
            watcher.close(stop.is_set(), expect_exits=feed.is_command)
        except (TracecrfError, OSError) as error:
            reporter.gap(Gap(str(error)))
            watcher.end_all()
        except Exception as error:
            reporter.gap(Gap(f"watch has crashed with {type(error).__name__}"))
            raise
        return reporter.outcome.finish()


def _rehearse(detector: Detector, feed: Feed) -> None:
    """Loads the kernels, so that the first alert does not wait for them, and starts no command in vain."""
    piece = StreamReader(feed.name, format="strace").feed(_REHEARSAL)
    for reason in detector.incompatibilities(piece.traces).values() if feed.is_command else ():
        raise TracecrfError(reason)
    monitor = Monitor(replace(detector, alert_margin=-np.inf))
    monitor.advance(piece.traces, piece.ids)
    monitor.end(piece.ids.tolist())


@contextmanager
def _set_by(*signals: signal.Signals) -> Iterator[Event]:
    event = Event()
    handlers = {number: signal.signal(number, lambda *_: event.set()) for number in signals}
    try:
        yield event
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
