"""Linux audit logs: raw, enriched, from `ausearch` with or without `-i`, or relayed by syslog."""

import re

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import architecture_name, call_name
from tracecrf.readers.parser import (
    ACTION,
    CALL,
    CALLED,
    COLUMNS,
    COMMENT,
    DAMAGED,
    ENDED,
    EXTRA,
    LAST_TIME,
    LINES_READ,
    NO_EVENTS,
    PROCESS,
    TIME,
    UNTERMINATED,
    Events,
    Parser,
    State,
    Vocabulary,
    emit,
    emit_skip,
    follow,
)
from tracecrf.readers.scanning import (
    COLON,
    HASH,
    MINUS,
    NO_TIME,
    OPEN,
    Scanner,
    ends,
    field_end,
    find,
    helper,
    is_blank,
    is_digit,
    is_letter,
    line_end,
    number_before,
    read_number,
    read_time,
    skip_blanks,
    starts,
    trim,
    word_end,
)
from tracecrf.readers.words import Table, Words, word_number

REORDER_WINDOW = 512
"""How many records late a call may be logged, and still be put in its place."""
PID_BITS = 32
X32_BIT = 0x40000000
# The kernel's AUDIT_ARCH values: an ELF machine, with flags for word size and byte order.
ARCHITECTURES = {
    "c000003e": "x86_64",
    "40000003": "i386",
    "c00000b7": "arm64",
    "40000028": "arm",
    "28": "arm",
    "14": "powerpc",
    "80000015": "powerpc64",
    "c0000015": "powerpc64",
    "16": "s390",
    "80000016": "s390x",
    "400000f3": "riscv32",
    "c00000f3": "riscv64",
    "c0000102": "loongarch64",
}
RECORD = re.compile(rb"\btype=\S+\s+(msg=)?audit\(", re.IGNORECASE)
CALL_WORD = re.compile(r"arch=(\S+)\s+syscall=(?:\S*\((\d+)\)|(\w+))")


@helper
def read_stamp(text: bytes, at: int, stop: int, previous: int) -> tuple[int, int, int]:
    """The time and serial number in `audit(TIME:SERIAL)`, and the end. `ausearch -i` puts a date first."""
    end = find(text, at, min(stop, at + 80), b")")
    serial, before = number_before(text, at, max(at, end - 1))
    if end < 0 or serial < 0 or text[before - 1] != COLON:
        return NO_TIME, -1, at
    start = before
    while start > at and not is_blank(text[start - 1]):
        start -= 1
    return read_time(text, start, previous)[0], serial, end


@helper
def read_call(text: bytes, at: int, stop: int) -> tuple[int, int]:
    """The span of `arch=... syscall=...`, which is empty if either is damaged."""
    start = find(text, at, min(stop, at + 16), b"arch=")
    if start < 0:
        return at, at
    name = skip_blanks(text, field_end(text, start))
    if not starts(text, name, b"syscall=") or word_end(text, name + 8) == name + 8:
        return at, at
    end = word_end(text, name + 8)
    if text[end] == MINUS or text[end] == OPEN:  # unknown-syscall(451), or socketcall(connect)
        end = field_end(text, end)
    return (start - 5, end) if is_blank(text[end]) and end - start < 80 else (at, at)


@helper
def read_fields(text: bytes, at: int, stop: int, errors: Table) -> tuple[int, int]:
    """The PID, which is -1 if the record breaks off before it, and the error."""
    error, failed = 0, False
    while at < stop:
        at = skip_blanks(text, at)
        if starts(text, at, b"pid="):
            pid, at = read_number(text, at + 4)
            return (pid if pid >> PID_BITS == 0 and not is_letter(text[at]) else -1), error
        if starts(text, at, b"msg="):
            break
        failed |= starts(text, at, b"success=no")
        if failed and starts(text, at, b"exit="):
            start = at + 5 + (text[at + 5] == MINUS)
            end = word_end(text, start)
            if starts(text, start, b"e") or (start > at + 5 and is_digit(text[start]) and end - start < 5):
                error = word_number(errors, text, start, end)
        at = field_end(text, at + 1) if at < stop else stop
    return -1, error


@Scanner
def scan_audit(text: bytes, events: Events, state: State, calls: Table, errors: Table, hosts: Table) -> int:
    count = next_line = 0
    while next_line < len(text):
        start = skip_blanks(text, next_line)
        next_line = line_end(text, start) + 1
        stop = trim(text, start, next_line - 1)
        state[LINES_READ] += 1
        if start == stop or starts(text, start, b"----") or starts(text, start, b"time->"):
            continue
        # The first `type=` is the record's own; later ones may be quoted by whoever wrote the message.
        kind = find(text, start, stop, b"type=")
        after_kind = field_end(text, max(kind, start))
        stamp = find(text, after_kind, min(stop, after_kind + 16), b"audit(")
        if kind < 0 or text[start] == HASH:
            count = emit_skip(events, count, COMMENT if text[start] == HASH else DAMAGED, state)
            continue
        if not (ends(text, kind, after_kind, b"syscall") or ends(text, kind, after_kind, b"1300")):
            if stamp < 0 and not starts(text, after_kind, b" msg=?"):
                count = emit_skip(events, count, DAMAGED, state)
            continue

        time, serial, at = read_stamp(text, max(stamp, start), stop, state[LAST_TIME])
        word, word_stop = read_call(text, at, stop)
        pid, error = read_fields(text, word_stop, stop, errors)
        cut_off = state[UNTERMINATED] and find(text, word_stop, stop, b" comm=") < 0
        if stamp < 0 or serial < 0 or word == word_stop or pid < 0 or cut_off:
            count = emit_skip(events, count, DAMAGED, state)
            continue
        host = find(text, start, kind, b"node=")
        if host >= 0:
            pid += word_number(hosts, text, host, field_end(text, host)) << PID_BITS
        state[LAST_TIME] = time
        events[count, EXTRA] = serial
        call = word_number(calls, text, word, word_stop)
        count = emit(events, count, CALLED, pid, call, error, state[LINES_READ], time)
    return count


@Scanner
def restore_order(records: Events, first_new: int) -> None:
    """Moves each new record back past the later calls of its process. Serial numbers wrap at 2**32."""
    for row in range(first_new, len(records)):
        here = row
        for other in range(row - 1, max(row - REORDER_WINDOW, 0) - 1, -1):
            if records[other, PROCESS] != records[here, PROCESS]:
                continue
            behind = (records[here, EXTRA] - records[other, EXTRA]) & 0xFFFFFFFF >= 2**31
            if not behind or records[here, TIME] > records[other, TIME]:  # A reboot also resets the serial.
                break
            for column in range(COLUMNS):
                records[here, column], records[other, column] = records[other, column], records[here, column]
            here = other


def _architecture(word: str) -> str:
    name = word.removeprefix("arch=").split()[0]
    try:
        return architecture_name(ARCHITECTURES.get(name, name))
    except TracecrfError:
        return "unknown"


class Audit(Parser):
    kind = "audit"
    is_recording = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._hosts = Words()
        self._held = NO_EVENTS
        self._words_used: set[int] = set()

    @staticmethod
    def recognises(line: bytes) -> bool:
        is_record = b"=" in line and RECORD.search(line) is not None
        return line.startswith(b"time->") or (is_record and not line.startswith(b"#"))

    @staticmethod
    def call_name(word: str, architecture: str | None) -> str:
        match = CALL_WORD.match(word)
        call = (match[2] or match[3]) if match else "unknown"
        architecture = _architecture(word)
        if architecture == "x86_64" and call.isdecimal() and int(call) & X32_BIT:
            architecture = "x32"
        return call_name(call, architecture)

    def parse(self, text: bytes) -> Events:
        events = self.vocabulary.buffer
        tables = self.calls.table, self.errors.table, self._hosts.table
        events = events[: scan_audit(text, events, self.state, *tables)]
        self._hosts.catch_up()
        is_call = events[:, ACTION] == CALLED
        records = np.concatenate([self._held, events[is_call]])
        self._words_used.update(np.flatnonzero(np.bincount(events[is_call, CALL])).tolist())
        restore_order(records, len(self._held))
        ready, self._held = records[:-REORDER_WINDOW], records[-REORDER_WINDOW:]
        return np.concatenate([self._with_ends(ready), events[~is_call]])

    def release(self, final: bool) -> Events:
        ready, self._held = self._held, NO_EVENTS
        return self._with_ends(ready)

    def _with_ends(self, records: Events) -> Events:
        # The threads of a process share its PID here, so a thread's `exit` ends nothing.
        return follow(records, self.is_call(records, "exit_group"), ENDED)

    def process_name(self, process: int) -> str:
        host, pid = divmod(process, 2**PID_BITS)
        return f"{self._hosts.spellings[host]}/{pid}" if host else str(pid)

    def architectures(self) -> tuple[str, ...]:
        return tuple(sorted({_architecture(self.calls.spellings[word]) for word in self._words_used}))
