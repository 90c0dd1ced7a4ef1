"""Makes calls of the entry and exit events of a tracer such as sysdig, whose filter may keep just one."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.objects import FORKS
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser

RETURNED_ZERO = -1
"""Stands in the ERROR column of an exit, until `Pairing` has seen it."""
# What a thread may have been doing, for a long time, when the capture began.
WAITS = (
    *("read", "readv", "recvfrom", "recvmsg", "accept", "accept4", "futex", "nanosleep", "clock_nanosleep"),
    *("select", "pselect6", "poll", "ppoll", "epoll_wait", "epoll_pwait", "epoll_pwait2", "io_getevents"),
    *("wait4", "waitid", "pause", "rt_sigsuspend", "rt_sigtimedwait", "restart_syscall", "semop", "msgrcv"),
    *("exit", "exit_group"),
)


class Pairing:
    """An entry is a call, and so is an exit that follows no entry, except for two kinds.

    A child returns from the fork that its parent made. And a thread's first event may end a wait that began
    before the log, which only a log with entries can show.
    """

    def __init__(self, parser: Parser) -> None:
        self.has_entries: bool | None = None
        self._parser = parser
        self._held = ev.NO_EVENTS
        self._threads: set[int] = set()

    def pair(self, events: Events) -> Events:
        if self.has_entries is None:
            events = self._held = np.concatenate([self._held, events])
            self.has_entries = _has_entries(events)
            if self.has_entries is None:
                return ev.NO_EVENTS
        return self._settle(events)

    def release(self) -> Events:
        return self._settle(self._held)

    def _settle(self, events: Events) -> Events:
        self._held = ev.NO_EVENTS
        returned_zero = events[:, ev.ERROR] == RETURNED_ZERO
        events[returned_zero, ev.ERROR] = 0
        no_call = returned_zero & self._parser.names_one_of(events, FORKS)
        if self.has_entries:
            is_wait = (events[:, ev.ACTION] == ev.RESULT) & self._parser.names_one_of(events, WAITS)
            no_call |= is_wait & self._starts_thread(events)
        events[no_call, ev.ACTION] = ev.IGNORED
        return events

    def _starts_thread(self, events: Events) -> NDArray[np.bool_]:
        rows = np.flatnonzero(events[:, ev.ACTION] <= ev.ENDED)
        rows = rows[np.argsort(events[rows, ev.PROCESS], kind="stable")]
        threads, ended = events[rows, ev.PROCESS], events[rows, ev.ACTION] == ev.ENDED
        firsts = np.unique(threads, return_index=True)[1]
        starts = np.roll(ended, 1)
        starts[firsts] = [thread not in self._threads for thread in threads[firsts].tolist()]
        lasts = np.roll(firsts, -1) - 1
        self._threads.update(threads[lasts].tolist())
        self._threads.difference_update(threads[lasts][ended[lasts]].tolist())
        result = np.zeros(len(events), np.bool_)
        result[rows] = starts
        return result


def _has_entries(events: Events) -> bool | None:
    """Whether an entry comes before any thread has left two calls; None while neither has happened."""
    left = set()
    for action, thread in events[events[:, ev.ACTION] < ev.ENDED][:, [ev.ACTION, ev.PROCESS]].tolist():
        if action != ev.RESULT or thread in left:
            return action == ev.BEGUN
        left.add(thread)
    return None
