"""strace's text, under any mix of its output options."""

import re

import numpy as np

from tracecrf.readers.calls import KNOWN_CALLS, call_name
from tracecrf.readers.parser import (
    ACTION,
    BEGUN,
    CUT_OFF,
    ENDED,
    IGNORED,
    NO_EVENTS,
    PROCESS,
    RESULT,
    Events,
    Parser,
    Unrecognised,
    Vocabulary,
    emit,
)
from tracecrf.readers.strace_lines import NO_PID, OPEN_LINE, PID_COLUMN, scan_strace
from tracecrf.readers.words import known_calls

LINE = re.compile(
    rb"(?P<prefix>(?:\[pid +\d+<[^>]*>\] *|\[[^\]]*\] *|\d+<[^>]*> *|\d[\d:.]*[ \t]+|\(\+ *[\d.]+\) *){0,7})"
    rb"(?:(?P<call>\w+)\((?P<result>.*\)\s+= [-?\d]|.* \.\.\.>$)?"
    rb"|<\.\.\. \w+ resumed>|\+\+\+ (exited|killed)|--- sig)"
)
ATTACHED = re.compile(rb"(?:\S*strace: )?process \d+ attached")


class Strace(Parser):
    kind = "strace"
    is_recording = True
    reports_stray_results = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._owners = Owners()

    @staticmethod
    def recognises(line: bytes) -> bool:
        line = line.lower()
        if line.startswith(b"% time") or (line.endswith(b" syscall") and re.search(rb"calls +errors", line)):
            raise Unrecognised(
                "a `strace -c` summary, which has no order of calls; record with `strace -f -o FILE COMMAND`"
            )
        if match := LINE.match(line):
            if not match["call"]:
                return True
            return match["call"].decode() in KNOWN_CALLS or bool(match["prefix"] and match["result"])
        return ATTACHED.match(line) is not None

    @staticmethod
    def call_name(word: str, architecture: str | None) -> str:
        # strace's spelling of a call that is newer than itself.
        if match := re.fullmatch(r"syscall_(?:0x([0-9a-f]+)|([0-9]+))", word):
            word = match[2] or str(int(match[1], 16))
        return call_name(word, architecture)

    def parse(self, text: bytes) -> Events:
        events = self.vocabulary.buffer
        count = scan_strace(text, events, self.state, self.calls.table, self.errors.table, known_calls())
        if self.state[PID_COLUMN] != 1:
            self._owners.assign(events[:count])
        return events[:count]

    def release(self, final: bool) -> Events:
        if not final or not self.state[OPEN_LINE]:
            return NO_EVENTS
        events = self.vocabulary.buffer
        return events[: emit(events, 0, CUT_OFF, 0, 0, 0, self.state[OPEN_LINE], 0)]

    def process_name(self, process: int) -> str:
        return str(process) if process >= 0 else self._owners.names.get(process, "")


class Owners:
    """Works out whose the lines without a PID are.

    On stderr, strace prints `[pid N]` only while it traces several processes. So a line without it belongs to
    the one process alive, and the first process is anonymous until it speaks beside a child. It goes by a
    negative number throughout.
    """

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._live: dict[int, None] = {}
        self._aliases: dict[int, int] = {}
        self._first = NO_PID
        self._first_is_blocked = False
        self._children: set[int] = set()
        self._newborn: int | None = None

    def assign(self, events: Events) -> None:
        rows = np.flatnonzero(events[:, ACTION] <= IGNORED)
        actions, pids = events[rows, ACTION], events[rows, PROCESS]
        alone = actions >= ENDED
        changes = (np.diff(pids, prepend=NO_PID - 1) != 0) | alone | np.roll(alone, 1)
        firsts = np.flatnonzero(changes)
        lengths = np.diff(firsts, append=len(rows))
        runs = pids[firsts].tolist(), actions[firsts].tolist(), actions[firsts + lengths - 1].tolist()
        owners = np.array(list(map(self._owner, *runs)), np.int64)
        events[rows, PROCESS] = np.repeat(owners, lengths)

    def _owner(self, pid: int, action: int, last_action: int) -> int:
        """The process of a run of events under one PID. An IGNORED event announces a new process."""
        anonymous = self._first in self._live and self._first not in self.names
        if action == IGNORED:
            self._newborn = pid
            if anonymous:
                self._children.add(pid)
            return pid
        if pid == NO_PID:
            owner = self._sole_process(action)
        else:
            if anonymous and pid not in self._children:
                if action == RESULT or not self._first_is_blocked:
                    self.names[self._first], self._aliases[pid] = str(pid), self._first
                    self._children.clear()
                else:
                    self._children.add(pid)
            owner = self._aliases.get(pid, pid)
        if owner == self._first:
            self._first_is_blocked = last_action == BEGUN
        if action == ENDED:
            self._live.pop(owner, None)
            self._newborn = None if owner == self._newborn else self._newborn
            if owner in self.names:
                self._aliases.pop(int(self.names[owner]), None)
        else:
            self._live[owner] = None
        return owner

    def _sole_process(self, action: int) -> int:
        if self._live:
            return next(iter(self._live))
        if self._newborn is not None:
            return self._newborn
        if action != ENDED:
            self._first -= 1
            self._children.clear()
        return self._first
