"""Numbers the words that scanners meet, so that Python looks at each distinct word once."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.scanning import helper, lower

MAX_WORDS = 65_535
MAX_WORD_LENGTH = 255

# A table is one array: the word count, the size of the entries, a shortcut for small numbers, the hash slots,
# and then the entries, each a word's number, length and bytes. Word 0 is the empty word.
Table = NDArray[np.int32]
COUNT, USED, FIRST_SMALL = 0, 1, 2
SMALL_NUMBERS = 1000
FIRST_SLOT = FIRST_SMALL + SMALL_NUMBERS
SLOTS = 1 << 17
FIRST_ENTRY = FIRST_SLOT + SLOTS
TABLE_SIZE = FIRST_ENTRY + 32 * MAX_WORDS


@helper
def find_slot(table: Table, text: bytes, start: int, stop: int) -> int:
    slot = 0
    for at in range(start, stop):
        slot = (slot * 16_411 + lower(text[at])) & (SLOTS - 1)
    while table[FIRST_SLOT + slot]:
        entry = table[FIRST_SLOT + slot]
        if table[entry + 1] == stop - start:
            at = start
            while at < stop and table[entry + 2 + at - start] == lower(text[at]):
                at += 1
            if at == stop:
                break
        slot = (slot + 1) & (SLOTS - 1)
    return FIRST_SLOT + slot


@helper
def has_word(table: Table, text: bytes, start: int, stop: int) -> bool:
    return table[find_slot(table, text, start, stop)] != 0


@helper
def word_number(table: Table, text: bytes, start: int, stop: int) -> int:
    if stop <= start:
        return 0
    stop = min(stop, start + MAX_WORD_LENGTH)
    slot = find_slot(table, text, start, stop)
    if not table[slot]:
        entry = FIRST_ENTRY + table[USED]
        if table[COUNT] >= MAX_WORDS - 1 or entry + 2 + stop - start > TABLE_SIZE:
            table[COUNT] = MAX_WORDS
            return 0
        table[COUNT] += 1
        table[USED] += 2 + stop - start
        table[slot], table[entry], table[entry + 1] = entry, table[COUNT], stop - start
        for at in range(start, stop):
            table[entry + 2 + at - start] = lower(text[at])
    return int(table[table[slot]])


@helper
def small_number_word(table: Table, value: int) -> int:
    """The word of a number that `remember_small_number` was given, or 0."""
    return table[FIRST_SMALL + value] if 0 <= value < SMALL_NUMBERS else 0


@helper
def remember_small_number(table: Table, value: int, word: int) -> None:
    if 0 <= value < SMALL_NUMBERS:
        table[FIRST_SMALL + value] = word


def too_many_words() -> TracecrfError:
    return TracecrfError(f"more than {MAX_WORDS:,} different calls, errors or hosts: this is no call trace")


class Words:
    """The words of one format, in lower case, and the id that `identify` gives each."""

    def __init__(self, identify: Callable[[str], int] = lambda word: 0) -> None:
        self.table: Table = np.zeros(TABLE_SIZE, np.int32)
        self.ids = np.zeros(MAX_WORDS, np.uint16)
        self.spellings = [""]
        self._identify = identify
        self._next_entry = FIRST_ENTRY
        self._numbers: dict[str, int] = {}

    def number(self, word: str) -> int:
        if word not in self._numbers:
            text = word.encode()
            self._numbers[word] = word_number(self.table, text, 0, len(text))
        return self._numbers[word]

    def catch_up(self) -> None:
        """Identifies the words that were added to the table since the last time."""
        while len(self.spellings) <= self.table.item(COUNT):
            if self.table[COUNT] == MAX_WORDS:
                raise too_many_words()
            start = self._next_entry + 2
            stop = start + int(self.table[start - 1])
            word = bytes(self.table[start:stop].tolist()).decode(errors="replace")
            self.ids[len(self.spellings)] = self._identify(word)
            self.spellings.append(word)
            self._next_entry = stop


@cache
def known_calls() -> Table:
    words = Words()
    for name in KNOWN_CALLS:
        words.number(name)
    return words.table
