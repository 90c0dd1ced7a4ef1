"""The grammar of strace's lines.

    [PID | [pid PID]] [TIME] [(+ DELTA)] [[NUMBER]] [[ADDRESS]] call(arguments) = result [ERROR] [<duration>]

Another process may split a call into `<unfinished ...>` and `<... call resumed>`. On stderr, the program's
output or a message of strace's may also break a line: the call is then *open* until its end shows up.
"""

from tracecrf.readers.pipeline.parser import (
    BEGUN,
    CALLED,
    COMMENT,
    DAMAGED,
    DETAIL,
    DROPPED,
    ENDED,
    EVENTS_LOST,
    EXTRA,
    IGNORED,
    LAST_TIME,
    LINES_READ,
    NOTED,
    OUTPUT,
    OWN_STATE,
    RESULT,
    SIGNATURE,
    UNFOLLOWED,
    Events,
    State,
    add_detail,
    emit,
    emit_skip,
)
from tracecrf.readers.pipeline.scanning import (
    CLOSE,
    COLON,
    DOT,
    EQUALS,
    HASH,
    MINUS,
    NO_TIME,
    OPEN,
    SECOND,
    TAB,
    Scanner,
    ends,
    field_end,
    find,
    has_control_bytes,
    helper,
    is_blank,
    is_digit,
    is_letter,
    line_end,
    lower,
    number_before,
    read_number,
    read_time,
    skip_blanks,
    starts,
    trim,
    word_end,
)
from tracecrf.readers.pipeline.words import Wanted, WordIndex, has_word, is_wanted, word_number

NO_PID = -1
MAX_PID = 10**8
LESS, GREATER, BRACKET, QUESTION, BAR, STAR = b"<>[?|*"
OPEN_LINE, OPEN_PID, OPEN_CALL, OPEN_TIME, OPEN_ROLE = range(OWN_STATE, OWN_STATE + 5)
PID_COLUMN = OWN_STATE + 5
"""1 if every line starts with a PID, as in a file from `-f -o`; -1 if not; 0 before the first call."""
IN_SUMMARY, SUPERSEDED, SUSPENDED_LINE, EXPECTS_PID, HAS_EXITED = range(OWN_STATE + 6, OWN_STATE + 11)
WHOLE_SECONDS = OWN_STATE + 11
"""Whether a bare number is the time since the last call, which no PID is if the first is 0."""
OPEN_DETAIL, ONLY_OBJECTS = range(OWN_STATE + 12, OWN_STATE + 14)
ORDINARY, FORKS, EXITS = range(3)


@helper
def read_prefix(text: bytes, at: int, stop: int, state: State) -> tuple[int, int, int, bool]:
    """The PID, the time, where the rest begins, and whether the PID stood bare."""
    pid, time, previous = NO_PID, NO_TIME, state[LAST_TIME]
    bracketed = starts(text, at, b"[pid ")
    number, after = read_number(text, skip_blanks(text, at + 5) if bracketed else at)
    may_be_pid = 0 < number < MAX_PID and (bracketed or not state[WHOLE_SECONDS])
    if may_be_pid and text[after] != COLON and text[after] != DOT:
        if text[after] == LESS:
            after = max(after, find(text, after, stop, b">"))
        after += bracketed and text[after] == ord("]")
        if is_blank(text[after]):
            pid, at = number, skip_blanks(text, after)
    if is_digit(text[at]):
        stamp, after = read_time(text, at, previous)
        if stamp >= 0 and is_blank(text[after]):
            is_delta = stamp < MAX_PID * SECOND and text[read_number(text, at)[1]] != COLON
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
        if text[at] == EQUALS and is_blank(text[at + 1]) and is_blank(text[at - 1]):
            value = skip_blanks(text, at + 1)
            before = trim(text, start, at) - 1
            is_value = is_digit(text[value]) or text[value] == MINUS or text[value] == QUESTION
            if is_value and before >= start and text[before] == CLOSE:
                return value
    return -1


@helper
def read_error(text: bytes, value: int, errors: WordIndex) -> int:
    if value < 0 or is_digit(text[value]):
        return 0
    start = skip_blanks(text, field_end(text, value))
    return word_number(errors, text, start, word_end(text, start)) if lower(text[start]) == ord("e") else 0


@helper
def read_value(text: bytes, value: int) -> int:
    """A result, or -1. A child's PID may be followed by `/* PID in strace's PID NS */`."""
    if value < 0:
        return -1
    number, at = read_number(text, value)
    at = field_end(text, at)
    return read_number(text, at + 4)[0] if starts(text, at, b" /* ") else number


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
        return is_blank(text[at + 1])
    if starts(text, at, b"--- "):
        return ends(text, at, stop, b" ---")
    return (
        starts(text, at, b"???")
        or starts(text, at, b"<... ???")
        or starts(text, at, b"<detached ...>")
        or starts(text, at, b"<unfinished ...>")
        or starts(text, at, b"process ")
        or starts(text, at, b"[ process ")
        or ends(text, at, field_end(text, at), b"strace:")
    )


@helper
def find_glued(text: bytes, start: int, stop: int, known: WordIndex) -> int:
    """Where strace's line begins, if output that lacks a line end has run into it; or `start`."""
    at = start
    while at < stop and text[at] != OPEN and text[at] != BRACKET and text[at] >= TAB:
        at += 1
    if text[at] == BRACKET:
        return max(start, find(text, at, stop, b"[pid ") - 5)
    if text[at] == OPEN:
        for name in range(max(start, at - 24), at - 3):
            if is_letter(text[name]) and has_word(known, text, name, at):
                return name
    return start


@helper
def names_call(text: bytes, body: int, known: WordIndex, plausible: bool) -> bool:
    """Whether `call(` or `<... call resumed>` stands here. Only a `plausible` line may name a new call."""
    resumed = starts(text, body, b"<... ")
    name = body + 5 if resumed else body
    name_end = word_end(text, name)
    if not (starts(text, name_end, b" resumed>") if resumed else text[name_end] == OPEN):
        return False
    if plausible:
        return is_letter(text[name])
    return has_word(known, text, name, name_end) or starts(text, name, b"syscall_")


@helper
def reason_to_skip(text: bytes, start: int, body: int, stop: int, finished: bool, state: State) -> int:
    """Tells a ruined line of strace's from the program's output."""
    if text[start] == HASH:
        return IGNORED if ends(text, start, stop, SIGNATURE) else COMMENT
    if state[OPEN_LINE]:
        return OUTPUT
    if starts(text, start, b"[pid ") or has_control_bytes(text, start, stop):
        return DAMAGED
    name_end = word_end(text, body)
    if state[PID_COLUMN] == 1:
        is_stump = is_digit(text[start]) and (
            name_end == stop or text[name_end] == OPEN or text[body] == LESS
        )
        return DAMAGED if finished or is_stump else OUTPUT
    if text[start] == CLOSE:  # The end of a call, which the program's output seemed to end before.
        return DAMAGED if finished and state[HAS_EXITED] else OUTPUT
    is_formula = body == start and is_letter(text[start]) and text[name_end] == OPEN
    return DAMAGED if finished and not is_formula else OUTPUT


@helper
def is_interrupted(text: bytes, start: int, stop: int) -> bool:
    """Whether Ctrl-C, or strace's answer to it, ends the line."""
    if ends(text, start, stop, b" detached"):
        return ends(text, start, number_before(text, start, stop - 9)[1], b"process ")
    return ends(text, start, stop, b"^c")


@Scanner
def scan_strace(
    text: bytes,
    events: Events,
    state: State,
    calls: WordIndex,
    errors: WordIndex,
    known: WordIndex,
    wanted: Wanted,
) -> int:
    count, next_line = 0, 0
    while next_line < len(text):
        start = skip_blanks(text, next_line)
        next_line = line_end(text, start) + 1
        stop = trim(text, start, next_line - 1)
        state[LINES_READ] += 1
        line = state[LINES_READ]
        while starts(text, start, b"^c") and not state[OPEN_LINE]:
            start = min(stop, skip_blanks(text, start + 2))
        if start == stop:
            continue
        value = find_result(text, start, stop)
        interrupted = value < 0 and is_interrupted(text, start, stop)
        suspended = interrupted or ends(text, start, stop, b" ...>")
        finished = value >= 0 or suspended

        while True:
            pid, time, body, bare = read_prefix(text, start, stop, state)
            prefixed = pid != NO_PID or time != NO_TIME
            is_call = names_call(text, body, known, prefixed and finished)
            is_exit = starts(text, body, b"+++ ") and ends(text, body, stop, b" +++")
            is_known = is_call or is_exit or is_remark(text, body, stop)
            if is_known or state[PID_COLUMN] == 1:
                break
            glued = find_glued(text, start, stop, known)
            if glued == start or not (text[glued] == BRACKET or (finished and not state[OPEN_LINE])):
                break
            count = emit(events, count, OUTPUT, 0, 0, 0, line, 0)
            start = glued

        if state[PID_COLUMN] == 0 and (is_call or is_exit):
            state[PID_COLUMN] = 1 if bare else -1
            state[WHOLE_SECONDS] = starts(text, start, b"0 ")
        lacks_prefix = state[PID_COLUMN] == 1 and not bare
        if not (prefixed or finished or starts(text, body, b"+++ superseded")):
            lacks_prefix |= state[OPEN_LINE] > 0 or state[EXPECTS_PID] > 0 or state[LAST_TIME] > 0
        # strace ends a call's line before it writes of an exit.
        is_quoted = is_exit and state[OPEN_LINE] > 0 and state[PID_COLUMN] != 1
        if is_quoted or (lacks_prefix and (is_call or is_exit)):
            is_call = is_exit = is_known = False
        if is_known and time != NO_TIME:
            state[LAST_TIME] = time
        if state[OPEN_LINE] and (is_call or is_exit or (bare and finished and state[PID_COLUMN] == 1)):
            count = emit(events, count, DAMAGED, 0, 0, 0, state[OPEN_LINE], 0)
            events[count - 1, DETAIL] = state[OPEN_DETAIL]
            state[OPEN_LINE] = 0
        if state[PID_COLUMN] != 1 and ends(text, start, stop, b" attached"):
            child, before = number_before(text, start, stop - 9)
            if 0 <= child < MAX_PID and ends(text, start, before, b"process "):
                count = emit(events, count, IGNORED, child, 0, 0, 0, 0)

        if is_call:
            open_call(text, body, value if value >= 0 else stop, pid, time, state, calls, wanted)
            if state[OPEN_ROLE] == FORKS and find(text, body, stop, b"clone_untraced") >= 0:
                count = emit(events, count, UNFOLLOWED, 0, 0, 0, line, 0)
        elif is_exit and starts(text, body, b"+++ lost "):
            state[EVENTS_LOST] += min(max(0, read_number(text, body + 9)[0]), 2**40)
            count = emit(events, count, DROPPED, 0, 0, 0, line, 0)
        elif is_exit and starts(text, body, b"+++ only "):
            state[ONLY_OBJECTS] = 1
        elif is_exit and starts(text, body, b"+++ attached"):
            if pid != NO_PID:
                count = emit_note(events, count, pid, NO_PID, body, stop, state, wanted)
        elif is_exit:
            if starts(text, body, b"+++ superseded"):
                # A thread ran execve: it is gone, and its call returns under the leader's PID.
                leader = pid
                pid = number_before(text, body, stop - 4)[0]
                state[SUPERSEDED] = 1
                if pid >= 0:
                    count = emit_note(events, count, pid, leader, body, stop, state, wanted)
            state[EXPECTS_PID] = 0
            state[HAS_EXITED] |= pid == NO_PID
            count = emit(events, count, ENDED, pid, 0, 0, line, time)
        elif is_known and find(text, body, stop, b"attach: ptrace(") >= 0:
            count = emit(events, count, DROPPED, 0, 0, 0, line, 0)
        elif starts(text, start, b"% time") or (starts(text, start, b"-----") and text[stop - 1] == MINUS):
            state[IN_SUMMARY] = 1
        elif value >= 0 and not prefixed and state[SUSPENDED_LINE] == line - 1 > 0:
            # Under -z and -Z, the second half of a split call follows at once, and is not marked.
            state[OPEN_LINE], state[OPEN_CALL] = line, -abs(state[OPEN_CALL])
        elif not (is_known or (state[OPEN_LINE] if finished else state[IN_SUMMARY])):
            reason = reason_to_skip(text, start, body, stop, finished and not interrupted, state)
            if reason != IGNORED:
                count = emit_skip(events, count, reason, state)

        if state[OPEN_LINE] and finished:
            count = finish_call(text, value, suspended, events, count, state, errors)
    return count


@helper
def emit_note(
    events: Events, count: int, pid: int, leader: int, body: int, stop: int, state: State, wanted: Wanted
) -> int:
    if wanted.verdicts[0] < 0:
        return count
    emit(events, count, NOTED, pid, 0, 0, state[LINES_READ], NO_TIME)
    events[count, EXTRA], events[count, DETAIL] = leader, add_detail(wanted, body, stop, state)
    return count + 1


@helper
def is_dull(text: bytes, name: int, start: int, stop: int) -> bool:
    """Whether this is an `fcntl` that copies no descriptor, or a send to no address."""
    if starts(text, name, b"fcntl"):
        return text[start] == OPEN and find(text, start, stop, b"f_dupfd") < 0
    if starts(text, name, b"sendto"):
        return find(text, max(start, stop - 64), stop, b"}, ") < 0
    return starts(text, name, b"sendmsg") and find(text, start, stop, b"msg_name={") < 0


@helper
def open_call(
    text: bytes, body: int, stop: int, pid: int, time: int, state: State, calls: WordIndex, wanted: Wanted
) -> None:
    """OPEN_CALL is negative for the second half of a split call."""
    resumed = text[body] == LESS
    name = body + 5 if resumed else body
    state[OPEN_LINE], state[OPEN_PID], state[OPEN_TIME] = state[LINES_READ], pid, time
    name_end = word_end(text, name)
    word = word_number(calls, text, name, name_end)
    state[OPEN_CALL], state[OPEN_DETAIL] = -word if resumed else word, 0
    state[OPEN_ROLE] = role_of(text, name)
    state[EXPECTS_PID] = pid != NO_PID and state[OPEN_ROLE] != EXITS
    state[IN_SUMMARY] = 0
    if resumed and state[SUPERSEDED] and starts(text, name, b"execve"):
        state[OPEN_LINE] = state[SUPERSEDED] = 0
    elif is_wanted(wanted, word, text, name, name_end) and not is_dull(text, name, name_end, stop):
        state[OPEN_DETAIL] = add_detail(wanted, body, stop, state)


@helper
def finish_call(
    text: bytes, value: int, suspended: bool, events: Events, count: int, state: State, errors: WordIndex
) -> int:
    pid, line, role = state[OPEN_PID], state[OPEN_LINE], state[OPEN_ROLE]
    value = -1 if suspended else value
    action = RESULT if state[OPEN_CALL] < 0 else BEGUN if suspended else CALLED
    error = read_error(text, value, errors)
    count = emit(events, count, action, pid, abs(state[OPEN_CALL]), error, line, state[OPEN_TIME])
    if state[OPEN_DETAIL]:
        events[count - 1, DETAIL], events[count - 1, EXTRA] = state[OPEN_DETAIL], read_value(text, value)
    state[OPEN_LINE] = 0
    state[SUSPENDED_LINE] = state[LINES_READ] if suspended else 0
    if value >= 0 and role == EXITS and text[value] == QUESTION:
        state[HAS_EXITED] |= pid == NO_PID
        return emit(events, count, ENDED, pid, 0, 0, line, NO_TIME)
    if value >= 0 and role == FORKS and state[PID_COLUMN] != 1:
        child = read_number(text, value)[0]
        if 0 < child < MAX_PID:
            return emit(events, count, IGNORED, child, 0, 0, line, NO_TIME)
    return count
