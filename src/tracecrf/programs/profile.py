"""Judges each call by what its own program normally does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel
from tracecrf.models.stretches import intrusive_tags
from tracecrf.programs.events import CURSOR, Events
from tracecrf.programs.keys import Keys, contains, key_of
from tracecrf.programs.lineage import Lineage, is_launch, is_run, program_name
from tracecrf.programs.objects import ObjectMatcher, Scopes
from tracecrf.traces import ACTIONS, GAP, Object, Traces

COUNTS = ("call", "order", "probing", "failures")
"""The fading counts: of calls that the program never makes, of windows that it never has, of failures on
objects or in windows where it has never failed, and of all failed calls that name no object."""

SCORES = {"run": 3.0, "connect": 3.0, "bind": 3.0, "read": 1.0} | dict.fromkeys(
    ("write", "remove", "rename", "change"), 2.0
)
"""Of a process that has used an unfamiliar object. Counts that pass their limits score below 1."""

STATE = np.dtype(
    [("cursor", CURSOR), ("counts", np.float64, len(COUNTS)), ("alarms", np.int64), ("objects", np.float64)]
)
_AFTER_ALARM = 0.75
"""A count falls back to this share of its limit, so that its alarms stop when the burst does."""

POOLED = "/"
"""Stands for all programs together. Those that the profile does not know are judged by that."""
STRANGERS = "unknown programs"
_ARRAYS = ("patterns", "windows", "accepted", "programs", "gains")


def no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Observation:
    events: Events
    shown: Traces
    """For the model: with a gap in place of each call that has been accepted, or that is noise."""
    strange: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """The calls with an unfamiliar object."""
    gains: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """For each count that is not 0 throughout, what each call adds to it, as a share of its limit."""
    alarms: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """For each count that passes its limit, the calls at which it does."""

    @cached_property
    def strange_objects(self) -> list[Object]:
        table = self.events.traces.object_table
        return [table[number] for number in self.events.objects[self.strange].tolist()]

    @cached_property
    def strange_scores(self) -> NDArray[np.float64]:
        return np.array([SCORES[item.action] for item in self.strange_objects])

    def suspect_calls(self) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """Each kind of evidence, with the calls at which it raises an alarm."""
        actions = np.array([item.action for item in self.strange_objects])
        for action in np.unique(actions).tolist():
            yield action, self.strange[actions == action]
        yield from self.alarms.items()

    def tags(self) -> dict[str, NDArray[np.bool_]]:
        """For whole traces: the stretches in which each count passes its limit."""
        offsets = self.events.traces.offsets
        return {name: intrusive_tags(self.gains[name], offsets, 1.0) for name in self.alarms}


@dataclass(frozen=True, eq=False)
class Profile:
    salt: int = 0
    actions: tuple[str, ...] = ()
    """Those whose objects it judges."""
    hides_noise: bool = False
    """Whether the model is spared the later turns of a new loop, and new windows of ordinary calls alone."""
    muted: tuple[str, ...] = ()
    """The actions and counts that are no evidence; with `STRANGERS`, nor is anything that those do."""
    patterns: Keys = field(default_factory=no_keys)
    """Of objects."""
    windows: Keys = field(default_factory=no_keys)
    """Of windows, and of single calls."""
    accepted: Keys = field(default_factory=no_keys)
    """Of windows and calls that the model is not shown, and of whole traces on which it is overruled."""
    programs: Keys = field(default_factory=no_keys)
    gains: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, len(COUNTS), 2)))
    """Per program and count, what a familiar and an unfamiliar call add, as shares of the limit."""

    @classmethod
    def from_saved(cls, description: Mapping[str, Any], arrays: Mapping[str, NDArray]) -> "Profile":
        actions = tuple(action for action in description["actions"] if ACTIONS.index(action) >= 0)
        parts = {name: arrays[f"profile.{name}"] for name in _ARRAYS}
        salt, muted = int(description["salt"], 16), tuple(map(str, description["muted"]))
        profile = cls(salt, actions, bool(description["hides_noise"]), muted, **parts)
        keys = (profile.patterns, profile.windows, profile.accepted, profile.programs)
        if not (
            all(part.dtype == np.uint64 and part.ndim == 1 and (part[1:] > part[:-1]).all() for part in keys)
            and profile.gains.shape == (len(profile.programs), len(COUNTS), 2)
            and profile.gains.dtype == np.float64
            and profile.knows(POOLED) == bool(len(profile.programs))
        ):
            raise ValueError("its profile is not whole")
        return profile

    def saved(self) -> tuple[dict[str, Any], dict[str, NDArray]]:
        arrays = {f"profile.{name}": getattr(self, name) for name in _ARRAYS}
        options = {name: getattr(self, name) for name in ("actions", "hides_noise", "muted")}
        return {"salt": f"{self.salt:x}", **options}, arrays

    def scope(self, program: str, starter: str | None = None) -> int:
        """What a process of an unknown program did, which has the name "", is normal for every program."""
        return key_of(self.salt, f"{starter or ''}/{program}")

    def knows(self, program: str) -> bool:
        return self.scope(program) in self._rows

    def advance(self, states: NDArray, traces: Traces) -> Observation:
        """Moves each process's state over its new calls, in place."""
        events = Events.of(traces, states["cursor"])
        if not len(self.programs) or not len(traces.calls):
            return Observation(events, self._shown(events, np.zeros(0, np.int64)))
        scopes = [self._scopes(lineage.program) for lineage in events.stints.lineages]
        unknown = partial(_unknown, events, scopes)
        novel = unknown(self.windows, events.window_keys, np.flatnonzero(events.outward))
        is_noise = events.is_noise(novel, states["cursor"])
        raising = [unknown(self.windows, events.call_keys, events.notable(novel)), novel[~is_noise]]
        if "read" in self.actions:
            keys = events.failure_keys(self.salt)
            failures = unknown(self.patterns, keys, np.flatnonzero(events.failed))
            raising += [events.probes(failures, keys, states["cursor"]), events.unnamed_failures]
        shown = self._shown(events, novel[is_noise & self.hides_noise])
        strange = self._strange_objects(events, scopes)
        if STRANGERS in self.muted:
            judged = ~self.by_strangers(events)
            strange, *raising = (positions[judged[positions]] for positions in (strange, *raising))
        seen = Observation(events, shown, strange)
        np.maximum.at(states["objects"], events.owners(seen.strange), seen.strange_scores)

        gains = self.gains[[self._rows[own[0]] for own in scopes]]
        for count, positions in enumerate(raising):
            if COUNTS[count] not in self.muted and (len(positions) or states["counts"][:, count].any()):
                ids = 2 * events.lineage_ids
                ids[positions] += 1
                seen.gains[COUNTS[count]] = steps = gains[:, count].ravel()[ids]
                if len(alarms := np.flatnonzero(_count(states, count, steps, traces.offsets))):
                    seen.alarms[COUNTS[count]] = alarms
        return seen

    def by_strangers(self, events: Events) -> NDArray[np.bool_]:
        """The calls of programs that are named and unknown, and those that launch a recording's first."""
        lineages = events.stints.lineages
        strangers = np.array([bool(own.program) and not self.knows(own.program) for own in lineages])
        launches = np.array([is_launch(own) for own in lineages])[events.lineage_ids] & is_run(
            events.traces, events.objects
        )
        return strangers[events.lineage_ids] | launches

    def score(self, states: NDArray) -> NDArray[np.float64]:
        """Above 0, or else minus infinity: below its limit, a count plays no part."""
        scores = np.maximum(alarm_score(states["alarms"]), states["objects"])
        return np.where(scores > 0, scores, -np.inf)

    def overrules(self, states: NDArray) -> NDArray[np.bool_]:
        return contains(self.accepted, states["cursor"]["whole"])

    def scoped(self, events: Events, keys: Keys) -> Keys:
        """A key per call, as its own program has it."""
        scopes = [self.scope(lineage.program) for lineage in events.stints.lineages]
        return keys ^ np.array(scopes, np.uint64)[events.lineage_ids]

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {key: row for row, key in enumerate(self.programs.tolist())}

    @cached_property
    def _matcher(self) -> ObjectMatcher:
        return ObjectMatcher(self.salt, frozenset(self.patterns.tolist()))

    def _scopes(self, program: str) -> Scopes:
        return self.scope(program if program and self.knows(program) else POOLED), self.scope("")

    def _shown(self, events: Events, noise: NDArray[np.int64]) -> Traces:
        traces = events.traces
        if not len(self.accepted) and not len(noise):
            return traces
        excused = np.zeros(len(traces.calls), bool)
        for keys in (events.window_keys, events.call_keys) if len(self.accepted) else ():
            excused |= contains(self.accepted, self.scoped(events, keys))
            excused |= contains(self.accepted, keys ^ np.uint64(self.scope("")))
        excused[noise] = True
        names = tuple(dict.fromkeys([*traces.vocabulary, GAP]))
        calls = np.where(excused, np.uint16(names.index(GAP)), traces.calls)
        errors = None if traces.errors is None else traces.errors * ~excused
        return replace(traces, calls=calls, errors=errors, vocabulary=names)

    def _strange_objects(self, events: Events, scopes: list[Scopes]) -> NDArray[np.int64]:
        positions = np.flatnonzero((events.objects > 0) & ~events.missing)
        uses, inverse = events.distinct_uses(positions)
        lineages, table = events.stints.lineages, events.traces.object_table
        familiar = [self._is_familiar(lineages[own], scopes[own], table[item]) for own, item in uses]
        return positions[~np.array(familiar, bool)[inverse]]

    def _is_familiar(self, lineage: Lineage, scopes: Scopes, item: Object) -> bool:
        if item.action not in self.actions or item.action in self.muted:
            return True
        if item.action == "run":
            if is_launch(lineage) and self.knows(program_name(item.name)):
                return True
            # What a shell may start depends on who started the shell.
            if lineage.starter and self._matcher.has(pair := (self.scope(*lineage), scopes[1]), 0):
                scopes = pair
        return self._matcher.is_familiar(scopes, item)


def _unknown(
    events: Events, scopes: list[Scopes], known: Keys, keys: Keys, positions: NDArray
) -> NDArray[np.int64]:
    """Those of the positions whose key their program does not have."""
    own, anyone = np.array(scopes, np.uint64).T
    keys = keys[positions]
    new = ~contains(known, keys ^ own[events.lineage_ids[positions]])
    return positions[new][~contains(known, keys[new] ^ anyone[0])]


def alarm_score(alarms: Any) -> Any:
    return alarms / (alarms + 1)


@kernel
def _count(states: NDArray, count: int, gains: NDArray, offsets: NDArray) -> NDArray:
    # Page's cumulative sum: level[t] = max(level[t - 1] + gain[t], 0), with an alarm above 1.
    alarms = np.zeros(len(gains), np.bool_)
    for trace in range(len(states)):
        level = states[trace].counts[count]
        for position in range(offsets[trace], offsets[trace + 1]):
            level = max(level + gains[position], 0.0)
            if level > 1:
                alarms[position], level = True, _AFTER_ALARM
                states[trace].alarms += 1
        states[trace].counts[count] = level
    return alarms
