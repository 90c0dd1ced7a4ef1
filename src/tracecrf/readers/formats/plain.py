"""Files of nothing but calls: UNM's `PID CALL` lines, one trace per file, and one trace per line."""

from collections.abc import Iterator

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline.events import Events, Workspace, emit
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import Scanner, helper, starts
from tracecrf.readers.pipeline.words import remember_small_number, small_number_word, word_number

MAX_DIGITS = 7
MAX_NAME_LENGTH = 64
SEPARATORS = b""" \t\v\f\r,;|"'[]"""
IS_SEPARATOR = bytes(byte in SEPARATORS for byte in range(256))

REPORTED_LINE, IN_COMMENT = range(ev.OWN_STATE, ev.OWN_STATE + 2)


@helper
def skip_separators(text: bytes, at: int) -> int:
    while at < len(text) and IS_SEPARATOR[text[at]]:
        at += 1
    return at


@helper
def skip_zero_fraction(text: bytes, at: int) -> int:
    """Data frames write 5 as 5.0 in a column that has an empty cell."""
    return at + 2 if text[at] == sc.DOT and text[at + 1] == sc.ZERO else at


@helper
def call_end(text: bytes, start: int) -> int:
    """The end of the call's number or name that starts here, or `start` if there is none."""
    stop = start
    if sc.is_digit(text[start]):
        while sc.is_digit(text[stop]) and stop - start < MAX_DIGITS:
            stop += 1
    elif sc.is_letter(text[start]):
        stop = min(sc.word_end(text, start), start + MAX_NAME_LENGTH)
    elif text[start] == sc.MINUS and text[start + 1] == ord("1"):
        stop = start + 2
    after = skip_zero_fraction(text, stop) if not sc.is_letter(text[start]) else stop
    return stop if text[after] == sc.NEWLINE or IS_SEPARATOR[text[after]] else start


@helper
def is_padding(text: bytes, start: int, stop: int) -> bool:
    """What a data frame fills its short rows with."""
    for word in (b"none", b"null", b"nan", b"na"):
        if stop - start == len(word) and starts(text, start, word):
            return True
    return False


@Scanner
def scan_unm(text: bytes, out: Workspace) -> None:
    state, calls, at = out.state, out.calls, 0
    while at < len(text):
        state[ev.LINES_READ] += 1
        # Nearly every line is two plain numbers, the second of which has been seen before.
        process, stop = sc.read_number(text, at)
        if process >= 0 and sc.is_blank(sc.byte_at(text, stop)):
            number, stop = sc.read_number(text, stop + 1)
            if sc.is_blank(sc.byte_at(text, stop)):
                stop += 1
            call = small_number_word(calls, number)
            if call and sc.byte_at(text, stop) == sc.NEWLINE:
                emit(out, ev.CALLED, process, call)
                at = stop + 1
                continue
        first = skip_separators(text, at)
        process, after_process = sc.read_number(text, first)
        after_process = skip_zero_fraction(text, after_process)
        start = skip_separators(text, after_process)
        stop = call_end(text, start)
        at = skip_separators(text, skip_zero_fraction(text, stop))
        if process >= 0 and after_process < start < stop and text[at] == sc.NEWLINE:
            call = word_number(calls, text, start, stop)
            remember_small_number(calls, sc.read_number(text, start)[0], call)
            emit(out, ev.CALLED, process, call)
        elif text[first] != sc.NEWLINE:
            ev.emit_skip(out, ev.COMMENT if text[first] == sc.HASH else ev.DAMAGED)
            at = sc.line_end(text, at)
        at += 1


@Scanner
def scan_sequence(text: bytes, out: Workspace, per_line: bool) -> None:
    """With `per_line`, the process is the line's number."""
    state, calls, at = out.state, out.calls, skip_separators(text, 0)
    state[ev.LINES_READ] += 1  # A block may end within a line, so the line counts only while it is scanned.
    while at < len(text):
        line = state[ev.LINES_READ]
        # As above: a number that has been seen before needs no look-up.
        number, stop = sc.read_number(text, at)
        call = 0 if state[IN_COMMENT] else small_number_word(calls, number)
        if call and IS_SEPARATOR[sc.byte_at(text, stop)] and stop - at <= MAX_DIGITS:
            emit(out, ev.CALLED, line * per_line, call)
            at = skip_separators(text, stop + 1)
            continue
        stop = call_end(text, at)
        if text[at] == sc.NEWLINE:
            if per_line:
                emit(out, ev.ENDED, line)
            state[ev.LINES_READ], state[IN_COMMENT], stop = line + 1, 0, at + 1
        elif stop > at and not state[IN_COMMENT]:
            if not is_padding(text, at, stop):
                call = word_number(calls, text, at, stop)
                remember_small_number(calls, number, call)
                emit(out, ev.CALLED, line * per_line, call)
            stop = skip_zero_fraction(text, stop)
        else:
            if text[at] == sc.HASH and (text[at + 1] == sc.HASH or IS_SEPARATOR[text[at + 1]]):
                state[IN_COMMENT] = 1
            if state[REPORTED_LINE] != line:
                state[REPORTED_LINE] = line
                emit(out, ev.COMMENT if state[IN_COMMENT] else ev.DAMAGED)
            while text[stop] != sc.NEWLINE and not IS_SEPARATOR[text[stop]]:
                stop += 1
        at = skip_separators(text, stop)
    state[ev.LINES_READ] -= 1


class Unm(Parser):
    kind = "unm"
    has_times = has_errors = False

    def parse(self, text: bytes) -> Iterator[Events]:
        yield self.scan(scan_unm, text, self.state, self.block_size)[0]


class Sequence(Parser):
    kind, form = "sequence", "one trace"
    separators = b"\n" + SEPARATORS
    has_times = has_errors = per_line = False

    def parse(self, text: bytes) -> Iterator[Events]:
        yield self.scan(scan_sequence, text, self.state, self.block_size, self.per_line)[0]

    def process_name(self, process: int) -> str:
        return str(process or "")


class TracePerLine(Sequence):
    form, per_line = "a trace per line", True


class OneLine(Sequence):
    """A file that has shown only one line. That trace goes by the file's name."""

    per_line, _first = True, 0

    def process_name(self, process: int) -> str:
        self._first = self._first or process
        return "" if process == self._first else str(process)
