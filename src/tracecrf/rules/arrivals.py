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

Spans = dict[int, tuple[float, float]]
"""The first and the last moment of each recording."""


class Arrivals:
    """Of one workload and action."""

    def __init__(self, action: Action, spans: Spans) -> None:
        self._action, self._spans = action, spans
        self._names: dict[str, tuple[str, int, float]] = {}
        """By the name with its numbers folded: an example, its first recording, and when it came there."""
        self._settled: Learned = {}
        """The wildcards that have taken the place of names."""
        self._wildcards: Patterns | None = None
        self._most = _MOST_NAMES

    def add(self, name: str, recording: int, moment: float) -> bool:
        """Says whether the name is new."""
        if self._wildcards and name in self._wildcards:
            return False
        text = literal(name)
        key = text if self._action == "run" or is_address(name) else folded(text)
        if known := self._names.get(key):
            moment = min(moment, known[2]) if recording == known[1] else -math.inf
            self._names[key] = known[0], min(recording, known[1]), moment
            return False
        self._names[key] = name, recording, moment
        if len(self._names) > self._most:
            self._settle()
        return True

    def patterns(self, written: Collection[str] = (), with_folders: bool = False) -> Learned:
        """They match every name. A folder that they lead through needs none, unless `with_folders`."""
        names = {key: (name, self._arrival(*when)) for key, (name, *when) in self._names.items()}  # type: ignore[arg-type]
        learned = learn_patterns(
            self._action, (Name(literal(name), at) for name, at in names.values()), written
        )
        tree = Patterns(learned := learned | self._settled)
        for key, (name, arrival) in names.items():
            if (
                key not in learned
                and name not in tree
                and (with_folders or not tree.allow_as_folder(self._action, name))
            ):
                learned[key] = arrival
        return learned

    def folders(self) -> set[str]:
        return {name.rpartition("/")[0] for name, *_ in self._names.values()}

    def _arrival(self, recording: int, moment: float) -> Arrival:
        first, last = self._spans[recording]
        share = (moment - first) / (last - first or 1)
        return Arrival(
            recording, RECURRING if moment == -math.inf else min(int(share * PERIODS), PERIODS - 1)
        )

    def _settle(self) -> None:
        # How far a tree of code reaches depends on where the workload writes, so that waits until the end.
        found = self.patterns().items()
        self._settled = {
            pattern: at for pattern, at in found if has_wildcard(pattern) and ANY_DEPTH not in pattern
        }
        wildcards = self._wildcards = Patterns(self._settled)
        self._names = {key: known for key, known in self._names.items() if known[0] not in wildcards}
        self._most = max(_MOST_NAMES, 2 * len(self._names))


def workload_patterns(arrivals: dict[Action, Arrivals]) -> dict[Action, Learned]:
    learned: dict[Action, Learned] = {
        action: names.patterns() for action, names in arrivals.items() if action != "read"
    }
    written = learned.get("write", {})
    if "read" in arrivals:
        above = {
            pattern[: slash.end()] for pattern in written for slash in list(re.finditer("/", pattern))[:-1]
        }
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
