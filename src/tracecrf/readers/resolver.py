"""Follows each process's program, parent, working directory and descriptors, to name its calls' objects."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tracecrf.readers.objects import AT_FDCWD, NO_DETAIL, UNREADABLE, Detail, ObjectTable, Who, join
from tracecrf.readers.parser import (
    ACTION,
    BEGUN,
    CALL,
    DETAIL,
    ENDED,
    ERROR,
    EXTRA,
    IGNORED,
    LINE,
    NO_EVENTS,
    NOTED,
    PROCESS,
    RESULT,
    TIME,
    Events,
    Parser,
)
from tracecrf.readers.scanning import SECOND
from tracecrf.traces import ACTIONS, NO_OBJECT, Object, Process

MAX_ANCESTORS = 8
MAX_DESCRIPTOR = 4096
MAX_UNSEEN = 4096
"""How many children may be remembered that have made no call yet."""
FORK_EVENTS, FORK_TIME = 10_000, 2 * SECOND
"""How long later events wait for a fork to return, and so to say whose child they belong to."""
NO_RESULT = -1
FILE_ACTIONS = ("read", "write")
SIMPLE = frozenset(["", *ACTIONS]) - {"run"}
"""The verbs of nearly all calls, which change no more than a descriptor."""


@dataclass(slots=True)
class Task:
    """A thread. Those that share a working directory or descriptors share the list or dictionary."""

    process: Process
    cwd: list[str] = field(default_factory=lambda: [""])
    files: dict[int, str] = field(default_factory=dict)
    leader: int | None = None
    """The main thread, if that is another."""
    begun: tuple[int, Detail, Object, Process] | None = None
    """The call that has not returned, its detail and object, and the process before it."""
    who: Who | None = None
    """What the log last said of it."""

    def child(self, pid: str, own_id: int, shares: str) -> "Task":
        parent = self.process if self.leader is None else self.process.parent or self.process
        return Task(
            Process(pid, self.process.program, self.process.user, _cut(parent, MAX_ANCESTORS)),
            self.cwd if "fs" in shares else self.cwd.copy(),
            self.files if "files" in shares else self.files.copy(),
            (own_id if self.leader is None else self.leader) if "thread" in shares else None,
        )

    def path(self, name: str, folder: int | str) -> str:
        if isinstance(folder, int):
            folder = self.cwd[0] if folder == AT_FDCWD else self.files.get(folder, "")
        return join(folder, name) if name else folder

    def name(self, detail: Detail) -> Object:
        if detail.verb in ("", "fork", "user"):
            return NO_OBJECT
        old_name = detail.old_name and self.path(detail.old_name, detail.old_folder)
        return Object(detail.verb, self.path(detail.name, detail.folder), old_name)

    def copy(self) -> "Task":
        return replace(self, cwd=self.cwd.copy(), files=self.files.copy())


@dataclass
class Family:
    """What the files of `strace -ff` hand down: one holds a fork, and another the child's calls."""

    tasks: dict[str, Task]
    """Shared by the files: each child at its birth, by PID, and each thread once it has run a program."""
    pid: str
    """Of this file."""
    taken: dict[str, Task | None] = field(default_factory=dict)

    def take(self, key: str) -> Task | None:
        task = self.taken[key] = self.tasks.get(key)
        return task and task.copy()

    @property
    def is_current(self) -> bool:
        return all(self.tasks.get(key) == task for key, task in self.taken.items())


def _cut(process: Process, depth: int) -> Process:
    if process.parent is None:
        return process
    parent = _cut(process.parent, depth - 1) if depth > 1 else None
    return process if parent is process.parent else replace(process, parent=parent)


class Resolver:
    """Takes events in order, and replaces each DETAIL by the number of the call's object."""

    def __init__(self, parser: Parser) -> None:
        self.held = NO_EVENTS
        self.family: Family | None = None
        self._parser = parser
        self._tasks: dict[int, Task] = {}
        self._unseen: dict[int, None] = {}
        self._heirs: dict[int, tuple[int, Task]] = {}
        """Children that have the PID of a process whose end is yet to be confirmed, and their lines."""
        self._past: dict[int, list[tuple[int, Process]]] = {}
        """What the processes that changed in this block were, up to which row."""
        self._events = NO_EVENTS
        self._has_named = self._has_failed = False

    @property
    def has_objects(self) -> bool:
        return self._parser.expects_objects and (self._has_named or not self._has_failed)

    def resolve(self, events: Events, table: ObjectTable, patient: bool) -> Events:
        while len(self._unseen) > MAX_UNSEEN:
            self.forget([next(iter(self._unseen))])
        events = np.concatenate([self.held, events]) if len(self.held) else events
        ready = self._join_forks(events, patient)
        self._events, self.held, self._past = events[:ready], events[ready:].copy(), {}
        events, tasks, details = self._events, self._tasks, self._parser.details
        rows = np.flatnonzero((events[:, DETAIL] != 0) | (events[:, ACTION] == ENDED))
        columns = events[rows].T[[ACTION, PROCESS, ERROR, EXTRA, DETAIL]].tolist()
        numbers = []
        for row, action, process, error, result, key in zip(rows.tolist(), *columns, strict=True):
            detail = details.pop(key, NO_DETAIL)
            verb, _, _, _, _, cwd, who, found = detail
            task = tasks.get(process)
            if task is None or action or verb not in SIMPLE or (who and who is not task.who):
                found = self._follow(row, action, process, error, result, detail)
            else:
                if cwd:
                    task.cwd[0] = cwd
                found = found or task.name(detail)
                if 0 <= result < MAX_DESCRIPTOR and verb in FILE_ACTIONS:
                    task.files[result] = found[1]
            numbers.append(table[found])
        events[rows, DETAIL] = numbers
        events[rows[events[rows, ACTION] == NOTED], ACTION] = IGNORED
        self._has_named = self._has_named or any(numbers)
        return events

    def process_at(self, process: int, row: int) -> Process:
        """Before a call of the last block."""
        self._unseen.pop(process, None)
        for until, past in self._past.get(process, ()):
            if row <= until:
                return past
        return self._task(process).process

    def forget(self, processes: Iterable[int]) -> None:
        for process in processes:
            for table in (self._tasks, self._unseen, self._heirs):
                table.pop(process, None)

    def _join_forks(self, events: Events, patient: bool) -> int:
        """Gives each fork its result at its start. Returns how many events need not wait for one."""
        details = self._parser.details
        rows = np.flatnonzero((events[:, ACTION] == BEGUN) & (events[:, DETAIL] != 0))
        for row, key in zip(rows.tolist(), events[rows, DETAIL].tolist(), strict=True):
            if details.get(key, NO_DETAIL).verb != "fork" or events[row, EXTRA] != NO_RESULT:
                continue
            later = events[row + 1 : row + FORK_EVENTS]
            is_own = (later[:, PROCESS] == events[row, PROCESS]) & (later[:, ACTION] <= ENDED)
            decisive = np.flatnonzero(is_own | (later[:, TIME] > events[row, TIME] + FORK_TIME))
            if not len(decisive) and patient and len(later) < FORK_EVENTS - 1:
                return row
            if len(decisive) and is_own[decisive[0]] and (end := later[decisive[0]])[ACTION] == RESULT:
                rest = details.pop(int(end[DETAIL]), NO_DETAIL)
                details[key] = rest if rest.name else details[key]  # An old strace shows the flags late.
                events[row, EXTRA], end[DETAIL] = max(end[EXTRA], 0), 0
        return len(events)

    def _task(self, process: int) -> Task:
        if process not in self._tasks:
            task = Task(Process(self._parser.process_name(process)))
            if self.family and process < 0:
                task = self.family.take(self.family.pid) or Task(Process(self.family.pid))
            self._tasks[process] = task
        return self._tasks[process]

    def _leave(self, process: int, row: int) -> Task:
        """Notes what a process was, up to and including a row."""
        task = self._task(process)
        self._past.setdefault(process, []).append((row, task.process))
        return task

    def _follow(self, row: int, action: int, process: int, error: int, result: int, detail: Detail) -> Object:
        self._has_failed |= detail is UNREADABLE
        if detail.verb == "supersede":
            self._supersede(row, process, result)
        if action > ENDED and not (detail.who and action in (IGNORED, NOTED)):
            return NO_OBJECT
        if action == ENDED:
            self._leave(process, row)
            line, heir = self._heirs.get(process, (0, None))
            self.forget([process])
            if heir and self._events[row, LINE] < line:
                self._add(process, heir)
            return NO_OBJECT
        if detail.who:
            has_run = detail.verb == "run" and action != BEGUN and not error
            self._identify(row, process, detail.who, detail.verb == "attach", has_run)
        task = self._task(process)
        if detail.cwd:
            task.cwd[0] = detail.cwd
        if action > ENDED:
            return NO_OBJECT
        begun, task.begun = task.begun, None
        call = self._events.item(row, CALL)
        if action == RESULT and begun and begun[0] == call and begun[1].verb:
            _, detail, found, before = begun
            if error and detail.verb == "run":
                self._leave(process, row).process = before
        else:
            found, before = detail.known or task.name(detail), task.process
            # In a trace, a call that never returns has no error. So a program is run as soon as it is tried.
            if detail.verb == "run" and not error:
                self._leave(process, row).process = replace(before, program=found.name)
                if self.family and task.leader is not None:
                    self.family.tasks[f"{self.family.pid} ran"] = task.copy()
        if action == BEGUN and not (detail.verb == "fork" and result != NO_RESULT):
            task.begun = call, detail, found, before
        elif not error:
            self._succeed(row, process, detail, found.name, result)
        return found if detail.verb in ACTIONS else NO_OBJECT

    def _succeed(self, row: int, process: int, detail: Detail, path: str, result: int) -> None:
        task = self._tasks[process]
        if detail.verb in (*FILE_ACTIONS, "dup") and 0 <= result < MAX_DESCRIPTOR:
            task.files[result] = path
        elif detail.verb == "chdir":
            task.cwd[0] = path
        elif detail.verb == "user":
            self._leave(process, row).process = replace(task.process, user=detail.name)
        elif detail.verb == "fork" and result > 0:
            child = task.child(self._parser.process_name(result), process, detail.name)
            if self.family and process < 0:
                self.family.tasks[str(result)] = child.copy()
            if self._is_running(result, row):  # It keeps its program, as its trace does.
                self._heirs[result] = int(self._events[row, LINE]), child
                running = self._leave(result, row)
                running.process = replace(running.process, parent=child.process.parent)
            else:
                self._add(result, child)

    def _add(self, process: int, task: Task) -> None:
        self._tasks[process], self._unseen[process] = task, None

    def _is_running(self, process: int, row: int) -> bool:
        actions = self._events[:row, ACTION][self._events[:row, PROCESS] == process]
        if len(actions := actions[actions <= ENDED]):
            return bool(actions[-1] != ENDED)
        return process in self._tasks and process not in self._unseen

    def _identify(self, row: int, process: int, who: Who, is_new: bool, has_run: bool) -> None:
        """Only a call changes a program, so what the log says of it counts for a new process alone."""
        task = self._tasks.get(process)
        if task is None or (is_new and not self._is_running(process, row)):
            task = self._tasks[process] = self._descend(process, who, "" if has_run else who.program)
        task.who = who
        if who.user and who.user != task.process.user:
            self._leave(process, row - 1).process = replace(task.process, user=who.user)

    def _descend(self, process: int, who: Who, program: str) -> Task:
        parser, pid = self._parser, self._parser.process_name(process)
        is_thread = who.leader is not None and parser.neighbour(process, who.leader) != process
        if (origin_pid := who.leader if is_thread else who.parent) is None:
            return Task(Process(pid, program))
        origin = parser.neighbour(process, origin_pid)
        creator = self._tasks.get(origin) or Task(Process(parser.process_name(origin) or str(origin_pid)))
        task = creator.child(pid, origin, "thread fs files" * is_thread)
        # The path that the creator ran is better than what the log calls both.
        is_same = is_thread or (creator.who is not None and creator.who.program == program)
        if program and not (is_same and task.process.program):
            task.process = replace(task.process, program=program)
        return task

    def _supersede(self, row: int, thread: int, leader: int) -> None:
        """A thread has run a program, which goes on under the leader's PID, in a new trace."""
        task = self._leave(thread, row)
        leader = leader if task.leader is None else task.leader
        task = (self.family and self.family.take(f"{thread} ran")) or task
        if leader != NO_RESULT:
            old = self._leave(leader, row).process
            self._add(leader, Task(replace(old, program=task.process.program), task.cwd, task.files))
            self._events[row, [ACTION, PROCESS]] = ENDED, leader
