"""Reading, rewriting or removing far more files of one folder than the workload usually does.

Among a workload's last 100 uses of files, and within a minute, it counts the different ones that share a
folder, up to three levels up.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel
from tracecrf.rules.base import Draft, Evidence, Kind, Rule
from tracecrf.rules.calls import Calls, History, Positions, Stream, grouped
from tracecrf.rules.exceptions import Action
from tracecrf.rules.folders import LIBRARY, folder_labels, is_code
from tracecrf.rules.patterns import ANY_DEPTH, Patterns, literal, parts_of
from tracecrf.rules.profile import Baseline
from tracecrf.rules.workloads import Workload
from tracecrf.traces import Object

_WINDOW, _SECONDS, _LEVELS = 100, 60, 3
_HEADROOM, _MARGIN = 1.25, 12
_LEAST_LIMIT = 24
_USUAL = int((_LEAST_LIMIT - _MARGIN) / _HEADROOM)
"""Counts up to this need not be learned, since the least limit has room for them."""
_ACTIONS: dict[str, Action] = {
    "read": "read",
    "open": "read",
    "write": "write",
    "rename": "write",
    "remove": "remove",
}
_IN_LIBRARY = re.compile(f"/({LIBRARY.pattern})/")


class Bulk(Rule):
    name = "bulk"
    kinds: ClassVar = {
        "bulk": Kind(0.9, "Warning", "went through far more files in {name} than it usually does")
    }

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._latest: dict[Stream, NDArray[np.int64]] = {}
        self._peaks: dict[Workload, dict[tuple[Action, str], tuple[int, str]]] = defaultdict(dict)
        """By action and pattern: the highest count, and a folder that had it."""
        self._limit = lru_cache(4096)(self._find_limit)

    def learn(self, calls: Calls) -> None:
        for stream, _, action, folder, counts in self._counted(calls, _USUAL):
            peaks, key = self._peaks[stream[1]], (action, _pattern(folder))
            peaks[key] = max(peaks.get(key, (0, "")), (int(counts.max()), folder))

    def conclude(self, draft: Draft) -> None:
        """A limit holds for the folders that `new_object` has merged with this one, too."""
        fullest: dict[Workload, int] = defaultdict(int)
        for (_, workload), latest in self._latest.items():
            fullest[workload] = max(fullest[workload], len(latest) + 1)
        for workload, peaks in self._peaks.items():
            scale = _WINDOW / fullest[workload]  # Training may never have filled the window.
            behaviour = draft.behaviours[workload]
            folders = {pattern.rpartition("/")[0] for own in behaviour.objects.values() for pattern in own}
            folders |= {folder.rsplit("/", up)[0] for folder in folders for up in range(1, _LEVELS)}
            places = Patterns(folder for folder in folders if ANY_DEPTH not in folder)
            for (action, pattern), (peak, folder) in peaks.items():
                limits = behaviour.bulk.setdefault(action, {})
                for place in list(places.matching(folder)) or [pattern]:
                    limits[place] = max(limits.get(place, 0), _limit_above(scale * peak))

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        if "read" not in self.profile.actions:
            return
        for _, positions, action, folder, counts in self._counted(calls, _LEAST_LIMIT):
            limit = self._limit(calls.baseline_at(positions[0]), action, folder)
            if len(over := positions[counts > limit]):
                yield Evidence("bulk", over, [folder] * len(over), action)

    def _find_limit(self, baseline: Baseline, action: Action, folder: str) -> int:
        own = [one.bulk[action] for one in baseline.behaviours if action in one.bulk]
        found = (limits[place] for limits in own for place in self.profile.tree(limits).matching(folder))
        return max(found, default=_LEAST_LIMIT)

    def _counted(self, calls: Calls, least: int) -> Iterator[tuple[Stream, Positions, Action, str, NDArray]]:
        """For each folder that gets above `least`, the calls at which it is, and their counts."""
        positions = calls.with_found_objects
        is_file = np.array([item.action in _ACTIONS for item in calls.traces.object_table])
        positions = positions[is_file[calls.objects[positions]]]
        numbers, inverse = np.unique(calls.objects[positions], return_inverse=True)
        items = [calls.traces.object_table[number] for number in numbers.tolist()]
        rows = np.fromiter(map(_row, items), (np.int64, _LEVELS + 2), len(items))[inverse]
        if len(rows) and calls.traces.times is not None:
            rows[:, -1] = np.nan_to_num(calls.traces.times[positions]).clip(-1e15, 1e15)
        for stream, own in calls.by_stream(positions):
            before = self._latest.pop(stream, rows[:0])
            window = np.concatenate([before, rows[own]])
            self._latest[stream] = window[1 - _WINDOW :].copy()
            counts = _count_files(np.ascontiguousarray(window.T))[:, len(before) :]
            for level in np.flatnonzero(counts.max(axis=1) > least).tolist():
                high = np.flatnonzero(counts[level] > least)
                for indices in grouped(window[len(before) + high, 1 + level]):
                    same = high[indices]
                    item = items[inverse[own[same[0]]]]
                    folder = item.name.rsplit("/", level + 1)[0]
                    yield stream, positions[own[same]], _ACTIONS[item.action], folder, counts[level, same]


def _limit_above(peak: float) -> int:
    """The limit stays below the size of the window, so that it can be passed, unless training came close."""
    return int(max(min(_HEADROOM * peak + _MARGIN, (peak + _WINDOW) / 2), peak + _MARGIN))


@lru_cache(1 << 14)
def _row(item: Object) -> tuple[int, ...]:
    """Keys of the file and of the folders above it, or 0 for those that do not count; and room for a time."""
    action, name = _ACTIONS[item.action], item.name
    # A lazy import reads a whole package.
    if action == "read" and (is_code(name) or _IN_LIBRARY.search(name)):
        return hash(item), 0, 0, 0, 0
    first = name.rpartition("/")[0]
    second = first.rpartition("/")[0]
    third = second.rpartition("/")[0]
    keys = hash(first and action + first), hash(second and action + second), hash(third and action + third)
    return hash(item), *keys, 0


def _pattern(folder: str) -> str:
    return "/".join(folder_labels(tuple(parts_of(literal(folder)))))


@kernel
def _count_files(keys: NDArray) -> NDArray:
    """`keys` has a row for the files, one for each level of folders, and one for the seconds."""
    counts = np.zeros((_LEVELS, keys.shape[1]), np.int32)
    is_latest = np.ones(keys.shape[1], np.bool_)
    start = 0
    for at in range(keys.shape[1]):
        while at - start >= _WINDOW or keys[-1, at] - keys[-1, start] > _SECONDS:
            start += 1
        files, latest, file = keys[0, start:at], is_latest[start:at], keys[0, at]
        for other in range(len(files)):
            latest[other] &= files[other] != file
        for level in range(_LEVELS):
            folders, folder, count = keys[1 + level, start:at], keys[1 + level, at], 1
            for other in range(len(folders)):
                count += latest[other] & (folders[other] == folder)
            counts[level, at] = count if folder else 0
    return counts
