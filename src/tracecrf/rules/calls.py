"""What the rules look at in each call: who made it, its window, its object and whether it failed."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel
from tracecrf.rules.keys import Keys, contains, key_of
from tracecrf.rules.profile import Baseline, Profile
from tracecrf.rules.states import States
from tracecrf.rules.workloads import Segments, Workload, with_user_name
from tracecrf.traces import Object, Source, Traces, sorted_unique, take_sequences

HOUSEKEEPING = re.compile(
    r"futex\w*|restart_syscall|pause|(clock_)?nanosleep\w*|p?poll\w*|(_new|p)?select\w*|epoll_p?wait2?"
    r"|sched_(yield|get\w+|setaffinity)|rt_sig(procmask|suspend|timedwait\w*|return|action)|sigaltstack"
    r"|set_robust_list|set_tid_address|rseq|prctl|exit|exit_group|brk|mmap2?|munmap|mprotect|madvise|membarrier"
    r"|clock_get\w+|time|times|get(timeofday|pid|ppid|tid|cpu|rusage|random)"
)
"""Calls with which a thread sets itself up, waits, keeps time and manages its memory. Windows omit them."""

ORDINARY = re.compile(
    r"p?(read|write)(v2?|64)?|(send|recv)(to|from|m?msg)|sendfile\w*|splice|copy_file_range|_?l?lseek|close\w*"
    r"|\w*sync\w*|f(truncate|chmod|chown|advise|allocate|cntl|lock)\w*|readahead|truncate\w*|utime\w*|shutdown"
    r"|\w*stat(at|fs|x)?(64)?|f?access\w*|readlink\w*|get\w+|setsockopt|epoll_\w+|(timer|event)fd\w*|mremap"
    r"|uname|sysinfo|umask|wait\w+|alarm|setitimer|f?chdir"
)
"""Calls that only query, or that work on what is open already. A program's first use of one says little."""

_MISSING = ("ENOENT", "ENOTDIR")
_REFUSED = ("EACCES", "EPERM", "ECONNREFUSED")
_SHIFT = 11
"""A call's key is shifted out of a window's after six calls."""
_ODD = 0x9E3779B97F4A7C15
_CACHED_KEYS, _CACHED_FOR_CALLS = 64, 1024
_RECENT_OBJECTS = 12

_STATE = np.dtype(
    [
        ("calls", np.int64),
        # The keys of the process's last window, and of all its calls so far.
        ("window", np.uint64),
        ("whole", np.uint64),
        ("since_sensitive", np.int64),
        # The rank of its gravest new object, and how many other alarms it has raised.
        ("rank", np.float64),
        ("alarms", np.int64),
        # The keys that lately raised these two counts.
        *((name, np.uint16, (_CACHED_KEYS, 2)) for name in ("order", "probing")),
    ]
)

Positions = NDArray[np.int64]
Stream = tuple[str, Workload]
"""A workload in one recording, with all its processes and threads together."""


class History:
    """What is kept of each process, and of each stream, from one batch of calls to the next."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.states = profile, States(_STATE)
        self.objects: dict[int, tuple[Object, ...]] = {}
        self.clocks: dict[Stream, int] = {}
        """How many calls each stream has made."""
        self.recordings: dict[str, int] = {}
        """Their numbers, in the order in which they came."""

    def begin(self, traces: Traces, ids: list[int], sensitive: re.Pattern[str] | None = None) -> "Calls":
        """If no calls are named as `sensitive`, all are that are not ordinary."""
        for source in np.unique(traces.source_ids).tolist():
            self.recordings.setdefault(recording_of(traces.sources[source]), len(self.recordings))
        states, names = self.states[ids], traces.vocabulary
        is_sensitive = _matches(names, sensitive) if sensitive else ~_matches(names, ORDINARY)
        tables = _keys_of(names), _matches(names, HOUSEKEEPING), is_sensitive
        windows = _hash_windows(states, traces.calls, traces.offsets, *tables)
        return Calls(traces, ids, self, states, [self.objects.get(one, ()) for one in ids], *windows)

    def end(self, calls: "Calls") -> None:
        """Call it after every rule has seen the batch."""
        self.states[calls.ids] = calls.states
        for trace in sorted_unique(calls.owners(calls.with_objects)).tolist():
            self.objects[calls.ids[trace]] = calls.recent_objects(calls.traces.offsets[trace + 1] - 1)
        counts = np.bincount(calls.segment_streams, np.diff(calls.segments.offsets))
        for stream, count in zip(calls.streams, counts.tolist(), strict=True):
            self.clocks[stream] = self.clocks.get(stream, 0) + int(count)

    def forget(self, ids: Sequence[int]) -> None:
        self.states.forget(ids)
        for one in ids:
            self.objects.pop(one, None)


@dataclass(frozen=True, eq=False)
class Calls:
    """One batch. A position is an index into its calls."""

    traces: Traces
    ids: list[int]
    """Per trace, the number by which its process is known from batch to batch."""
    history: History
    states: NDArray
    """Per trace, after its last call."""
    earlier_objects: list[tuple[Object, ...]]
    """Per trace, its last few before this batch."""
    window_keys: Keys
    """Per call, of the window that ends there."""
    ends_sensitive_window: NDArray[np.bool_]

    @cached_property
    def segments(self) -> Segments:
        return Segments.of(self.traces)

    @cached_property
    def baselines(self) -> list[Baseline]:
        """Per actor."""
        return list(map(self.history.profile.baseline_for, self.segments.actors))

    @cached_property
    def objects(self) -> NDArray[np.uint32]:
        objects = self.traces.objects
        return np.zeros(len(self.traces.calls), np.uint32) if objects is None else objects

    @cached_property
    def with_objects(self) -> Positions:
        return np.flatnonzero(self.objects != 0)

    @cached_property
    def with_found_objects(self) -> Positions:
        """Looking for a file that is not there is no use of it."""
        return self.with_objects[~self._failed_with(_MISSING, self.with_objects)]

    @cached_property
    def failed(self) -> Positions:
        """The calls whose object was missing, or that were refused."""
        errors = self.traces.errors
        positions = np.zeros(0, np.int64) if errors is None else np.flatnonzero(errors != 0)
        return positions[self._failed_with(_MISSING + _REFUSED, positions)]

    @cached_property
    def lines(self) -> NDArray:
        """Or if the log has none, other numbers that rise with them."""
        return np.arange(len(self.traces.calls)) if self.traces.lines is None else self.traces.lines

    @cached_property
    def times(self) -> NDArray:
        """Or if the log lacks some, the lines."""
        times = self.traces.times
        return times if times is not None and np.isfinite(times).all() else self.lines

    def owners(self, positions: Positions) -> NDArray[np.int64]:
        """The trace of each of these calls."""
        return self.traces.offsets.searchsorted(positions, side="right") - 1

    def owner(self, position: int) -> int:
        return int(self.traces.offsets.searchsorted(position, side="right")) - 1

    def workload_at(self, position: int) -> Workload:
        return self.segments.actors[self.actor_ids(position)].workload

    def actor_ids(self, positions: Positions | int) -> NDArray[np.int64]:
        return self.segments.actor_ids[self.segments.at(positions)]

    def baseline_at(self, position: int) -> Baseline:
        return self.baselines[self.actor_ids(position)]

    def names(self, positions: Positions) -> list[str]:
        return [self.traces.vocabulary[call] for call in self.traces.calls[positions].tolist()]

    def named(self, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
        return _matches(self.traces.vocabulary, pattern).take(self.traces.calls)

    def call_keys(self, positions: Positions) -> Keys:
        return _keys_of(self.traces.vocabulary)[self.traces.calls[positions]]

    def keys_to_accept(self, positions: Positions, known_calls: Container[str]) -> Keys:
        """What hides these calls from a model: their window, or the call itself if it is not known."""
        is_known = np.array([name in known_calls for name in self.names(positions)], bool)
        return np.where(is_known, self.window_keys[positions], self.call_keys(positions))

    def is_new(self, positions: Positions, keys: Keys, known: Keys) -> NDArray[np.bool_]:
        """Whether the key of each of these calls is in `known` under none of its baseline's ids."""
        ids = [baseline.ids or [0] for baseline in self.baselines]
        is_new, actors = np.ones(len(positions), bool), self.actor_ids(positions)
        for turn in range(max(map(len, ids))):
            if not len(left := np.flatnonzero(is_new)):
                break
            scopes = np.array([own[min(turn, len(own) - 1)] for own in ids], np.uint64)
            is_new[left] = ~contains(known, keys[left] ^ scopes[actors[left]])
        return is_new

    def recent_objects(self, position: int) -> tuple[Object, ...]:
        """The last few of a process, up to and including this call."""
        trace = self.owner(position)
        first, stop = self.with_objects.searchsorted([self.traces.offsets[trace], position + 1]).tolist()
        own = self.objects[self.with_objects[max(first, stop - _RECENT_OBJECTS) : stop]].tolist()
        earlier = self.earlier_objects[trace]
        return (*earlier, *(self.traces.object_table[item] for item in own))[-_RECENT_OBJECTS:]

    def process_clocks(self, positions: Positions) -> NDArray[np.int64]:
        """How many calls the process had made before each of these."""
        owners = self.owners(positions)
        return self.states["calls"][owners] + positions - self.traces.offsets[owners + 1]

    def repeats(self, cache: str, positions: Positions, keys: Keys) -> NDArray[np.bool_]:
        """Whether each of these calls has the key of a recent one. A loop is no further evidence."""
        return _look_up(self.states[cache], self.owners(positions), self.process_clocks(positions), keys)

    @cached_property
    def streams(self) -> list[Stream]:
        return list(dict.fromkeys(self._stream_per_segment))

    @cached_property
    def segment_streams(self) -> NDArray[np.int64]:
        """Per segment, as indices into `streams`."""
        numbers = {stream: number for number, stream in enumerate(self.streams)}
        return np.array([numbers[stream] for stream in self._stream_per_segment], np.int64)

    def stream_ids(self, positions: Positions) -> NDArray[np.int64]:
        return self.segment_streams[self.segments.at(positions)]

    def by_stream(self, positions: Positions) -> Iterator[tuple[Stream, NDArray[np.int64]]]:
        """For each stream, indices into `positions`, in the order in which the calls were made."""
        numbers = self.stream_ids(positions)
        for own in grouped(numbers, self._order[positions]):
            yield self.streams[numbers[own[0]]], own

    def stream_clocks(self, stream: Stream, positions: Positions) -> NDArray[np.int64]:
        """How many calls the stream had made before each of these calls of its own."""
        own = take_sequences(self._order, self.segments.offsets, self._segments_of[stream])
        return self.history.clocks.get(stream, 0) + np.sort(own).searchsorted(self._order[positions])

    @cached_property
    def _stream_per_segment(self) -> list[Stream]:
        segments, sources = self.segments, self.traces.sources
        workloads = [with_user_name(actor.workload) for actor in segments.actors]
        source_ids, actor_ids = self.traces.source_ids[segments.traces].tolist(), segments.actor_ids.tolist()
        return [(recording_of(sources[s]), workloads[a]) for s, a in zip(source_ids, actor_ids, strict=True)]

    @cached_property
    def _segments_of(self) -> dict[Stream, NDArray[np.int64]]:
        return dict(zip(self.streams, grouped(self.segment_streams), strict=True))

    @cached_property
    def _order(self) -> NDArray:
        """Per call: its line; or its time, if a recording has several files."""
        recordings = list(map(recording_of, self.traces.sources))
        return self.times if len(set(recordings)) < len(recordings) else self.lines

    def _failed_with(self, names: tuple[str, ...], positions: Positions) -> NDArray[np.bool_]:
        if self.traces.errors is None:
            return np.zeros(len(positions), bool)
        return np.array([name in names for name in self.traces.error_names])[self.traces.errors[positions]]


def recording_of(source: Source) -> str:
    return source.capture or source.path


def grouped(keys: NDArray, *within: NDArray) -> list[NDArray[np.int64]]:
    """The indices of each distinct key, from the lowest key up. `within` may give their order in a group."""
    if not len(keys):
        return []
    order = np.lexsort((*within, keys))
    bounds = [0, *(np.diff(keys[order]).nonzero()[0] + 1).tolist(), len(keys)]
    return [order[start:stop] for start, stop in pairwise(bounds)]


@lru_cache(32)
def _matches(names: tuple[str, ...], pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    return np.array([bool(pattern.fullmatch(name)) for name in names], bool)


@lru_cache(4)
def _keys_of(names: tuple[str, ...]) -> Keys:
    return np.array([key_of(0, name) for name in names], np.uint64)


@kernel
def _hash_windows(
    states: NDArray, calls: NDArray, offsets: NDArray, keys: NDArray, is_omitted: NDArray, sensitive: NDArray
) -> tuple[NDArray, NDArray]:
    """The last three arrays have an entry for each name of a call."""
    windows, ends_sensitive = np.empty(len(calls), np.uint64), np.zeros(len(calls), np.bool_)
    for trace in range(len(states)):
        state = states[trace]
        window, whole, since = state.window, state.whole, state.since_sensitive
        for position in range(offsets[trace], offsets[trace + 1]):
            call = calls[position]
            windows[position] = window << np.uint64(_SHIFT) ^ ~keys[call]
            if not is_omitted[call]:
                window, since = windows[position], 0 if sensitive[call] else since + 1
                ends_sensitive[position] = since * _SHIFT < 64
            whole = (whole ^ whole >> np.uint64(29) ^ keys[call]) * np.uint64(_ODD)
        state.window, state.whole, state.since_sensitive = window, whole, since
        state.calls += offsets[trace + 1] - offsets[trace]
    return windows, ends_sensitive


@kernel
def _look_up(caches: NDArray, owners: NDArray, clocks: NDArray, keys: NDArray) -> NDArray:
    # An entry holds 16 bits of a key, and the call, modulo 2 ** 16, at which it expires.
    found = np.empty(len(keys), np.bool_)
    for at in range(len(keys)):
        mixed = np.int64(keys[at] * np.uint64(_ODD) >> np.uint64(32))
        entry, tag = caches[owners[at], (mixed >> 16) * _CACHED_KEYS >> 16], mixed & 0xFFFF
        found[at] = entry[0] == tag and (np.int64(entry[1]) - clocks[at]) & 0xFFFF <= _CACHED_FOR_CALLS
        entry[0], entry[1] = tag, (clocks[at] + _CACHED_FOR_CALLS) & 0xFFFF
    return found
