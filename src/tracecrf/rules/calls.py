"""What the rules look at in each call: who made it, its window, its object and whether it failed."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel
from tracecrf.rules.keys import Keys, key_of
from tracecrf.rules.workloads import Segments, Workload, with_user_name
from tracecrf.traces import Object, Source, Traces

INWARD = re.compile(
    r"futex\w*|restart_syscall|pause|(clock_)?nanosleep\w*|p?poll\w*|(_new|p)?select\w*|epoll_p?wait2?"
    r"|sched_(yield|get\w+|setaffinity)|rt_sig(procmask|suspend|timedwait\w*|return|action)|sigaltstack"
    r"|set_robust_list|set_tid_address|rseq|prctl|exit|exit_group|brk|mmap2?|munmap|mprotect|madvise|membarrier"
    r"|clock_get\w+|time|times|get(timeofday|pid|ppid|tid|cpu|rusage|random)"
)
"""Calls with which a thread sets itself up, waits, keeps time and tends its memory. Windows omit them."""

ORDINARY = re.compile(
    r"p?(read|write)(v2?|64)?|(send|recv)(to|from|m?msg)|sendfile\w*|splice|copy_file_range|_?l?lseek|close\w*"
    r"|\w*sync\w*|f(truncate|chmod|chown|advise|allocate|cntl|lock)\w*|readahead|truncate\w*|utime\w*|shutdown"
    r"|\w*stat(at|fs|x)?(64)?|f?access\w*|readlink\w*|get\w+|setsockopt|epoll_\w+|(timer|event)fd\w*|mremap"
    r"|uname|sysinfo|umask|wait\w+|alarm|setitimer|f?chdir"
)
"""Calls that ask, or that work on what is open already. A program's first use of one says little."""

_MISSING = ("ENOENT", "ENOTDIR")
_REFUSED = ("EACCES", "EPERM", "ECONNREFUSED")
_SHIFT = 11
"""A call's key is shifted out of a window's after six calls."""
_ODD = 0x9E3779B97F4A7C15
_RECALLED, _RECALLED_CALLS = 64, 1024
_RECENT_OBJECTS = 12
_MOMENT_BITS = 42

_CURSOR = np.dtype(
    [
        ("window", np.uint64),
        ("whole", np.uint64),
        ("calls", np.int64),
        ("unremarkable", np.int64),
        *((name, np.uint16, (_RECALLED, 2)) for name in ("order", "probing")),
    ]
)
"""The keys of a process's last window and of all its calls so far, and caches of what raised two counts."""
_FRESH = bytes(_CURSOR.itemsize)

Positions = NDArray[np.int64]
Stream = tuple[str, Workload]
"""A workload in one recording, with all its processes and threads together."""


class History:
    """What is kept of each process, and of each stream, from one batch of calls to the next."""

    def __init__(self) -> None:
        self.cursors: dict[int, bytes] = {}
        self.objects: dict[int, tuple[Object, ...]] = {}
        self.clocks: dict[Stream, int] = {}
        """How many calls each has made."""
        self.recordings: dict[str, int] = {}
        """Their numbers, in the order in which they came."""

    def begin(self, traces: Traces, ids: list[int], remarkable: re.Pattern[str] | None = None) -> "Calls":
        """A window is remarkable if it has a `remarkable` call; by default, any that is not ordinary."""
        for source in np.unique(traces.source_ids).tolist():
            self.recordings.setdefault(recording_of(traces.sources[source]), len(self.recordings))
        cursors = np.frombuffer(bytearray().join([self.cursors.get(one, _FRESH) for one in ids]), _CURSOR)
        call_keys, outward, marked = (v.take(traces.calls) for v in _describe(traces.vocabulary, remarkable))
        window_keys, plain = np.empty_like(call_keys), np.empty_like(outward)
        _hash_windows(cursors, call_keys, outward, marked, traces.offsets, window_keys, plain)
        return Calls(traces, ids, self, cursors, call_keys, window_keys, outward, plain)

    def end(self, calls: "Calls") -> None:
        """After every rule has seen them."""
        self.cursors.update(zip(calls.ids, calls.cursors.view(f"V{len(_FRESH)}").tolist(), strict=True))
        for trace in np.unique(calls.owners(calls.with_objects)).tolist():
            self.objects[calls.ids[trace]] = calls.recent_objects(calls.traces.offsets[trace + 1] - 1)
        counts = np.bincount(calls.segment_streams[0], np.diff(calls.segments.offsets))
        for stream, count in zip(calls.streams, counts.tolist(), strict=True):
            self.clocks[stream] = self.clocks.get(stream, 0) + int(count)

    def whole_keys(self, ids: Iterable[int]) -> Keys:
        """Of all the calls of each process."""
        return np.frombuffer(b"".join(self.cursors.get(one, _FRESH) for one in ids), _CURSOR)["whole"]

    def forget(self, ids: Iterable[int]) -> None:
        for one in ids:
            self.cursors.pop(one, None)
            self.objects.pop(one, None)


@dataclass(frozen=True, eq=False)
class Calls:
    """One batch. A position is an index into its calls, and the arrays have an entry per call."""

    traces: Traces
    ids: list[int]
    """Per trace, the number by which its process is known from batch to batch."""
    history: History
    cursors: NDArray
    """Per trace, after its last call."""
    call_keys: Keys
    window_keys: Keys
    outward: NDArray[np.bool_]
    unremarkable: NDArray[np.bool_]
    """Of the window that ends here."""

    @cached_property
    def segments(self) -> Segments:
        return Segments.of(self.traces)

    @cached_property
    def actor_ids(self) -> NDArray[np.int32]:
        return self.segments.per_call(self.segments.actor_ids)

    @cached_property
    def objects(self) -> NDArray[np.uint32]:
        objects = self.traces.objects
        return np.zeros(len(self.outward), np.uint32) if objects is None else objects

    @cached_property
    def with_objects(self) -> Positions:
        return np.flatnonzero(self.objects)

    @cached_property
    def with_found_objects(self) -> Positions:
        """Looking for a file that is not there is no use of it."""
        return self.with_objects[~self._failed_with(_MISSING, self.with_objects)]

    @cached_property
    def failed(self) -> Positions:
        """As calls fail for someone who is looking around."""
        errors = np.zeros(0, np.int64) if self.traces.errors is None else np.flatnonzero(self.traces.errors)
        return errors[self._failed_with(_MISSING + _REFUSED, errors)]

    @cached_property
    def times(self) -> NDArray:
        """Or if the log lacks some, other numbers that rise with them."""
        traces = self.traces
        if traces.times is not None and np.isfinite(traces.times).all():
            return traces.times
        return np.arange(len(traces.calls)) if traces.lines is None else traces.lines

    def owners(self, positions: Positions) -> NDArray[np.int64]:
        return np.searchsorted(self.traces.offsets, positions, side="right") - 1

    def workload_at(self, position: int) -> Workload:
        return self.segments.actors[self.actor_ids[position]].workload

    def names(self, positions: Positions) -> list[str]:
        return [self.traces.vocabulary[call] for call in self.traces.calls[positions].tolist()]

    def named(
        self, pattern: re.Pattern[str], positions: Positions | slice = slice(None)
    ) -> NDArray[np.bool_]:
        return _matches(self.traces.vocabulary, pattern).take(self.traces.calls[positions])

    def uses(self, positions: Positions) -> tuple[list[tuple[int, Object]], NDArray[np.int64]]:
        """The pairs of an actor's number and an object at these calls, and which pair each call has."""
        pairs = self.actor_ids[positions].astype(np.int64) << 32 | self.objects[positions]
        distinct, inverse = np.unique(pairs, return_inverse=True)
        table = self.traces.object_table
        return [(pair >> 32, table[pair & 0xFFFFFFFF]) for pair in distinct.tolist()], inverse

    def recent_objects(self, position: int) -> tuple[Object, ...]:
        """The last few of a process, up to and including this call."""
        trace = int(self.traces.offsets.searchsorted(position, side="right")) - 1
        first, stop = self.with_objects.searchsorted([self.traces.offsets[trace], position + 1]).tolist()
        own = self.objects[self.with_objects[max(first, stop - _RECENT_OBJECTS) : stop]].tolist()
        earlier = self._earlier_objects[trace]
        return (*earlier, *(self.traces.object_table[item] for item in own))[-_RECENT_OBJECTS:]

    @cached_property
    def _earlier_objects(self) -> list[tuple[Object, ...]]:
        return [self.history.objects.get(one, ()) for one in self.ids]

    def process_clocks(self, positions: Positions) -> NDArray[np.int64]:
        """How many calls the process had made before each of these."""
        owners = self.owners(positions)
        return self.cursors["calls"][owners] + positions - self.traces.offsets[owners + 1]

    def repeats(self, cache: str, positions: Positions, keys: Keys) -> NDArray[np.bool_]:
        """Whether each of these calls has the key of a recent one. A loop is no further evidence."""
        return _recall(self.cursors[cache], self.owners(positions), self.process_clocks(positions), keys)

    @cached_property
    def segment_streams(self) -> tuple[NDArray[np.int64], list[Stream]]:
        segments, sources = self.segments, self.traces.sources
        workloads = [with_user_name(actor.workload) for actor in segments.actors]
        pairs = zip(
            self.traces.source_ids[segments.traces].tolist(), segments.actor_ids.tolist(), strict=True
        )
        numbers: dict[Stream, int] = {}
        streams = ((recording_of(sources[source]), workloads[actor]) for source, actor in pairs)
        return np.array([numbers.setdefault(stream, len(numbers)) for stream in streams], np.int64), list(
            numbers
        )

    @property
    def streams(self) -> list[Stream]:
        return self.segment_streams[1]

    def by_stream(self, positions: Positions) -> Iterator[tuple[Stream, NDArray[np.int64]]]:
        """For each stream, indices into `positions`, in the order in which the calls were made."""
        order = np.argsort(moments := self._moments[positions], kind="stable")
        numbers, firsts = np.unique(moments[order] >> _MOMENT_BITS, return_index=True)
        yield from zip(
            (self.streams[number] for number in numbers), np.split(order, firsts[1:]), strict=False
        )

    def stream_clocks(self, stream: Stream, positions: Positions) -> NDArray[np.int64]:
        """How many calls the stream had made before each of these calls of its own."""
        moments, ranked = self._moments[positions], self._sorted_moments
        start = ranked.searchsorted(moments[0] >> _MOMENT_BITS << _MOMENT_BITS)
        return self.history.clocks.get(stream, 0) + ranked.searchsorted(moments) - start

    @cached_property
    def _moments(self) -> NDArray[np.int64]:
        """Numbers that sort by stream, and then by line; or by time, if a recording has several files."""
        traces, lines = self.traces, self.traces.lines
        moments = np.arange(len(traces.calls)) if lines is None else lines.astype(np.int64)
        captures = list(map(recording_of, traces.sources))
        if len(set(captures)) < len(captures):
            moments = np.unique(self.times, return_inverse=True)[1]
        return self.segments.per_call(self.segment_streams[0] << _MOMENT_BITS) | moments

    @cached_property
    def _sorted_moments(self) -> NDArray[np.int64]:
        return np.sort(self._moments)

    def _failed_with(self, names: tuple[str, ...], positions: Positions) -> NDArray[np.bool_]:
        if self.traces.errors is None:
            return np.zeros(len(positions), bool)
        return np.array([name in names for name in self.traces.error_names]).take(
            self.traces.errors[positions]
        )


def recording_of(source: Source) -> str:
    return source.capture or source.path


@lru_cache(32)
def _matches(names: tuple[str, ...], pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    return np.array([bool(pattern.fullmatch(name)) for name in names], bool)


@lru_cache(4)
def _describe(names: tuple[str, ...], remarkable: re.Pattern[str] | None) -> tuple[NDArray, ...]:
    keys = np.array([key_of(0, name) for name in names], np.uint64)
    return (
        keys,
        ~_matches(names, INWARD),
        _matches(names, remarkable) if remarkable else ~_matches(names, ORDINARY),
    )


@kernel
def _hash_windows(
    cursors: NDArray,
    keys: NDArray,
    outward: NDArray,
    remarkable: NDArray,
    offsets: NDArray,
    windows: NDArray,
    unremarkable: NDArray,
) -> None:
    for trace in range(len(cursors)):
        cursor = cursors[trace]
        window, whole, run = cursor.window, cursor.whole, cursor.unremarkable
        for position in range(offsets[trace], offsets[trace + 1]):
            windows[position] = window << np.uint64(_SHIFT) ^ ~keys[position]
            if outward[position]:
                window, run = windows[position], 0 if remarkable[position] else run + 1
            unremarkable[position] = run * _SHIFT >= 64
            whole = (whole ^ whole >> np.uint64(29) ^ keys[position]) * np.uint64(_ODD)
        cursor.window, cursor.whole, cursor.unremarkable = window, whole, run
        cursor.calls += offsets[trace + 1] - offsets[trace]


@kernel
def _recall(caches: NDArray, owners: NDArray, calls: NDArray, keys: NDArray) -> NDArray:
    # An entry holds 16 bits of a key, and the call, modulo 2 ** 16, at which it expires.
    found = np.empty(len(keys), np.bool_)
    for at in range(len(keys)):
        mixed = np.int64(keys[at] * np.uint64(_ODD) >> np.uint64(32))
        entry, tag = caches[owners[at], (mixed >> 16) * _RECALLED >> 16], mixed & 0xFFFF
        found[at] = entry[0] == tag and (np.int64(entry[1]) - calls[at]) & 0xFFFF <= _RECALLED_CALLS
        entry[0], entry[1] = tag, (calls[at] + _RECALLED_CALLS) & 0xFFFF
    return found
