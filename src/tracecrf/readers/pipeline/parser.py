"""What a format implements. `RecordParser` is the easy way to add one."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import architecture_name, call_name, error_name
from tracecrf.readers.objects import OBJECT_CALLS, Detail, Key, ObjectTable
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events, State
from tracecrf.readers.pipeline.scanning import Scanner, line_ends
from tracecrf.readers.pipeline.words import MAX_WORDS, Arguments, Words, known_calls, too_many_words

BLOCK_SIZE = 1 << 18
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
        self.error_words = Words(partial(_identify, self.errors, error_name))
        self.buffer: Events = np.empty((BLOCK_SIZE + 8, ev.COLUMNS), np.int64)
        self._call_words: dict[type[Parser], Words] = {}
        self._verdicts: dict[type[Parser], NDArray[np.int8]] = {}

    def room_for(self, events: int) -> Events:
        """The buffer, or a larger one for a very long line."""
        return self.buffer if events <= len(self.buffer) else np.empty((events, ev.COLUMNS), np.int64)

    def call_words(self, parser: type["Parser"]) -> Words:
        if parser not in self._call_words:
            name = partial(parser.call_name, architecture=self.architecture)
            self._call_words[parser] = Words(partial(_identify, self.calls, name))
        return self._call_words[parser]

    def verdicts(self, parser: type["Parser"]) -> NDArray[np.int8]:
        if parser not in self._verdicts:
            self._verdicts[parser] = np.full(MAX_WORDS, 0 if self.arguments else -1, np.int8)
        return self._verdicts[parser]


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
    stray_results = ev.IGNORED
    """What becomes of a RESULT that follows no BEGUN."""
    has_labels = False
    """Whether EXTRA holds a label."""
    has_arguments = False
    """Whether the format can name objects and programs."""
    expects_objects = True
    """Whether a file is taken to name objects, unless its calls show otherwise."""
    only_objects = False
    longest_wait = 0
    """If not every BEGUN gets a RESULT: how many nanoseconds one is waited for."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.calls = vocabulary.call_words(type(self))
        self.errors = vocabulary.error_words
        self.state: State = np.zeros(24, np.int64)
        self.details: dict[int, Detail | Key] = {}
        """By DETAIL. An object stands for a detail that says no more."""
        self.continuity = Continuity()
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
        return ev.NO_EVENTS

    def blocks(self, text: bytes) -> Iterator[Events]:
        """`parse`, for a format that gives a long line's events a part at a time."""
        yield self.parse(text)

    def released_blocks(self, final: bool) -> Iterator[Events]:
        yield self.release(final)

    def restart(self) -> None:
        """The log goes on in a new file."""
        self.state[ev.LINES_READ] = 0

    def forget(self, process: int) -> None:
        """The process has ended, and its name will not be asked for again."""

    def run(self, scanner: Scanner, text: bytes, *own: NDArray) -> tuple[Events, NDArray[np.int64]]:
        """The events that a log's scanner finds, and the spans that it hands over."""
        spans = np.empty((len(text) // 4 * self.vocabulary.arguments + 4, 3), np.int64)
        spans[0] = 0
        wanted = Arguments(known_calls(OBJECT_CALLS), self.vocabulary.verdicts(type(self)), spans)
        newlines = line_ends(text)
        events = self.vocabulary.room_for(len(text) // 2 + 8)
        block = newlines, events, self.state, self.calls.index, self.errors.index, wanted
        return events[: scanner(text, block, *own)], spans[1 : 1 + spans[0, 0]]

    def keys_of(self, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of the spans that the scanner has just handed over."""
        return np.arange(1 - len(spans), 1) + self.state[ev.LAST_DETAIL]

    def keep_detail(self, detail: Detail) -> int:
        """Returns its key."""
        key = self.state[ev.LAST_DETAIL] = self.state.item(ev.LAST_DETAIL) + 1
        self.details[key] = detail
        return key

    def form(self) -> str:
        """How the file was understood, for a format that has several forms."""
        return ""

    def stayed_idle(self) -> bool:
        """Whether no line has come since the last `release`."""
        return bool(self.released_at == self.state[ev.LINES_READ])

    def words_among(self, names: Sequence[str]) -> NDArray[np.bool_]:
        """For each word, whether it is one of these calls."""
        self.calls.catch_up()
        calls = self.vocabulary.calls
        wanted = np.zeros(len(calls) + 1, np.bool_)
        wanted[[calls[name] for name in names if name in calls]] = True
        words = wanted[self.calls.ids[: len(self.calls.spellings)]]
        words[0] = False
        return words

    def names_one_of(self, events: Events, names: Sequence[str]) -> NDArray[np.bool_]:
        words = self.words_among(names)
        return words.take(events[:, ev.CALL], mode="clip") if words.any() else np.zeros(len(events), np.bool_)

    def is_call(self, events: Events, *names: str) -> NDArray[np.bool_]:
        return self.names_one_of(events, names) & (events[:, ev.ACTION] <= ev.BEGUN)

    def process_name(self, process: int) -> str:
        return str(process)

    def neighbour(self, process: int, pid: int) -> int:
        """The process with this PID, on the same host as another."""
        return pid

    def architectures(self) -> tuple[str, ...]:
        named = self.vocabulary.architecture
        return (named,) if named and not self.is_recording else ()
