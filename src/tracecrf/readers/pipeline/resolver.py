"""Follows each process's program, parent, working directory and descriptors, to name its calls' objects."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.objects import (
    MEMO_SIZE,
    NO_DETAIL,
    Detail,
    ObjectTable,
    Who,
)
from tracecrf.readers.pipeline.parser import (
    ACTION,
    BEGUN,
    CALL,
    CALLED,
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
from tracecrf.readers.pipeline.scanning import SECOND
from tracecrf.readers.pipeline.tasks import Family, Task
from tracecrf.traces import ACTIONS, NO_OBJECT, Object, Process

MAX_DESCRIPTOR = 4096
MAX_UNSEEN = 4096
"""How many children may be remembered that have made no call yet."""
FORK_EVENTS, FORK_TIME = 10_000, 2 * SECOND
"""How long later events wait for a fork to return, and so to say whose child they belong to."""
NO_RESULT = -1
FILE_ACTIONS = ("read", "write")
DESCRIPTOR_VERBS = (*FILE_ACTIONS, "dup")
PLAIN_VERBS = frozenset(ACTIONS) - {"run"}
Column = NDArray[np.int64]
_COLUMNS = np.array([[ACTION], [PROCESS], [DETAIL], [EXTRA]])


class _PlainNumbers(dict[Detail, int]):
    """The number of a detail's object, negated unless it is a file's; or 0 if the process has to be asked."""

    def __init__(self, table: ObjectTable) -> None:
        self.table = table

    def __missing__(self, detail: Detail) -> int:
        number = 0
        if detail.known and detail.verb in PLAIN_VERBS and not (detail.who or detail.cwd):
            number = self.table[detail.known] * (1 if detail.verb in FILE_ACTIONS else -1)
        self[detail] = number
        return number


def _worth_following(numbers: Column, actions: Column, processes: Column, results: Column) -> Column:
    """Nearly all calls are whole and plain. Of those, only an `open` counts, until its descriptor's next."""
    is_needed = (numbers == 0) | (actions != CALLED)
    opens = np.flatnonzero(~is_needed & (numbers > 0) & (results >= 0) & (results < MAX_DESCRIPTOR))[::-1]
    stretches = is_needed.cumsum()[opens]
    uses = (processes[opens] * MAX_DESCRIPTOR + results[opens]) * len(numbers) + stretches
    is_needed[opens[np.unique(uses, return_index=True)[1]]] = True
    return np.flatnonzero(is_needed)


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
        self._numbers = _PlainNumbers(parser.vocabulary.objects)
        self._has_named = self._has_failed = False

    @property
    def has_objects(self) -> bool:
        return self._parser.expects_objects and (self._has_named or not self._has_failed)

    def resolve(self, events: Events, table: ObjectTable, patient: bool) -> Events:
        while len(self._unseen) > MAX_UNSEEN:
            self.forget([next(iter(self._unseen))])
        events = np.concatenate([self.held, events]) if len(self.held) else events
        rows = np.flatnonzero(events[:, DETAIL] | (events[:, ACTION] == ENDED))
        ready = self._join_forks(events, rows[events[rows, ACTION] == BEGUN], patient)
        self._events, self.held, self._past = events[:ready], events[ready:].copy(), {}
        rows = rows[: rows.searchsorted(ready)]
        actions, processes, keys, results = columns = events[rows, _COLUMNS]
        details = list(map(self._parser.details.pop, keys.tolist(), repeat(NO_DETAIL)))
        numbers = np.fromiter(map(self._plain(table).__getitem__, details), np.int64, len(details))
        chosen = _worth_following(numbers, actions, processes, results)
        work = np.vstack([chosen, rows[chosen], numbers[chosen], columns[:, chosen]]).tolist()
        for at, row, number, action, process, _, result in zip(*work, strict=True):
            detail, task = details[at], self._tasks.get(process)
            if task and number and not action:
                task.files[result] = detail.name
            elif action or not task or detail is not task.idle:
                numbers[at] = table[self._follow(row, action, process, result, detail)]
        events[rows, DETAIL] = abs(numbers)
        if not self._has_named:
            found = [table.objects[number] for number in np.unique(abs(numbers)).tolist()]
            self._has_named = any(item.name for item in found)
            self._has_failed |= any(item.action not in ("", "submit") for item in found)
        return self._events

    def _plain(self, table: ObjectTable) -> _PlainNumbers:
        if self._numbers.table is not table or len(self._numbers) > MEMO_SIZE:
            self._numbers = _PlainNumbers(table)
        return self._numbers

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

    def _join_forks(self, events: Events, rows: Column, patient: bool) -> int:
        """Gives each fork its result at its start. Returns how many events need not wait for one."""
        details = self._parser.details
        for row, key in zip(rows.tolist(), events[rows, DETAIL].tolist(), strict=True):
            if (fork := details.get(key, NO_DETAIL)).verb != "fork" or events[row, EXTRA] != NO_RESULT:
                continue
            later = events[row + 1 : row + FORK_EVENTS]
            is_own = (later[:, PROCESS] == events[row, PROCESS]) & (later[:, ACTION] <= ENDED)
            decisive = np.flatnonzero(is_own | (later[:, TIME] > events[row, TIME] + FORK_TIME))
            if not len(decisive) and patient and len(later) < FORK_EVENTS - 1:
                return row
            if len(decisive) and is_own[decisive[0]] and (end := later[decisive[0]])[ACTION] == RESULT:
                rest = details.pop(int(end[DETAIL]), NO_DETAIL)
                details[key] = rest if rest.name else fork  # An old strace shows the flags late.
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

    def _follow(self, row: int, action: int, process: int, result: int, detail: Detail) -> Object:
        verb, who, error = detail.verb, detail.who, self._events.item(row, ERROR)
        if action >= ENDED:
            self._note(row, action, process, result, detail)
            return NO_OBJECT
        if who:
            self._identify(row, process, who, False, verb == "run" and action != BEGUN and not error)
        is_launch = verb == "run" and not self._tasks and not self._is_running(process, row)
        task = self._tasks.get(process) or self._task(process)
        if is_launch and not task.process.parent:
            task.process = replace(task.process, is_launch=True)
        if detail.cwd:
            task.cwd[0] = detail.cwd
        elif who and not verb:
            task.idle = detail
        begun, task.begun = task.begun, None
        is_paired = action == RESULT and begun and begun[0] == self._events.item(row, CALL)
        if begun and is_paired and begun[1].verb:
            _, detail, found, before = begun
            verb = detail.verb
            if error and verb == "run":
                self._leave(process, row).process = before
        elif verb == "run" and action == RESULT and not is_paired and self._drops_result(process, row):
            return NO_OBJECT
        else:
            found, before = detail.known or task.name(detail), task.process
            # In a trace, a call that never returns has no error. So a program is run as soon as it is tried.
            if verb == "run" and not error:
                self._leave(process, row).process = before.running(found.name)
                if self.family and task.leader is not None:
                    self.family.tasks[f"{self.family.pid} ran"] = task.copy()
        if action == BEGUN and not (verb == "fork" and result != NO_RESULT):
            task.begun = self._events.item(row, CALL), detail, found, before
        elif error:
            pass
        elif verb in DESCRIPTOR_VERBS and 0 <= result < MAX_DESCRIPTOR:
            task.files[result] = found.name
        elif verb == "chdir":
            task.cwd[0] = found.name
        elif verb == "user":
            self._leave(process, row).process = replace(task.process, user=detail.name)
        elif verb == "fork" and result > 0:
            self._fork(
                row, process, task.child(self._parser.process_name(result), process, detail.name), result
            )
        return found if verb in ACTIONS else NO_OBJECT

    def _note(self, row: int, action: int, process: int, result: int, detail: Detail) -> None:
        """Follows an event that is no call."""
        if action == NOTED:
            self._events[row, ACTION] = IGNORED
        if action == ENDED:
            self._leave(process, row)
            line, heir = self._heirs.get(process, (0, None))
            self.forget([process])
            if heir and self._events[row, LINE] < line:
                self._add(process, heir)
        elif detail.verb == "supersede":
            self._supersede(row, process, result)
        elif detail.who and action in (IGNORED, NOTED):
            task, is_new = self._tasks.get(process), detail.verb == "attach"
            if task and action == NOTED and detail.who.workload not in ("", task.process.workload):
                self._events[row, ACTION] = ENDED  # A trace has one workload.
                self._leave(process, row)
                self.forget([process])
            self._identify(row, process, detail.who, is_new, False)
            if detail.cwd:
                self._tasks[process].cwd[0] = detail.cwd

    def _fork(self, row: int, parent: int, child: Task, process: int) -> None:
        if self.family and parent < 0:
            self.family.tasks[str(process)] = child.copy()
        if self._is_running(process, row):  # It keeps its program, as its trace does.
            self._heirs[process] = self._events.item(row, LINE), child
            running = self._leave(process, row)
            running.process = replace(running.process, parent=child.process.parent)
        else:
            self._add(process, child)

    def _add(self, process: int, task: Task) -> None:
        self._tasks[process], self._unseen[process] = task, None

    def _drops_result(self, process: int, row: int) -> bool:
        """Whether a result with no start is left out of the middle of a trace."""
        return self._parser.stray_results != CALLED and self._is_running(process, row)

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
            if is_new and not (task.process.program or task.process.parent):
                task.process = replace(task.process, is_launch=True)
        if who.workload and who.workload != task.process.workload:
            self._leave(process, row - 1).process = replace(task.process, workload=who.workload)
        task.who, task.idle = who, None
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
