"""Follows each process's program, parent, working directory and descriptors, to name its calls' objects."""

import re
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.objects import LAYOUTS, NO_DETAIL, Caller, Detail, ObjectTable, key_of
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import SECOND, Scanner
from tracecrf.readers.pipeline.tasks import Family, Task
from tracecrf.traces import ACTIONS, NO_OBJECT, Object, Process

MAX_WITHOUT_TRACE = 1 << 15
"""How many processes are remembered that have made no call yet, or none since they were set aside."""
FORK_EVENTS, FORK_TIME = 10_000, 2 * SECOND
"""How long later events wait for a fork to return, and so to say whose child they belong to."""
NO_RESULT = -1
CALLS_WITH_RESULTS = [
    "close",
    "creat",
    *(call for call in LAYOUTS if LAYOUTS[call][0] in ("open", "dup", "fork")),
]
"""Their events name a descriptor or a child."""
OPENS = ("read", "write", "open", "dup")
REPLACED = re.compile(r"(;[0-9a-f]{8}|\.dpkg-(new|tmp)|\.#prelink#\.\w+)?( \(deleted\))?$")
"""What the kernel shows after a running program's path, once rpm, dpkg or prelink has replaced the file."""
SET_DESCRIPTOR, FOLLOW = 1, 2
_COLUMNS = [ev.ACTION, ev.PROCESS, ev.CALL, ev.EXTRA]
Column = NDArray[np.int64]
Flags = NDArray[np.bool_]


@Scanner
def choose_rows(
    events: Events, numbers: Column, has_result: Flags, later: Column, steps: NDArray[np.int8]
) -> None:
    """Most calls need no following: they open or close a descriptor at most, and its next use undoes that."""
    stretch = 1
    for row in range(len(events) - 1, -1, -1):
        action, process, descriptor = events[row, ev.ACTION], events[row, ev.PROCESS], events[row, ev.EXTRA]
        if events[row, ev.DETAIL] == ev.CLOSES or (numbers[row] and action == ev.CALLED):
            if descriptor >= 0 and has_result[events[row, ev.CALL]]:
                use = later[((process & 0xFFFF) * 31 + descriptor) & (len(later) - 1)]
                if use[0] != stretch or use[1] != process or use[2] != descriptor:
                    steps[row], use[0], use[1], use[2] = SET_DESCRIPTOR, stretch, process, descriptor
        elif events[row, ev.DETAIL] or action == ev.ENDED:
            steps[row] = FOLLOW
            stretch += 1


class Resolver:
    """Takes events in order, and replaces each DETAIL by the number of the call's object."""

    def __init__(self, parser: Parser) -> None:
        self.held = ev.NO_EVENTS
        self.family: Family | None = None
        self._parser = parser
        self._tasks: dict[int, Task] = {}
        self._without_trace: OrderedDict[int, None] = OrderedDict()
        self._heirs: dict[int, tuple[int, Task]] = {}
        """Children that have the PID of a process whose end is yet to be confirmed, and their lines."""
        self._past: dict[int, list[tuple[int, Process]]] = {}
        """What the processes that changed in this block were, up to which row."""
        self._events = ev.NO_EVENTS
        self._rows: dict[int, list[int]] | None = None
        self._has_named = self._has_hidden = False

    @property
    def has_objects(self) -> bool:
        return self._parser.expects_objects and (self._has_named or not self._has_hidden)

    def resolve(self, events: Events, table: ObjectTable, patient: bool) -> Events:
        while len(self._without_trace) > MAX_WITHOUT_TRACE:
            self._drop(next(iter(self._without_trace)))
        events = np.concatenate([self.held, events]) if len(self.held) else events
        self._events, self._rows, self._past = events, None, {}
        rows = np.flatnonzero(events[:, ev.DETAIL] > 0)
        ready = self._join_forks(rows[events[rows, ev.ACTION] == ev.BEGUN], patient)
        events, self.held, rows = events[:ready], events[ready:].copy(), rows[: rows.searchsorted(ready)]

        details = list(map(self._parser.details.pop, events[rows, ev.DETAIL].tolist(), repeat(NO_DETAIL)))
        is_object = ~np.frombuffer(bytes(map(isinstance, details, repeat(Detail))), np.bool_)
        found: Iterable[Any] = compress(details, is_object.tobytes())
        numbers, places = np.zeros(ready, np.int64), np.full(ready, -1)
        numbers[rows[is_object]] = np.fromiter(map(table.__getitem__, found), np.int64, is_object.sum())
        places[rows] = np.arange(len(rows))
        self._has_named |= bool(is_object.any())

        steps, has_result = np.zeros(ready, np.int8), self._parser.words_among(CALLS_WITH_RESULTS)
        choose_rows(events, numbers, has_result, np.zeros((1024, 3), np.int64), steps)
        rows = np.flatnonzero(steps)
        columns = np.vstack([rows, steps[rows], places[rows], events[rows].T[_COLUMNS]]).tolist()
        for row, step, place, action, process, call, result in zip(*columns, strict=True):
            detail, task = details[place] if place >= 0 else NO_DETAIL, self._tasks.get(process)
            if task and detail is task.idle and not action:
                continue
            if not isinstance(detail, Detail):
                detail = Detail("read", detail) if isinstance(detail, str) else Detail(*detail[:2])
            if step == SET_DESCRIPTOR:
                (task or self._task(process)).files[result] = detail.name
            elif action >= ev.ENDED:
                self._note(row, action, process, result, detail)
            else:
                result = (
                    NO_RESULT if not has_result[call] else result if detail.result is None else detail.result
                )
                numbers[row] = table[key_of(self._follow(row, action, process, call, result, detail))]
        events[:, ev.DETAIL] = numbers
        return events

    def process_at(self, process: int, row: int) -> Process:
        """Before a call of the last block."""
        self._without_trace.pop(process, None)
        past = self._past.get(process, [])
        at = bisect_left(past, row, key=itemgetter(0))
        return past[at][1] if at < len(past) else self._task(process).process

    def user_changes(self, process: int) -> list[tuple[int, str]]:
        """In the last block: the row after which each takes effect, and the new user."""
        if not (past := self._past.get(process)):
            return []
        states = [*past, (0, self._tasks[process].process)] if process in self._tasks else past
        return [(row, new.user) for (row, old), (_, new) in pairwise(states) if new.user != old.user]

    def set_aside(self, processes: Iterable[int]) -> None:
        """Their traces are over, but they may run on, and so keep their programs and folders."""
        self._without_trace.update((process, None) for process in processes if process in self._tasks)

    def _drop(self, process: int) -> None:
        for table in (self._tasks, self._without_trace, self._heirs):
            table.pop(process, None)

    def _rows_of(self, process: int) -> list[int]:
        """The process's calls and ends in this block."""
        if self._rows is None:
            self._rows = defaultdict(list)
            rows = np.flatnonzero(self._events[:, ev.ACTION] <= ev.ENDED)
            for row, owner in zip(rows.tolist(), self._events[rows, ev.PROCESS].tolist(), strict=True):
                self._rows[owner].append(row)
        return self._rows[process]

    def _is_running(self, process: int, row: int) -> bool:
        rows = self._rows_of(process)
        if before := bisect_left(rows, row):
            return bool(self._events.item(rows[before - 1], ev.ACTION) != ev.ENDED)
        return process in self._tasks and process not in self._without_trace

    def _join_forks(self, rows: Column, patient: bool) -> int:
        """Gives each fork its result at its start. Returns how many events need not wait for one."""
        details, events = self._parser.details, self._events
        for row, key in zip(rows.tolist(), events[rows, ev.DETAIL].tolist(), strict=True):
            fork = details.get(key)
            if not isinstance(fork, Detail) or fork.verb != "fork" or events[row, ev.EXTRA] != NO_RESULT:
                continue
            own = self._rows_of(events.item(row, ev.PROCESS))
            end = own[at] if (at := bisect_left(own, row + 1)) < len(own) else len(events)
            if end - row >= FORK_EVENTS or events[row:end, ev.TIME].max() > events[row, ev.TIME] + FORK_TIME:
                continue
            if end == len(events) and patient:
                return row
            if end < len(events) and events[end, ev.ACTION] == ev.RESULT:
                rest = details.pop(events.item(end, ev.DETAIL), NO_DETAIL)
                details[key] = (
                    rest if isinstance(rest, Detail) and rest.name else fork
                )  # An old strace shows the flags late.
                events[row, ev.EXTRA], events[end, ev.DETAIL] = max(events[end, ev.EXTRA], 0), 0
        return len(events)

    def _task(self, process: int) -> Task:
        if process not in self._tasks:
            task = Task(Process(self._parser.process_name(process)))
            if self.family and process < 0:
                task = self.family.take(self.family.pid) or Task(Process(self.family.pid))
            self._tasks[process] = task
        return self._tasks[process]

    def _add(self, process: int, task: Task) -> None:
        self._tasks[process], self._without_trace[process] = task, None

    def _leave(self, process: int, row: int) -> Task:
        """Notes what a process was, up to and including a row."""
        task = self._task(process)
        self._past.setdefault(process, []).append((row, task.process))
        return task

    def _follow(self, row: int, action: int, process: int, call: int, result: int, detail: Detail) -> Object:
        error, task = self._events.item(row, ev.ERROR), self._tasks.get(process)
        if not task or detail.caller or detail.cwd:
            task = self._caller(row, action, process, detail)
        begun, task.begun = task.begun, None
        found, before = None, task.process
        if begun and action == ev.RESULT and begun[0] == call:
            detail, found = _joined(begun[1], begun[2], detail)
            if begun[1].verb == "run":
                before = self._leave(process, row).process = begun[3]
        elif detail.verb == "run" and action == ev.RESULT and self._drops_result(process, row):
            return NO_OBJECT
        verb, found = detail.verb, found or task.object_of(detail)
        if action == ev.BEGUN and not (verb == "fork" and result != NO_RESULT):
            task.begun = call, detail, found, before
        elif not error:
            self._apply(row, process, result, detail, found)
        # In a trace, a call that never returns has no error. So a program is run as soon as it is tried.
        if verb == "run" and not error:
            self._leave(process, row).process = before.running(found.name)
            if self.family and task.leader is not None:
                self.family.tasks[f"{self.family.pid} ran"] = task.copy()
        if found.action not in ACTIONS:
            return NO_OBJECT
        self._has_named |= bool(found.name)
        self._has_hidden |= not found.name and verb != "submit"
        return found

    def _caller(self, row: int, action: int, process: int, detail: Detail) -> Task:
        """The task that makes a call, with what the detail says of it."""
        if detail.caller:
            has_run = detail.verb == "run" and action != ev.BEGUN and not self._events.item(row, ev.ERROR)
            self._identify(row, process, detail.caller, False, has_run)
        is_launch = detail.verb == "run" and not self._tasks and not self._is_running(process, row)
        task = self._task(process)
        if is_launch and not task.process.parent:
            task.process = replace(task.process, is_launch=True)
        if detail.cwd:
            task.cwd[0] = detail.cwd
        elif detail.caller and not detail.verb:
            task.idle = detail
        return task

    def _apply(self, row: int, process: int, result: int, detail: Detail, found: Object) -> None:
        """What a call that succeeded does to its process."""
        task, verb = self._tasks[process], detail.verb
        if verb in OPENS and result >= 0:
            task.files[result] = task.behind(found.name) or found.name
        elif verb == "close" and isinstance(detail.folder, int):
            task.files[detail.folder] = ""
        elif verb == "chdir" and task.cwd[0] != (folder := found.real_name or found.name):
            task.cwd[0] = folder
            if self.family and process < 0:
                self.family.note_chdir(task)
        elif verb == "unshare":
            task.unshare(detail.name)
        elif verb == "user":
            self._leave(process, row).process = replace(task.process, user=detail.name)
        elif verb == "fork" and result > 0:
            self._fork(
                row, process, task.child(self._parser.process_name(result), process, detail.name), result
            )

    def _fork(self, row: int, parent: int, child: Task, process: int) -> None:
        if self.family and parent < 0:
            self.family.note_fork(self._tasks[parent], child)
        if self._is_running(process, row):  # It keeps its program, as its trace does.
            self._heirs[process] = self._events.item(row, ev.LINE), child
            running, born = self._leave(process, row), child.process
            running.process = replace(running.process, parent=born.parent, is_thread=born.is_thread)
        else:
            self._add(process, child)

    def _drops_result(self, process: int, row: int) -> bool:
        """Whether a result with no start is left out of the middle of a trace."""
        return self._parser.stray_results != ev.CALLED and self._is_running(process, row)

    def _note(self, row: int, action: int, process: int, result: int, detail: Detail) -> None:
        """Follows an event that is no call."""
        if action == ev.NOTED:
            self._events[row, ev.ACTION] = ev.IGNORED
        if action == ev.ENDED:
            self._leave(process, row)
            line, heir = self._heirs.get(process, (0, None))
            self._drop(process)
            if heir and self._events[row, ev.LINE] < line:
                self._add(process, heir)
        elif detail.verb == "supersede":
            self._supersede(row, process, result)
        elif detail.caller and action in (ev.IGNORED, ev.NOTED):
            task = self._tasks.get(process)
            if task and action == ev.NOTED and detail.caller.workload not in ("", task.process.workload):
                self._leave(process, row)
                self._end_trace(row, process)  # A trace has one workload.
            self._identify(row, process, detail.caller, detail.verb == "attach", False)
            task = self._tasks[process]
            task.cwd[0] = detail.cwd or task.cwd[0]
            task.files.update(detail.files or {})

    def _end_trace(self, row: int, process: int) -> None:
        rows = self._rows_of(process)
        rows.insert(bisect_left(rows, row), row)
        self._events[row, [ev.ACTION, ev.PROCESS]] = ev.ENDED, process

    def _identify(self, row: int, process: int, caller: Caller, is_new: bool, has_run: bool) -> None:
        """Only a call changes a program, so what the log says of it counts for a new process alone."""
        task = self._tasks.get(process)
        if task and task.caller is caller and not is_new and caller.user == task.process.user:
            return
        if task and task.caller and process in self._without_trace and not has_run:
            is_new |= task.caller.program != caller.program  # Its PID was given out anew.
        if task is None or (is_new and not self._is_running(process, row)):
            task = self._tasks[process] = self._descend(process, caller, "" if has_run else caller.program)
            if is_new and not (task.process.program or task.process.parent):
                task.process = replace(task.process, is_launch=True)
        task.caller, task.idle = caller, None
        user, workload = caller.user or task.process.user, caller.workload or task.process.workload
        if user != task.process.user or workload != task.process.workload:
            self._leave(process, row - 1).process = replace(task.process, user=user, workload=workload)

    def _descend(self, process: int, caller: Caller, program: str) -> Task:
        parser, pid = self._parser, self._parser.process_name(process)
        installed = REPLACED.sub("", program)
        is_thread = caller.leader is not None and parser.neighbour(process, caller.leader) != process
        if (origin_pid := caller.leader if is_thread else caller.parent) is None:
            return Task(Process(pid, installed, caller.user, workload=caller.workload))
        origin = parser.neighbour(process, origin_pid)
        creator = self._tasks.get(origin) or Task(Process(parser.process_name(origin) or str(origin_pid)))
        task = creator.child(pid, origin, "thread fs files" * is_thread)
        # The path that the creator ran is better than what the log calls both.
        is_same = is_thread or (creator.caller and REPLACED.sub("", creator.caller.program) == installed)
        if program and not (is_same and task.process.program):
            task.process = replace(task.process, program=installed)
        return task

    def _supersede(self, row: int, thread: int, leader: int) -> None:
        """A thread has run a program, which goes on under the leader's PID, in a new trace."""
        task = self._leave(thread, row)
        leader = leader if task.leader is None else task.leader
        if self.family:
            task, self.family.has_threads = self.family.take(f"{thread} ran") or task, False
        if leader != NO_RESULT:
            old = self._leave(leader, row).process
            self._add(leader, Task(old.running(task.process.program), task.cwd, task.files))
            self._end_trace(row, leader)


def _joined(start: Detail, found: Object, end: Detail) -> tuple[Detail, Object | None]:
    """The detail of a call that was logged in two parts, and its object if the start has settled that."""
    if end.verb and not start.name:
        return end, None
    if end.real_name and not start.real_name:
        return replace(start, real_name=end.real_name), None
    return start, found
