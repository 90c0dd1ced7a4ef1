"""The research formats: UNM's `PID CALL` lines, and one trace per file."""

import re

from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.parser import (
    CALLED,
    COMMENT,
    DAMAGED,
    LINES_READ,
    OWN_STATE,
    Events,
    Parser,
    State,
    Unrecognised,
    emit,
    emit_skip,
)
from tracecrf.readers.scanning import (
    HASH,
    MINUS,
    NEWLINE,
    NO_TIME,
    Scanner,
    byte_at,
    helper,
    is_blank,
    is_digit,
    is_letter,
    line_end,
    read_number,
    word_end,
)
from tracecrf.readers.words import Table, remember_small_number, small_number_word, word_number

MAX_DIGITS = 7
MAX_NAME_LENGTH = 64
HIGHEST_COMMON_CALL = 511
CALL_PATTERN = rf"-1|\d{{1,{MAX_DIGITS}}}|[A-Za-z_]\w{{0,{MAX_NAME_LENGTH - 1}}}"
SEPARATORS = rb"""[\s,;|"'\[\]]"""
UNM_LINE = re.compile(rb'"?(\d{1,18})%b+(%b)%b*' % (SEPARATORS, CALL_PATTERN.encode(), SEPARATORS))
NUMBERS = re.compile(rb"\d{1,3}(?: \d{1,3}){4}")
FIGURE = re.compile(rb"-?\d[\d.:]*")
CALL_WORD = re.compile(CALL_PATTERN.encode())
IS_SEPARATOR = bytes(byte != NEWLINE and bool(re.match(SEPARATORS, bytes([byte]))) for byte in range(256))

REPORTED_LINE, IN_COMMENT = range(OWN_STATE, OWN_STATE + 2)


@helper
def skip_separators(text: bytes, at: int) -> int:
    while at < len(text) and IS_SEPARATOR[text[at]]:
        at += 1
    return at


@helper
def call_end(text: bytes, start: int) -> int:
    """The end of the call's number or name that starts here, or `start` if there is none."""
    stop = start
    if is_digit(text[start]):
        while is_digit(text[stop]) and stop - start < MAX_DIGITS:
            stop += 1
    elif is_letter(text[start]):
        stop = min(word_end(text, start), start + MAX_NAME_LENGTH)
    elif text[start] == MINUS and text[start + 1] == ord("1"):
        stop = start + 2
    return stop if text[stop] == NEWLINE or IS_SEPARATOR[text[stop]] else start


@Scanner
def scan_unm(text: bytes, events: Events, state: State, calls: Table) -> int:
    at = count = 0
    while at < len(text):
        state[LINES_READ] += 1
        # Nearly every line is two plain numbers, the second of which has been seen before.
        process, stop = read_number(text, at)
        if process >= 0 and is_blank(byte_at(text, stop)):
            number, stop = read_number(text, stop + 1)
            if is_blank(byte_at(text, stop)):
                stop += 1
            call = small_number_word(calls, number)
            if call and byte_at(text, stop) == NEWLINE:
                count = emit(events, count, CALLED, process, call, 0, state[LINES_READ], NO_TIME)
                at = stop + 1
                continue
        first = skip_separators(text, at)
        process, after_process = read_number(text, first)
        start = skip_separators(text, after_process)
        stop = call_end(text, start)
        at = skip_separators(text, stop)
        if process >= 0 and after_process < start < stop and text[at] == NEWLINE:
            call = word_number(calls, text, start, stop)
            remember_small_number(calls, read_number(text, start)[0], call)
            count = emit(events, count, CALLED, process, call, 0, state[LINES_READ], NO_TIME)
        elif text[first] != NEWLINE:
            count = emit_skip(events, count, COMMENT if text[first] == HASH else DAMAGED, state)
            at = line_end(text, at)
        at += 1
    return count


@Scanner
def scan_sequence(text: bytes, events: Events, state: State, calls: Table) -> int:
    count = 0
    at = skip_separators(text, 0)
    while at < len(text):
        line = state[LINES_READ] + 1
        stop = call_end(text, at)
        if text[at] == NEWLINE:
            state[LINES_READ] = line
            state[IN_COMMENT] = 0
            stop = at + 1
        elif stop > at and not state[IN_COMMENT]:
            count = emit(events, count, CALLED, 0, word_number(calls, text, at, stop), 0, line, NO_TIME)
        else:
            if text[at] == HASH and (text[at + 1] == HASH or IS_SEPARATOR[text[at + 1]]):
                state[IN_COMMENT] = 1
            if state[REPORTED_LINE] != line:
                state[REPORTED_LINE] = line
                count = emit(events, count, COMMENT if state[IN_COMMENT] else DAMAGED, 0, 0, 0, line, 0)
            while text[stop] != NEWLINE and not IS_SEPARATOR[text[stop]]:
                stop += 1
        at = skip_separators(text, stop)
    return count


class Unm(Parser):
    kind = "unm"
    precedence = 0
    votes_needed = 2
    has_details = False

    @staticmethod
    def recognises(line: bytes) -> bool:
        return UNM_LINE.fullmatch(line) is not None

    @classmethod
    def settle(cls, lines: list[bytes]) -> type[Parser]:
        """A file of two small numbers is a trace of two calls."""
        match = UNM_LINE.fullmatch(lines[0].strip())
        if match and len(lines) == 1 and match[2].isdigit() and int(match[1]) <= HIGHEST_COMMON_CALL:
            return Sequence
        return cls

    def parse(self, text: bytes) -> Events:
        events = self.vocabulary.buffer
        return events[: scan_unm(text, events, self.state, self.calls.table)]


class Sequence(Parser):
    kind = "sequence"
    precedence = 3
    votes_needed = 2
    separators = b"\n \t,;|"
    has_details = False

    @staticmethod
    def recognises(line: bytes) -> bool:
        if NUMBERS.match(line):
            return True
        words = [word for word in re.split(SEPARATORS, line.lower(), maxsplit=200)[:200] if word]
        if not words or line.startswith(b"#"):
            return False
        names = sum(word.decode("latin-1") in KNOWN_CALLS for word in words)
        figures = [word for word in words if FIGURE.fullmatch(word)]
        is_row = 3 <= len(words) <= 5 and figures and names + len(figures) == len(words)
        if is_row and (names or max(map(len, figures)) > 4):
            raise Unrecognised("columns with no header; add a first line that names them, as `time,pid,call`")
        calls = [word for word in words if CALL_WORD.fullmatch(word)]
        known = names + sum(call in figures for call in calls)
        # Calls of another system are told from prose by how they repeat.
        return len(calls) >= 0.75 * len(words) and (
            known > len(words) / 2 or len(set(calls)) <= len(calls) / 2
        )

    def parse(self, text: bytes) -> Events:
        events = self.vocabulary.buffer
        return events[: scan_sequence(text, events, self.state, self.calls.table)]

    def process_name(self, process: int) -> str:
        return ""
