"""What a profile looks at in each call: its program, its window, and whether it failed."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel
from tracecrf.programs.keys import Keys, failure_key, key_of
from tracecrf.programs.lineage import Stints
from tracecrf.traces import Traces

INWARD_CALLS = re.compile(
    r"futex\w*|restart_syscall|pause|(clock_)?nanosleep\w*|p?poll\w*|(_new|p)?select\w*|epoll_p?wait2?"
    r"|sched_(yield|get\w+|setaffinity)|rt_sig(procmask|suspend|timedwait\w*|return|action)|sigaltstack"
    r"|set_robust_list|set_tid_address|rseq|prctl|exit|exit_group|brk|mmap2?|munmap|mprotect|madvise|membarrier"
    r"|clock_get\w+|time|times|get(timeofday|pid|ppid|tid|cpu|rusage|random)"
)
"""Calls with which a thread sets itself up, waits, keeps time and tends its memory."""

_ORDINARY_CALLS = re.compile(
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
_RECALLED = 64
_RECALLED_CALLS = 1024

CURSOR = np.dtype(
    [
        ("window", np.uint64),
        ("whole", np.uint64),
        ("calls", np.int64),
        ("ordinary", np.int64),
        *((name, np.uint16, (_RECALLED, 2)) for name in ("order", "probing")),
    ]
)
"""The keys of a process's last window and of all its calls so far, and caches of what raised two counts."""


@dataclass(frozen=True, eq=False)
class Events:
    """The arrays have an entry per call."""

    traces: Traces
    call_keys: Keys
    window_keys: Keys
    outward: NDArray[np.bool_]
    """Windows pass over the other calls."""
    ordinary: NDArray[np.bool_]
    """Whether the window has nothing but ordinary calls."""

    @classmethod
    def of(cls, traces: Traces, cursors: NDArray) -> "Events":
        """Moves the cursors on."""
        described: tuple[NDArray, ...] = _describe_calls(traces.vocabulary)
        call_keys, outward, notable = (values.take(traces.calls) for values in described)
        moved, window_keys, ordinary = cursors.copy(), np.empty_like(call_keys), np.empty_like(outward)
        _hash_windows(moved, call_keys, outward, notable, traces.offsets, window_keys, ordinary)
        cursors[:] = moved
        return cls(traces, call_keys, window_keys, outward, ordinary)

    @cached_property
    def stints(self) -> Stints:
        return Stints.of(self.traces)

    @cached_property
    def lineage_ids(self) -> NDArray[np.int32]:
        return self.stints.per_call()

    @cached_property
    def objects(self) -> NDArray[np.uint32]:
        objects = self.traces.objects
        return np.zeros(len(self.outward), np.uint32) if objects is None else objects

    @cached_property
    def missing(self) -> NDArray[np.bool_]:
        return self._failed_with(_MISSING)

    @cached_property
    def failed(self) -> NDArray[np.bool_]:
        """As calls fail for someone who is looking around."""
        return self._failed_with(_MISSING + _REFUSED)

    def notable(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Those of these calls that are not ordinary."""
        return positions[_describe_calls(self.traces.vocabulary)[2][self.traces.calls[positions]]]

    @cached_property
    def unnamed_failures(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.failed & (self.objects == 0))

    def owners(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.traces.offsets, positions, side="right") - 1

    def distinct_uses(self, positions: NDArray[np.int64]) -> tuple[list[tuple[int, int]], NDArray[np.int64]]:
        """The pairs of a lineage and an object at these calls, and which pair each has."""
        pairs = self.lineage_ids[positions].astype(np.int64) << 32 | self.objects[positions]
        distinct, inverse = np.unique(pairs, return_inverse=True)
        return [divmod(pair, 1 << 32) for pair in distinct.tolist()], inverse

    def _repeats(
        self, count: str, positions: NDArray[np.int64], keys: Keys, cursors: NDArray
    ) -> NDArray[np.bool_]:
        """Whether each of these calls has the key of a recent one. A loop is no further evidence."""
        owners = self.owners(positions)
        calls = cursors["calls"][owners] + positions - self.traces.offsets[owners + 1]
        return _recall(cursors[count], owners, calls, keys)

    def is_noise(self, novel: NDArray[np.int64], cursors: NDArray) -> NDArray[np.bool_]:
        """Whether each of these new windows repeats a recent one, or has ordinary calls alone."""
        return self._repeats("order", novel, self.window_keys[novel], cursors) | self.ordinary[novel]

    def failure_keys(self, salt: int) -> Keys:
        """At each failed call, the key of its object, or if it has none, of its window."""
        keys, named = self.window_keys.copy(), self.failed & (self.objects > 0)
        items, inverse = np.unique(self.objects[named], return_inverse=True)
        names = (self.traces.object_table[item].name for item in items.tolist())
        keys[named] = np.array([failure_key(salt, name) for name in names], np.uint64)[inverse]
        return keys

    def probes(self, unfamiliar: NDArray[np.int64], keys: Keys, cursors: NDArray) -> NDArray[np.int64]:
        """Those of these failed calls that are no retries."""
        named = unfamiliar[self.objects[unfamiliar] > 0]
        return np.setdiff1d(unfamiliar, named[self._repeats("probing", named, keys[named], cursors)], True)

    def _failed_with(self, names: tuple[str, ...]) -> NDArray[np.bool_]:
        if self.traces.errors is None:
            return np.zeros(len(self.outward), bool)
        return np.array([name in names for name in self.traces.error_names]).take(self.traces.errors)


@lru_cache(4)
def _describe_calls(names: tuple[str, ...]) -> tuple[Keys, NDArray[np.bool_], NDArray[np.bool_]]:
    keys = np.array([key_of(0, name) for name in names], np.uint64)
    outward, notable = (
        [not kind.fullmatch(name) for name in names] for kind in (INWARD_CALLS, _ORDINARY_CALLS)
    )
    return keys, np.array(outward, bool), np.array(notable, bool)


@kernel
def _hash_windows(
    cursors: NDArray,
    keys: NDArray,
    outward: NDArray,
    notable: NDArray,
    offsets: NDArray,
    windows: NDArray,
    ordinary: NDArray,
) -> None:
    for trace in range(len(cursors)):
        cursor = cursors[trace]
        window, whole, run = cursor.window, cursor.whole, cursor.ordinary
        for position in range(offsets[trace], offsets[trace + 1]):
            windows[position] = window << np.uint64(_SHIFT) ^ ~keys[position]
            if outward[position]:
                window, run = windows[position], 0 if notable[position] else run + 1
            ordinary[position] = run * _SHIFT >= 64
            whole = (whole ^ whole >> np.uint64(29) ^ keys[position]) * np.uint64(_ODD)
        cursor.window, cursor.whole, cursor.ordinary = window, whole, run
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
