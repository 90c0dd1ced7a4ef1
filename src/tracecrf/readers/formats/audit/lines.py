"""The grammar of audit's lines.

    [PREFIX] [node=HOST] type=SYSCALL [msg=]audit(TIME:SERIAL): arch=... syscall=... pid=...
    [TIME HOST audit[PID]:] SYSCALL arch=... syscall=... pid=...

The second is journald's. In a journal, syslog or dmesg, the records stand among other programs' lines.
"""

from tracecrf.readers.formats.audit.order import PID_BITS
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline.events import Events, State
from tracecrf.readers.pipeline.scanning import Scanner, ends, find, helper, skip_blanks, starts
from tracecrf.readers.pipeline.words import Block, WordIndex, add_span, are_read, word_number

FROM_AUDITD, FROM_JOURNALD = range(ev.OWN_STATE, ev.OWN_STATE + 2)
"""Whether a record has come that only auditd, or only journald, would write."""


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
def read_fields(text: bytes, at: int, stop: int, errors: WordIndex) -> tuple[int, int]:
    """The PID, which is -1 if the record breaks off before it, and the error."""
    error, failed = 0, False
    while at < stop:
        at = skip_blanks(text, at)
        if starts(text, at, b"pid="):
            pid, at = sc.read_number(text, at + 4)
            return (pid if pid >> PID_BITS == 0 and not sc.is_letter(text[at]) else -1), error
        if starts(text, at, b"msg="):
            break
        failed |= starts(text, at, b"success=no")
        if failed and starts(text, at, b"exit="):
            start = at + 5 + (text[at + 5] == sc.MINUS)
            end = sc.word_end(text, start)
            if starts(text, start, b"e") or (start > at + 5 and sc.is_digit(text[start]) and end - start < 5):
                error = word_number(errors, text, start, end)
        at = sc.field_end(text, at + 1) if at < stop else stop
    return -1, error


@helper
def reports_loss(text: bytes, start: int, stop: int, from_journald: bool) -> bool:
    """Whether the kernel, auditd or a logger says that it dropped records. journald gets its own copy."""
    if find(text, start, stop, b"audit") >= 0:
        if find(text, start, stop, b"suppressed") >= 0 or find(text, start, stop, b"printk limit") >= 0:
            return not (from_journald and find(text, start, stop, b"printk") >= 0)
        return (
            find(text, start, stop, b"audit_lost=") >= 0
            or find(text, start, stop, b" limit exceeded") >= 0
            or find(text, start, stop, b" queue overflow") >= 0
            or find(text, start, stop, b"dropping event") >= 0
            or find(text, start, stop, b"event lost") >= 0
            or find(text, start, stop, b"suspending logging") >= 0
        )
    return find(text, start, stop, b"due to rate-limiting") >= 0 or (
        not from_journald
        and (
            find(text, start, stop, b"printk messages dropped") >= 0
            or find(text, start, stop, b"kmsg buffer overrun") >= 0
            or (find(text, start, stop, b": missed ") >= 0 and ends(text, start, stop, b" kernel messages"))
        )
    )


@helper
def reason_to_skip(text: bytes, start: int, stop: int, state: State) -> int:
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
def names_syscall(text: bytes, start: int, stop: int) -> bool:
    """Whether a record's type is SYSCALL, by its name or its number."""
    stop -= text[stop - 1] == ord(">")
    return ends(text, start, stop, b"syscall") or ends(text, start, stop, b"1300")


@helper
def names_object(text: bytes, start: int, stop: int) -> bool:
    """Whether a record's type is PATH, SOCKADDR, CWD or OPENAT2."""
    stop -= text[stop - 1] == ord(">")
    if sc.is_digit(text[stop - 1]) and sc.number_before(text, start, stop)[0] in (1302, 1306, 1307, 1337):
        return True
    return (
        ends(text, start, stop, b"path")
        or ends(text, start, stop, b"sockaddr")
        or ends(text, start, stop, b"cwd")
        or ends(text, start, stop, b"openat2")
    )


@helper
def read_journald_time(text: bytes, start: int, body: int, previous: int) -> int:
    """From a time of day, or from seconds at the start of the line."""
    colon = find(text, start, body - 2, b":")
    if colon >= start + 3:
        return sc.read_time(text, colon - 3, previous)[0]
    return sc.read_time(text, skip_blanks(text, start + (text[start] == ord("["))), previous)[0]


@helper
def emit_record(
    events: Events, count: int, action: int, process: int, serial: int, time: int, state: State
) -> int:
    events[count, ev.EXTRA] = serial
    return ev.emit(events, count, action, process, 0, 0, state[ev.LINES_READ], time)


@Scanner
def scan_audit(text: bytes, block: Block, hosts: WordIndex) -> int:
    """EXTRA is the serial number, and an IGNORED event is the record of a boot. NOTED is one of an object."""
    newlines, events, state, calls, errors, wanted = block
    count = next_line = 0
    for line_end in newlines:
        start = skip_blanks(text, next_line)
        stop, next_line = sc.trim(text, start, line_end), line_end + 1
        state[ev.LINES_READ] += 1
        if start == stop or starts(text, start, b"----") or starts(text, start, b"time->"):
            continue
        if text[start] == sc.MINUS and (
            starts(text, start, b"-- boot ") or starts(text, start, b"-- reboot")
        ):
            count = emit_record(events, count, ev.IGNORED, 0, -1, sc.NO_TIME, state)
            continue
        from_auditd = starts(text, start, b"type=") or starts(text, start, b"node=")
        kind = -1 if from_auditd else find_journald_record(text, start, stop)
        from_journald = kind >= 0
        # The first `type=` is the record's own; later ones may be quoted by whoever wrote the message.
        if not from_journald:
            kind = find(text, start, stop, b"type=")
        at = sc.field_end(text, max(kind, start))
        stamp = find(text, at, min(stop, at + 16), b"audit(")
        is_call = kind >= 0 and names_syscall(text, kind, at)
        is_record = from_journald or is_call or stamp >= 0 or starts(text, at, b" msg=?")
        if kind < 0 or text[start] == sc.HASH or not is_record:
            count = ev.emit_skip(events, count, reason_to_skip(text, start, stop, state), state)
            continue
        state[FROM_AUDITD] = from_auditd
        is_boot = stamp >= 0 and (ends(text, kind, at, b"system_boot") or ends(text, kind, at, b"1127"))
        is_note = are_read(wanted) and names_object(text, kind, at)
        # Beside journald's own copy of a record stands the kernel's.
        if not (is_call or is_boot or is_note) or (
            state[FROM_JOURNALD] and not (from_journald or from_auditd)
        ):
            continue

        if is_note and from_journald:
            time, serial = sc.NO_TIME, 0
        elif from_journald:
            time, serial = read_journald_time(text, start, kind, state[ev.LAST_TIME]), 0
            state[FROM_JOURNALD] = 1
        else:
            time, serial, at = read_stamp(text, max(stamp, start), stop, state[ev.LAST_TIME])
        host = find(text, start, kind, b"node=")
        machine = word_number(hosts, text, host, sc.field_end(text, host)) << PID_BITS if host >= 0 else 0
        if is_boot:
            count = emit_record(events, count, ev.IGNORED, machine, serial, time, state)
            continue
        if is_note:
            count = emit_record(events, count, ev.NOTED, machine, serial, time, state)
            events[count - 1, ev.DETAIL] = add_span(wanted, at, stop, 0, state)
            continue
        word, word_stop = read_call(text, at, stop)
        pid, error = read_fields(text, word_stop, stop, errors)
        cut_off = state[ev.UNTERMINATED] and find(text, word_stop, stop, b" comm=") < 0
        if (stamp < 0 and not from_journald) or serial < 0 or word == word_stop or pid < 0 or cut_off:
            count = ev.emit_skip(events, count, ev.DAMAGED, state)
            continue
        state[ev.LAST_TIME] = time
        count = emit_record(events, count, ev.CALLED, machine + pid, serial, time, state)
        events[count - 1, ev.CALL] = word_number(calls, text, word, word_stop)
        events[count - 1, ev.ERROR] = error
        if are_read(wanted):
            events[count - 1, ev.DETAIL] = add_span(wanted, word_stop, stop, 0, state)
    return count
