"""Weak evidence adds up in a count that fades over familiar calls: Page's cumulative sum."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tracecrf.jit import kernel
from tracecrf.rules.base import Evidence, Rule
from tracecrf.rules.calls import Calls, History, Positions
from tracecrf.rules.keys import Keys
from tracecrf.rules.workloads import Workload

BLOCK = 256
"""A key is rare if training has it only within so many calls. Such keys foretell the rate of new ones."""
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

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._counts: dict[tuple[str, Hashable], _Count] = defaultdict(_Count)
        self.known: dict[Workload, dict[int, Moment | None]] = defaultdict(dict)
        """The keys that each workload had in training, and for a rare one, when it came."""

    def learn_keys(self, calls: Calls, positions: Positions, keys: Keys) -> None:
        streams = calls.stream_ids(positions)
        scoped = keys ^ streams.astype(np.uint64)
        firsts = np.unique(scoped, return_index=True)[1]
        lasts = len(scoped) - 1 - np.unique(scoped[::-1], return_index=True)[1]
        order = np.argsort(firsts)
        firsts, lasts = firsts[order], lasts[order]
        is_rare = (positions[lasts] - positions[firsts] < BLOCK).tolist()
        owners, own_keys = streams[firsts].tolist(), keys[firsts].tolist()
        for at, (owner, clock) in self._moments(calls, positions[firsts]):
            known, key = self.known[calls.streams[owners[at]][1]], own_keys[at]
            if key not in known and len(known) < _MOST_KEYS:
                known[key] = (owner, clock) if is_rare[at] else None
            elif (first := known.get(key)) and (first[0] != owner or clock - first[1] >= BLOCK):
                known[key] = None

    def rare_keys(self, workload: Workload) -> list[Moment]:
        """When they came."""
        return list(filter(None, self.known[workload].values()))

    def alarms(self, calls: Calls, evidence: Evidence) -> Evidence:
        gains = [baseline.gains(evidence.kind) for baseline in calls.baselines]
        actors, positions = calls.actor_ids(evidence.positions).tolist(), evidence.positions.tolist()
        alarms, earlier, support = [], {}, list[int]()
        bursts: dict[Hashable, list[int]] = defaultdict(list)
        for at, (owner, clock) in self._moments(calls, evidence.positions):
            count, (fade, gain) = self._counts[evidence.kind, owner], gains[actors[at]]
            if not (level := _faded(count.level, fade, clock - count.clock - 1) if fade else count.level):
                count.names, bursts[owner] = [], []
            count.level, count.clock = level + gain, clock
            if count.level > 1:
                alarms.append(at)
                support += bursts.pop(owner, ())
                earlier[positions[at]], count.names, count.level = count.names, [], _AFTER_ALARM
            else:
                count.names.append(evidence.names[at])
                del count.names[:-BLOCK]
                bursts[owner].append(positions[at])
        return replace(evidence.take(np.array(alarms, int)), earlier=earlier, support=np.array(support, int))

    def forget(self, ids: Iterable[int]) -> None:
        for one in ids if self._counts else ():
            for kind in self.kinds:
                self._counts.pop((kind, one), None)

    def _moments(self, calls: Calls, positions: Positions) -> Iterator[tuple[int, Moment]]:
        """Indices into `positions`, each process's or stream's in the order of its calls."""
        if self.counts_threads_together:
            for stream, own in calls.by_stream(positions):
                clocks = calls.stream_clocks(stream, positions[own]).tolist()
                yield from zip(own.tolist(), ((stream, clock) for clock in clocks), strict=True)
        else:
            owners = (calls.ids[trace] for trace in calls.owners(positions).tolist())
            yield from enumerate(zip(owners, calls.process_clocks(positions).tolist(), strict=True))


@kernel
def _faded(level: float, fade: float, calls: int) -> float:
    """Call by call, since a product would round differently, and change the scores of saved detectors."""
    for _ in range(calls):
        level += fade
        if level <= 0:
            return 0.0
    return level


class Limit(NamedTuple):
    least: float
    fade: float
    """What the count loses at each call that does not raise it."""
    one_offs: int
    """So many of a workload's highest bursts, such as its start, do not count towards its limit."""

    def fitted(self, moments: Iterable[Moment], blocks: int = 0) -> tuple[float, float]:
        """The limit and the fade. Given how many blocks there were, the fade outruns their median rate."""
        clocks = defaultdict(list)
        for owner, clock in moments:
            clocks[owner].append(clock)
        rates = Counter((owner, clock // BLOCK) for owner, own in clocks.items() for clock in own)
        median = [*sorted(rates.values(), reverse=True), 0][min(blocks // 2, len(rates))] if blocks else 0
        fade = self.fade + _HEADROOM * median / BLOCK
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
