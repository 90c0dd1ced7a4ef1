"""Follows each process's program, parent, working directory and descriptors, to name its calls' objects."""

import re
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress, pairwise, repeat
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.objects import FORKS, LAYOUTS, Caller, Detail, key_of
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Column, Events
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import SECOND, Scanner
from tracecrf.readers.pipeline.tasks import Family, Task
from tracecrf.traces import ACTIONS, NO_OBJECT, Object, Process

MAX_WITHOUT_TRACE = 1 << 15
"""How many processes are remembered that have made no call yet, or none since they were set aside."""
FORK_EVENTS, FORK_TIME = 10_000, 2 * SECOND
"""How long later events wait for a fork to return, and so to say whose child they belong to."""
NO_RESULT = -1
OPENS = ("read", "write", "open", "dup")
WITH_RESULTS = ["close", "creat", *(call for call in LAYOUTS if LAYOUTS[call][0] in ("open", "dup", "fork"))]
"""The calls whose events name a descriptor or a child."""
REPLACED = re.compile(r"(;[0-9a-f]{8}|\.dpkg-(new|tmp)|\.#prelink#\.\w+)?( \(deleted\))?$")
"""What the kernel shows after a running program's path, once rpm, dpkg or prelink has replaced the file."""
NOTHING, OBJECT, CALLER, MORE = range(4)
KINDS = {NoneType: NOTHING, str: OBJECT, Object: OBJECT, Caller: CALLER, Detail: MORE}
"""How much a detail says, by the type that `Detail.simplified` gives it."""
SKIP, SET_DESCRIPTOR, FOLLOW = range(3)
"""What Python has to do for an event."""


@Scanner
def choose_steps(events: Events, kinds: Column, numbers: Column, latest: Column, steps: Column) -> None:
    """Python need not follow a call whose object is known, nor a caller that is the same as before.

    `latest` caches each process's last row with a detail. A miss only costs time.
    """
    for row in range(len(events)):
        action, process, detail = events[row, ev.ACTION], events[row, ev.PROCESS], events[row, ev.DETAIL]
        if detail == ev.CLOSES:
            steps[row] = SET_DESCRIPTOR
        elif detail or action == ev.ENDED:
            steps[row] = SET_DESCRIPTOR if action == ev.CALLED and kinds[detail] == OBJECT else FOLLOW
            before, latest[process % len(latest)] = latest[process % len(latest)], row
            if before < 0 or events[before, ev.PROCESS] != process or action > ev.RESULT:
                continue
            earlier, previous = events[before, ev.DETAIL], events[before, ev.ACTION]
            resumes = previous == ev.BEGUN and events[before, ev.CALL] == events[row, ev.CALL]
            if resumes and action == ev.RESULT and kinds[detail] <= kinds[earlier] == OBJECT:
                steps[before], steps[row], events[row, ev.DETAIL] = SKIP, SET_DESCRIPTOR, earlier
            elif kinds[detail] == CALLER and numbers[detail] == numbers[earlier] and previous == ev.CALLED:
                steps[row] = SKIP


@Scanner
def drop_steps(events: Events, has_result: NDArray[np.bool_], later: Column, steps: Column) -> None:
    """Between two calls that are followed, only the last change to each descriptor matters."""
    stretch = 1
    for row in range(len(events) - 1, -1, -1):
        stretch += steps[row] == FOLLOW
        if steps[row] == SET_DESCRIPTOR:
            process, descriptor = events[row, ev.PROCESS], events[row, ev.EXTRA]
            use = later[((process & 0xFFFF) * 31 + descriptor) % len(later)]
            is_undone = use[0] == stretch and use[1] == process and use[2] == descriptor
            if is_undone or descriptor < 0 or not has_result[events[row, ev.CALL]]:
                steps[row] = SKIP
            else:
                use[0], use[1], use[2] = stretch, process, descriptor


class Resolver:
    """Takes events in order, and replaces each DETAIL by the number of the call's object."""

    def __init__(self, parser: Parser, family: Family | None) -> None:
        self.held = ev.NO_EVENTS
        self._parser, self._family = parser, family
        self._tasks: dict[int, Task] = {}
        self._without_trace: OrderedDict[int, None] = OrderedDict()
        self._successors: dict[int, tuple[int, Task]] = {}
        """Children that have the PID of a process whose end is yet to be confirmed, and their lines."""
        self._past: dict[int, list[tuple[int, Process]]] = {}
        """What the processes that changed in this block were, up to which row."""
        self._events, self._row = ev.NO_EVENTS, 0
        self._rows: dict[int, list[int]] = {}
        self._by_process: tuple[Column, Column] | None = None
        self._has_named = self._has_hidden = False

    @property
    def has_objects(self) -> bool:
        return self._parser.expects_objects and (self._has_named or not self._has_hidden)

    def resolve(self, events: Events, patient: bool) -> Events:
        """Unless `patient`, no event waits for a fork to return."""
        while len(self._without_trace) > MAX_WITHOUT_TRACE:
            self._drop(next(iter(self._without_trace)))
        events = np.concatenate([self.held, events]) if len(self.held) else events
        self._events, self._rows, self._by_process, self._past = events, {}, None, {}
        ready = self._join_forks(patient)
        events, self.held = events[:ready], events[ready:].copy()
        details, kinds, numbers = self._take_details(events)
        steps, has_result = np.zeros(ready, np.int64), self._parser.words_among(WITH_RESULTS)
        choose_steps(events, kinds, numbers, np.full(1021, -1), steps)
        drop_steps(events, has_result, np.zeros((1021, 3), np.int64), steps)
        numbers[kinds >= CALLER] = 0
        rows, table = np.flatnonzero(steps), self._parser.context.objects
        columns = events[rows].T[[ev.ACTION, ev.PROCESS, ev.CALL, ev.EXTRA, ev.DETAIL]]
        columns = np.vstack([rows, steps[rows], columns])
        for self._row, step, action, process, call, result, at in zip(*columns.tolist(), strict=True):
            if step == SET_DESCRIPTOR:
                self._task(process).files.own[result] = getattr(details[at], "name", details[at])
                continue
            detail = Detail.expanded(details[at])
            if action >= ev.ENDED:
                self._note(action, process, result, detail)
            else:
                result = result if detail.result is None else detail.result
                found = self._follow(action, process, call, result if has_result[call] else NO_RESULT, detail)
                numbers[at] = table[key_of(found)]
        events[:, ev.DETAIL] = numbers[events[:, ev.DETAIL]]
        return events

    def _take_details(self, events: Events) -> tuple[list[Any], Column, Column]:
        """The details that DETAIL now indexes, their kinds, and each one's object number or caller's hash."""
        rows = np.flatnonzero(events[:, ev.DETAIL] > 0)
        keys = events[rows, ev.DETAIL].tolist()
        details: list[Any] = [None, *map(self._parser.details.pop, keys, repeat(None)), None]
        events[rows, ev.DETAIL] = np.arange(1, len(rows) + 1)
        kinds = np.frombuffer(bytes(map(KINDS.__getitem__, map(type, details))), np.int8).astype(np.int64)
        numbers = np.zeros(len(details), np.int64)
        callers = (getattr(detail, "caller", detail) for detail in compress(details, bytes(kinds >= CALLER)))
        numbers[kinds >= CALLER] = np.fromiter(map(hash, callers), np.int64)
        objects = self._parser.context.objects.numbers(compress(details, bytes(kinds == OBJECT)))
        numbers[kinds == OBJECT] = np.fromiter(objects, np.int64)
        self._has_named |= OBJECT in kinds
        details[ev.CLOSES] = ""
        return details, kinds, numbers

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
        for table in (self._tasks, self._without_trace, self._successors):
            table.pop(process, None)

    def _rows_of(self, process: int) -> list[int]:
        """The process's calls and ends in this block."""
        if self._by_process is None:
            rows = np.flatnonzero(self._events[:, ev.ACTION] <= ev.ENDED)
            rows = rows[np.argsort(self._events[rows, ev.PROCESS], kind="stable")]
            self._by_process = self._events[rows, ev.PROCESS], rows
        if process not in self._rows:
            owners, rows = self._by_process
            self._rows[process] = rows[slice(*owners.searchsorted([process, process + 1]))].tolist()
        return self._rows[process]

    def _is_running(self, process: int) -> bool:
        rows = self._rows_of(process)
        if before := bisect_left(rows, self._row):
            return bool(self._events.item(rows[before - 1], ev.ACTION) != ev.ENDED)
        return process in self._tasks and process not in self._without_trace

    def _join_forks(self, patient: bool) -> int:
        """Gives each fork its result at its start. Returns how many events need not wait for one."""
        details, events = self._parser.details, self._events
        rows = np.flatnonzero((events[:, ev.ACTION] == ev.BEGUN) & self._parser.names_one_of(events, FORKS))
        for row, key in zip(rows.tolist(), events[rows, ev.DETAIL].tolist(), strict=True):
            fork = Detail.expanded(details.get(key))
            if fork.verb != "fork" or events[row, ev.EXTRA] != NO_RESULT:
                continue
            own = self._rows_of(events.item(row, ev.PROCESS))
            end = own[at] if (at := bisect_left(own, row + 1)) < len(own) else len(events)
            if end - row >= FORK_EVENTS or events[row:end, ev.TIME].max() > events[row, ev.TIME] + FORK_TIME:
                continue
            if end == len(events) and patient:
                return row
            if end < len(events) and events[end, ev.ACTION] == ev.RESULT:
                rest = Detail.expanded(details.pop(events.item(end, ev.DETAIL), None))
                details[key] = rest if rest.name else fork  # An old strace shows the flags late.
                events[row, ev.EXTRA], events[end, ev.DETAIL] = max(events[end, ev.EXTRA], 0), 0
        return len(events)

    def _task(self, process: int) -> Task:
        if process not in self._tasks:
            task = Task(Process(self._parser.process_name(process)))
            if self._family and process < 0:
                task = self._family.take(self._family.pid) or Task(Process(self._family.pid))
            self._tasks[process] = task
        return self._tasks[process]

    def _add(self, process: int, task: Task) -> None:
        self._tasks[process], self._without_trace[process] = task, None

    def _checkpoint(self, process: int, rows_back: int = 0) -> Task:
        """Notes what a process was up to and including the current row, before it is changed."""
        task = self._task(process)
        self._past.setdefault(process, []).append((self._row - rows_back, task.process))
        return task

    def _follow(self, action: int, process: int, call: int, result: int, detail: Detail) -> Object:
        error, runs = self._events.item(self._row, ev.ERROR), detail.verb == "run"
        if detail.caller:
            self._identify(process, detail.caller, has_run=runs and action != ev.BEGUN and not error)
        is_launch = runs and not self._tasks and not self._is_running(process)
        task = self._task(process)
        if is_launch and not task.process.parent:
            task.process = replace(task.process, is_launch=True)
        task.cwd[0] = detail.cwd or task.cwd[0]
        begun, task.begun = task.begun, None
        found, before = None, task.process
        if begun and action == ev.RESULT and begun[0] == call:
            detail, found = _joined(begun[1], begun[2], detail)
            if begun[1].verb == "run":
                before = self._checkpoint(process).process = begun[3]
        elif runs and action == ev.RESULT and self._drops_result(process):
            return NO_OBJECT
        verb, found = detail.verb, found or task.object_of(detail)
        if action == ev.BEGUN and not (verb == "fork" and result != NO_RESULT):
            task.begun = call, detail, found, before
        elif verb and not error:
            self._apply(process, result, detail, found)
        # In a trace, a call that never returns has no error. So a program is run as soon as it is tried.
        if verb == "run" and not error:
            self._checkpoint(process).process = before.running(found.name)
            if self._family and task.leader is not None:
                self._family.tasks[f"{self._family.pid} ran"] = task.copy()
        if found.action not in ACTIONS:
            return NO_OBJECT
        self._has_named |= bool(found.name)
        self._has_hidden |= not found.name and verb != "submit"
        return found

    def _drops_result(self, process: int) -> bool:
        """Whether a result with no start is left out of the middle of a trace."""
        return self._parser.stray_results != ev.CALLED and self._is_running(process)

    def _apply(self, process: int, result: int, detail: Detail, found: Object) -> None:
        """What a call that succeeded does to its process."""
        task, verb = self._tasks[process], detail.verb
        if verb in OPENS and result >= 0:
            task.files.own[result] = task.behind(found.name) or found.name
        elif verb == "close" and isinstance(detail.folder, int):
            task.files.own[detail.folder] = ""
        elif verb == "chdir" and task.cwd[0] != (folder := found.real_name or found.name):
            task.cwd[0] = folder
            if self._family and process < 0:
                self._family.note_chdir(task)
        elif verb == "unshare":
            task.unshare(detail.name)
        elif verb == "user":
            self._checkpoint(process).process = replace(task.process, user=detail.name)
        elif verb == "fork" and result > 0:
            child = task.child(self._parser.process_name(result), process, detail.name)
            if self._family and process < 0:
                self._family.note_fork(task, child)
            self._start(result, child)

    def _start(self, process: int, child: Task) -> None:
        if self._is_running(process):  # It keeps its program, as its trace does.
            self._successors[process] = self._events.item(self._row, ev.LINE), child
            running, born = self._checkpoint(process), child.process
            running.process = replace(running.process, parent=born.parent, is_thread=born.is_thread)
        else:
            self._add(process, child)

    def _note(self, action: int, process: int, result: int, detail: Detail) -> None:
        """Follows an event that is no call."""
        if action == ev.NOTED:
            self._events[self._row, ev.ACTION] = ev.IGNORED
        if action == ev.ENDED:
            self._checkpoint(process)
            line, successor = self._successors.get(process, (0, None))
            self._drop(process)
            if successor and self._events[self._row, ev.LINE] < line:
                self._add(process, successor)
        elif detail.verb == "supersede":
            self._supersede(process, result)
        elif detail.caller and action in (ev.IGNORED, ev.NOTED):
            task = self._tasks.get(process)
            if task and action == ev.NOTED and detail.caller.workload not in ("", task.process.workload):
                self._checkpoint(process)
                self._end_trace(process)  # A trace has one workload.
            self._identify(process, detail.caller, is_new=detail.verb == "attach")
            task = self._tasks[process]
            task.cwd[0] = detail.cwd or task.cwd[0]
            task.files.own.update(detail.files or {})

    def _end_trace(self, process: int) -> None:
        """Turns the current event into the end of this process's trace."""
        insort(self._rows_of(process), self._row)
        self._events[self._row, [ev.ACTION, ev.PROCESS]] = ev.ENDED, process

    def _identify(self, process: int, caller: Caller, is_new: bool = False, has_run: bool = False) -> None:
        """Only a call changes a program, so the program that the log names counts only for a new process."""
        task = self._tasks.get(process)
        if task and task.caller is caller and not is_new and caller.user == task.process.user:
            return
        if task and task.caller and process in self._without_trace and not has_run:
            is_new |= task.caller.program != caller.program  # Its PID was given out anew.
        if task is None or (is_new and not self._is_running(process)):
            task = self._tasks[process] = self._descend(process, caller, "" if has_run else caller.program)
            if is_new and not (task.process.program or task.process.parent):
                task.process = replace(task.process, is_launch=True)
        task.caller = caller
        user, workload = caller.user or task.process.user, caller.workload or task.process.workload
        if user != task.process.user or workload != task.process.workload:
            self._checkpoint(process, rows_back=1)
            task.process = replace(task.process, user=user, workload=workload)

    def _descend(self, process: int, caller: Caller, program: str) -> Task:
        """A task whose fork the log does not show, from the parent or main thread that the log names."""
        parser, pid = self._parser, self._parser.process_name(process)
        installed = REPLACED.sub("", program)
        is_thread = caller.leader is not None and parser.neighbour(process, caller.leader) != process
        if (origin_pid := caller.leader if is_thread else caller.parent) is None:
            return Task(Process(pid, installed, caller.user, workload=caller.workload))
        origin = parser.neighbour(process, origin_pid)
        creator = self._tasks.get(origin) or Task(Process(parser.process_name(origin) or str(origin_pid)))
        task = creator.child(pid, origin, "thread fs files" * is_thread)
        # If the log gives both the same name, the path that the creator ran is the better one.
        is_same = is_thread or (creator.caller and REPLACED.sub("", creator.caller.program) == installed)
        if program and not (is_same and task.process.program):
            task.process = replace(task.process, program=installed)
        return task

    def _supersede(self, thread: int, leader: int) -> None:
        """A thread has run a program, which goes on under the leader's PID, in a new trace."""
        task = self._checkpoint(thread)
        leader = leader if task.leader is None else task.leader
        if self._family:
            task, self._family.has_threads = self._family.take(f"{thread} ran") or task, False
        if leader != NO_RESULT:
            old = self._checkpoint(leader).process
            self._add(leader, Task(old.running(task.process.program), task.cwd, task.files))
            self._end_trace(leader)


def _joined(start: Detail, found: Object, end: Detail) -> tuple[Detail, Object | None]:
    """The detail of a call that was logged in two parts, and its object if the start has settled that."""
    if end.verb and not start.name:
        return end, None
    if end.real_name and not start.real_name:
        return replace(start, real_name=end.real_name), None
    return start, found
