"""Files of nothing but calls: UNM's `PID CALL` lines, one trace per file, and one trace per line."""

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline.events import Events, State
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import Scanner, helper, starts
from tracecrf.readers.pipeline.words import WordIndex, remember_small_number, small_number_word, word_number

MAX_DIGITS = 7
MAX_NAME_LENGTH = 64
IS_SEPARATOR = bytes(byte in b""" \t\v\f\r,;|"'[]""" for byte in range(256))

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
    if stop - start == 4:
        return starts(text, start, b"none") or starts(text, start, b"null")
    return (
        stop - start <= 3
        and starts(text, start, b"na")
        and (stop - start == 2 or starts(text, start, b"nan"))
    )


@Scanner
def scan_unm(text: bytes, events: Events, state: State, calls: WordIndex) -> int:
    at = count = 0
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
                count = ev.emit(events, count, ev.CALLED, process, call, 0, state[ev.LINES_READ], sc.NO_TIME)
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
            count = ev.emit(events, count, ev.CALLED, process, call, 0, state[ev.LINES_READ], sc.NO_TIME)
        elif text[first] != sc.NEWLINE:
            count = ev.emit_skip(events, count, ev.COMMENT if text[first] == sc.HASH else ev.DAMAGED, state)
            at = sc.line_end(text, at)
        at += 1
    return count


@Scanner
def scan_sequence(text: bytes, events: Events, state: State, calls: WordIndex, per_line: bool) -> int:
    """With `per_line`, the process is the line's number."""
    count = 0
    at = skip_separators(text, 0)
    while at < len(text):
        line = state[ev.LINES_READ] + 1
        # As above: a number that has been seen before needs no look-up.
        number, stop = sc.read_number(text, at)
        call = small_number_word(calls, number)
        if (
            call
            and IS_SEPARATOR[sc.byte_at(text, stop)]
            and stop - at <= MAX_DIGITS
            and not state[IN_COMMENT]
        ):
            count = ev.emit(events, count, ev.CALLED, line * per_line, call, 0, line, sc.NO_TIME)
            at = skip_separators(text, stop + 1)
            continue
        stop = call_end(text, at)
        if text[at] == sc.NEWLINE:
            state[ev.LINES_READ] = line
            state[IN_COMMENT] = 0
            stop = at + 1
            if per_line:
                count = ev.emit(events, count, ev.ENDED, line, 0, 0, line, sc.NO_TIME)
        elif stop > at and not state[IN_COMMENT]:
            if sc.is_digit(text[at]) or not is_padding(text, at, stop):
                call = word_number(calls, text, at, stop)
                remember_small_number(calls, number, call)
                count = ev.emit(events, count, ev.CALLED, line * per_line, call, 0, line, sc.NO_TIME)
            stop = skip_zero_fraction(text, stop)
        else:
            if text[at] == sc.HASH and (text[at + 1] == sc.HASH or IS_SEPARATOR[text[at + 1]]):
                state[IN_COMMENT] = 1
            if state[REPORTED_LINE] != line:
                state[REPORTED_LINE] = line
                count = ev.emit(
                    events, count, ev.COMMENT if state[IN_COMMENT] else ev.DAMAGED, 0, 0, 0, line, 0
                )
            while text[stop] != sc.NEWLINE and not IS_SEPARATOR[text[stop]]:
                stop += 1
        at = skip_separators(text, stop)
    return count


class Unm(Parser):
    kind = "unm"
    has_details = False

    def parse(self, text: bytes) -> Events:
        events = self.vocabulary.buffer
        return events[: scan_unm(text, events, self.state, self.calls.index)]


class Sequence(Parser):
    kind = "sequence"
    separators = b"\n \t,;|"
    has_details = False
    per_line = False

    def parse(self, text: bytes) -> Events:
        events = self.vocabulary.buffer
        return events[: scan_sequence(text, events, self.state, self.calls.index, self.per_line)]

    def form(self) -> str:
        return "one trace"

    def process_name(self, process: int) -> str:
        return ""


class TracePerLine(Sequence):
    per_line = True

    def form(self) -> str:
        return "a trace per line"

    def process_name(self, process: int) -> str:
        return str(process)


class OneLine(TracePerLine):
    """A file that has shown only one line. That trace goes by the file's name."""

    _first = 0

    def form(self) -> str:
        return "one trace"

    def process_name(self, process: int) -> str:
        self._first = self._first or process
        return "" if process == self._first else str(process)
