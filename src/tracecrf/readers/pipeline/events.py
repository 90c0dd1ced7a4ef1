"""The rows of numbers that every parser gives, and what a scanner remembers between blocks of text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.objects import MAX_DETAIL
from tracecrf.readers.pipeline.scanning import NO_TIME, helper, skip_blanks, trim

BLOCK_SIZE = 1 << 20
"""The most text that a parser gets at once, besides one long line."""
Column = NDArray[np.int64]
Events = NDArray[np.int64]
"""A row per thing that happened. CALL and ERROR are word numbers, TIME is in nanoseconds.

DETAIL is a key of `Parser.details`, or 0. An event that has one has the call's result in EXTRA, or -1.
In a table with labels, EXTRA has the trace's label above TAG_BITS, and below, 1 more than the call's own.
"""
ACTION, PROCESS, CALL, ERROR, LINE, TIME, EXTRA, DETAIL = range(8)
COLUMNS = 8
CLOSES = -1
"""In place of a key: the call closes the descriptor in EXTRA."""
TAG_BITS, TAG_MASK = 2, 3
NO_EVENTS: Events = np.empty((0, COLUMNS), np.int64)

# Actions. BEGUN is a call whose RESULT may follow; IGNORED rows are for a parser's own use.
CALLED, BEGUN, RESULT, ENDED, IGNORED = range(5)
DAMAGED, CUT_OFF, DROPPED, UNFOLLOWED, REVIVED = LOSSES = range(5, 10)
COMMENT, OUTPUT, STRAY_RESULT, ODD_LABEL, NOT_A_CALL, REPEATED = range(10, 16)
NOTED = 16
"""No call, but a `Detail` of a process."""
SKIP_REASONS = {
    DAMAGED: "damaged",
    CUT_OFF: "cut off",
    COMMENT: "a title or comment",
    OUTPUT: "not written by the tracer",
    STRAY_RESULT: "the end of a call that began before the log",
    ODD_LABEL: "label left out, as it is neither normal (0), intrusion (1) nor the name of an attack",
    NOT_A_CALL: "a marker or an event that is no system call",
    REPEATED: "an event that the log has listed before",
    DROPPED: "the log says here that calls are missing",
    UNFOLLOWED: "the calls of a child that starts here, which the tracer did not follow (strace needs -f)",
    REVIVED: "a call after its process's exit, which the program may have printed; record with -o FILE",
}

State = NDArray[np.int64]
"""What a scanner remembers between blocks. A format's own slots start at OWN_STATE."""
LINES_READ, LAST_TIME, UNTERMINATED, LAST_DETAIL, EVENTS_LOST, READS_ARGUMENTS = range(6)
EVENT_COUNT, SPAN_COUNT, LINE_START, OWN_STATE = range(6, 10)

Spans = NDArray[np.int64]
"""A row per piece of text that a scanner hands to Python. KIND is for the format's own use."""
START, STOP, KIND, KEY = range(4)


class Workspace(NamedTuple):
    """What a scanner writes to. `calls` and `errors` are indexes of words."""

    events: Events
    spans: Spans
    state: State
    calls: NDArray[np.int32]
    errors: NDArray[np.int32]


@helper
def next_line(text: bytes, line_end: int, state: State) -> tuple[int, int]:
    """Counts the line that ends here, and returns its start and stop, without blanks."""
    start = skip_blanks(text, state[LINE_START])
    state[LINE_START], state[LINES_READ] = line_end + 1, state[LINES_READ] + 1
    return start, trim(text, start, line_end)


@helper
def emit(
    out: Workspace, action: int, process: int = 0, call: int = 0, error: int = 0, time: int = NO_TIME
) -> int:
    """Adds an event of the current line, and returns its row."""
    events, row = out.events, out.state[EVENT_COUNT]
    out.state[EVENT_COUNT] = row + 1
    events[row, ACTION], events[row, PROCESS], events[row, LINE] = action, process, out.state[LINES_READ]
    events[row, CALL], events[row, ERROR], events[row, TIME], events[row, DETAIL] = call, error, time, 0
    return row


@helper
def emit_skip(out: Workspace, reason: int) -> None:
    """Reports the current line. An unreadable last line with no line end was cut off."""
    if reason != IGNORED:
        emit(out, CUT_OFF if out.state[UNTERMINATED] and reason != COMMENT else reason)


@helper
def add_span(out: Workspace, start: int, stop: int, kind: int = 0) -> int:
    """Returns the key that the span's detail will have."""
    span, key = out.spans[out.state[SPAN_COUNT]], out.state[LAST_DETAIL] + 1
    out.state[SPAN_COUNT], out.state[LAST_DETAIL] = out.state[SPAN_COUNT] + 1, key
    span[START], span[STOP], span[KIND], span[KEY] = start, min(stop, start + MAX_DETAIL), kind, key
    return key
