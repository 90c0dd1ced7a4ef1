"""Puts audit's calls in the order of their serial numbers, and finds where their processes end.

The kernel numbers a call as it returns, and stamps it with the time when it began. `audit.log` follows the
numbers, and `ausearch` the times.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.scanning import DAY, SECOND, Scanner, helper
from tracecrf.readers.pipeline.words import MAX_WORDS

REORDER_WINDOW = 512
"""How many records late a call may be logged, and still be put in its place."""
PID_BITS, BOOT_SHIFT, MAX_BOOTS = 32, 48, 1 << 15
"""A process is one number, made of the count of reboots, the host and the PID."""
EXIT_TIME = SECOND // 20
"""How long after `exit_group` began the other threads may still begin a call."""
SHORTEST_REBOOT = 5 * SECOND
LONGEST_BOOT = 30 * SECOND
"""How long after a boot's first calls systemd may write its SYSTEM_BOOT record."""
REMEMBERED_EVENTS = 1 << 20


@Scanner
def mark_repeats(records: Events, seen: NDArray[np.int64]) -> None:
    """Finds the calls that were listed before, as where the outputs of two searches overlap."""
    for row in range(len(records)):
        serial, process = records[row, ev.EXTRA], records[row, ev.PROCESS]
        if records[row, ev.ACTION] == ev.CALLED and serial > 0:
            slot = (serial + (process >> PID_BITS) * 40_503) % REMEMBERED_EVENTS
            key = (records[row, ev.TIME] % DAY << 16 | records[row, ev.CALL]) ^ process ^ serial >> 20 << 32
            if seen[slot] == key:
                records[row, ev.ACTION] = ev.REPEATED
            seen[slot] = key


@helper
def is_behind(serial: int, other: int) -> bool:
    """Serial numbers wrap at 2**32."""
    return (serial - other) & 0xFFFFFFFF >= 2**31


@helper
def follows_reboot(records: Events, row: int, machine: int) -> bool:
    """Whether the serial numbers start afresh here, after a pause. An IGNORED row is a record of a boot."""
    serial, time = records[row, ev.EXTRA], records[row, ev.TIME]
    is_boot = records[row, ev.ACTION] == ev.IGNORED
    count = ahead = far_ahead = 0
    for other in range(row - 1, max(row - REORDER_WINDOW, 0) - 1, -1):
        if records[other, ev.ACTION] != ev.CALLED or records[other, ev.PROCESS] >> PID_BITS != machine:
            continue
        behind, pause = is_behind(serial, records[other, ev.EXTRA]), time - records[other, ev.TIME]
        if is_boot:
            return serial < 0 or behind or pause > LONGEST_BOOT
        if pause < SHORTEST_REBOOT or not (behind or count):
            return False
        count += 1
        ahead += behind
        far_ahead += behind and records[other, ev.EXTRA] > 2 * serial
    # In the order of `ausearch`, calls that blocked are ahead too, but they are few and not far ahead.
    return is_boot or 2 * ahead > max(count, REORDER_WINDOW // 2) or 2 * far_ahead > max(count, 2)


@helper
def find_place(records: Events, row: int, first_held: int) -> int:
    place, process = row, records[row, ev.PROCESS]
    for other in range(row - 1, max(row - REORDER_WINDOW, first_held) - 1, -1):
        action, owner, time = records[other, ev.ACTION], records[other, ev.PROCESS], records[other, ev.TIME]
        if owner >> PID_BITS != process >> PID_BITS or action == ev.IGNORED:
            continue
        behind = is_behind(records[row, ev.EXTRA], records[other, ev.EXTRA])
        if owner != process:
            place = other if behind and action == ev.CALLED and time < records[row, ev.TIME] else place
        elif behind or (action == ev.ENDED and records[row, ev.TIME] <= time + EXIT_TIME):
            place = other
        else:
            break
    return place


@partial(Scanner, weight=30)  # A record may be compared with a whole window of others.
def restore_order(records: Events, first_held: int, first_new: int, boots: NDArray[np.int64]) -> None:
    """Adds its boot to each new record's process, and moves the record back to its place."""
    for row in range(first_new, len(records)):
        host = records[row, ev.PROCESS] >> PID_BITS
        machine = host | boots[host] << (BOOT_SHIFT - PID_BITS)
        if records[row, ev.ACTION] != ev.ENDED and follows_reboot(records, row, machine):
            boots[host] = (boots[host] + 1) % MAX_BOOTS
        records[row, ev.PROCESS] |= boots[host] << BOOT_SHIFT
        if records[row, ev.ACTION] == ev.CALLED:
            for here in range(row, find_place(records, row, first_held), -1):
                for column in range(ev.COLUMNS):
                    value = records[here, column]
                    records[here, column] = records[here - 1, column]
                    records[here - 1, column] = value


class ReorderBuffer:
    def __init__(self) -> None:
        self.boots = np.zeros(MAX_WORDS, np.int64)
        """How often each host was rebooted."""
        self._records = ev.NO_EVENTS
        self._first_held = 0
        """The records before this one are out already, and are kept to tell a reboot by."""

    def add(self, new: Events) -> Events:
        """The records that nothing can overtake any more."""
        records = np.concatenate([self._records, new])
        restore_order(records, self._first_held, len(self._records), self.boots)
        cut = max(0, len(records) - REORDER_WINDOW)
        ready = records[self._first_held : cut]
        self._records, self._first_held = records[cut:], max(0, self._first_held - cut)
        return ready

    def release(self, with_ends: bool, incomplete: list[int]) -> Events:
        """The calls up to the first whose DETAIL is `incomplete`.

        Unless `with_ends`, a process that has only just exited may still get more.
        """
        held = self._records[self._first_held :]
        stays = np.zeros(len(held), np.bool_)
        if not with_ends and len(held):
            lasts = len(held) - 1 - np.unique(held[::-1, ev.PROCESS], return_index=True)[1]
            is_recent = held[lasts, ev.TIME] + SECOND >= held[:, ev.TIME].max()
            stays[lasts] = (held[lasts, ev.ACTION] == ev.ENDED) & is_recent
        stays |= np.logical_or.accumulate(np.isin(held[:, ev.DETAIL], incomplete))
        self._records = np.concatenate([self._records[: self._first_held], held[~stays], held[stays]])
        self._first_held = len(self._records) - int(stays.sum())
        return held[~stays]
