"""The file in which `watch` keeps its place in a log, for the next run."""

import json
import os
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from tracecrf.atomic import is_stream, require_no_input, require_ours, write_atomically
from tracecrf.errors import TracecrfError
from tracecrf.live.feeds import Feed
from tracecrf.live.following import Bookmark
from tracecrf.live.options import Options
from tracecrf.terminal import tell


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
        from pydantic import TypeAdapter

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

    def save(self) -> None:
        self.path.touch(0o600)
        write_atomically(self.path, json.dumps(asdict(self.state)))

    def close(self) -> None:
        self._lock.release()


def choose_state(detector: Path, feed: Feed, options: Options) -> StateFile | None:
    """Without `--state`, an alert file has one beside it, so that no alert is appended to it twice."""
    if options.state:
        if not feed.is_log:
            raise TracecrfError("--state keeps the place in a log file, and no other input can be read again")
        outputs = {path.resolve() for path in (options.output, options.verdicts) if path}
        if is_stream(options.state) or options.state.resolve() in outputs:
            raise TracecrfError("--state needs a file of its own")
        require_no_input(options.state, [detector, *feed.inputs])
        return StateFile(options.state, Path(feed.name), is_implied=False)
    if not feed.is_log or not options.output or is_stream(options.output):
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
