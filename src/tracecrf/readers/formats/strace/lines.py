"""The grammar of strace's lines.

    [PID | [pid PID]] [TIME] [(+ DELTA)] [[NUMBER]] [[ADDRESS]] call(arguments) = result [ERROR] [<duration>]

Another process may split a call into `<unfinished ...>` and `<... call resumed>`. On stderr, the program's
output or a message of strace's may also break a line: the call then stays open until its end shows up.
"""

from tracecrf.readers.objects import MAX_PATH
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline import scanning as sc
from tracecrf.readers.pipeline.events import Column, State, Workspace, add_span, emit
from tracecrf.readers.pipeline.parser import SIGNATURE
from tracecrf.readers.pipeline.scanning import Scanner, ends, find, helper, skip_blanks, starts, starts_any
from tracecrf.readers.pipeline.words import WordIndex, has_arguments, has_word, word_number

NO_PID = -1
MAX_PID = 10**8
LESS, GREATER, BRACKET, QUESTION, BAR, STAR, SLASH = b"<>[?|*/"
IS_PLAIN = bytes(32 <= byte < 127 and byte not in b'"\\/.' for byte in range(256))
OPEN_LINE, OPEN_PID, OPEN_CALL, OPEN_TIME, OPEN_ROLE = range(ev.OWN_STATE, ev.OWN_STATE + 5)
PID_COLUMN = ev.OWN_STATE + 5
"""1 if every line starts with a PID, as in a file from `-f -o`; -1 if not; 0 before the first call."""
IN_SUMMARY, SUPERSEDED, SUSPENDED_LINE, EXPECTS_PID, HAS_EXITED = range(ev.OWN_STATE + 6, ev.OWN_STATE + 11)
WHOLE_SECONDS = ev.OWN_STATE + 11
"""Whether a leading number is the time since the last call and no PID, as when the first line has 0."""
OPEN_DETAIL, OPEN_DESCRIPTOR, ONLY_OBJECTS, FOLLOWS_IO_URING = range(ev.OWN_STATE + 12, ev.OWN_STATE + 16)
ORDINARY, FORKS, EXITS = range(3)
TEXT, READ, WRITE = range(3)
"""The kinds of span: a call's text, or the path that it opens."""
REMARKS = (b"???", b"<... ???", b"<detached ...>", b"<unfinished ...>", b"process ", b"[ process ")


@helper
def read_prefix(text: bytes, at: int, stop: int, state: State) -> tuple[int, int, int, bool]:
    """The PID, the time, where the rest begins, and whether the PID stood bare."""
    pid, time, previous = NO_PID, sc.NO_TIME, state[ev.LAST_TIME]
    bracketed = starts(text, at, b"[pid ")
    number, after = sc.read_number(text, skip_blanks(text, at + 5) if bracketed else at)
    may_be_pid = 0 < number < MAX_PID and (bracketed or not state[WHOLE_SECONDS])
    if may_be_pid and text[after] != sc.COLON and text[after] != sc.DOT:
        if text[after] == LESS:
            after = max(after, find(text, after, stop, b">"))
        after += bracketed and text[after] == ord("]")
        if sc.is_blank(text[after]):
            pid, at = number, skip_blanks(text, after)
    if sc.is_digit(text[at]):
        stamp, after = sc.read_time(text, at, previous)
        if stamp >= 0 and sc.is_blank(text[after]):
            is_delta = stamp < MAX_PID * sc.SECOND and text[sc.read_number(text, at)[1]] != sc.COLON
            time, at = (stamp + previous % 2**62 if is_delta else stamp), skip_blanks(text, after)
    while text[at] == BRACKET or starts(text, at, b"(+"):
        after = find(text, at, stop, b"] ") if text[at] == BRACKET else find(text, at, stop, b") ")
        if after < 0:
            break
        at = skip_blanks(text, after)
    return pid, time, at, pid != NO_PID and not bracketed


@helper
def find_result(text: bytes, start: int, stop: int) -> int:
    """Where the value after the last `) = ` starts, or -1."""
    for at in range(stop - 3, start, -1):
        if text[at] == sc.EQUALS and sc.is_blank(text[at + 1]) and sc.is_blank(text[at - 1]):
            value = skip_blanks(text, at + 1)
            before = sc.trim(text, start, at) - 1
            is_value = sc.is_digit(text[value]) or text[value] == sc.MINUS or text[value] == QUESTION
            if is_value and before >= start and text[before] == sc.CLOSE:
                return value
    return -1


@helper
def read_error(text: bytes, value: int, errors: WordIndex) -> int:
    if value < 0 or sc.is_digit(text[value]):
        return 0
    start = skip_blanks(text, sc.field_end(text, value))
    return word_number(errors, text, start, sc.word_end(text, start)) if starts(text, start, b"e") else 0


@helper
def read_value(text: bytes, value: int) -> int:
    """A result, or -1. A child's PID may be followed by `/* PID in strace's PID NS */`."""
    if value < 0:
        return -1
    number, at = sc.read_number(text, value)
    at = sc.field_end(text, at)
    return sc.read_number(text, at + 4)[0] if starts(text, at, b" /* ") else number


@helper
def role_of(text: bytes, name: int) -> int:
    if starts(text, name, b"exit") or starts(text, name, b"_exit"):
        return EXITS
    if starts(text, name, b"clone") or starts(text, name, b"fork") or starts(text, name, b"vfork"):
        return FORKS
    return ORDINARY


@helper
def is_remark(text: bytes, at: int, stop: int) -> bool:
    """Whether the rest of a line is a signal, a stack frame, a data dump or a message of strace's."""
    if text[at] == BAR or text[at] == GREATER or text[at] == STAR:
        return sc.is_blank(text[at + 1])
    if starts(text, at, b"--- "):
        return ends(text, at, stop, b" ---")
    return starts_any(text, at, REMARKS) or ends(text, at, sc.field_end(text, at), b"strace:")


@helper
def find_glued(text: bytes, start: int, stop: int, known: WordIndex) -> int:
    """Where strace's line begins, if output that lacks a line end has run into it; or `start`."""
    at = start
    while at < stop and text[at] != sc.OPEN and text[at] != BRACKET and text[at] >= sc.TAB:
        at += 1
    if text[at] == BRACKET:
        return max(start, find(text, at, stop, b"[pid ") - 5)
    if text[at] == sc.OPEN:
        for name in range(max(start, at - 24), at - 3):
            if sc.is_letter(text[name]) and has_word(known, text, name, at):
                return name
    return start


@helper
def names_call(text: bytes, body: int, known: WordIndex, plausible: bool) -> bool:
    """Whether `call(` or `<... call resumed>` stands here. Only a `plausible` line may name a new call."""
    resumed = starts(text, body, b"<... ")
    name = body + 5 if resumed else body
    name_end = sc.word_end(text, name)
    if not (starts(text, name_end, b" resumed>") if resumed else text[name_end] == sc.OPEN):
        return False
    if plausible:
        return sc.is_letter(text[name])
    return has_word(known, text, name, name_end) or starts(text, name, b"syscall_")


@helper
def reason_to_skip(text: bytes, start: int, body: int, stop: int, finished: bool, state: State) -> int:
    """Tells a ruined line of strace's from the program's output."""
    if text[start] == sc.HASH:
        return ev.IGNORED if ends(text, start, stop, SIGNATURE) else ev.COMMENT
    if state[OPEN_LINE]:
        return ev.OUTPUT
    if starts(text, start, b"[pid ") or sc.has_control_bytes(text, start, stop):
        return ev.DAMAGED
    name_end = sc.word_end(text, body)
    if state[PID_COLUMN] == 1:
        begins_call = name_end == stop or text[name_end] == sc.OPEN or text[body] == LESS
        return ev.DAMAGED if finished or (sc.is_digit(text[start]) and begins_call) else ev.OUTPUT
    if text[start] == sc.CLOSE:  # The real end of a call whose end the program's output imitated.
        return ev.DAMAGED if finished and state[HAS_EXITED] else ev.OUTPUT
    is_formula = body == start and sc.is_letter(text[start]) and text[name_end] == sc.OPEN
    return ev.DAMAGED if finished and not is_formula else ev.OUTPUT


@helper
def is_interrupted(text: bytes, start: int, stop: int) -> bool:
    """Whether Ctrl-C, or strace's answer to it, ends the line."""
    if ends(text, start, stop, b" detached"):
        return ends(text, start, sc.number_before(text, start, stop - 9)[1], b"process ")
    return ends(text, start, stop, b"^c")


@Scanner
def scan_strace(text: bytes, out: Workspace, line_ends: Column, known: WordIndex, wanted: WordIndex) -> None:
    """An IGNORED event announces a child. Its line is 0 if the news is strace's own, and no fork's result."""
    state = out.state
    for line_end in line_ends:
        start, stop = ev.next_line(text, line_end, state)
        line = state[ev.LINES_READ]
        while starts(text, start, b"^c") and not state[OPEN_LINE]:
            start = min(stop, skip_blanks(text, start + 2))
        if start == stop:
            continue
        value = find_result(text, start, stop)
        interrupted = value < 0 and is_interrupted(text, start, stop)
        suspended = interrupted or ends(text, start, stop, b" ...>")
        finished = value >= 0 or suspended

        first = start
        while True:
            pid, time, body, bare = read_prefix(text, start, stop, state)
            prefixed = pid != NO_PID or time != sc.NO_TIME
            is_call = names_call(text, body, known, prefixed and finished)
            is_notice = starts(text, body, b"+++ ") and ends(text, body, stop, b" +++")
            is_known = is_call or is_notice or is_remark(text, body, stop)
            if is_known or state[PID_COLUMN] == 1:
                break
            glued = find_glued(text, start, stop, known)
            if glued == start or not (text[glued] == BRACKET or (finished and not state[OPEN_LINE])):
                break
            start = glued
        if start != first:
            emit(out, ev.OUTPUT)

        if state[PID_COLUMN] == 0 and (is_call or is_notice):
            state[PID_COLUMN] = 1 if bare else -1
            state[WHOLE_SECONDS] = starts(text, start, b"0 ")
        lacks_prefix = state[PID_COLUMN] == 1 and not bare
        if not (prefixed or finished or starts(text, body, b"+++ superseded")):
            lacks_prefix |= state[OPEN_LINE] > 0 or state[EXPECTS_PID] > 0 or state[ev.LAST_TIME] > 0
        # strace ends a call's line before it writes of an exit.
        is_quoted = is_notice and state[OPEN_LINE] > 0 and state[PID_COLUMN] != 1
        if is_quoted or (lacks_prefix and (is_call or is_notice)):
            is_call = is_notice = is_known = False
        if is_known and time != sc.NO_TIME:
            state[ev.LAST_TIME] = time
        if state[OPEN_LINE] and (is_call or is_notice or (bare and finished and state[PID_COLUMN] == 1)):
            row = emit(out, ev.DAMAGED)
            out.events[row, ev.LINE] = state[OPEN_LINE]
            out.events[row, ev.DETAIL] = max(0, state[OPEN_DETAIL])
            state[OPEN_LINE] = 0
        if state[PID_COLUMN] != 1 and ends(text, start, stop, b" attached"):
            child, before = sc.number_before(text, start, stop - 9)
            if 0 <= child < MAX_PID and ends(text, start, before, b"process "):
                out.events[emit(out, ev.IGNORED, child), ev.LINE] = 0

        if is_call:
            open_call(text, body, stop, value, pid, time, out, wanted)
        elif is_notice:
            read_notice(text, body, stop, pid, time, bare, out)
        elif is_known and find(text, body, stop, b"attach: ptrace(") >= 0:
            emit(out, ev.DROPPED)
        elif starts(text, start, b"% time") or (starts(text, start, b"-----") and text[stop - 1] == sc.MINUS):
            state[IN_SUMMARY] = 1
        elif value >= 0 and not prefixed and state[SUSPENDED_LINE] == line - 1 > 0:
            # Under -z and -Z, the second half of a split call follows at once, and is not marked.
            state[OPEN_LINE], state[OPEN_CALL] = line, -abs(state[OPEN_CALL])
        elif not (is_known or (state[OPEN_LINE] if finished else state[IN_SUMMARY])):
            ev.emit_skip(out, reason_to_skip(text, start, body, stop, finished and not interrupted, state))

        if state[OPEN_LINE] and finished:
            finish_call(text, -1 if suspended else value, out)


@helper
def read_notice(text: bytes, body: int, stop: int, pid: int, time: int, bare: bool, out: Workspace) -> None:
    """A line between `+++`: the end of a process, or a note that `tracecrf record` has added."""
    state = out.state
    if starts(text, body, b"+++ lost "):
        state[ev.EVENTS_LOST] += min(max(0, sc.read_number(text, body + 9)[0]), 2**40)
        emit(out, ev.DROPPED)
    elif starts(text, body, b"+++ only "):
        state[ONLY_OBJECTS] = 1
    elif starts(text, body, b"+++ io_uring followed"):
        state[FOLLOWS_IO_URING] = bare  # On stderr, the program itself could say so.
    elif starts(text, body, b"+++ attached"):
        emit_note(out, pid, NO_PID, body, stop)
    else:
        if starts(text, body, b"+++ superseded"):
            # A thread ran execve: it is gone, and its call returns under the leader's PID.
            leader, pid, state[SUPERSEDED] = pid, sc.number_before(text, body, stop - 4)[0], 1
            emit_note(out, pid, leader, body, stop)
        state[EXPECTS_PID] = 0
        state[HAS_EXITED] |= pid == NO_PID
        emit(out, ev.ENDED, pid, 0, 0, time)


@helper
def emit_note(out: Workspace, pid: int, leader: int, body: int, stop: int) -> None:
    if out.state[ev.READS_ARGUMENTS] and pid != NO_PID:
        row = emit(out, ev.NOTED, pid)
        out.events[row, ev.EXTRA], out.events[row, ev.DETAIL] = leader, add_span(out, body, stop, TEXT)


@helper
def has_no_object(text: bytes, name: int, start: int, stop: int, state: State) -> bool:
    """Whether this is an `fcntl` that copies no descriptor, a send to no address, or work that is logged."""
    if starts(text, name, b"fcntl"):
        return text[start] == sc.OPEN and find(text, start, stop, b"f_dupfd") < 0
    if starts(text, name, b"sendto"):
        has_address = find(text, max(start, stop - 64), stop, b"}, ") >= 0
        return not has_address and find(text, max(start, stop - 40), stop, b", 0x") < 0
    if starts(text, name, b"sendmsg"):
        return starts(text, max(start, find(text, start, stop, b"{")), b"msg_name=null")
    return state[FOLLOWS_IO_URING] > 0 and starts(text, name, b"io_uring")


@helper
def plain_path_end(text: bytes, at: int) -> int:
    """Where an absolute path ends that needs no work: one with no escape, `//`, `/.` or link of /proc."""
    if text[at] != SLASH or starts(text, at, b"/proc/") or starts(text, at, b"/dev/"):
        return -1
    stop = at + 1
    while IS_PLAIN[sc.byte_at(text, stop)] or (
        sc.byte_at(text, stop) in (SLASH, sc.DOT) and sc.byte_at(text, stop - 1) != SLASH
    ):
        stop += 1
    return stop if text[stop - 1] != SLASH and stop - at < MAX_PATH else -1


@helper
def add_arguments(text: bytes, body: int, value: int, stop: int, out: Workspace) -> int:
    """Hands over the text of a call; or of the commonest call, only the path and whether it is written."""
    annotation = sc.read_number(text, value)[1] if value >= 0 else stop
    if text[annotation] == LESS:
        return add_span(out, body, max(value, find(text, annotation, stop, b">") - 1), TEXT)
    stop, path = value if value >= 0 else stop, body + 18
    end = plain_path_end(text, path) if starts(text, body, b'openat(at_fdcwd, "') else -1
    if end < 0 or not starts(text, end, b'", o_'):
        return add_span(out, body, stop, TEXT)
    writes = not starts(text, end + 5, b"rdonly")
    for at in range(end + 11, stop):
        if sc.byte_at(text, at) == BAR:
            writes |= starts(text, at, b"|o_creat") or starts(text, at, b"|o_trunc")
    return add_span(out, path, end, WRITE if writes else READ)


@helper
def open_call(
    text: bytes, body: int, stop: int, value: int, pid: int, time: int, out: Workspace, wanted: WordIndex
) -> None:
    """OPEN_CALL is negative for the second half of a split call."""
    state, resumed = out.state, text[body] == LESS
    name = body + 5 if resumed else body
    state[OPEN_LINE], state[OPEN_PID], state[OPEN_TIME] = state[ev.LINES_READ], pid, time
    name_end = sc.word_end(text, name)
    word = word_number(out.calls, text, name, name_end)
    state[OPEN_CALL], state[OPEN_DETAIL], state[IN_SUMMARY] = -word if resumed else word, 0, 0
    state[OPEN_ROLE] = role_of(text, name)
    state[EXPECTS_PID] = pid != NO_PID and state[OPEN_ROLE] != EXITS
    if state[OPEN_ROLE] == FORKS and find(text, body, stop, b"clone_untraced") >= 0:
        emit(out, ev.UNFOLLOWED)
    if resumed and state[SUPERSEDED] and starts(text, name, b"execve"):
        state[OPEN_LINE] = state[SUPERSEDED] = 0
    elif state[ev.READS_ARGUMENTS] and has_arguments(out.calls, word, wanted, text, name, name_end):
        if not has_no_object(text, name, name_end, value if value >= 0 else stop, state):
            state[OPEN_DETAIL] = add_arguments(text, body, value, stop, out)
    elif state[ev.READS_ARGUMENTS] and starts(text, body, b"close(") and sc.is_digit(text[name_end + 1]):
        state[OPEN_DETAIL], state[OPEN_DESCRIPTOR] = ev.CLOSES, sc.read_number(text, name_end + 1)[0]


@helper
def finish_call(text: bytes, value: int, out: Workspace) -> None:
    """`value` is -1 if the call has not returned."""
    events, state = out.events, out.state
    pid, line, role = state[OPEN_PID], state[OPEN_LINE], state[OPEN_ROLE]
    action = ev.RESULT if state[OPEN_CALL] < 0 else ev.BEGUN if value < 0 else ev.CALLED
    row = emit(out, action, pid, abs(state[OPEN_CALL]), read_error(text, value, out.errors), state[OPEN_TIME])
    events[row, ev.LINE] = line
    if state[OPEN_DETAIL]:
        result = state[OPEN_DESCRIPTOR] if state[OPEN_DETAIL] == ev.CLOSES else read_value(text, value)
        events[row, ev.DETAIL], events[row, ev.EXTRA] = state[OPEN_DETAIL], result
    state[OPEN_LINE], state[SUSPENDED_LINE] = 0, state[ev.LINES_READ] if value < 0 else 0
    if value >= 0 and role == EXITS and text[value] == QUESTION:
        state[HAS_EXITED] |= pid == NO_PID
        events[emit(out, ev.ENDED, pid), ev.LINE] = line
    elif value >= 0 and role == FORKS and state[PID_COLUMN] != 1:
        child = sc.read_number(text, value)[0]
        if 0 < child < MAX_PID:
            events[emit(out, ev.IGNORED, child), ev.LINE] = line
