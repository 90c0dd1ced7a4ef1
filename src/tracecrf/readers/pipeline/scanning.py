"""Byte-level building blocks for the formats' scanners, and how scanners are run.

A scanner is plain Python in the subset that numba compiles, and allocates nothing. Its text always ends with
a separator, so a loop over digits or letters needs no other bound.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

BELL, TAB, NEWLINE, SPACE, HASH, OPEN, CLOSE, COMMA, MINUS, DOT, ZERO, COLON, EQUALS = b"\a\t\n #(),-.0:="
SECOND = 10**9
HOUR = 3600 * SECOND
DAY = 24 * HOUR
NO_TIME = -1
NON_NEGATIVE = 2**63 - 1

_helpers: list[Callable[..., Any]] = []


def helper(function: Function) -> Function:
    """Lets scanners call the function."""
    _helpers.append(function)
    return function


@cache
def _register(function: Callable[..., Any]) -> None:
    from numba.extending import register_jitable

    register_jitable(_nrt=False, forceinline=True)(function)


class Scanner:
    """Interprets a function until it has seen enough input to repay loading numba, and then compiles it.

    The function's first argument is its input.
    """

    patience = 100_000

    def __init__(self, function: Callable[..., Any], weight: int = 1) -> None:
        """`weight` is what an element of the input costs to interpret, in bytes of text."""
        self.function, self.weight, self.seen = function, weight, 0

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        from tracecrf.jit import kernel

        for function in _helpers:
            _register(function)
        return kernel(self.function, allocates=False)

    @property
    def is_compiled(self) -> bool:
        return self.seen >= self.patience

    def __call__(self, *arguments: Any) -> Any:
        self.seen += self.weight * (getattr(arguments[0], "size", None) or len(arguments[0]))
        return (self.compiled if self.is_compiled else self.function)(*arguments)


@helper
def byte_at(text: bytes, at: int) -> int:
    """The mask tells the compiler that the index does not count from the end, and saves it a check."""
    return text[at & NON_NEGATIVE]


@helper
def is_digit(byte: int) -> bool:
    return 48 <= byte <= 57


@helper
def lower(byte: int) -> int:
    return byte + 32 if 65 <= byte <= 90 else byte + 0


@helper
def is_letter(byte: int) -> bool:
    return 97 <= (byte | 32) <= 122 or byte == 95


@helper
def is_blank(byte: int) -> bool:
    return byte in (SPACE, TAB)


@helper
def line_end(text: bytes, at: int) -> int:
    while byte_at(text, at) != NEWLINE:
        at += 1
    return at


@helper
def skip_blanks(text: bytes, at: int) -> int:
    while is_blank(text[at]):
        at += 1
    return at


@helper
def trim(text: bytes, start: int, stop: int) -> int:
    """Where the span ends without its trailing blanks."""
    while stop > start and is_blank(text[stop - 1]):
        stop -= 1
    return stop


@helper
def word_end(text: bytes, at: int) -> int:
    while is_letter(text[at]) or is_digit(text[at]):
        at += 1
    return at


@helper
def field_end(text: bytes, at: int) -> int:
    while byte_at(text, at) > SPACE:
        at += 1
    return at


@helper
def starts(text: bytes, at: int, literal: bytes) -> bool:
    """Whether a lower-case literal stands here, in any case."""
    matched = 0
    while matched < len(literal) and lower(byte_at(text, at + matched)) == literal[matched]:
        matched += 1
    return matched == len(literal)


@helper
def starts_any(text: bytes, at: int, literals: tuple[bytes, ...]) -> bool:
    found = False
    for literal in literals:
        found |= starts(text, at, literal)
    return found


@helper
def ends(text: bytes, start: int, stop: int, literal: bytes) -> bool:
    return stop - start >= len(literal) and starts(text, stop - len(literal), literal)


@helper
def find(text: bytes, at: int, stop: int, literal: bytes) -> int:
    """The position after the first occurrence of a literal, or -1."""
    while at + len(literal) <= stop:
        if starts(text, at, literal):
            return at + len(literal)
        at += 1
    return -1


@helper
def has_control_bytes(text: bytes, start: int, stop: int) -> bool:
    """Leaves aside those that programs print on purpose: bells, backspaces and escapes."""
    while start < stop and text[start] >= BELL:
        start += 1
    return start < stop


@helper
def read_number(text: bytes, at: int) -> tuple[int, int]:
    """The value and where it ends. The value is -1 if there is none, or if it overflows."""
    start, value = at, 0
    while is_digit(byte_at(text, at)):
        value = value * 10 + (byte_at(text, at) - ZERO)
        at += 1
    fits = 0 < at - start < 19 or (at - start == 19 and text[start] < ord("9"))
    return (value if fits else -1), at


@helper
def number_before(text: bytes, start: int, stop: int) -> tuple[int, int]:
    """The number that ends at `stop`, or -1, and where it starts."""
    at = stop
    while at > start and is_digit(text[at - 1]):
        at -= 1
    return (read_number(text, at)[0] if at < stop else -1), at


@helper
def read_time(text: bytes, at: int, previous: int) -> tuple[int, int]:
    """Nanoseconds from `[HH:MM:]SS[.fraction]`, and the end. Times of day run on past midnight."""
    seconds, at = read_number(text, at)
    fields = 1
    while fields < 3 and 0 <= seconds < 10**6 and text[at] == COLON and is_digit(text[at + 1]):
        part, at = read_number(text, at + 1)
        seconds = seconds * 60 + part if 0 <= part <= 60 else -1
        fields += 1
    if seconds > 10**17 and fields == 1:
        return seconds, at
    if not 0 <= seconds < 9 * 10**9:
        return NO_TIME, at
    time = seconds * SECOND
    if text[at] == DOT or text[at] == COMMA:
        at += 1
        unit = SECOND
        while is_digit(text[at]):
            unit //= 10
            time += unit * (text[at] - ZERO)
            at += 1
    if fields == 3 and time < DAY and 0 < previous < 10**17:
        time += max(0, (previous - time + DAY - HOUR) // DAY) * DAY
    return time, at
