"""The rows of numbers that every parser gives, and what a scanner remembers between blocks of text."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline.scanning import helper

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
LINES_READ, LAST_TIME, UNTERMINATED, LAST_DETAIL, EVENTS_LOST, OWN_STATE = range(6)


@helper
def emit(
    events: Events, count: int, action: int, process: int, call: int, error: int, line: int, time: int
) -> int:
    events[count, ACTION] = action
    events[count, PROCESS] = process
    events[count, CALL] = call
    events[count, ERROR] = error
    events[count, LINE] = line
    events[count, TIME] = time
    events[count, DETAIL] = 0
    return count + 1


@helper
def emit_skip(events: Events, count: int, reason: int, state: State) -> int:
    """Reports the current line. An unreadable last line with no line end was cut off."""
    if state[UNTERMINATED] and reason != COMMENT:
        reason = CUT_OFF
    return emit(events, count, reason, 0, 0, 0, state[LINES_READ], 0)


def skips(state: State, reasons: dict[int, int]) -> Events:
    """The same for several lines, each with its reason."""
    events = np.zeros((len(reasons), COLUMNS), np.int64)
    events[:, LINE], events[:, ACTION] = list(reasons), list(reasons.values())
    if state[UNTERMINATED]:
        events[events[:, ACTION] == DAMAGED, ACTION] = CUT_OFF
    return events


def follow(events: Events, chosen: NDArray[np.bool_], action: int) -> Events:
    """Adds an event for the same process and line after each chosen one."""
    rows = np.flatnonzero(chosen)
    added = events[rows]
    added[:, ACTION], added[:, DETAIL] = action, 0
    return np.insert(events, rows + 1, added, axis=0) if len(rows) else events
