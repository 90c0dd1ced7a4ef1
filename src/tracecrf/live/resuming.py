"""Keeps the place in a log for the next run, in step with the alerts that have been written."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from tracecrf.atomic import is_stream, require_no_input, require_ours, write_atomically
from tracecrf.capture.chunks import IDLE, is_backlog
from tracecrf.errors import TracecrfError
from tracecrf.live.feeds import Feed
from tracecrf.live.following import Bookmark, Follower
from tracecrf.live.options import WatchOptions
from tracecrf.live.reporting import Reporter
from tracecrf.live.watcher import Watcher
from tracecrf.terminal import tell

_SAVE_SECONDS = 5.0
_WAIT_SECONDS, _WAITING_LINES = 0.3, 10_000
"""Saving cuts short the wait for late records and for the rest of an incident, so lines may wait a little."""


@dataclass(kw_only=True)
class State:
    tracecrf_watch_state: Literal[1] = 1
    log: str
    bookmarks: list[Bookmark] = field(default_factory=list)
    unwritten: dict[str, list[str]] = field(default_factory=dict)
    """By output, the lines from before the last bookmark that may not have reached it."""
    raised_early: list[str] = field(default_factory=list)
    """Alerts that a stop brought forward, and that their processes would raise again."""
    output_size: int = 0


class StateFile:
    """It is locked until `close`, as two watchers with one place would write every alert twice."""

    def __init__(self, path: Path, log: Path, is_implied: bool) -> None:
        require_ours(path, rb'\{"tracecrf_watch_state"')
        self.path, self.is_implied = path, is_implied
        self.state = State(log=(name := os.path.abspath(log)))  # noqa: PTH100 (a symlink may move on)
        self._lock = FileLock(f"{path.resolve()}.lock", mode=0o600)
        try:
            self._lock.acquire(timeout=0)
            if path.exists() and (content := path.read_bytes()):
                # Python's parser, since a path that is no UTF-8 is written with lone surrogates.
                self.state = TypeAdapter(State).validate_python(json.loads(content))
        except Timeout:
            raise TracecrfError(f"another watch is following {log} with the same state, {path}") from None
        except ValueError:
            tell(f"warning: {path} is damaged or from another release, so the log is read from its start")
        if self.state.log != name:
            self.close()
            raise TracecrfError(f"{path} keeps the place in {self.state.log}: give each log its own --state")

    def close(self) -> None:
        self._lock.release()


def choose_state(detector: Path, feed: Feed, options: WatchOptions) -> StateFile | None:
    """Without `--state`, an alert file has one beside it, so that no alert is appended to it twice."""
    if options.state:
        if not feed.follower:
            raise TracecrfError("--state keeps the place in a log file, and no other input can be read again")
        outputs = {path.resolve() for path in (options.output, options.verdicts) if path}
        if is_stream(options.state) or options.state.resolve() in outputs:
            raise TracecrfError("--state needs a file of its own")
        require_no_input(options.state, [detector, *feed.inputs])
        return StateFile(options.state, Path(feed.name), is_implied=False)
    if not feed.follower or not options.output or is_stream(options.output):
        return None
    if not os.access((output := options.output.resolve()).parent, os.W_OK):
        return None
    paths = [path and str(Path(path).absolute()) for path in (output, feed.name, detector, options.verdicts)]
    task = [*paths, options.as_json, options.architecture, options.format, options.columns]
    path = output.with_name(f".tracecrf-{sha256(json.dumps(task).encode()).hexdigest()[:12]}.state")
    file = StateFile(path, Path(feed.name), is_implied=True)
    files_are_there = output.exists() and (not options.verdicts or options.verdicts.exists())
    if not files_are_there or output.stat().st_size < file.state.output_size:
        file.state = State(log=file.state.log)
    return file


class Checkpoints:
    """Saves the place whenever there are lines to write, and otherwise now and then.

    The lines are saved with the place, then written, then struck off. Wherever a crash falls, the next run
    finds each of them in the state or in its file.
    """

    def __init__(self, file: StateFile, follower: Follower, watcher: Watcher, reporter: Reporter) -> None:
        self._file, self._follower, self._watcher, self._reporter = file, follower, watcher, reporter
        self._saved_at, self._has_moved, self._cannot_save = -_SAVE_SECONDS, True, False
        self._waiting_since: float | None = None
        follower.resume_after(file.state.bookmarks, is_strict=not file.is_implied)
        reporter.is_quiet, reporter.raised_early = True, set(file.state.raised_early)
        size = sum(len(line.encode()) + 2 for lines in file.state.unwritten.values() for line in lines)
        for name, sink in reporter.sinks.items():
            written = sink.last_lines(size)
            sink.waiting += [line for line in file.state.unwritten.get(name, []) if line not in written]

    def tick(self, chunk: object) -> None:
        self._has_moved |= chunk is not IDLE
        now, is_calm = time.monotonic(), not is_backlog(chunk) and not self._watcher.is_holding
        if waiting := sum(len(sink.waiting) for sink in self._reporter.sinks.values()):
            self._waiting_since = self._waiting_since or now
            is_due = is_calm or waiting > _WAITING_LINES or now > self._waiting_since + _WAIT_SECONDS
        else:
            is_due = is_calm and self._has_moved and now > self._saved_at + _SAVE_SECONDS
        if is_due and not self._reporter.is_quiet:
            self._watcher.settle()  # The next run keeps quiet about all that lies before the place.
            self.commit(advance=True)

    def commit(self, advance: bool) -> None:
        state, sinks = self._file.state, self._reporter.sinks.values()
        state.raised_early = sorted(self._reporter.raised_early)
        if advance and self._follower.bookmarks:
            state.bookmarks = self._follower.bookmarks
        if any(sink.waiting for sink in sinks):
            self._save()
            self._reporter.flush()
            for sink in sinks:
                sink.sync()
        self._save()
        self._saved_at, self._has_moved, self._waiting_since = time.monotonic(), False, None

    def _save(self) -> None:
        path, state, sinks = self._file.path, self._file.state, self._reporter.sinks
        state.unwritten = {name: sink.unwritten + sink.waiting for name, sink in sinks.items()}
        with suppress(OSError):
            state.output_size = output.stat().st_size if (output := sinks["alerts"].path) else 0
        try:
            path.touch(0o600)
            write_atomically(path, json.dumps(asdict(state)))
            self._cannot_save = False
        except (TracecrfError, OSError):
            if not self._cannot_save:
                tell(f"error: cannot write {path}. Until we can, a restart would repeat alerts")
            self._cannot_save = self._reporter.outcome.lost_output = True
