"""What a format implements. To add one, subclass `Parser` in a new file named `format_*.py`."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import architecture_name, call_name, error_name
from tracecrf.readers.options import Options
from tracecrf.readers.scanning import helper
from tracecrf.readers.words import MAX_WORDS, Words, too_many_words

BLOCK_SIZE = 1 << 18

Events = NDArray[np.int64]
"""A row per thing that happened. CALL and ERROR are word numbers, TIME is in nanoseconds."""
ACTION, PROCESS, CALL, ERROR, LINE, TIME, EXTRA = range(7)
COLUMNS = 7
NO_EVENTS: Events = np.empty((0, COLUMNS), np.int64)

# Actions. BEGUN is a call whose RESULT may follow; IGNORED rows are for a parser's own use.
CALLED, BEGUN, RESULT, ENDED, IGNORED = range(5)
DAMAGED, CUT_OFF, COMMENT, OUTPUT, STRAY_RESULT, ODD_LABEL = range(5, 11)
SKIP_REASONS = {
    DAMAGED: "damaged",
    CUT_OFF: "cut off",
    COMMENT: "a title or comment",
    OUTPUT: "not written by the tracer",
    STRAY_RESULT: "the end of a call that began before the log",
    ODD_LABEL: "label left out, as it is neither normal (0) nor intrusion (1)",
}
LOSSES = (DAMAGED, CUT_OFF)

State = NDArray[np.int64]
"""What a scanner remembers between blocks. A format's own slots start at OWN_STATE."""
LINES_READ, LAST_TIME, UNTERMINATED, OWN_STATE = range(4)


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
    return count + 1


@helper
def emit_skip(events: Events, count: int, reason: int, state: State) -> int:
    """Reports the current line. An unreadable last line with no line end was cut off."""
    if state[UNTERMINATED] and reason != COMMENT:
        reason = CUT_OFF
    return emit(events, count, reason, 0, 0, 0, state[LINES_READ], 0)


def follow(events: Events, chosen: NDArray[np.bool_], action: int) -> Events:
    """Adds an event for the same process and line after each chosen one."""
    rows = np.flatnonzero(chosen)
    added = events[rows]
    added[:, ACTION] = action
    return np.insert(events, rows + 1, added, axis=0) if len(rows) else events


class Unrecognised(TracecrfError):
    """The text is in no format that we read."""


class Vocabulary:
    """The calls and errors of all the files in one reading, and the buffer that their scanners share."""

    def __init__(self, architecture: str | None) -> None:
        self.architecture = architecture_name(architecture) if architecture else None
        self.calls: dict[str, int] = {}
        self.errors: dict[str, int] = {"": 0}
        self.error_words = Words(partial(_identify, self.errors, error_name))
        self.buffer: Events = np.empty((BLOCK_SIZE + 8, COLUMNS), np.int64)
        self._call_words: dict[type[Parser], Words] = {}

    def call_words(self, parser: type["Parser"]) -> Words:
        if parser not in self._call_words:
            name = partial(parser.call_name, architecture=self.architecture)
            self._call_words[parser] = Words(partial(_identify, self.calls, name))
        return self._call_words[parser]


def _identify(ids: dict[str, int], name: Callable[[str], str], word: str) -> int:
    if len(ids) >= MAX_WORDS:
        raise too_many_words()
    return ids.setdefault(name(word), len(ids))


class Parser:
    """Turns the text of one file into events, which are the same however the text is cut into blocks."""

    kind: ClassVar[str]
    precedence: ClassVar[int] = 1
    """Formats with lower numbers see a line first."""
    votes_needed: ClassVar[int] = 1
    """How many lines must be recognised before a file is taken for this format."""
    separators: ClassVar[bytes] = b"\n"
    """The bytes after which a block may end."""
    is_recording: ClassVar[bool] = False
    """Whether a file holds innocent processes beside the one that its label is about."""
    has_details: ClassVar[bool] = True
    """Whether calls can have times and errors."""
    reports_stray_results: ClassVar[bool] = False
    options = Options()
    has_labels = False
    """Whether EXTRA holds a label."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.calls = vocabulary.call_words(type(self))
        self.errors = vocabulary.error_words
        self.state: State = np.zeros(16, np.int64)

    @staticmethod
    def recognises(line: bytes) -> bool:
        """Whether a line, stripped of blanks, is in this format. May raise `Unrecognised` with advice."""
        raise NotImplementedError

    @classmethod
    def settle(cls, lines: list[bytes]) -> type["Parser"]:
        """The format of a file that ended with these recognised lines, too few to be sure of."""
        return cls

    @staticmethod
    def call_name(word: str, architecture: str | None) -> str:
        return call_name(word, architecture)

    def parse(self, text: bytes) -> Events:
        """The events of whole lines: one line of any length, and at most BLOCK_SIZE bytes more."""
        raise NotImplementedError

    def release(self, final: bool) -> Events:
        """Events held back for later lines, now that the input is idle or, if `final`, over."""
        return NO_EVENTS

    def is_call(self, events: Events, name: str) -> NDArray[np.bool_]:
        self.calls.catch_up()
        named = self.calls.ids[events[:, CALL].clip(0)] == self.vocabulary.calls.get(name, -1)
        return named & (events[:, ACTION] <= BEGUN)

    def process_name(self, process: int) -> str:
        return str(process)

    def architectures(self) -> tuple[str, ...]:
        named = self.vocabulary.architecture
        return (named,) if named and not self.is_recording else ()
