"""Failing on one file or peer after another, as someone does who is looking around."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from tracecrf.rules.base import Draft, Evidence, Kind
from tracecrf.rules.calls import Calls, History, Positions
from tracecrf.rules.counts import BLOCK, CountingRule, Limit, Moment
from tracecrf.rules.folders import is_code
from tracecrf.rules.keys import Keys, as_text, failure_key
from tracecrf.rules.patterns import folded, is_address
from tracecrf.rules.workloads import Workload

_PROBING = Limit(10.0, 1 / 256, 2)
_UNNAMED = Limit(16.0, 1 / 256, 0)
"""A failure with no object never becomes familiar, so the limit must be above the highest burst."""
_MOST_UNNAMED = 200_000


class Failures(CountingRule):
    """`probing` counts failures on objects, or in windows, where the workload has never failed. `failures`
    counts every failed call that has no object, such as `stat`."""

    name = "failures"
    kinds: ClassVar = {
        "probing": Kind(0.8, "Warning", "failed on one object after another, such as {name}"),
        "failures": Kind(0.8, "Warning", "had a burst of failed calls, such as {call}"),
    }
    counts_threads_together = True

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._unnamed: dict[Workload, deque[Moment]] = defaultdict(lambda: deque(maxlen=_MOST_UNNAMED))
        self._key_of = lru_cache(4096)(self.key_of)

    def learn(self, calls: Calls) -> None:
        keys, is_named = self._keys(calls)
        self.learn_keys(calls, calls.failed, keys)
        unnamed = calls.failed[~is_named]
        for stream, own in calls.by_stream(unnamed):
            clocks = calls.stream_clocks(stream, unnamed[own]).tolist()
            self._unnamed[stream[1]].extend((stream, clock) for clock in clocks)

    def conclude(self, draft: Draft) -> None:
        if "read" not in draft.actions:
            return
        draft.keys["failures"] = dict(self.known)
        all_blocks: Counter[Workload] = Counter()
        for (_, workload), clock in self.history.clocks.items():
            all_blocks[workload] += clock // BLOCK + 1
        for workload, behaviour in draft.behaviours.items():
            limits, fades, blocks = behaviour.limits, behaviour.fades, all_blocks[workload]
            limits["probing"], fades["probing"] = _PROBING.fitted(self.rare_keys(workload), blocks)
            if len(unnamed := self._unnamed[workload]) == _MOST_UNNAMED:  # Only the latest were kept.
                blocks = len({(stream, clock // BLOCK) for stream, clock in unnamed})
            limits["failures"], fades["failures"] = _UNNAMED.fitted(unnamed, blocks)

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        if "read" not in self.profile.actions or not len(failed := calls.failed):
            return
        keys, is_named = self._keys(calls)
        is_new = calls.is_new(failed, keys, self.profile.failure_keys)
        named = np.flatnonzero(is_new & is_named)
        names = _names(calls, failed[named])
        exact = np.array([failure_key(self.profile.salt, name) for name in names], np.uint64)
        is_new[named] = ~calls.repeats("probing", failed[named], exact)  # A retry counts once.
        is_new[named] &= ~np.array(list(map(self.is_search_for_code, names)), bool)
        yield Evidence("probing", failed[is_new], _names(calls, failed[is_new]))
        yield Evidence("failures", failed[~is_named], _names(calls, failed[~is_named]))

    def key_of(self, name: str) -> int:
        """Paths that differ only in their numbers share one."""
        return failure_key(self.profile.salt, name if is_address(name) else folded(name))

    def is_search_for_code(self, name: str) -> bool:
        """A loader tries one folder after another. PHP is what scanners ask web servers for."""
        return is_code(name) and not name.endswith(".php")

    def _keys(self, calls: Calls) -> tuple[Keys, NDArray[np.bool_]]:
        """For each failed call the key of its object, or if it has none, of its window; and which it is."""
        items, inverse = np.unique(calls.objects[calls.failed], return_inverse=True)
        names = [calls.traces.object_table[item].name for item in items.tolist()]
        keys = np.array(list(map(self._key_of, names)), np.uint64)[inverse]
        is_named = np.array(list(map(bool, names)), bool)[inverse]
        return np.where(is_named, keys, calls.window_keys[calls.failed]), is_named


def _names(calls: Calls, positions: Positions) -> list[str]:
    objects, windows = calls.objects[positions].tolist(), as_text(calls.window_keys[positions])
    return [calls.traces.object_table[item].name or key for item, key in zip(objects, windows, strict=True)]
