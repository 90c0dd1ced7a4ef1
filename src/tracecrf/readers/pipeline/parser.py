"""What a format implements. To add one, subclass `Parser` or `RecordParser` in a file named `format_*.py`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import architecture_name, call_name, error_name
from tracecrf.readers.objects import MAX_DETAIL, OBJECT_CALLS, Detail, ObjectTable
from tracecrf.readers.pipeline.scanning import helper
from tracecrf.readers.pipeline.words import MAX_WORDS, Wanted, Words, known_calls, too_many_words

BLOCK_SIZE = 1 << 18
MAX_LINE_LENGTH = 64 << 20
SIGNATURE = b"# tracecrf recording"

Events = NDArray[np.int64]
"""A row per thing that happened. CALL and ERROR are word numbers, TIME is in nanoseconds.

DETAIL is a key of `Parser.details`, or 0. An event that has one has the call's result in EXTRA, or -1.
"""
ACTION, PROCESS, CALL, ERROR, LINE, TIME, EXTRA, DETAIL = range(8)
COLUMNS = 8
NO_EVENTS: Events = np.empty((0, COLUMNS), np.int64)

# Actions. BEGUN is a call whose RESULT may follow; IGNORED rows are for a parser's own use.
CALLED, BEGUN, RESULT, ENDED, IGNORED = range(5)
DAMAGED, CUT_OFF, COMMENT, OUTPUT, STRAY_RESULT, ODD_LABEL, NOT_A_CALL, DROPPED, UNFOLLOWED, REVIVED = range(
    5, 15
)
NOTED = 15
"""No call, but a `Detail` of a process."""
SKIP_REASONS = {
    DAMAGED: "damaged",
    CUT_OFF: "cut off",
    COMMENT: "a title or comment",
    OUTPUT: "not written by the tracer",
    STRAY_RESULT: "the end of a call that began before the log",
    ODD_LABEL: "label left out, as it is neither normal (0), intrusion (1) nor the name of an attack",
    NOT_A_CALL: "a marker or an event that is no system call",
    DROPPED: "the log says here that calls are missing",
    UNFOLLOWED: "the calls of a child that starts here, which the tracer did not follow (strace needs -f)",
    REVIVED: "a call after its process's exit, which the program may have printed; record with -o FILE",
}
LOSSES = (DAMAGED, CUT_OFF, DROPPED, UNFOLLOWED, REVIVED)

State = NDArray[np.int64]
"""What a scanner remembers between blocks. A format's own slots start at OWN_STATE."""
LINES_READ, LAST_TIME, UNTERMINATED, LAST_DETAIL, EVENTS_LOST, OWN_STATE = range(6)


@helper
def emit(
    events: Events, count: int, action: int, process: int, call: int, error: int, line: int, time: int
) -> int:
    events[count, ACTION] = action
    events[count, PROCESS] = process
    events[count, CALL] = call
    events[count, ERROR] = error
    events[count, LINE] = line
    events[count, TIME] = time
    events[count, DETAIL] = 0
    return count + 1


@helper
def emit_skip(events: Events, count: int, reason: int, state: State) -> int:
    """Reports the current line. An unreadable last line with no line end was cut off."""
    if state[UNTERMINATED] and reason != COMMENT:
        reason = CUT_OFF
    return emit(events, count, reason, 0, 0, 0, state[LINES_READ], 0)


@helper
def add_detail(wanted: Wanted, start: int, stop: int, state: State) -> int:
    """Hands a span of the text to the parser. Returns the key that its `Detail` will have."""
    at = 2 * wanted.spans[0]
    wanted.spans[at + 1], wanted.spans[at + 2] = start, min(stop, start + MAX_DETAIL)
    wanted.spans[0] += 1
    state[LAST_DETAIL] += 1
    return int(state[LAST_DETAIL])


def follow(events: Events, chosen: NDArray[np.bool_], action: int) -> Events:
    """Adds an event for the same process and line after each chosen one."""
    rows = np.flatnonzero(chosen)
    added = events[rows]
    added[:, ACTION], added[:, DETAIL] = action, 0
    return np.insert(events, rows + 1, added, axis=0) if len(rows) else events


def decode(text: bytes) -> str:
    """Bytes that are not UTF-8 are spelled out, so that names in another encoding stay apart."""
    return text.decode(errors="backslashreplace")


@dataclass
class Seam:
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
    """Nor does it look like calls in some other form."""


class Vocabulary:
    """The calls, errors and objects of all the files in one reading, and the buffer of their scanners."""

    def __init__(self, architecture: str | None, arguments: bool) -> None:
        self.arguments = arguments
        self.objects = ObjectTable()
        self.architecture = architecture_name(architecture) if architecture else None
        self.calls: dict[str, int] = {}
        self.errors: dict[str, int] = {"": 0}
        self.kinds: dict[str, int] = {}
        """The names of attacks. As a label, the first is 2."""
        self.table_bytes = 0
        self.error_words = Words(partial(_identify, self.errors, error_name))
        self.buffer: Events = np.empty((BLOCK_SIZE + 8, COLUMNS), np.int64)
        self._call_words: dict[type[Parser], Words] = {}
        self._wanted: dict[type[Parser], Wanted] = {}

    def room_for(self, events: int) -> Events:
        """The buffer, or a larger one for a very long line."""
        return self.buffer if events <= len(self.buffer) else np.empty((events, COLUMNS), np.int64)

    def call_words(self, parser: type["Parser"]) -> Words:
        if parser not in self._call_words:
            name = partial(parser.call_name, architecture=self.architecture)
            self._call_words[parser] = Words(partial(_identify, self.calls, name))
        return self._call_words[parser]

    def wanted(self, parser: type["Parser"]) -> Wanted:
        if parser not in self._wanted:
            verdicts = np.full(MAX_WORDS, 0 if self.arguments else -1, np.int8)
            index = known_calls(OBJECT_CALLS)
            self._wanted[parser] = Wanted(index, verdicts, np.zeros(BLOCK_SIZE + 8, np.int64))
        return self._wanted[parser]


def _identify(ids: dict[str, int], name: Callable[[str], str], word: str) -> int:
    if len(ids) >= MAX_WORDS:
        raise too_many_words()
    return ids.setdefault(name(word), len(ids))


class Parser:
    """Turns the text of one file into events, which are the same however the text is cut into blocks."""

    kind: str
    separators: ClassVar[bytes] = b"\n"
    """The bytes after which a block may end."""
    is_recording = False
    """Whether a file holds innocent processes beside the one that its label is about."""
    has_details = True
    """Whether calls can have times and errors."""
    has_errors = True
    columns: tuple[str, ...] = ()
    fragment: ClassVar[re.Pattern[bytes]] = re.compile(rb"^\d+(\s|$)|[\x00-\x06]|\) += |\w\(\S|\bres=|evt\.")
    """Tells a damaged record from a title, above the first line that is recognised."""
    stray_results = IGNORED
    """What becomes of a RESULT that follows no BEGUN."""
    has_labels = False
    """Whether EXTRA holds a label."""
    has_arguments = False
    """Whether the format can name objects and programs."""
    expects_objects = True
    """Whether a file is taken to name objects, unless its calls show otherwise."""
    only_objects = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.calls = vocabulary.call_words(type(self))
        self.errors = vocabulary.error_words
        self.state: State = np.zeros(24, np.int64)
        self.details: dict[int, Detail] = {}
        self.seam = Seam()
        self.released_at = -1
        """How many lines were read when the input last fell idle."""

    @staticmethod
    def recognises(line: bytes) -> bool:
        """Whether a line, stripped of blanks, is in this format. May raise `Unrecognised` with advice."""
        return False

    @staticmethod
    def call_name(word: str, architecture: str | None) -> str:
        return call_name(word, architecture)

    def parse(self, text: bytes) -> Events:
        """The events of whole lines: one line of any length, and at most BLOCK_SIZE bytes more."""
        raise NotImplementedError

    def release(self, final: bool) -> Events:
        """Events held back for later lines, now that the input is idle or, if `final`, over."""
        return NO_EVENTS

    def blocks(self, text: bytes) -> Iterator[Events]:
        """`parse`, for a format that gives a long line's events a part at a time."""
        yield self.parse(text)

    def released_blocks(self, final: bool) -> Iterator[Events]:
        yield self.release(final)

    def restart(self) -> None:
        """The log goes on in a new file."""
        self.state[LINES_READ] = 0

    def forget(self, process: int) -> None:
        """The process has ended, and its name will not be asked for again."""

    def add_details(self, details: list[Detail]) -> None:
        """Of the spans that the scanner has just given keys to."""
        self.details.update(enumerate(details, self.state.item(LAST_DETAIL) - len(details) + 1))

    def form(self) -> str:
        """How the file was understood, for a format that has several forms."""
        return ""

    def stayed_idle(self) -> bool:
        """Whether no line has come since the last `release`."""
        return bool(self.released_at == self.state[LINES_READ])

    def names_one_of(self, events: Events, names: Sequence[str]) -> NDArray[np.bool_]:
        self.calls.catch_up()
        ids = [self.vocabulary.calls[name] for name in names if name in self.vocabulary.calls]
        if not ids:
            return np.zeros(len(events), np.bool_)
        wanted = np.zeros(len(self.vocabulary.calls), np.bool_)
        wanted[ids] = True
        words = wanted[self.calls.ids[: len(self.calls.spellings)]]
        words[0] = False
        return words.take(events[:, CALL], mode="clip")

    def is_call(self, events: Events, *names: str) -> NDArray[np.bool_]:
        return self.names_one_of(events, names) & (events[:, ACTION] <= BEGUN)

    def process_name(self, process: int) -> str:
        return str(process)

    def neighbour(self, process: int, pid: int) -> int:
        """The process with this PID, on the same host as another."""
        return pid

    def architectures(self) -> tuple[str, ...]:
        named = self.vocabulary.architecture
        return (named,) if named and not self.is_recording else ()
