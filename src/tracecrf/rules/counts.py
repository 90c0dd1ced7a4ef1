"""Weak evidence adds up in a count that fades over familiar calls: Page's cumulative sum."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tracecrf.jit import kernel
from tracecrf.rules.base import Evidence, Rule
from tracecrf.rules.calls import Calls, Positions
from tracecrf.rules.keys import Keys
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Workload

PIECE = 256
"""A key that only one such run of calls has stands for those that training has not shown."""
_AFTER_ALARM = 0.75
"""A count falls back to this share of its limit, so that its alarms stop when the burst does."""
_MOST_KEYS = 100_000
_HEADROOM = 2.0

Moment = tuple[Hashable, int]
"""A process or a stream, and how many calls it had made."""


@dataclass(slots=True)
class _Count:
    level: float = 0.0
    clock: int = 0
    names: list[str] = field(default_factory=list)
    """What has raised it since it was 0, or since its last alarm."""


class CountingRule(Rule):
    counts_threads_together = False

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._counts: dict[tuple[str, Hashable], _Count] = defaultdict(_Count)

    def moments(self, calls: Calls, positions: Positions) -> Iterator[tuple[int, Moment]]:
        """Indices into `positions`, each process's or stream's in the order of its calls."""
        if self.counts_threads_together and not self.profile.is_format_3:
            for stream, own in calls.by_stream(positions):
                clocks = calls.stream_clocks(stream, positions[own]).tolist()
                yield from zip(own.tolist(), ((stream, clock) for clock in clocks), strict=True)
        else:
            owners = (calls.ids[trace] for trace in calls.owners(positions).tolist())
            yield from enumerate(zip(owners, calls.process_clocks(positions).tolist(), strict=True))

    def alarms(self, calls: Calls, evidence: Evidence) -> Evidence:
        gains = [self.profile.normal_for(actor).gains(evidence.kind) for actor in calls.segments.actors]
        actors, positions = calls.actor_ids[evidence.positions].tolist(), evidence.positions.tolist()
        alarms, earlier = [], {}
        support: list[int] = []
        bursts: dict[Hashable, list[int]] = defaultdict(list)
        for at, (owner, clock) in self.moments(calls, evidence.positions):
            count, (fade, gain) = self._counts[evidence.kind, owner], gains[actors[at]]
            if not (level := _faded(count.level, fade, clock - count.clock - 1) if fade else count.level):
                count.names, bursts[owner] = [], []
            count.level, count.clock = level + gain, clock
            if count.level > 1:
                alarms.append(at)
                support += bursts.pop(owner, ())
                earlier[positions[at]], count.names, count.level = count.names, [], _AFTER_ALARM
            else:
                count.names = [*count.names[1 - PIECE :], evidence.names[at]]
                bursts[owner].append(positions[at])
        return replace(
            evidence.take(np.array(alarms, int)), earlier=earlier, support=np.array(support, np.int64)
        )

    def forget(self, ids: Iterable[int]) -> None:
        for one in ids if self._counts else ():
            for kind in self.kinds:
                self._counts.pop((kind, one), None)


@kernel
def _faded(level: float, fade: float, calls: int) -> float:
    for _ in range(calls):
        level += fade
        if level <= 0:
            return 0.0
    return level


class Keyring:
    """The keys that each workload has in training, and where each came if it came in one piece alone."""

    def __init__(self, rule: CountingRule) -> None:
        self._rule = rule
        self.keys: dict[Workload, dict[int, Moment | None]] = defaultdict(dict)

    def add(self, calls: Calls, positions: Positions, keys: Keys) -> None:
        streams = calls.segments.per_call(calls.segment_streams[0])[positions]
        scoped = keys ^ streams.astype(np.uint64)
        firsts = np.unique(scoped, return_index=True)[1]
        lasts = len(scoped) - 1 - np.unique(scoped[::-1], return_index=True)[1]
        order = np.argsort(firsts)
        firsts, lasts = firsts[order], lasts[order]
        is_lone = (positions[lasts] - positions[firsts] < PIECE).tolist()
        owners, own_keys = streams[firsts].tolist(), keys[firsts].tolist()
        for at, moment in self._rule.moments(calls, positions[firsts]):
            known, key = self.keys[calls.streams[owners[at]][1]], own_keys[at]
            if key in known:
                first = known[key]
                known[key] = (
                    first if first and first[0] == moment[0] and moment[1] - first[1] < PIECE else None
                )
            elif len(known) < _MOST_KEYS:
                known[key] = moment if is_lone[at] else None

    def lone(self, workload: Workload) -> list[Moment]:
        return list(filter(None, self.keys[workload].values()))


class Limit(NamedTuple):
    least: float
    fade: float
    """What the count loses at each call that does not raise it."""
    one_offs: int
    """So many of a workload's highest bursts, such as its start, do not count towards its limit."""

    def fitted(self, moments: Iterable[Moment], pieces: int = 0) -> tuple[float, float]:
        """The limit and the fade. Given how many pieces there were, the fade keeps up with the usual rate."""
        clocks = defaultdict(list)
        for owner, clock in moments:
            clocks[owner].append(clock)
        rates = Counter((owner, clock // PIECE) for owner, own in clocks.items() for clock in own)
        usual = [*sorted(rates.values(), reverse=True), 0][min(pieces // 2, len(rates))] if pieces else 0
        fade = self.fade + _HEADROOM * usual / PIECE
        peaks: list[float] = []
        for own in clocks.values():
            level, last = 0.0, -1
            for clock in sorted(own):
                if not (level := max(level - fade * max(clock - last - 1, 0), 0.0)):
                    peaks.append(0.0)
                level, last = level + 1, clock
                peaks[-1] = max(peaks[-1], level)
        highest = sorted(peaks, reverse=True)[self.one_offs : self.one_offs + 1]
        return round(self.least + _HEADROOM * sum(highest), 1), round(fade, 4)
