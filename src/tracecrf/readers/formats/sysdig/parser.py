"""sysdig's text, and LID-DS's recordings of it. sysdig's JSON is read as a table.

sysdig        NUMBER TIME CPU [CONTAINER (ID)] NAME (THREAD) [DIRECTION] CALL ARGUMENTS
LID-DS 2019   NUMBER TIME CPU UID NAME THREAD DIRECTION CALL ARGUMENTS
LID-DS 2021   TIME UID PID NAME THREAD CALL DIRECTION ARGUMENTS

Releases that have only exit events print no direction. Under -A, -x and -X, data runs on over more lines.
"""

import re
from collections.abc import Iterator

import numpy as np

from tracecrf.readers.formats.sysdig.details import read_caller, read_event
from tracecrf.readers.objects import Memo
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline import words
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Column, Events, State, Workspace, add_span, emit
from tracecrf.readers.pipeline.pairing import RETURNED_ZERO, Pairing
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import Scanner, ends, find, helper, skip_blanks, starts, starts_any
from tracecrf.readers.pipeline.words import WordIndex, word_number

ENTRY, EXIT = b"><"
NEW_PROCESS = (b"exec", b"clone", b"fork", b"vfork")
MAX_THREAD = 10**8
THREAD_SLOTS = 1 << 14
"""For the threads whose names have been read. Those that share a slot are read again."""
TEXT_LINE = re.compile(
    rb"\d+\s+(\d{4}-\d\d-\d\d[ T])?\d[\d:.]*\S*\s+\d+\s.*?"
    rb"((\d|:<NA>)\)?\s+[<>]\s+[\w<]|\s\(([-\d]+[.:]|<NA>\.)?\d+(:<NA>)?\)\s+[a-z]\w+(\s+\w+=|$))"
    rb"|\d{18,19}\s+\d+\s+\d+\s.*?\d\s+\w+\s+[<>](\s|$)",
    re.IGNORECASE,
)
HAS_DIRECTIONS, IS_LID_DS, IN_DATA, LAST_NUMBER = range(ev.OWN_STATE, ev.OWN_STATE + 4)
"""HAS_DIRECTIONS is 1 or -1 once an event has shown which."""


@helper
def read_thread(text: bytes, start: int, stop: int) -> int:
    """The thread in `TID`, `(TID)`, `(PID.TID)` or `(TID:VTID)`, which ends at `stop`; or -1."""
    stop -= text[stop - 1] == sc.CLOSE
    thread, at = sc.number_before(text, start, stop)
    if ends(text, start, stop, b"<na>"):
        at = stop - 4
    elif at > start and text[at - 1] == sc.MINUS:  # No thread, or no container.
        thread, at = 0, at - 1
    if at > start and text[at - 1] == sc.COLON:
        thread, at = sc.number_before(text, start, at - 1)
    # A container's ID has letters, or more digits.
    return -1 if thread >= MAX_THREAD or (at > start and sc.is_letter(text[at - 1])) else thread


@helper
def is_direction(text: bytes, at: int) -> bool:
    return (text[at] == ENTRY or text[at] == EXIT) and sc.field_end(text, at) == at + 1


@helper
def find_event(text: bytes, start: int, stop: int, call_first: bool, state: State) -> tuple[int, int, int]:
    """The thread, where the direction stands or -1, and where the call does. A name may hold `<` or `>`."""
    may_lack_direction = state[HAS_DIRECTIONS] != 1 and not call_first
    for at in range(start + 2, stop):
        if is_direction(text, at) and sc.is_blank(text[at - 1]):
            name, before = skip_blanks(text, at + 1), sc.trim(text, start, at)
            if call_first:
                name = before
                while name > start and not sc.is_blank(text[name - 1]):
                    name -= 1
                before = sc.trim(text, start, name)
            thread = read_thread(text, start, before) if before > start else -1
            if thread >= 0 and text[name] != sc.NEWLINE:
                return thread, at, name
        elif may_lack_direction and text[at - 2] == sc.CLOSE and sc.is_blank(text[at - 1]):
            thread = read_thread(text, start, at - 1)
            if thread >= 0 and (sc.is_letter(text[at]) or starts(text, at, b"<unknown>")):
                return thread, -1, at
    return -1, stop, stop


@helper
def read_error(text: bytes, at: int, errors: WordIndex) -> int:
    """The error in a first argument such as `res=-2(ENOENT)` or `fd=-2`."""
    at = sc.word_end(text, skip_blanks(text, at))
    if starts(text, at, b"=0") and not sc.is_digit(text[at + 2]):
        return RETURNED_ZERO
    if not starts(text, at, b"=-") or not sc.is_digit(text[at + 2]):
        return 0
    number, stop = sc.read_number(text, at + 2)
    if text[stop] == sc.OPEN and starts(text, stop + 1, b"e"):
        return word_number(errors, text, stop + 1, sc.word_end(text, stop + 1))
    return word_number(errors, text, at + 2, stop) if 0 < number < 4096 else 0


@helper
def reason_to_skip(text: bytes, start: int, stop: int, state: State) -> int:
    """IGNORED is for data, and for the figures that -v adds at the end."""
    if starts(text, start, b"driver drops:"):
        return ev.DROPPED if sc.read_number(text, skip_blanks(text, start + 13))[0] > 0 else ev.IGNORED
    is_figure = starts_any(text, start, (b"driver events:", b"suppressed by comm:", b"elapsed time:"))
    if is_figure or (starts(text, start, b"^c") and stop == start + 2):
        return ev.IGNORED
    number, at = sc.read_number(text, start)
    after_time = sc.read_number(text, skip_blanks(text, at))[1]
    begins_event = number >= 0 and after_time > at + 1 and text[after_time] in (sc.COLON, sc.DOT)
    if state[IN_DATA] and not begins_event and not sc.has_control_bytes(text, start, stop):
        return ev.IGNORED
    return ev.COMMENT if text[start] == sc.HASH else ev.DAMAGED


@helper
def has_no_object(text: bytes, name: int, action: int) -> bool:
    """sysdig follows descriptors itself, and a send's entry has its peer, if there are entries."""
    is_sent = action == ev.RESULT and starts(text, name, b"send") and not starts(text, name, b"sendmm")
    return is_sent or starts_any(text, name, (b"fcntl", b"dup"))


@Scanner
def scan_sysdig(
    text: bytes, out: Workspace, line_ends: Column, known: WordIndex, wanted: WordIndex, threads: Column
) -> None:
    """An event with a DETAIL gives two spans: its head, if that is of use, and the rest."""
    events, state = out.events, out.state
    for line_end in line_ends:
        start, stop = ev.next_line(text, line_end, state)
        if start == stop:
            continue
        number, at = sc.read_number(text, start + 2 if starts(text, start, b"^c") else start)
        time_first = number > 10**17
        thread, direction, name = find_event(text, at, stop, time_first, state)
        name_end = sc.field_end(text, name)
        is_call = words.has_word(known, text, name, name_end) or starts(text, name, b"<unknown>")
        cut_off = state[ev.UNTERMINATED] and text[name_end] == sc.NEWLINE and not is_call
        is_quoted = state[IN_DATA] and number <= state[LAST_NUMBER]  # Data that looks like an event.
        if number < 0 or thread < 0 or cut_off or is_quoted:
            ev.emit_skip(out, reason_to_skip(text, start, stop, state))
            continue
        state[LAST_NUMBER] = number
        state[IN_DATA] = not time_first and ends(text, name_end, stop, b" data=")
        if not state[HAS_DIRECTIONS]:
            state[HAS_DIRECTIONS] = 1 if direction >= 0 else -1
            is_bare = direction >= 0 and sc.is_digit(text[sc.trim(text, start, direction) - 1])
            state[IS_LID_DS] = time_first or is_bare
        slot = thread % THREAD_SLOTS
        if starts(text, name, b"procexit"):
            threads[slot] = -1
            emit(out, ev.ENDED, thread)
        elif name_end == name + 4 and starts(text, name, b"drop"):
            emit(out, ev.DROPPED)
        elif is_call:
            at = skip_blanks(text, at)
            if text[sc.read_number(text, at)[1]] == sc.MINUS:  # A date.
                at = skip_blanks(text, sc.field_end(text, at))
            state[ev.LAST_TIME] = number if time_first else sc.read_time(text, at, state[ev.LAST_TIME])[0]
            action = ev.CALLED if direction < 0 else ev.BEGUN if text[direction] == ENTRY else ev.RESULT
            error = 0 if action == ev.BEGUN else read_error(text, max(name_end, direction + 1), out.errors)
            word = word_number(out.calls, text, name, name_end)
            row = emit(out, action, thread, word, error, state[ev.LAST_TIME])
            if not state[ev.READS_ARGUMENTS]:
                continue
            has_head = threads[slot] != thread or starts_any(text, name, NEW_PROCESS)
            threads[slot] = -1 if starts(text, name, b"exit") else thread
            is_wanted = words.has_arguments(out.calls, word, wanted, text, name, name_end)
            has_rest = is_wanted and not has_no_object(text, name, action)
            if has_head or has_rest:
                add_span(out, start, name if has_head else start)
                events[row, ev.DETAIL] = add_span(out, name, stop if has_rest else name)
            elif name_end == name + 5 and starts(text, name, b"close"):
                events[row, ev.DETAIL] = ev.CLOSES
            if events[row, ev.DETAIL]:
                descriptor = find(text, name_end, min(stop, name_end + 32), b" fd=")
                events[row, ev.EXTRA] = sc.read_number(text, descriptor)[0] if descriptor >= 0 else -1


class Sysdig(Parser):
    kind = "sysdig"
    block_size = ev.BLOCK_SIZE
    is_recording = has_arguments = True
    stray_results = ev.CALLED

    def __init__(self, context: ParserContext) -> None:
        super().__init__(context)
        self._pairing = Pairing(self)
        self._threads = np.full(THREAD_SLOTS, -1, np.int64)
        self._details = Memo(read_event)

    @staticmethod
    def recognises(line: bytes) -> bool:
        return (b">" in line or b"<" in line or b")" in line) and TEXT_LINE.match(line) is not None

    def parse(self, text: bytes) -> Iterator[Events]:
        events, spans = self.scan_lines(scan_sysdig, text, *words.known_calls(), self._threads)
        texts = words.texts_of(text, spans)
        for key, head, rest in zip(spans[1::2, ev.KEY].tolist(), texts[::2], texts[1::2], strict=True):
            self.details[key] = read_event(rest, read_caller(head)) if head else self._details[rest]
        events = self._pairing.pair(self.with_ends(events, "exit", "exit_group"))
        # LID-DS filtered nothing, and counts entries: a lone exit is of a call before the log.
        if self.state[IS_LID_DS] and self._pairing.has_entries:
            self.stray_results = ev.IGNORED
        yield events

    def forget(self, process: int) -> None:
        self._threads[process % THREAD_SLOTS] = -1

    def release(self, final: bool) -> Iterator[Events]:
        yield self._pairing.release() if final else ev.NO_EVENTS
