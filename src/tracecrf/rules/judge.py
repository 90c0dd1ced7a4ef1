"""Runs the rules over batches of calls, and applies the exceptions. Both `scan` and `watch` use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.rules.base import HIDDEN, NOT_JUDGED, Evidence, Rule
from tracecrf.rules.bulk import Bulk
from tracecrf.rules.calls import Calls, History
from tracecrf.rules.failures import Failures
from tracecrf.rules.keys import contains
from tracecrf.rules.new_call import NewCall
from tracecrf.rules.new_object import NewObject
from tracecrf.rules.new_order import SENSITIVE, NewOrder
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Actor, Workload
from tracecrf.traces import GAP, Traces

RULES: tuple[type[Rule], ...] = (NewObject, NewCall, NewOrder, Failures, Bulk)
KINDS = {name: kind for rule in RULES for name, kind in rule.kinds.items()}


@dataclass(frozen=True, eq=False)
class Observation:
    """What the rules made of one batch."""

    calls: Calls
    for_model: Traces
    """With a gap in place of each call that was accepted."""
    evidence: list[Evidence]
    """Each is in the order of its positions."""
    unjudged: dict[int, str]
    """Why a trace, by its number, has a call that could not be judged."""


class Judge:
    """Of one scan, or of one stream of calls. Processes are known by numbers that the caller gives them."""

    rules = RULES

    def __init__(self, profile: Profile) -> None:
        self.profile, self.history = profile, History(profile)
        self._rules = [rule(self.history) for rule in self.rules if profile.has_rules]

    def begin(self, traces: Traces, ids: list[int]) -> Calls:
        return self.history.begin(traces, ids, SENSITIVE if self.profile.actions else None)

    def advance(self, traces: Traces, ids: list[int]) -> Observation:
        calls = self.begin(traces, ids)
        if not len(traces.calls):
            return Observation(calls, traces, [], {})
        hidden, found, unjudged = _accepted_windows(calls), [], dict[int, str]()
        for rule in self._rules:
            for evidence in rule.advance(calls):
                if evidence.kind == HIDDEN:
                    hidden[evidence.positions] = True
                elif not evidence.names or not (evidence := _unexcused(rule, evidence, calls)).names:
                    continue
                elif evidence.kind == NOT_JUDGED:
                    owners = calls.owners(evidence.positions).tolist()
                    unjudged.update(zip(owners, evidence.names, strict=True))
                elif (alarms := rule.alarms(calls, evidence)).names:
                    found.append(replace(alarms.take(np.argsort(alarms.positions)), rule=rule.name))
                    _count(calls, alarms)
        self.history.end(calls)
        return Observation(calls, _with_gaps(traces, hidden), found, unjudged)

    def scores(self, margins: NDArray[np.float64], ids: Sequence[int]) -> tuple[NDArray, NDArray]:
        """From the model's margins for some processes: those that stand after `accept`, and the final scores.

        The rules raise a score to the rank of the gravest object, or from 0.5 towards 1 for other alarms.
        """
        states, anyone = self.history.states[ids], self.profile.baseline_for(Actor(Workload()))
        margins = np.where(
            contains(anyone.accepted_verdicts, states["whole"]), np.minimum(margins, 0.0), margins
        )
        by_rules = np.maximum(states["alarms"] / (states["alarms"] + 1), states["rank"])
        return margins, np.where(by_rules > 0, np.maximum(margins, by_rules), margins)

    def forget(self, ids: Sequence[int]) -> None:
        self.history.forget(ids)
        for rule in self._rules:
            rule.forget(ids)


def _count(calls: Calls, alarms: Evidence) -> None:
    if (rank := KINDS[alarms.kind].rank) >= 1:
        np.maximum.at(calls.states["rank"], calls.owners(alarms.positions), rank)
    else:
        np.add.at(calls.states["alarms"], calls.owners(alarms.positions), 1)


def _accepted_windows(calls: Calls) -> NDArray[np.bool_]:
    accepted = np.zeros(len(calls.traces.calls), bool)
    for actor, baseline in enumerate(calls.baselines):
        if len(keys := baseline.accepted_windows):
            is_own = calls.segments.actor_ids == actor
            own = np.flatnonzero(np.repeat(is_own, np.diff(calls.segments.offsets)))
            accepted[own] = contains(keys, calls.window_keys[own]) | contains(keys, calls.call_keys(own))
    return accepted


def _unexcused(rule: Rule, evidence: Evidence, calls: Calls) -> Evidence:
    def is_excused(actor: int, name: str) -> bool:
        exceptions = calls.baselines[actor].exceptions(rule.name, evidence.action)
        return not exceptions.forbid(name) if calls.baselines[actor].is_ignored else exceptions.excuse(name)

    pairs = list(zip(calls.actor_ids(evidence.positions).tolist(), evidence.names, strict=True))
    excused = {pair for pair in set(pairs) if is_excused(*pair)}
    return evidence.take(np.array([pair not in excused for pair in pairs], bool)) if excused else evidence


def _with_gaps(traces: Traces, hidden: NDArray[np.bool_]) -> Traces:
    if not hidden.any():
        return traces
    names = tuple(dict.fromkeys([*traces.vocabulary, GAP]))
    calls = np.where(hidden, np.uint16(names.index(GAP)), traces.calls)
    errors = None if traces.errors is None else traces.errors * ~hidden
    return replace(traces, calls=calls, errors=errors, vocabulary=names)
