"""Learns a profile from normal traces, and extends one by more."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.hashing import hash_values
from tracecrf.models.stretches import STRETCH, best_stretches
from tracecrf.programs.events import CURSOR, Events
from tracecrf.programs.keys import Keys
from tracecrf.programs.lineage import is_launch
from tracecrf.programs.objects import learn_objects
from tracecrf.programs.profile import COUNTS, POOLED, Profile
from tracecrf.traces import Object, Traces

_PIECE = 256
"""A key that only one such run of calls has stands for those that training has not shown."""


class Rule(NamedTuple):
    least_limit: float
    least_fade: float
    """What the count loses at each call that does not raise it."""
    headroom: float
    """The limit rises by this many times the program's highest burst."""
    one_offs: int
    """So many of a program's highest bursts, such as its start, do not count towards its limit."""


_RULES = {
    "call": Rule(0.5, 0.1, 2.0, 1),
    "order": Rule(12.0, 0.1, 6.0, 2),
    "probing": Rule(10.0, 1 / 256, 2.0, 2),
    # Nothing makes these familiar, so the limit must be above the highest burst.
    "failures": Rule(16.0, 1 / 256, 2.0, 0),
}


def learn_profile(traces: Traces, actions: tuple[str, ...]) -> Profile:
    """`actions` are those whose objects it is to judge, if the traces have any."""
    has_objects = any(traces.sources[source].has_objects for source in np.unique(traces.source_ids))
    return extended(Profile(int(hash_values(traces.lengths)[:16], 16), actions * has_objects), traces)


def extended(profile: Profile, traces: Traces) -> Profile:
    """Nothing that these traces do is unfamiliar to the result."""
    events = Events.of(traces, cursors := np.zeros(len(traces), CURSOR))
    names, program_ids = np.unique(
        [lineage.program for lineage in events.stints.lineages], return_inverse=True
    )
    scopes = np.array([profile.scope(name) for name in names.tolist()], np.uint64)
    programs = program_ids.astype(np.int32)[events.lineage_ids]
    pieces = np.arange(len(programs)) // _PIECE + np.repeat(np.arange(len(traces)), traces.lengths)

    outward, failed = np.flatnonzero(events.outward), np.flatnonzero(events.failed)
    notable = events.notable(outward)
    failures = events.failure_keys(profile.salt)
    learned, lone = [], []
    for positions, keys in [
        (notable, events.call_keys[notable]),
        (outward, events.window_keys[outward]),
        (failed, failures[failed]),
    ]:
        own, first, which = np.unique(keys ^ scopes[programs[positions]], True, True)
        learned.append(np.append(own, keys[first] ^ np.uint64(profile.scope(POOLED))))
        recurs = np.bincount(which, pieces[positions] != pieces[positions[first]][which], len(own)) > 0
        lone.append(~recurs[which])
    novel = outward[lone[1]]
    is_noise = events.is_noise(novel, cursors)
    probes = events.probes(failed[lone[2]], failures, cursors)
    raising = [notable[lone[0]], novel[~is_noise], probes, events.unnamed_failures]

    gains = [_gains(raising, ids, pieces, traces.offsets) for ids in (programs, np.zeros_like(programs))]
    rows = dict(zip([*scopes.tolist(), profile.scope(POOLED)], np.concatenate(gains), strict=True))
    for key, old in zip(profile.programs.tolist(), profile.gains.copy(), strict=True):
        old[-1] = np.minimum(old[-1], rows.get(key, old)[-1])
        rows[key] = old
    patterns = [_patterns(profile, events), learned[2][: None if "read" in profile.actions else 0]]
    return replace(
        profile,
        patterns=np.unique(np.concatenate([profile.patterns, *patterns])),
        windows=np.unique(np.concatenate([profile.windows, *learned[:2]])),
        programs=np.array(sorted(rows), np.uint64),
        gains=np.array([rows[key] for key in sorted(rows)]),
    )


def _patterns(profile: Profile, events: Events) -> Keys:
    traces, lineages = events.traces, events.stints.lineages
    positions = np.flatnonzero((events.objects > 0) & ~events.missing)
    pairs, inverse = events.distinct_uses(positions)
    _, recording_ids = np.unique(
        [source.capture or source.path for source in traces.sources], return_inverse=True
    )
    recordings = recording_ids[traces.source_ids[events.owners(positions)]]
    uses: dict[tuple[str, str | None], dict[Object, set[int]]] = defaultdict(lambda: defaultdict(set))
    for use in np.unique(inverse * len(traces.sources) + recordings).tolist():
        pair, recording = divmod(use, len(traces.sources))
        lineage, item = lineages[pairs[pair][0]], traces.object_table[pairs[pair][1]]
        if item.action in profile.actions and not (item.action == "run" and is_launch(lineage)):
            uses[lineage.program, None][item].add(recording)
            if item.action == "run" and lineage.starter:
                uses[lineage][item].add(recording)
    keys = [profile.scope(*lineage) for lineage in lineages if lineage.starter]
    for (program, starter), used in uses.items():
        own_keys = learn_objects(profile.salt, used)
        keys += [
            key ^ scope
            for scope in (profile.scope(program, starter), profile.scope(POOLED))
            for key in own_keys
        ]
    return np.array(keys, np.uint64)


def _gains(
    raising: list[NDArray[np.int64]], programs: NDArray[np.int32], pieces: NDArray[np.int64], offsets: NDArray
) -> NDArray[np.float64]:
    """Per program and count, from the calls that would have raised it had their own piece been left out."""
    size = int(programs.max()) + 1
    gains, starts = np.empty((size, len(COUNTS), 2)), np.flatnonzero(np.diff(pieces, prepend=-1))
    lengths = np.diff(starts, append=len(pieces))
    for count, (name, positions) in enumerate(zip(COUNTS, raising, strict=True)):
        rule, ids = _RULES[name], 2 * programs
        ids[positions] += 1
        fades = np.full(size, rule.least_fade)
        if name in ("probing", "failures"):  # Some programs fail all the time.
            rates = _highest(np.add.reduceat(ids & 1, starts) / lengths, programs[starts], size, None)
            fades += rule.headroom * rates
        table = np.stack([-fades, np.ones(size)], axis=1)
        levels = best_stretches(np.zeros(len(offsets) - 1, STRETCH), table.ravel(), ids, offsets)[positions]
        bursts = np.flatnonzero(levels <= 1)
        peaks = np.maximum.reduceat(levels, bursts)
        limits = rule.least_limit + rule.headroom * _highest(
            peaks, programs[positions[bursts]], size, rule.one_offs
        )
        gains[:, count] = table / limits[:, None]
    return gains


def _highest(values: NDArray, programs: NDArray, size: int, ignored: int | None) -> NDArray[np.float64]:
    """Each program's highest value after some are ignored, by default half of them; 0 if none is left."""
    order = np.lexsort((-values, programs))
    found = np.zeros(size)
    for program, (start, stop) in enumerate(pairwise(np.searchsorted(programs[order], np.arange(size + 1)))):
        if (at := start + ((stop - start) // 2 if ignored is None else ignored)) < stop:
            found[program] = values[order[at]]
    return found
