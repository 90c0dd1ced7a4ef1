"""Runs the rules over batches of calls, and applies the exceptions. Both `scan` and `watch` use it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.rules.base import NOT_JUDGED, Evidence, Rule
from tracecrf.rules.bulk import Bulk
from tracecrf.rules.calls import Calls, History
from tracecrf.rules.failures import Failures
from tracecrf.rules.keys import contains
from tracecrf.rules.new_call import NewCall
from tracecrf.rules.new_object import NewObject
from tracecrf.rules.new_order import NOISE, SENSITIVE, NewOrder
from tracecrf.rules.profile import Normal, Profile
from tracecrf.rules.workloads import Actor, Workload
from tracecrf.traces import GAP, Traces

RULES: tuple[type[Rule], ...] = (NewObject, NewCall, NewOrder, Failures, Bulk)
KINDS = {name: kind for rule in RULES for name, kind in rule.kinds.items()}


@dataclass(frozen=True, eq=False)
class Observation:
    calls: Calls
    shown: Traces
    """For the model: with a gap in place of each call that was accepted."""
    evidence: list[Evidence]
    """Each is in the order of its positions."""
    unjudged: dict[int, str]
    """Why a trace, by its number, has a call that could not be judged."""


class Judge:
    """Of one scan, or of one stream of calls. Processes are known by numbers that the caller gives them."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.history = profile, History()
        self._rules = [rule(profile) for rule in RULES if profile.has_rules]
        self._ranks: dict[int, float] = {}
        self._alarms: dict[int, int] = {}

    def advance(self, traces: Traces, ids: list[int]) -> Observation:
        profile = self.profile
        remarkable = SENSITIVE if profile.actions and not profile.is_format_3 else None
        calls = self.history.begin(profile.readable(traces), ids, remarkable)
        if not len(traces.calls):
            return Observation(calls, traces, [], {})
        normals = [profile.normal_for(actor) for actor in calls.segments.actors]
        hidden, found = self._accepted_windows(calls, normals), []
        unjudged: dict[int, str] = {}
        for rule in self._rules:
            for evidence in rule.advance(calls):
                if evidence.kind == NOISE:
                    hidden[evidence.positions] = True
                elif not len((evidence := _unexcused(rule, evidence, calls, normals)).positions):
                    continue
                elif evidence.kind == NOT_JUDGED:
                    unjudged |= dict(
                        zip(calls.owners(evidence.positions).tolist(), evidence.names, strict=True)
                    )
                elif len((alarms := rule.alarms(calls, evidence)).positions):
                    found.append(replace(alarms.take(np.argsort(alarms.positions)), rule=rule.name))
                    self._count(calls, alarms)
        self.history.end(calls)
        return Observation(calls, _with_gaps(traces, hidden), found, unjudged)

    def scores(self, ids: Sequence[int]) -> NDArray[np.float64]:
        """The rank of a process's gravest object, or from 0.5 towards 1 for its alarms, or else -inf."""
        alarms = np.array([self._alarms.get(one, 0) for one in ids])
        scores = np.maximum(alarms / (alarms + 1), [self._ranks.get(one, 0.0) for one in ids])
        return np.where(scores > 0, scores, -np.inf)

    def overrules(self, ids: Sequence[int]) -> NDArray[np.bool_]:
        """Whether the very same calls were accepted, after the model had flagged them as a whole."""
        return contains(
            self.profile.normal_for(Actor(Workload())).accepted_verdicts, self.history.whole_keys(ids)
        )

    def forget(self, ids: Iterable[int]) -> None:
        self.history.forget(ids := list(ids))
        for rule in self._rules:
            rule.forget(ids)
        for one in ids:
            self._ranks.pop(one, None)
            self._alarms.pop(one, None)

    def _count(self, calls: Calls, alarms: Evidence) -> None:
        rank = KINDS[alarms.kind].rank
        for trace, count in zip(*np.unique(calls.owners(alarms.positions), return_counts=True), strict=True):
            one = calls.ids[trace]
            if rank >= 1:
                self._ranks[one] = max(self._ranks.get(one, 0.0), rank)
            else:
                self._alarms[one] = self._alarms.get(one, 0) + int(count)

    def _accepted_windows(self, calls: Calls, normals: list[Normal]) -> NDArray[np.bool_]:
        accepted = np.zeros(len(calls.outward), bool)
        for number, normal in enumerate(normals):
            if len(known := normal.accepted_windows):
                own = np.flatnonzero(calls.actor_ids == number)
                accepted[own] = contains(known, calls.window_keys[own]) | contains(
                    known, calls.call_keys[own]
                )
        return accepted


def _unexcused(rule: Rule, evidence: Evidence, calls: Calls, normals: list[Normal]) -> Evidence:
    exceptions = [normal.exceptions(rule.name, evidence.action) for normal in normals]
    if not any(exceptions) and not any(normal.is_ignored for normal in normals):
        return evidence
    pairs = list(zip(calls.actor_ids[evidence.positions].tolist(), evidence.names, strict=True))
    excused = {
        (actor, name)
        for actor, name in set(pairs)
        if exceptions[actor].excuse(name)
        or (normals[actor].is_ignored and not exceptions[actor].forbid(name))
    }
    return evidence.take(np.array([pair not in excused for pair in pairs], bool))


def _with_gaps(traces: Traces, hidden: NDArray[np.bool_]) -> Traces:
    if not hidden.any():
        return traces
    names = tuple(dict.fromkeys([*traces.vocabulary, GAP]))
    calls = np.where(hidden, np.uint16(names.index(GAP)), traces.calls)
    return replace(
        traces,
        calls=calls,
        errors=None if traces.errors is None else traces.errors * ~hidden,
        vocabulary=names,
    )
