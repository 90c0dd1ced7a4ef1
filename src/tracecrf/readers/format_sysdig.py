"""sysdig's events, as its text or its JSON, and as LID-DS recorded them.

sysdig        NUMBER TIME CPU [CONTAINER (ID)] NAME (THREAD) DIRECTION CALL ARGUMENTS
LID-DS 2019   NUMBER TIME CPU UID NAME THREAD DIRECTION CALL ARGUMENTS
LID-DS 2021   TIME UID PID NAME THREAD CALL DIRECTION ARGUMENTS
"""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.parser import (
    ACTION,
    BEGUN,
    BLOCK_SIZE,
    CALLED,
    COLUMNS,
    COMMENT,
    DAMAGED,
    ENDED,
    IGNORED,
    LAST_TIME,
    LINES_READ,
    NO_EVENTS,
    PROCESS,
    RESULT,
    UNTERMINATED,
    Events,
    Parser,
    State,
    Unrecognised,
    Vocabulary,
    emit,
    emit_skip,
    follow,
)
from tracecrf.readers.scanning import (
    CLOSE,
    COLON,
    HASH,
    MINUS,
    NEWLINE,
    NO_TIME,
    OPEN,
    Scanner,
    field_end,
    helper,
    is_blank,
    is_digit,
    line_end,
    number_before,
    read_number,
    read_time,
    skip_blanks,
    starts,
    trim,
    word_end,
)
from tracecrf.readers.times import parse_time
from tracecrf.readers.words import Table, has_word, known_calls, word_number

ENTRY, EXIT = b"><"
TEXT_LINE = re.compile(
    rb"\d+\s+(\d{4}-\d\d-\d\d[ T])?\d[\d:.]*\S*\s+\d+\s.*?\d\)?\s+[<>]\s+[\w<]"
    rb"|\d{18,19}\s+\d+\s+\d+\s.*?\d\s+\w+\s+[<>](\s|$)"
)
JSON_ERROR = re.compile(r"\w+=-(?:\d+\((E\w+)\)|(\d{1,4})\b)", re.ASCII)


@helper
def read_thread(text: bytes, start: int, stop: int) -> int:
    """The thread in `TID`, `(TID)`, `(PID.TID)` or `(TID:VTID)`, which ends at `stop`; or -1."""
    stop -= text[stop - 1] == CLOSE
    thread, at = number_before(text, start, stop)
    if at > start and text[at - 1] == MINUS:  # No thread, or no container.
        thread, at = 0, at - 1
    if at > start and text[at - 1] == COLON:
        thread, at = number_before(text, start, at - 1)
    return thread


@helper
def find_event(text: bytes, start: int, stop: int, call_first: bool) -> tuple[int, int, int]:
    """The thread, and where the direction and the call stand. A process's name may hold `<` or `>` too."""
    for at in range(start + 2, stop):
        if (
            (text[at] == ENTRY or text[at] == EXIT)
            and is_blank(text[at - 1])
            and field_end(text, at) == at + 1
        ):
            name, before = skip_blanks(text, at + 1), trim(text, start, at)
            if call_first:
                name = before
                while name > start and not is_blank(text[name - 1]):
                    name -= 1
                before = trim(text, start, name)
            thread = read_thread(text, start, before) if before > start else -1
            if thread >= 0 and text[name] != NEWLINE:
                return thread, at, name
    return -1, stop, stop


@helper
def read_error(text: bytes, at: int, errors: Table) -> int:
    """The error in a first argument such as `res=-2(ENOENT)` or `fd=-2`."""
    at = word_end(text, skip_blanks(text, at))
    if not starts(text, at, b"=-") or not is_digit(text[at + 2]):
        return 0
    number, stop = read_number(text, at + 2)
    if text[stop] == OPEN and starts(text, stop + 1, b"e"):
        return word_number(errors, text, stop + 1, word_end(text, stop + 1))
    return word_number(errors, text, at + 2, stop) if 0 < number < 4096 else 0


@Scanner
def scan_sysdig(text: bytes, events: Events, state: State, calls: Table, errors: Table, known: Table) -> int:
    count = next_line = 0
    while next_line < len(text):
        start = skip_blanks(text, next_line)
        next_line = line_end(text, start) + 1
        state[LINES_READ] += 1
        if text[start] == NEWLINE:
            continue
        number, at = read_number(text, start)
        time_first = number > 10**17
        thread, direction, name = find_event(text, at, next_line - 1, time_first)
        name_end = field_end(text, name)
        cut_off = (
            state[UNTERMINATED] and text[name_end] == NEWLINE and not has_word(known, text, name, name_end)
        )
        if number < 0 or thread < 0 or cut_off:
            count = emit_skip(events, count, COMMENT if text[start] == HASH else DAMAGED, state)
        elif starts(text, name, b"procexit"):
            count = emit(events, count, ENDED, thread, 0, 0, state[LINES_READ], NO_TIME)
        elif has_word(known, text, name, name_end):
            at = skip_blanks(text, at)
            if text[read_number(text, at)[1]] == MINUS:  # A date.
                at = skip_blanks(text, field_end(text, at))
            time = state[LAST_TIME] = number if time_first else read_time(text, at, state[LAST_TIME])[0]
            is_entry = text[direction] == ENTRY
            error = 0 if is_entry else read_error(text, max(name_end, direction + 1), errors)
            call = word_number(calls, text, name, name_end)
            count = emit(
                events, count, BEGUN if is_entry else RESULT, thread, call, error, state[LINES_READ], time
            )
    return count


class Sysdig(Parser):
    """A call is its entry event. Only in a log of nothing but exit events are those the calls."""

    kind = "sysdig"
    is_recording = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._has_entries: bool | None = None
        self._held = NO_EVENTS

    @staticmethod
    def recognises(line: bytes) -> bool:
        return (b">" in line or b"<" in line) and TEXT_LINE.match(line) is not None

    def parse(self, text: bytes) -> Events:
        count = self._scan(text)
        events = self.vocabulary.buffer[:count]
        if self._has_entries is None:
            events = self._held = np.concatenate([self._held, events])
            self._has_entries = _has_entries(events)
            if self._has_entries is None:
                return NO_EVENTS
            self._held = NO_EVENTS
        return self._as_calls(events)

    def release(self, final: bool) -> Events:
        return self._as_calls(self._held) if final else NO_EVENTS

    def _scan(self, text: bytes) -> int:
        tables = self.calls.table, self.errors.table, known_calls()
        return scan_sysdig(text, self.vocabulary.buffer, self.state, *tables)

    def _as_calls(self, events: Events) -> Events:
        actions = events[:, ACTION]
        if not self._has_entries:
            actions[actions == RESULT] = CALLED
        exits = self.is_call(events, "exit_group") | self.is_call(events, "exit")
        return follow(events, exits, ENDED)


def _has_entries(events: Events) -> bool | None:
    """Whether an entry comes before any thread has left two calls; None while neither has happened."""
    left = set()
    for action, thread in events[events[:, ACTION] < IGNORED][:, [ACTION, PROCESS]].tolist():
        if action == BEGUN or (action == RESULT and thread in left):
            return action == BEGUN
        left.add(thread)
    return None


class SysdigJson(Sysdig):
    """An event per line, which older releases wrap in an array."""

    @staticmethod
    def recognises(line: bytes) -> bool:
        if line.startswith(b'"evt.'):
            raise Unrecognised("sysdig's JSON, indented; put each event on one line with `jq -c`")
        return line.startswith((b"{", b"[")) and re.search(rb'"evt\.(cpu|dir|type)"', line) is not None

    def _scan(self, text: bytes) -> int:
        # One line may hold a whole array, and so more events than a block of lines.
        if len(self.vocabulary.buffer) < len(text) // 16 + text.count(b"\n"):
            self.vocabulary.buffer = np.empty((len(text) // 16 + BLOCK_SIZE, COLUMNS), np.int64)
        events, count = self.vocabulary.buffer, 0
        for line in text.decode(errors="replace").split("\n")[:-1]:
            self.state[LINES_READ] += 1
            if not (record := line.strip("[], \t")):
                continue
            with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
                for event in json.loads(f"[{record}]", strict=False):
                    count = self._emit(event, events, count)
                continue
            count = emit_skip(events, count, DAMAGED, self.state)
        return count

    def _emit(self, event: dict[str, Any], events: Events, count: int) -> int:
        name, thread = str(event["evt.type"]).lower(), int(event["thread.tid"] or 0)
        line = self.state[LINES_READ]
        if name == "procexit":
            return emit(events, count, ENDED, thread, 0, 0, line, NO_TIME)
        if name not in KNOWN_CALLS:
            return count
        action = {">": BEGUN, "<": RESULT}[event.get("evt.dir", "<")]
        failure = JSON_ERROR.match(event.get("evt.info") or "") if action == RESULT else None
        error = self.errors.number(failure[1] or failure[2]) if failure else 0
        time = event.get("evt.outputtime", event.get("evt.time", event.get("evt.rawtime")))
        return emit(
            events, count, action, thread, self.calls.number(name), error, line, parse_time(str(time))
        )
