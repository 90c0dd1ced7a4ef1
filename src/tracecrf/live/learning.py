"""`learn` on a target: the calls go straight into the profile, and no recording is kept."""

import signal
import time
from contextlib import closing
from datetime import timedelta
from itertools import islice
from pathlib import Path
from threading import Event

from tracecrf.atomic import is_stream
from tracecrf.capture.chunks import Gap, Gone, set_by
from tracecrf.capture.selection import SELECTED_CALLS
from tracecrf.capture.targets import Targets
from tracecrf.capture.tracer import trace
from tracecrf.detection.learning import check_output, save_learned
from tracecrf.errors import FAILED, TracecrfError
from tracecrf.readers.streaming import Piece, StreamReader
from tracecrf.readers.summary import describe_skipped
from tracecrf.rules.learning import Learning
from tracecrf.terminal import tell

_SOONEST_SAVE, _LATEST_SAVE = 0.5, 30.0
"""Seconds after the last one: if something new has been seen, and otherwise."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 600.0
"""Between two lines of progress."""


class _Progress:
    def __init__(self, learning: Learning, draft: Path) -> None:
        self._learning, self._draft = learning, draft
        self._began = self._told_at = self._saved_at = time.monotonic()
        self._told_objects, self._saved_news, self._save_seconds = 0, (0, 0), 0.0

    def tick(self) -> None:
        now, objects = time.monotonic(), self._learning.new_objects
        if now > self._told_at + min(max((now - self._began) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE):
            tell(
                f"{timedelta(seconds=round(now - self._began))}: {self._learning.calls:,} calls; "
                f"{objects - self._told_objects:,} new objects in the last {now - self._told_at:.0f} s"
            )
            self._told_at, self._told_objects = now, objects
        news = objects, len(self._learning.vocabulary)
        # However large the profile grows, saving takes at most a tenth of the time.
        pause = max(_SOONEST_SAVE if news != self._saved_news else _LATEST_SAVE, 10 * self._save_seconds)
        if self._learning.calls and now > self._saved_at + pause:
            save_learned(self._learning, self._draft)
            self._saved_at, self._saved_news = time.monotonic(), news
            self._save_seconds = self._saved_at - now


def learn_in_place(targets: Targets, output: Path, seconds: float | None) -> int:
    """Returns the exit status. Progress is saved as it comes, but replaces a detector only at the end."""
    if is_stream(output):
        raise TracecrfError(f"learn saves its progress again and again, so {output} must be a file")
    draft = output.with_name(f"{output.name}.unfinished") if output.exists() else output
    for path in (output, draft):
        check_output(path, targets.inputs)
    learning, reader, faults = Learning(), StreamReader(targets.name, format="strace"), []
    progress = None

    def add(piece: Piece) -> None:
        learning.add(piece.traces, piece.ids)
        learning.forget(piece.ended.tolist())

    with set_by(Event(), signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as stop:
        try:
            with closing(trace(targets, stop, SELECTED_CALLS, seconds)) as chunks:
                for chunk in islice(chunks, 1, None):  # The first comes before tracing begins.
                    if not progress:
                        progress = _Progress(learning, draft)
                        tell(f"Learning. What has been learned so far is always in {draft}.")
                    if isinstance(chunk, Gap):
                        faults.append(chunk.reason)
                    elif isinstance(chunk, Gone):
                        tell(f"warning: {chunk.message}")
                    add(reader.feed(chunk) if isinstance(chunk, bytes) else reader.flush())
                    progress.tick()
        except TracecrfError as error:
            if not learning.calls:
                raise
            faults.append(str(error))
            output = draft
        add(reader.close())
        for line in save_learned(learning, output):
            tell(line)
    if draft != output:
        draft.unlink(missing_ok=True)
    for fault in (faults := faults + describe_skipped(skip for skip in reader.skipped if skip.lost_calls)):
        tell(f"error: not every call was learned: {fault}")
    return FAILED if faults else 0
