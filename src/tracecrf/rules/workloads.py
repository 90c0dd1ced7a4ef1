"""Who made each call: the workload, and the program that started it."""

import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.traces import Process, Traces

_VERSION = re.compile(r"(?<=\D)[-.\d]+$")
_KERNEL_NAME = 15
"""Some logs have only the kernel's name for a process, which is cut to this length."""


class Workload(NamedTuple):
    """What has a profile of its own. A part that the log does not name is ""."""

    name: str = ""
    """The unit, container or cgroup."""
    program: str = ""
    user: str = ""

    def __str__(self) -> str:
        who = (self.program or "an unnamed program") + (f" as {self.user}" if self.user else "")
        return f"{who} in {self.name}" if self.name else who


class Actor(NamedTuple):
    """All that decides how a process is judged."""

    workload: Workload
    starter: Workload | None = None
    """The nearest ancestor that is another program. None for a process that has no known parent."""
    is_launch: bool = False

    @classmethod
    def of(cls, process: Process) -> "Actor":
        own = workload_of(process)
        others = (other for other in map(workload_of, ancestors(process)) if other.program != own.program)
        return cls(own, next(others, Workload()) if process.parent else None, process.is_launch)


@dataclass(frozen=True, eq=False)
class Segments:
    """The traces, cut wherever the program or the user changes. The arrays have an entry per segment."""

    offsets: NDArray[np.int64]
    traces: list[int]
    processes: list[Process]
    actor_ids: NDArray[np.int64]
    actors: list[Actor]

    @classmethod
    def of(cls, traces: Traces) -> "Segments":
        table = list(traces.process_table or [Process(pid) for pid in traces.processes])
        starts = traces.offsets.tolist()
        changes = [(trace, starts[trace], "", "") for trace in range(len(table))]
        for trace, process in enumerate(table):
            changes += [(trace, starts[trace] + calls, "user", user) for calls, user in process.later_users]
        if traces.objects is not None:
            objects = traces.object_table
            runs = np.flatnonzero(np.array([item.action == "run" for item in objects]).take(traces.objects))
            runs = runs if traces.errors is None else runs[traces.errors[runs] == 0]
            owners = traces.offsets.searchsorted(runs, side="right") - 1
            for position, trace in zip(runs.tolist(), owners.tolist(), strict=True):
                changes.append((trace, position + 1, "run", objects[traces.objects[position]].name))
        changes.sort()
        processes = []
        for trace, _, change, value in changes:
            if change == "run":
                table[trace] = table[trace].running(value)
            elif change == "user":
                table[trace] = replace(table[trace], user=value)
            processes.append(table[trace])
        numbers: dict[Actor, int] = {}
        ids = [numbers.setdefault(Actor.of(process), len(numbers)) for process in processes]
        offsets = np.array([*(change[1] for change in changes), len(traces.calls)])
        return cls(offsets, [change[0] for change in changes], processes, np.array(ids, int), list(numbers))

    def at(self, positions: NDArray[np.int64] | int) -> NDArray[np.int64]:
        """The segment of each of these calls."""
        return self.offsets[1:].searchsorted(positions, side="right")

    def latest(self) -> list[Process]:
        """Each trace's process after its last call."""
        return list(dict(zip(self.traces, self.processes, strict=True)).values())


@lru_cache(4096)
def program_name(path: str) -> str:
    """What a program is known by: `php-cgi` for `/usr/bin/php-cgi8.2`."""
    return _VERSION.sub("", path.rpartition("/")[2][:_KERNEL_NAME])


def workload_of(process: Process) -> Workload:
    return Workload(process.workload, program_name(process.program), process.user)


def ancestors(process: Process) -> Iterator[Process]:
    while process.parent:
        yield (process := process.parent)


@lru_cache(4096)
def with_user_name(workload: Workload) -> Workload:
    """One log may give a user by name and, after a setuid, by number. Training takes the two for one."""
    with suppress(KeyError, ValueError, OverflowError):
        return workload._replace(user=pwd.getpwuid(int(workload.user)).pw_name)
    return workload


def spellings_of(user: str) -> set[str]:
    """A user's name and number on this host."""
    with suppress(KeyError, ValueError, OverflowError):
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        return {entry.pw_name, str(entry.pw_uid)}
    return {user}
