"""The names that training has seen, and when each first came, in memory that stops growing."""

import math
import re
from collections import defaultdict
from collections.abc import Collection

from tracecrf.rules.exceptions import Action
from tracecrf.rules.folders import RECURRING, Arrival, Name
from tracecrf.rules.patterns import ANY_DEPTH, Patterns, folded, has_wildcard, is_address, literal
from tracecrf.rules.wildcards import Learned, learn_patterns

PERIODS = 16
"""A recording is cut into so many, to show what keeps coming within it."""
_MOST_NAMES = 30_000

TimeRanges = dict[int, tuple[float, float]]
"""The first and the last time of each recording."""


class Arrivals:
    """Of one workload and action."""

    def __init__(self, action: Action, ranges: TimeRanges) -> None:
        self._action, self._ranges = action, ranges
        self._names: dict[str, tuple[str, int, float]] = {}
        """By the name with its numbers folded: an example, its first recording, and its time there.

        The time is -inf once another recording has had the name too.
        """
        self._settled: Learned = {}
        """The wildcards that have taken the place of names."""
        self._wildcards: Patterns | None = None
        self._most = _MOST_NAMES

    def add(self, name: str, recording: int, time: float) -> bool:
        """Says whether the name is new."""
        if self._wildcards and name in self._wildcards:
            return False
        text = literal(name)
        key = text if self._action == "run" or is_address(name) else folded(text)
        if known := self._names.get(key):
            time = min(time, known[2]) if recording == known[1] else -math.inf
            self._names[key] = known[0], min(recording, known[1]), time
            return False
        self._names[key] = name, recording, time
        if len(self._names) > self._most:
            self._settle()
        return True

    def patterns(self, written: Collection[str] = (), with_folders: bool = False) -> Learned:
        """They match every name. A folder that they lead through needs none, unless `with_folders`."""
        names = {key: Name(name, self._arrival(at, time)) for key, (name, at, time) in self._names.items()}
        literals = (Name(literal(name), arrival) for name, arrival in names.values())
        tree = Patterns(learned := learn_patterns(self._action, literals, written) | self._settled)
        for key, (name, arrival) in names.items():
            is_matched = key in learned or name in tree
            if not is_matched and (with_folders or not tree.allow_as_folder(self._action, name)):
                learned[key] = arrival
        return learned

    def folders(self) -> set[str]:
        return {name.rpartition("/")[0] for name, *_ in self._names.values()}

    def _arrival(self, recording: int, time: float) -> Arrival:
        first, last = self._ranges[recording]
        period = int(max(time - first, 0) / (last - first or 1) * PERIODS)
        return Arrival(recording, RECURRING if time == -math.inf else min(period, PERIODS - 1))

    def _settle(self) -> None:
        """Frees memory: forgets the names for which there are wildcards by now."""
        found = self.patterns()
        # How far a tree of code reaches depends on where the workload writes, so that waits until the end.
        self._settled = {one: found[one] for one in found if has_wildcard(one) and ANY_DEPTH not in one}
        wildcards = self._wildcards = Patterns(self._settled)
        self._names = {key: known for key, known in self._names.items() if known[0] not in wildcards}
        self._most = max(_MOST_NAMES, 2 * len(self._names))


def workload_patterns(arrivals: dict[Action, Arrivals]) -> dict[Action, Learned]:
    learned: dict[Action, Learned] = {key: arrivals[key].patterns() for key in arrivals if key != "read"}
    written = learned.get("write", {})
    if "read" in arrivals:
        above = {one[: slash.end()] for one in written for slash in list(re.finditer("/", one))[:-1]}
        learned["read"] = arrivals["read"].patterns(above)
    # Where a workload writes ever new files and clears some away, it may clear any of them away.
    varying = defaultdict(list)
    for pattern in written:
        folder, _, last = pattern.rpartition("/")
        if has_wildcard(last) or "#" in last:
            varying[folder].append(pattern)
    places = Patterns(varying)
    for action in arrivals.keys() & {"remove", "change"}:
        folders = {pattern.rpartition("/")[0] for pattern in learned[action]} & varying.keys()
        folders.update(place for folder in arrivals[action].folders() for place in places.matching(folder))
        learned[action] |= {pattern: written[pattern] for folder in folders for pattern in varying[folder]}
    return learned
