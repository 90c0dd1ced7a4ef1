"""Follows the processes in a strace log whose lines do not all start with a PID."""

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.formats.strace.lines import NO_PID
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser

MAX_LEAVING = 200


class Owners:
    """Works out which process each line without a PID belongs to, and which exits are real.

    On stderr, strace prints `[pid N]` only while it traces several processes. So a line without it belongs to
    the one process alive, and the first process is anonymous until it makes a call beside a child. It goes by
    a negative number throughout.

    The program writes to stderr too, and may print what passes for an exit. So a process that exits is only
    *leaving*: it goes on if it makes another call, unless its PID was given out anew or a new run has begun.
    """

    def __init__(self, parser: Parser) -> None:
        self.names: dict[int, str] = {}
        self._skip, self._unfollowed = parser.skip, parser.continuity.unfollowed
        """The line of each child's birth, for as long as nothing shows that strace ran with -f."""
        self._follows = False
        self._live: dict[int, None] = {}
        self._leaving: dict[int, int] = {}
        self._ended_early: dict[int, None] = {}
        """Processes that were ended because the stream fell idle."""
        self._aliases: dict[int, int] = {}
        self._first = NO_PID
        self._first_is_blocked = False
        self._children: set[int] = set()
        self._newborn: int | None = None
        self._row = 0
        self._added: list[tuple[int, int, int, int]] = []
        """Ends to insert: before which row, and their action, process and line."""

    def assign(self, events: Events, is_execve: NDArray[np.bool_]) -> Events:
        rows = np.flatnonzero(events[:, ev.ACTION] <= ev.IGNORED)
        actions, pids = events[rows, ev.ACTION], events[rows, ev.PROCESS]
        alone = actions >= ev.ENDED
        changes = (np.diff(pids, prepend=NO_PID - 1) != 0) | alone | np.roll(alone, 1)
        firsts = np.flatnonzero(changes)
        lengths = np.diff(firsts, append=len(rows))
        heads = rows[firsts]
        runs = heads, pids[firsts], actions[firsts], actions[firsts + lengths - 1], events[heads, ev.LINE]
        owners = list(map(self._owner, *(run.tolist() for run in runs), is_execve[heads].tolist()))
        events[rows, ev.PROCESS] = np.repeat(np.array(owners, np.int64), lengths)
        events[rows[actions == ev.ENDED], ev.ACTION] = ev.IGNORED
        places, added = self._take_added()
        return np.insert(events, places, added, axis=0) if len(added) else events

    def release(self, before_line: float) -> Events:
        """Ends the processes that have been leaving since before a line."""
        for owner in [owner for owner, line in self._leaving.items() if line < before_line]:
            self._ended_early[int(self.names.get(owner, owner))] = None
            self._end(owner)
        while len(self._ended_early) > MAX_LEAVING:
            del self._ended_early[next(iter(self._ended_early))]
        return self._take_added()[1]

    def _take_added(self) -> tuple[NDArray[np.int64], Events]:
        added, self._added = np.array(self._added, np.int64).reshape(-1, 4), []
        events = np.zeros((len(added), ev.COLUMNS), np.int64)
        events[:, [ev.ACTION, ev.PROCESS, ev.LINE]] = added[:, 1:]
        return added[:, 0], events

    def _owner(self, row: int, pid: int, action: int, last_action: int, line: int, is_execve: bool) -> int:
        """The process of a run of events under one PID. An IGNORED event announces a new process."""
        if pid in self._live and pid >= 0 and action < ev.ENDED:
            return pid
        self._row = row
        anonymous = self._first in self._live and self._first not in self.names
        if action == ev.IGNORED:
            self._announce(pid, line)
            if anonymous:
                self._children.add(pid)
            return pid
        if pid == NO_PID:
            owner = self._sole_process(action, line, is_execve)
        else:
            self._note_following()
            if anonymous and pid not in self._children:
                if action == ev.RESULT or not self._first_is_blocked:
                    self.names[self._first], self._aliases[pid] = str(pid), self._first
                    self._children.clear()
                else:
                    self._children.add(pid)
            owner = self._aliases.get(pid, pid)
        if owner == self._first:
            self._first_is_blocked = last_action == ev.BEGUN
        if owner == self._newborn:
            self._newborn = None
        if action == ev.ENDED:
            self._leave(owner, line)
            return owner
        if owner in self._leaving:
            self._skip(ev.OUTPUT, self._leaving.pop(owner))
        elif owner in self._ended_early:
            del self._ended_early[owner]
            self._skip(ev.REVIVED, line)
        self._live[owner] = None
        return owner

    def _announce(self, pid: int, line: int) -> None:
        """Notes a child. `line` is that of a fork's result, or 0 for "Process N attached"."""
        if not line and self._live:
            self._note_following()
        self._ended_early.pop(pid, None)
        has_left = (owner := self._aliases.get(pid, pid)) in self._leaving
        if has_left:
            self._end(owner)
        if line and not self._follows:
            self._unfollowed[pid] = line
        elif not (line and has_left) and pid not in self._live:
            self._newborn = pid

    def _note_following(self) -> None:
        if self._unfollowed:
            self._newborn = next(reversed(self._unfollowed))
            self._unfollowed.clear()
        self._follows = True

    def _sole_process(self, action: int, line: int, is_execve: bool) -> int:
        if self._live:
            return next(iter(self._live))
        if self._newborn is not None:
            return self._newborn
        if self._leaving and not is_execve:
            return next(reversed(self._leaving))
        if action != ev.ENDED:
            if self._ended_early and not is_execve:
                self._skip(ev.REVIVED, line)
            self._ended_early.clear()
            for owner in list(self._leaving):
                self._end(owner)
            self._first -= 1
            self._children.clear()
        return self._first

    def _leave(self, owner: int, line: int) -> None:
        if owner in self._live:
            del self._live[owner]
            self._leaving[owner] = line
        if len(self._leaving) > MAX_LEAVING:
            self._end(next(iter(self._leaving)))

    def _end(self, owner: int) -> None:
        self._added.append((self._row, ev.ENDED, owner, self._leaving.pop(owner)))
        if owner in self.names:
            self._aliases.pop(int(self.names[owner]), None)
