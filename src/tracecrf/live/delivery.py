"""Takes alerts and verdicts to all their outputs, and in step with the saved place in a log."""

import json
from collections.abc import Iterable
from contextlib import suppress
from threading import Event as Flag
from typing import Self

from tracecrf.errors import TracecrfError
from tracecrf.live.alerts import Event
from tracecrf.live.feeds import Feed
from tracecrf.live.following import Bookmark
from tracecrf.live.forwarding import Forwarder, RateLimit
from tracecrf.live.options import Options
from tracecrf.live.receivers import Http, Receiver, Syslog
from tracecrf.live.sinks import Sink
from tracecrf.live.state import StateFile
from tracecrf.terminal import tell

_ALERTS, _VERDICTS = "alerts", "verdicts"
_OWED = 1000
"""How many lines that could not be written are kept for the next run."""


class Delivery:
    """With a state file, lines wait for `commit`. Without one, they go out at once."""

    def __init__(self, feed: Feed, stop: Flag, options: Options, state_file: StateFile | None) -> None:
        self.alerts_raised = 0
        self.has_failed = False
        self._feed, self._stop, self._options, self._state_file = feed, stop, options, state_file
        self._receivers: list[Receiver] = [Syslog(options.syslog, options.as_json)] if options.syslog else []
        self._receivers += [Http(options.http)] if options.http is not None else []
        self._forwarders: list[Forwarder] = []
        self._limit = RateLimit(options.rate_limit, feed.name)
        paths = {_ALERTS: options.output} | ({_VERDICTS: options.verdicts} if options.verdicts else {})
        self._sinks = {
            name: Sink(path, lambda: feed.is_traced or stop.is_set(), self._cannot_write)
            for name, path in paths.items()
        }
        self._lines: dict[str, list[str]] = {name: [] for name in paths}
        self._owed: dict[str, list[str]] = {name: [] for name in paths}
        self._events: list[Event] = []
        self._cannot_save = False

    def __enter__(self) -> Self:
        for sink in self._sinks.values():
            sink.open(self._stop.is_set)
        self._forwarders = [Forwarder(receiver) for receiver in self._receivers]
        unwritten = self._state_file.state.unwritten if self._state_file else {}
        size = sum(len(line.encode()) + 2 for lines in unwritten.values() for line in lines)
        for name, sink in self._sinks.items():
            written = sink.last_lines(size) if size else set()
            self._lines[name] = [line for line in unwritten.get(name, []) if line not in written]
        return self

    def __exit__(self, *_: object) -> None:
        self.tick(final=True)
        for forwarder in self._forwarders:
            forwarder.close(self._stop.is_set)
            self.has_failed |= forwarder.undelivered > 0
        for sink in self._sinks.values():
            sink.close()

    @property
    def waiting(self) -> int:
        return sum(map(len, self._lines.values()))

    @property
    def counts(self) -> dict[str, int]:
        return {
            "alerts": self.alerts_raised,
            "held_back": self._limit.held_back,
            "queued": sum(forwarder.queued for forwarder in self._forwarders),
            "undelivered": sum(forwarder.undelivered for forwarder in self._forwarders),
        }

    def alerts(self, events: list[Event]) -> None:
        self.alerts_raised += len(events)
        self._events += events if self._forwarders else []
        self._add(_ALERTS, map(self.line, events))

    def verdicts(self, lines: Iterable[str]) -> None:
        if _VERDICTS in self._sinks:
            self._add(_VERDICTS, lines)

    def line(self, event: Event) -> str:
        return json.dumps(event) if self._options.as_json else event["output"]

    def commit(self, bookmarks: list[Bookmark] | None, raised_early: Iterable[str]) -> None:
        """Moves the saved place to the bookmarks, if there are any.

        The lines are saved with it, then written, then struck off. Wherever a crash falls, the next run
        finds each of them in the state or in its file.
        """
        assert self._state_file
        state = self._state_file.state
        state.bookmarks, state.raised_early = bookmarks or state.bookmarks, sorted(raised_early)
        if self.waiting:
            self._save(self._state_file)
            self._write()
            for sink in self._sinks.values():
                sink.sync()
        self._save(self._state_file)

    def tick(self, final: bool = False) -> None:
        for event in self._limit.summaries(final):
            tell(self.line(event))
            self._forward(event)

    def reopen(self) -> None:
        for sink in self._sinks.values():
            sink.reopen()

    def _add(self, name: str, lines: Iterable[str]) -> None:
        self._lines[name] += lines
        if not self._state_file:
            self._write()

    def _write(self) -> None:
        for event in filter(self._limit.admits, self._events):
            self._forward(event)
        self._events = []
        for name, lines in self._lines.items():
            if unwritten := self._sinks[name].write(lines):
                self._owed[name] = (self._owed[name] + unwritten)[:_OWED]
            lines.clear()

    def _forward(self, event: Event) -> None:
        for forwarder in self._forwarders:
            forwarder.put(event)

    def _save(self, file: StateFile) -> None:
        file.state.unwritten = {name: self._owed[name] + lines for name, lines in self._lines.items()}
        with suppress(OSError):
            file.state.output_size = self._options.output.stat().st_size if self._options.output else 0
        try:
            file.save()
            self._cannot_save = False
        except (TracecrfError, OSError):
            if not self._cannot_save:
                tell(f"error: cannot write {file.path}. Until we can, a restart would repeat alerts")
            self._cannot_save = self.has_failed = True

    def _cannot_write(self, sink: Sink, error: OSError) -> None:
        if sink.path is None and isinstance(error, BrokenPipeError):
            tell("Standard output is closed, so alerts go to standard error.")
            if self._feed.is_log:  # As in `watch LOG | head`. Leaving any other feed would hurt its writer.
                self._stop.set()
        else:
            self.has_failed = True
            name = sink.path or "standard output"
            tell(
                f"error: cannot write {name}: {error.strerror}. Until we can, its lines go to standard error"
            )
