"""Failing on one file or peer after another, as someone does who is looking around."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tracecrf.rules.base import Evidence, Kind, Lesson
from tracecrf.rules.calls import Calls, Positions
from tracecrf.rules.code import is_code
from tracecrf.rules.counts import PIECE, CountingRule, Keyring, Limit, Moment
from tracecrf.rules.keys import Keys, as_text, failure_key
from tracecrf.rules.patterns import folded, is_address
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Workload

_PROBING = Limit(10.0, 1 / 256, 2)
_UNNAMED = Limit(16.0, 1 / 256, 0)
"""Nothing makes these familiar, so the limit must be above the highest burst."""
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

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._known = Keyring(self)
        self._unnamed: dict[Workload, deque[Moment]] = defaultdict(lambda: deque(maxlen=_MOST_UNNAMED))
        self._clocks: dict = {}

    def learn(self, calls: Calls) -> None:
        self._clocks = calls.history.clocks
        keys, is_named = self._keys(calls)
        self._known.add(calls, calls.failed, keys)
        for _, moment in self.moments(calls, calls.failed[~is_named]):
            self._unnamed[moment[0][1]].append(moment)  # type: ignore[index]

    def conclude(self, lesson: Lesson) -> None:
        if "read" not in self.profile.actions:
            return
        lesson.keys["failures"] = {workload: list(keys) for workload, keys in self._known.keys.items()}
        pieces: dict[Workload, int] = defaultdict(int)
        for (_, workload), clock in self._clocks.items():
            pieces[workload] += clock // PIECE + 1
        for workload, fields in lesson.fields.items():
            limits, fades, unnamed = fields["limits"], fields["fades"], self._unnamed[workload]
            limits["probing"], fades["probing"] = _PROBING.fitted(
                self._known.lone(workload), pieces[workload]
            )
            # Where only the latest failures were kept, only their pieces count.
            kept = (
                len({(stream, clock // PIECE) for stream, clock in unnamed})
                if len(unnamed) == _MOST_UNNAMED
                else 0
            )
            limits["failures"], fades["failures"] = _UNNAMED.fitted(unnamed, kept or pieces[workload])

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        if "read" not in self.profile.actions or not len(failed := calls.failed):
            return
        keys, is_named = self._keys(calls)
        is_new = self.profile.unknown(calls, failed, keys, self.profile.failure_keys)
        named = np.flatnonzero(is_new & is_named)
        names = _names(calls, failed[named])
        exact = np.array([failure_key(self.profile.salt, name) for name in names], np.uint64)
        is_new[named] = ~calls.repeats("probing", failed[named], exact)  # A retry counts once.
        if not self.profile.is_format_3:
            is_new[named] &= np.array([not _is_search_for_code(name) for name in names], bool)
        yield Evidence("probing", failed[is_new], _names(calls, failed[is_new]))
        yield Evidence("failures", failed[~is_named], _names(calls, failed[~is_named]))

    def _keys(self, calls: Calls) -> tuple[Keys, np.ndarray]:
        """For each failed call the key of its object, or if it has none, of its window; and which it is."""
        items, inverse = np.unique(calls.objects[calls.failed], return_inverse=True)
        names = [calls.traces.object_table[item].name for item in items.tolist()]
        patterns = (
            names
            if self.profile.is_format_3
            else [name if is_address(name) else folded(name) for name in names]
        )
        keys = np.array([failure_key(self.profile.salt, pattern) for pattern in patterns], np.uint64)[inverse]
        is_named = np.array(list(map(bool, names)), bool)[inverse]
        return np.where(is_named, keys, calls.window_keys[calls.failed]), is_named


def _is_search_for_code(name: str) -> bool:
    """A loader tries one folder after another. PHP is what scanners ask web servers for."""
    return is_code(name) and not name.endswith(".php")


def _names(calls: Calls, positions: Positions) -> list[str]:
    objects, windows = calls.objects[positions].tolist(), as_text(calls.window_keys[positions])
    return [calls.traces.object_table[item].name or key for item, key in zip(objects, windows, strict=True)]
