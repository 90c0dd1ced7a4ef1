"""What a format implements. `RecordParser` is the easy way to add one."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import call_name
from tracecrf.readers.objects import Detail, Simplified
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events, Spans, State
from tracecrf.readers.pipeline.scanning import NEWLINE, Scanner
from tracecrf.traces import Skipped

LINES_SHOWN = 5
MAX_LINE_LENGTH = 64 << 20
SIGNATURE = b"# tracecrf recording"


def decode(text: bytes) -> str:
    """Bytes that are not UTF-8 are spelled out, so that names in another encoding stay apart."""
    return text.decode(errors="backslashreplace")


@dataclass
class Continuity:
    """What ties a file to the other parts of its recording."""

    unfollowed: dict[int, int] = field(default_factory=dict)
    """The children whose calls are not in this file, and the line where each starts."""
    first_stamps: dict[str, list[int]] = field(default_factory=dict)
    """For each host, audit's serial number and time."""
    last_stamps: dict[str, list[int]] = field(default_factory=dict)
    reboots: dict[str, int] = field(default_factory=dict)


class Unrecognised(TracecrfError):
    """The text is in no format that we read."""


class NoCapture(Unrecognised):
    """The text does not look like calls at all."""


def check_length(size: int, what: str) -> None:
    if size > MAX_LINE_LENGTH:
        raise TracecrfError(f"{what} is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB")


def unfollowed(path: str, children: dict[int, int]) -> Skipped:
    lines = tuple(islice(children.values(), LINES_SHOWN))
    return Skipped(path, ev.SKIP_REASONS[ev.UNFOLLOWED], len(children), lines, lost_calls=True)


class Parser:
    """Turns the text of one file into events, which are the same however the text is cut into blocks."""

    kind: str
    separators: ClassVar[bytes] = b"\n"
    """The bytes after which a block may end."""
    block_size = ev.BLOCK_SIZE // 4
    """Small enough for a block's events to stay in the processor's cache."""
    is_recording = False
    """Whether a file's label is about the recording as a whole, and not about each process in it."""
    has_times = has_errors = True
    columns: tuple[str, ...] = ()
    fragment: ClassVar[re.Pattern[bytes]] = re.compile(rb"^\d+(\s|$)|[\x00-\x06]|\) += |\w\(\S|\bres=|evt\.")
    """Tells a damaged record from a title, above the first line that is recognised."""
    stray_results = ev.IGNORED
    """What becomes of a RESULT that follows no BEGUN."""
    has_labels = has_tags = False
    """Whether EXTRA holds a trace's label, and that of the call."""
    has_arguments = False
    """Whether the format can name objects and programs."""
    expects_objects = True
    """Whether a file is taken to name objects, unless its calls show otherwise."""
    only_objects = False
    longest_wait = 0
    """If not every BEGUN gets a RESULT: how many nanoseconds one is waited for."""
    form = ""
    """How the file was understood, for a format that has several forms."""
    call_name = staticmethod(call_name)

    def __init__(self, context: ParserContext) -> None:
        self.context = context
        self.calls, self.errors = context.call_words(self.call_name), context.error_words
        self.state: State = np.zeros(32, np.int64)
        self.state[ev.READS_ARGUMENTS] = context.arguments
        self.details: dict[int, Simplified] = {}
        """By DETAIL."""
        self.continuity = Continuity()
        self.released_at = -1
        """How many lines were read when the input last fell idle."""
        self._skips: dict[int, tuple[int, list[int]]] = {}

    @staticmethod
    def recognises(line: bytes) -> bool:
        """Whether a line, stripped of blanks, is in this format."""
        return False

    def parse(self, text: bytes) -> Iterator[Events]:
        """The events of whole lines: one line of any length, and at most `block_size` bytes more."""
        raise NotImplementedError

    def release(self, final: bool) -> Iterator[Events]:
        """Events held back for later lines, now that the input is idle or, if `final`, over."""
        return iter(())

    def forget(self, process: int) -> None:
        """The process has ended, and its name will not be asked for again."""

    @property
    def lines_read(self) -> int:
        return self.state.item(ev.LINES_READ)

    def number_rows(self, count: int) -> range:
        """For a parser with no scanner: the line numbers of the next so many lines or rows."""
        self.state[ev.LINES_READ] += count
        return range(self.lines_read - count + 1, self.lines_read + 1)

    def numbered_lines(self, text: bytes) -> Iterator[tuple[int, str]]:
        lines = decode(text).split("\n")[:-1]
        return zip(self.number_rows(len(lines)), lines, strict=True)

    def scan_lines(self, scanner: Scanner, text: bytes, *own: Any) -> tuple[Events, Spans]:
        """For a scanner that takes the line ends, and finds no more than 8 events or spans in a line."""
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == NEWLINE)  # Far faster than a loop would be.
        return self.scan(scanner, text, self.state, min(8 * len(ends), len(text)), ends, *own)

    def scan(self, scanner: Scanner, text: bytes, state: State, most: int, *own: Any) -> tuple[Events, Spans]:
        """What a scanner finds: `most` events at most. The next scan overwrites them."""
        events, spans = self.context.buffers(most + 8)
        state[ev.EVENT_COUNT] = state[ev.SPAN_COUNT] = state[ev.LINE_START] = 0
        scanner(text, ev.Workspace(events, spans, state, self.calls.index, self.errors.index), *own)
        return events[: state[ev.EVENT_COUNT]], spans[: state[ev.SPAN_COUNT]]

    def keep_detail(self, detail: Detail) -> int:
        """Returns its key."""
        key = self.state[ev.LAST_DETAIL] = self.state.item(ev.LAST_DETAIL) + 1
        self.details[key] = detail.simplified()
        return key

    def skip(self, reason: int, *lines: int) -> None:
        """Counts lines that are not read. A damaged last line with no line end was cut off."""
        if reason == ev.DAMAGED and self.state[ev.UNTERMINATED] and lines == (self.lines_read,):
            reason = ev.CUT_OFF
        if lines:
            count, first = self._skips.get(reason, (0, []))
            self._skips[reason] = count + len(lines), sorted([*first, *lines])[:LINES_SHOWN]

    def skipped(self, path: str) -> list[Skipped]:
        skips = []
        for reason, (count, lines) in sorted(self._skips.items()):
            lost = self.state.item(ev.EVENTS_LOST) if reason == ev.DROPPED else 0
            skips.append(Skipped(path, ev.SKIP_REASONS[reason], count, (*lines,), reason in ev.LOSSES, lost))
        return skips

    def stayed_idle(self) -> bool:
        """Whether no line has come since the last `release`."""
        return self.released_at == self.lines_read

    def words_among(self, names: Collection[str]) -> NDArray[np.bool_]:
        """For each word, whether it is one of these calls."""
        self.calls.catch_up()
        calls = self.context.calls
        wanted = np.zeros(len(calls) + 1, np.bool_)
        wanted[[calls[name] for name in names if name in calls]] = True
        words = wanted[self.calls.ids[: len(self.calls.spellings)]]
        words[0] = False
        return words

    def names_one_of(self, events: Events, names: Collection[str]) -> NDArray[np.bool_]:
        words = self.words_among(names)
        return words.take(events[:, ev.CALL], mode="clip") if words.any() else np.zeros(len(events), np.bool_)

    def is_call(self, events: Events, *names: str) -> NDArray[np.bool_]:
        return self.names_one_of(events, names) & (events[:, ev.ACTION] <= ev.BEGUN)

    def with_ends(self, events: Events, *exits: str) -> Events:
        """Adds the end of its process after each of these calls."""
        rows = np.flatnonzero(self.is_call(events, *exits))
        ends = events[rows]
        ends[:, ev.ACTION], ends[:, ev.DETAIL] = ev.ENDED, 0
        return np.insert(events, rows + 1, ends, axis=0) if len(rows) else events

    def process_name(self, process: int) -> str:
        return str(process)

    def neighbour(self, process: int, pid: int) -> int:
        """The process with this PID, on the same host as another."""
        return pid

    def architectures(self) -> tuple[str, ...]:
        named = self.context.architecture
        return (named,) if named and not self.is_recording else ()
