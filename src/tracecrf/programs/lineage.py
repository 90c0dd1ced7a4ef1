"""Which program made each call, and which program started that one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.traces import Process, Traces

_VERSION = re.compile(r"(?<=\D)[-.\d]+$")
_KERNEL_NAME = 15
"""Some logs have only the kernel's name for a process, which is cut to this length."""


class Lineage(NamedTuple):
    program: str
    """Its `program_name`; "" if unknown."""
    starter: str | None
    """The nearest ancestor that is another program. None for a process that has no known parent."""


@dataclass(frozen=True, eq=False)
class Stints:
    """The traces, cut after each call that starts a program. The arrays have an entry per stint."""

    offsets: NDArray[np.int64]
    traces: list[int]
    processes: list[Process]
    lineage_ids: NDArray[np.int32]
    lineages: list[Lineage]

    @classmethod
    def of(cls, traces: Traces) -> "Stints":
        table = traces.process_table or [Process(pid) for pid in traces.processes]
        starts = list(zip(traces.offsets.tolist(), range(len(table)), table, strict=False))
        if traces.objects is not None:
            runs = np.flatnonzero(is_run(traces, traces.objects))
            runs = runs if traces.errors is None else runs[traces.errors[runs] == 0]
            owners = np.searchsorted(traces.offsets, runs, side="right") - 1
            for position, trace in zip(runs.tolist(), owners.tolist(), strict=True):
                program = traces.object_table[traces.objects[position]].name
                starts.append((position + 1, trace, replace(table[trace], program=program)))
            starts.sort(key=lambda start: start[:2])
        processes = [process for *_, process in starts]
        numbers: dict[Lineage, int] = {}
        ids = [numbers.setdefault(lineage_of(process), len(numbers)) for process in processes]
        offsets = np.array([*(start[0] for start in starts), len(traces.calls)])
        return cls(offsets, [start[1] for start in starts], processes, np.array(ids, np.int32), list(numbers))

    def per_call(self) -> NDArray[np.int32]:
        """Indices into `lineages`."""
        return np.repeat(self.lineage_ids, np.diff(self.offsets))

    def process_at(self, position: int) -> Process:
        """As it was when it made this call."""
        return self.processes[int(np.searchsorted(self.offsets, position, side="right")) - 1]

    def latest(self) -> list[Process]:
        """Each trace's process after its last call."""
        return list(dict(zip(self.traces, self.processes, strict=True)).values())


def is_run(traces: Traces, objects: NDArray[np.uint32]) -> NDArray[np.bool_]:
    return np.array([item.action == "run" for item in traces.object_table])[objects]


@lru_cache(4096)
def program_name(path: str) -> str:
    """What a program is known by: `php-cgi` for `/usr/bin/php-cgi8.2`."""
    return _VERSION.sub("", path.rpartition("/")[2][:_KERNEL_NAME])


def ancestors(process: Process) -> Iterator[Process]:
    while process.parent:
        yield (process := process.parent)


def is_launch(lineage: Lineage) -> bool:
    """Whether the log says nothing of who this is, as before the first program of a recording starts."""
    return lineage == ("", None)


def lineage_of(process: Process) -> Lineage:
    program = program_name(process.program)
    if not process.parent:
        return Lineage(program, None)
    others = (name for older in ancestors(process) if (name := program_name(older.program)) != program)
    return Lineage(program, next(others, ""))
