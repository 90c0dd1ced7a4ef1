"""The grammar of audit's lines.

    [PREFIX] [node=HOST] type=SYSCALL [msg=]audit(TIME:SERIAL): arch=... syscall=... pid=...
    [TIME HOST audit[PID]:] SYSCALL arch=... syscall=... pid=...

The second is journald's. In a journal, syslog or dmesg, the records stand among other programs' lines.
"""

from tracecrf.readers.formats.audit.order import PID_BITS
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline.events import Column, Workspace, add_span, emit
from tracecrf.readers.pipeline.scanning import Scanner, ends, find, helper, skip_blanks, starts, starts_any
from tracecrf.readers.pipeline.words import WordIndex, word_number

FROM_AUDITD, FROM_JOURNALD = range(ev.OWN_STATE, ev.OWN_STATE + 2)
"""Whether a record has come that only auditd, or only journald, would write."""
OTHER, SYSCALL, BOOT, PART = range(4)
"""The types of record. A PART is one of PATH, SOCKADDR, CWD and OPENAT2, which name a call's object."""
AUDIT_LOSSES = (b"audit_lost=", b" limit exceeded", b" queue overflow", b"dropping event", b"event lost")


@helper
def read_stamp(text: bytes, at: int, stop: int, previous: int) -> tuple[int, int, int]:
    """The time and serial number in `audit(TIME:SERIAL)`, and the end. `ausearch -i` puts a date first."""
    end = find(text, at, min(stop, at + 80), b")")
    serial, before = sc.number_before(text, at, max(at, end - 1))
    if end < 0 or serial < 0 or text[before - 1] != sc.COLON:
        return sc.NO_TIME, -1, at
    start = before
    while start > at and not sc.is_blank(text[start - 1]):
        start -= 1
    return sc.read_time(text, start, previous)[0], serial, end


@helper
def read_call(text: bytes, at: int, stop: int) -> tuple[int, int]:
    """The span of `arch=... syscall=...`, which is empty if either is damaged."""
    start = find(text, at, min(stop, at + 16), b"arch=")
    if start < 0:
        return at, at
    name = skip_blanks(text, sc.field_end(text, start))
    if not starts(text, name, b"syscall=") or sc.word_end(text, name + 8) == name + 8:
        return at, at
    end = sc.word_end(text, name + 8)
    if text[end] == sc.MINUS or text[end] == sc.OPEN:  # unknown-syscall(451), or socketcall(connect)
        end = sc.field_end(text, end)
    return (start - 5, end) if sc.is_blank(text[end]) and end - start < 80 else (at, at)


@helper
def read_fields(text: bytes, at: int, stop: int, errors: WordIndex) -> tuple[int, int, int]:
    """The PID, which is -1 if the record breaks off before it; the error; and where ` ppid=` stands."""
    error, failed, caller = 0, False, at
    while at < stop:
        at = skip_blanks(text, at)
        caller = at - 1 if starts(text, at, b"ppid=") else caller
        if starts(text, at, b"pid="):
            pid, at = sc.read_number(text, at + 4)
            return (pid if pid >> PID_BITS == 0 and not sc.is_letter(text[at]) else -1), error, caller
        if starts(text, at, b"msg="):
            break
        failed |= starts(text, at, b"success=no")
        if failed and starts(text, at, b"exit="):
            start = at + 5 + (text[at + 5] == sc.MINUS)
            end = sc.word_end(text, start)
            if starts(text, start, b"e") or (start > at + 5 and sc.is_digit(text[start]) and end - start < 5):
                error = word_number(errors, text, start, end)
        at = sc.field_end(text, at + 1) if at < stop else stop
    return -1, error, caller


@helper
def holds(text: bytes, start: int, stop: int, literals: tuple[bytes, ...]) -> bool:
    found = False
    for literal in literals:
        found |= find(text, start, stop, literal) >= 0
    return found


@helper
def reports_loss(text: bytes, start: int, stop: int, from_journald: bool) -> bool:
    """Whether the kernel, auditd or a logger says that it dropped records. journald gets its own copy."""
    if find(text, start, stop, b"audit") >= 0:
        if holds(text, start, stop, (b"suppressed", b"printk limit")):
            return not (from_journald and find(text, start, stop, b"printk") >= 0)
        return holds(text, start, stop, AUDIT_LOSSES) or find(text, start, stop, b"suspending logging") >= 0
    is_missed = ends(text, start, stop, b" kernel messages") and find(text, start, stop, b": missed ") >= 0
    by_kernel = is_missed or holds(text, start, stop, (b"printk messages dropped", b"kmsg buffer overrun"))
    return (by_kernel and not from_journald) or find(text, start, stop, b"due to rate-limiting") >= 0


@helper
def reason_to_skip(text: bytes, start: int, stop: int, state: Column) -> int:
    if text[start] == sc.HASH:
        return ev.COMMENT
    if reports_loss(text, start, stop, state[FROM_JOURNALD] > 0):
        return ev.DROPPED
    is_ruined = sc.has_control_bytes(text, start, stop) or find(text, start, stop, b" ppid=") >= 0
    return ev.DAMAGED if is_ruined or state[FROM_AUDITD] else ev.OUTPUT


@helper
def find_journald_record(text: bytes, start: int, stop: int) -> int:
    """Where the record's type stands, if this line is in journald's form; or -1."""
    if starts(text, start, b"syscall arch="):
        return start
    body = find(text, start, stop, b": ")
    if body < 0 or not (65 <= text[body] <= 90 or starts(text, body, b"<audit-")):
        return -1
    tag_end = body - 2
    if tag_end > start and text[tag_end - 1] == ord("]"):
        tag_end = sc.number_before(text, start, tag_end - 1)[1] - 1
    return body if ends(text, start, tag_end, b" audit") else -1


@helper
def record_type(text: bytes, start: int, stop: int) -> int:
    """By its name or its number."""
    stop -= text[stop - 1] == ord(">")
    number = sc.number_before(text, start, stop)[0]
    if number == 1300 or ends(text, start, stop, b"syscall"):
        return SYSCALL
    if number == 1127 or ends(text, start, stop, b"system_boot"):
        return BOOT
    for name in (b"path", b"sockaddr", b"cwd", b"openat2"):
        if ends(text, start, stop, name):
            return PART
    return PART if number in (1302, 1306, 1307, 1337) else OTHER


@helper
def read_journald_time(text: bytes, start: int, body: int, previous: int) -> int:
    """From a time of day, or from seconds at the start of the line."""
    colon = find(text, start, body - 2, b":")
    if colon >= start + 3:
        return sc.read_time(text, colon - 3, previous)[0]
    return sc.read_time(text, skip_blanks(text, start + (text[start] == ord("["))), previous)[0]


@Scanner
def scan_audit(text: bytes, out: Workspace, line_ends: Column, hosts: WordIndex) -> None:
    """EXTRA is the serial number. An IGNORED event is the record of a boot, and a NOTED one is a PART.

    The KIND of a call's span is where the fields of its caller begin.
    """
    events, state = out.events, out.state
    for line_end in line_ends:
        start, stop = ev.next_line(text, line_end, state)
        if start == stop or starts_any(text, start, (b"----", b"time->")):
            continue
        if starts_any(text, start, (b"-- boot ", b"-- reboot")):
            events[emit(out, ev.IGNORED), ev.EXTRA] = -1
            continue
        from_auditd = starts_any(text, start, (b"type=", b"node="))
        name = -1 if from_auditd else find_journald_record(text, start, stop)
        from_journald = name >= 0
        # The first `type=` is the record's own; later ones may be quoted by whoever wrote the message.
        if not from_journald:
            name = find(text, start, stop, b"type=")
        at = sc.field_end(text, max(name, start))
        stamp = find(text, at, min(stop, at + 16), b"audit(")
        kind = record_type(text, name, at) if name >= 0 else OTHER
        is_record = from_journald or kind == SYSCALL or stamp >= 0 or starts(text, at, b" msg=?")
        if name < 0 or text[start] == sc.HASH or not is_record:
            ev.emit_skip(out, reason_to_skip(text, start, stop, state))
            continue
        state[FROM_AUDITD] = from_auditd
        if kind == OTHER or (kind == BOOT and stamp < 0) or (kind == PART and not state[ev.READS_ARGUMENTS]):
            continue
        if state[FROM_JOURNALD] and not (from_journald or from_auditd):
            continue  # The kernel's copy of a record that journald has logged too.

        time, serial = sc.NO_TIME, 0
        if not from_journald:
            time, serial, at = read_stamp(text, max(stamp, start), stop, state[ev.LAST_TIME])
        elif kind != PART:
            time, state[FROM_JOURNALD] = read_journald_time(text, start, name, state[ev.LAST_TIME]), 1
        host = find(text, start, name, b"node=")
        machine = word_number(hosts, text, host, sc.field_end(text, host)) << PID_BITS if host >= 0 else 0
        if kind != SYSCALL:
            row = emit(out, ev.IGNORED if kind == BOOT else ev.NOTED, machine, 0, 0, time)
            events[row, ev.EXTRA] = serial
            events[row, ev.DETAIL] = add_span(out, at, stop) if kind == PART else 0
            continue
        word, word_stop = read_call(text, at, stop)
        pid, error, caller = read_fields(text, word_stop, stop, out.errors)
        cut_off = state[ev.UNTERMINATED] and find(text, word_stop, stop, b" comm=") < 0
        if (stamp < 0 and not from_journald) or serial < 0 or word == word_stop or pid < 0 or cut_off:
            ev.emit_skip(out, ev.DAMAGED)
            continue
        row = emit(out, ev.CALLED, machine + pid, word_number(out.calls, text, word, word_stop), error, time)
        events[row, ev.EXTRA], state[ev.LAST_TIME] = serial, time
        if state[ev.READS_ARGUMENTS]:
            events[row, ev.DETAIL] = add_span(out, word_stop, stop, caller)
