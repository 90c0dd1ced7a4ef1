"""System-call traces, stored flat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

GAP = "-1"
"""The UNM marker for lost calls. No window crosses it."""

_TRACES_AT_ONCE = 2048
_CALLS_AT_ONCE = 1 << 20

SHORT_SEQUENCE = 32
"""Below this mean length, an index per value is cheaper than a slice per sequence."""


@dataclass(frozen=True)
class Source:
    """One file, or one member of an archive."""

    path: str
    kind: str
    """The format: memory, unm, sequence, strace, audit, sysdig, tracee, perf or table."""
    capture: str | None = None
    """The recording, for formats whose label is true of a recording and not of each process in it."""
    architectures: tuple[str, ...] = ()
    form: str = ""
    """How the file was understood, where its format has several forms."""
    columns: tuple[str, ...] = ()
    """The columns of a table that were used, each as `role=NAME`."""
    has_errors: bool = True
    """Whether the file says which calls failed."""
    has_objects: bool = False
    """Whether the file names the objects of its calls, and they were kept."""
    only_objects: bool = False
    """Whether it was recorded without the calls that have no object."""


ACTIONS = ("read", "write", "remove", "rename", "change", "run", "connect", "bind", "open", "submit")
"""`open` reads or writes, and the log does not say which. `submit` hands unseen work to io_uring."""


class Object(NamedTuple):
    """What a call acts on, or tried to. Creating a file, a folder or a link is a `write`."""

    action: str
    name: str
    """A path, or `127.0.0.1:80`, `[::1]:80`, `@abstract`.

    It is "" if the log does not show the object, and a relative path if it does not show the folder.
    """
    old_name: str = ""
    """The file that is renamed, or that a new link leads to."""
    real_name: str = ""
    """The file that was reached, if the log shows that `name` led to another path."""


NO_OBJECT = Object("", "")


@dataclass(frozen=True, slots=True)
class Process:
    """A process or thread before its first call in a trace. Its successful `run` calls change the program."""

    pid: str
    """For a thread, the thread's own id."""
    program: str = ""
    """The executable's path, or only its name if the log has no more; "" if unknown."""
    user: str = ""
    parent: "Process | None" = None
    """As it was when it started this one. For a thread, the main thread."""
    workload: str = ""
    """The container's image, or else the container, unit or cgroup; "" if the log names none."""
    is_thread: bool = False
    """Whether it is known to be a thread other than the main one."""
    is_launch: bool = False
    """Whether the tracer itself started it, and it has yet to run the command."""
    later_users: tuple[tuple[int, str], ...] = ()
    """Each user that it takes on within its trace, after the number of calls that come before."""

    @property
    def leader(self) -> "Process":
        """The main thread, whose `pid` and `parent` are those of the whole process."""
        return self.parent if self.is_thread and self.parent else self

    def running(self, program: str) -> "Process":
        """The same process after a successful `run`."""
        return replace(self, program=program, is_launch=False)


@dataclass(frozen=True)
class Skipped:
    """Input that was not read. Never holds the text of a line."""

    path: str
    reason: str
    count: int
    """Lines skipped, or 0 for a whole file that is no capture."""
    lines: tuple[int, ...] = ()
    """The first few line numbers."""
    lost_calls: bool = False
    """Whether calls may be missing as a result, as with damaged or cut-off lines."""
    events: int = 0
    """How many events the lines say were lost, where they give a number that we read."""


@dataclass(frozen=True, eq=False)
class Traces:
    """Trace `i` is `calls[offsets[i]:offsets[i + 1]]`, as indices into `vocabulary`."""

    calls: NDArray[np.uint16]
    offsets: NDArray[np.int64]
    vocabulary: tuple[str, ...]
    sources: tuple[Source, ...]
    source_ids: NDArray[np.int32]
    processes: Sequence[str]
    lines: NDArray[np.uint32] | None = None
    """Per call; 0 where unknown."""
    times: NDArray[np.float64] | None = None
    """Per call, in seconds on the log's own clock; NaN where unknown."""
    errors: NDArray[np.uint16] | None = None
    """Per call, as indices into `error_names`; 0 is no known error."""
    error_names: tuple[str, ...] = ("",)
    labels: NDArray[np.int8] | None = None
    """Per trace, from a table's label column: 1 intrusion, 0 normal, -1 not given."""
    skipped: tuple[Skipped, ...] = field(default=())
    kinds: Sequence[str] | None = None
    """Per trace, the attack's name from a table's label; "" for none."""
    objects: NDArray[np.uint32] | None = None
    """Per call, as indices into `object_table`; 0 is none."""
    object_table: Sequence[Object] = (NO_OBJECT,)
    process_table: Sequence[Process] | None = None
    """Per trace."""
    tags: NDArray[np.int8] | None = None
    """Per call, where the data labels calls: 1 intrusive, 0 normal, -1 not given."""

    @classmethod
    def from_calls(cls, sequences: Sequence[Sequence[str | int]]) -> "Traces":
        """Traces from call names or numbers held in memory."""
        ids: dict[str, int] = {}
        calls = [ids.setdefault(str(call), len(ids)) for sequence in sequences for call in sequence]
        return cls(
            calls=np.array(calls, np.uint16),
            offsets=offsets_of([len(sequence) for sequence in sequences]),
            vocabulary=tuple(ids),
            sources=(Source("<memory>", "memory", has_errors=False),),
            source_ids=np.zeros(len(sequences), np.int32),
            processes=[str(number) for number in range(len(sequences))],
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, trace: int) -> list[str]:
        trace = range(len(self))[trace]
        return [self.vocabulary[call] for call in self.calls[self.offsets[trace] : self.offsets[trace + 1]]]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @cached_property
    def names(self) -> list[str]:
        """Each trace's file and process."""
        paths = [self.sources[source].path for source in self.source_ids.tolist()]
        return [
            f"{path}:{process}" if process else path
            for path, process in zip(paths, self.processes, strict=True)
        ]

    @cached_property
    def sequence_ids(self) -> NDArray[np.int64]:
        """A number per trace, in order of first appearance, that traces with the same calls share."""
        return number_sequences(self.calls, self.offsets)

    def take(self, indices: ArrayLike) -> "Traces":
        chosen = np.arange(len(self))[np.asarray(indices) if np.size(indices) else slice(0)]
        return self.stretches(chosen, 0, self.lengths[chosen])

    def stretches(self, chosen: NDArray[np.int64], firsts: ArrayLike, stops: ArrayLike) -> "Traces":
        """Of each chosen trace, the calls that it has from a first one up to a stop."""
        starts, ends = (self.offsets[chosen] + np.clip(at, 0, self.lengths[chosen]) for at in (firsts, stops))
        return self._select(
            chosen,
            offsets_of(ends - starts),
            lambda values: [values[trace] for trace in chosen.tolist()],
            lambda values: take_ranges(values, starts, ends),
        )

    def part(self, traces: slice) -> "Traces":
        """A run of traces, sharing this one's memory."""
        offsets = self.offsets[traces.start : traces.stop + 1]
        calls = slice(offsets[0], offsets[-1])
        return self._select(
            traces, offsets - offsets[0], lambda values: values[traces], lambda values: values[calls]
        )

    def _select(
        self,
        chosen: NDArray[np.int64] | slice,
        offsets: NDArray[np.int64],
        per_trace: Callable[[Sequence], Sequence],
        per_call: Callable[[NDArray], NDArray],
    ) -> "Traces":
        lines, times, errors, objects, tags = (
            None if values is None else per_call(values)
            for values in (self.lines, self.times, self.errors, self.objects, self.tags)
        )
        return replace(
            self,
            calls=per_call(self.calls),
            offsets=offsets,
            source_ids=self.source_ids[chosen],
            processes=per_trace(self.processes),
            lines=lines,
            times=times,
            errors=errors,
            labels=None if self.labels is None else self.labels[chosen],
            kinds=None if self.kinds is None else per_trace(self.kinds),
            objects=objects,
            tags=tags,
            process_table=None if self.process_table is None else per_trace(self.process_table),
        )


def sorted_unique(values: ArrayLike) -> NDArray:
    """`np.unique`, made to sort. Asked for values alone it hashes, which for many is 40 times as slow."""
    return np.unique(values, return_counts=True)[0]


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def batches(offsets: NDArray[np.int64]) -> list[slice]:
    """Runs of whole traces that are small enough to score at once."""
    parts, first = [], 0
    while first < len(offsets) - 1:
        fitting = int(np.searchsorted(offsets, offsets[first] + _CALLS_AT_ONCE, side="right")) - 1
        parts.append(slice(first, max(first + 1, min(fitting, first + _TRACES_AT_ONCE))))
        first = parts[-1].stop
    return parts


def take_sequences(values: NDArray, offsets: NDArray[np.int64], chosen: NDArray[np.int64]) -> NDArray:
    return take_ranges(values, offsets[chosen], offsets[chosen + 1])


def take_ranges(values: NDArray, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray:
    taken = offsets_of(stops - starts)
    if taken[-1] < SHORT_SEQUENCE * len(starts):
        return values[np.repeat(starts - taken[:-1], stops - starts) + np.arange(taken[-1])]
    bounds = zip(starts.tolist(), stops.tolist(), strict=True)
    return np.concatenate([values[:0], *(values[start:stop] for start, stop in bounds)])


def number_sequences(values: NDArray, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    numbers: dict[bytes, int] = {}
    bounds = zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
    return np.array(
        [numbers.setdefault(values[start:stop].tobytes(), len(numbers)) for start, stop in bounds], np.int64
    )
