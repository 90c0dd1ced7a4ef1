"""Numbers the words that scanners meet, so that Python looks at each distinct word once."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.objects import OBJECT_CALLS
from tracecrf.readers.pipeline.scanning import NEWLINE, NON_NEGATIVE, Scanner, byte_at, helper, lower

MAX_WORDS = 65_535
MAX_WORD_LENGTH = 255

# A hash index in one array: the word count, the size of the entries, a shortcut from small numbers to their
# words, a cache for `has_arguments`, the slots, and then the entries, each a word's number, length and bytes.
# Word 0 is the empty word.
WordIndex = NDArray[np.int32]
COUNT, USED, FIRST_SMALL = 0, 1, 2
SMALL_NUMBERS = 1000
FIRST_CACHED = FIRST_SMALL + SMALL_NUMBERS
FIRST_SLOT = FIRST_CACHED + MAX_WORDS
SLOTS = 1 << 17
FIRST_ENTRY = FIRST_SLOT + SLOTS
INDEX_SIZE = FIRST_ENTRY + 32 * MAX_WORDS


@helper
def find_slot(index: WordIndex, text: bytes, start: int, stop: int) -> int:
    slot = 0
    for at in range(start, stop):
        slot = (slot * 16_411 + lower(text[at])) & (SLOTS - 1)
    while index[FIRST_SLOT + slot]:
        entry = index[FIRST_SLOT + slot]
        if index[entry + 1] == stop - start:
            at = start
            while at < stop and index[entry + 2 + at - start] == lower(text[at]):
                at += 1
            if at == stop:
                break
        slot = (slot + 1) & (SLOTS - 1)
    return FIRST_SLOT + slot


@helper
def has_word(index: WordIndex, text: bytes, start: int, stop: int) -> bool:
    return index[find_slot(index, text, start, stop)] != 0


@helper
def word_number(index: WordIndex, text: bytes, start: int, stop: int) -> int:
    if stop <= start:
        return 0
    stop = min(stop, start + MAX_WORD_LENGTH)
    slot = find_slot(index, text, start, stop)
    if not index[slot]:
        entry = FIRST_ENTRY + index[USED]
        if index[COUNT] >= MAX_WORDS - 1 or entry + 2 + stop - start > INDEX_SIZE:
            index[COUNT] = MAX_WORDS
            return 0
        index[COUNT] += 1
        index[USED] += 2 + stop - start
        index[slot], index[entry], index[entry + 1] = entry, index[COUNT], stop - start
        for at in range(start, stop):
            index[entry + 2 + at - start] = lower(text[at])
    return int(index[index[slot]])


@helper
def small_number_word(index: WordIndex, value: int) -> int:
    """The word of a number that `remember_small_number` was given, or 0."""
    return index[FIRST_SMALL + value] if 0 <= value < SMALL_NUMBERS else 0


@helper
def remember_small_number(index: WordIndex, value: int, word: int) -> None:
    if 0 <= value < SMALL_NUMBERS:
        index[FIRST_SMALL + value] = word


@helper
def has_arguments(index: WordIndex, word: int, wanted: WordIndex, text: bytes, start: int, stop: int) -> bool:
    """Whether a call, which stands here and has this word, is one of the `wanted`."""
    if not index[FIRST_CACHED + word]:
        index[FIRST_CACHED + word] = 1 if has_word(wanted, text, start, stop) else -1
    return index[FIRST_CACHED + word] > 0


def too_many_words() -> TracecrfError:
    return TracecrfError(f"more than {MAX_WORDS:,} different calls, errors or hosts: this is no call trace")


class Words:
    """The words of one format, in lower case, and the id that `identify` gives each."""

    def __init__(self, identify: Callable[[str], int] = lambda word: 0) -> None:
        self.index: WordIndex = np.zeros(INDEX_SIZE, np.int32)
        self.ids = np.zeros(MAX_WORDS, np.uint16)
        self.spellings = [""]
        self._identify = identify
        self._next_entry = FIRST_ENTRY
        self._numbers: dict[str, int] = {}

    def number(self, word: str) -> int:
        if word not in self._numbers:
            text = word.encode()
            self._numbers[word] = word_number(self.index, text, 0, len(text))
        return self._numbers[word]

    def catch_up(self) -> None:
        """Identifies the words that were added to the index since the last time."""
        while len(self.spellings) <= self.index.item(COUNT):
            if self.index[COUNT] == MAX_WORDS:
                raise too_many_words()
            start = self._next_entry + 2
            stop = start + int(self.index[start - 1])
            word = bytes(self.index[start:stop].tolist()).decode(errors="replace")
            self.ids[len(self.spellings)] = self._identify(word)
            self.spellings.append(word)
            self._next_entry = stop


@cache
def known_calls() -> tuple[WordIndex, WordIndex]:
    """All calls, and those whose arguments are read."""
    every, wanted = Words(), Words()
    for words, names in (every, KNOWN_CALLS), (wanted, OBJECT_CALLS):
        for name in names:
            words.number(name)
    return every.index, wanted.index


@Scanner
def copy_spans(text: bytes, spans: NDArray, gap: int, target: NDArray[np.uint8], offsets: NDArray) -> None:
    size = 0
    for span in range(len(spans)):
        at = int(spans[span, 0])
        while at < spans[span, 1]:
            target[size & NON_NEGATIVE] = byte_at(text, at)
            at, size = at + 1, size + 1
        target[size] = NEWLINE
        size = offsets[span + 1] = size + gap


def copy_of(text: bytes, spans: NDArray, as_lines: bool) -> tuple[bytes, NDArray[np.int32]]:
    """The spans end to end or on a line each, and their offsets. That is far quicker than slicing."""
    target, offsets = np.empty(len(text) + len(spans) + 1, np.uint8), np.zeros(len(spans) + 1, np.int32)
    copy_spans(text, spans, int(as_lines), target, offsets)
    return target[: offsets[-1]].tobytes(), offsets


def texts_of(text: bytes, spans: NDArray[np.int64]) -> list[bytes]:
    return [text[start:stop] for start, stop in zip(spans[:, 0].tolist(), spans[:, 1].tolist(), strict=True)]
