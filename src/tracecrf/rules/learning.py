"""Learns a profile from normal calls, batch by batch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import ArrayLike

from tracecrf.rules.base import Draft
from tracecrf.rules.calls import Calls, History
from tracecrf.rules.judge import RULES
from tracecrf.rules.keys import key_of
from tracecrf.rules.new_object import NewObject
from tracecrf.rules.new_order import SENSITIVE
from tracecrf.rules.profile import Behaviour, Document, Profile
from tracecrf.rules.trust import Trust
from tracecrf.rules.workloads import Workload, with_user_name
from tracecrf.traces import ACTIONS, Source, Traces, sorted_unique

TOLERATED = 0.5
"""The share of normal recordings that may each bring something new, before that kind of evidence is muted."""


class Learning:
    """`actions` are those whose objects are to be judged. `salt` is as in `Profile`."""

    def __init__(self, actions: tuple[str, ...] = ACTIONS, salt: int = 0) -> None:
        self._settings = Profile(actions=actions, salt=salt)
        self._history = History(self._settings)
        self._rules = [rule(self._history) for rule in RULES]
        self._uids: dict[Workload, str] = {}
        self._launched: set[Workload] = set()
        self._unnamed: set[Workload] = set()
        self._follows_links = False
        self._fresh_ids = count(-1, -1)
        self.calls = 0
        self.vocabulary: set[str] = set()
        self.sources: set[Source] = set()

    @property
    def new_objects(self) -> int:
        """How many objects so far were unlike all before them."""
        return sum(rule.new_names for rule in self._rules if isinstance(rule, NewObject))

    def add(self, traces: Traces, ids: ArrayLike | None = None) -> None:
        """With `ids`, these are the next calls of the processes of those numbers. Without, they are whole."""
        if not len(traces.calls):
            return
        numbers = list(islice(self._fresh_ids, len(traces))) if ids is None else np.asarray(ids).tolist()
        self.sources.update(traces.sources[source] for source in np.unique(traces.source_ids).tolist())
        self.vocabulary.update(traces.vocabulary[call] for call in np.flatnonzero(np.bincount(traces.calls)))
        self.calls += len(traces.calls)
        calls = self._history.begin(traces, numbers, SENSITIVE if self._actions else None)
        self._note_workloads(calls)
        for rule in self._rules:
            rule.learn(calls)
        self._history.end(calls)
        self.forget(numbers if ids is None else ())

    def forget(self, ids: Sequence[int]) -> None:
        self._history.forget(ids)

    def profile(self, tolerated: float = TOLERATED) -> tuple[Profile, list[str]]:
        """The profile so far, and notes on how far to trust it."""
        recordings = defaultdict(set)
        for (recording, workload), calls in self._history.clocks.items():
            recordings[workload].update([self._history.recordings[recording]] if calls else [])
        draft = Draft({workload: self._behaviour(workload) for workload in sorted(recordings)}, self._actions)
        for rule in self._rules:
            rule.conclude(draft)
        keys = {
            name: sorted_unique(np.array([key ^ self._id(who) for who in own for key in own[who]], np.uint64))
            for name, own in draft.keys.items()
        }
        # Before a recording's first program, there is the tracer's own child, which does nothing.
        kept = [
            who for who, one in draft.behaviours.items() if who.program or one.objects or who in self._unnamed
        ]
        trust = Trust(
            draft, {who: recordings[who] for who in kept}, list(self._history.recordings), tolerated
        )
        document = Document(
            unknown_programs="ignored" if trust.has_ever_new_programs else "judged",
            workloads=[draft.behaviours[who] for who in kept],
            exceptions=trust.mutes,
        )
        settings = self._settings.changed(actions=draft.actions, follows_links=self._follows_links, **keys)
        return settings.with_document(document), trust.notes()

    @property
    def _actions(self) -> tuple[str, ...]:
        return self._settings.actions if any(source.has_objects for source in self.sources) else ()

    def _note_workloads(self, calls: Calls) -> None:
        self._follows_links = self._follows_links or any(item.real_name for item in calls.traces.object_table)
        for actor in calls.segments.actors:
            workload = with_user_name(actor.workload)
            if not workload.program and not actor.is_launch:
                self._unnamed.add(workload)
            if actor.workload.user.isdecimal():
                self._uids[workload] = actor.workload.user
            if workload.name and not actor.is_launch and not (actor.starter and actor.starter.program):
                self._launched.add(workload)

    def _id(self, workload: Workload) -> int:
        return key_of(self._settings.salt, "\0".join(workload))

    def _behaviour(self, workload: Workload) -> Behaviour:
        # Not validated, since a name from a log may hold bytes that are no text.
        return Behaviour.model_construct(
            workload=workload.name,
            program=workload.program,
            user=workload.user,
            uid=self._uids.get(workload, ""),
            id=f"{self._id(workload):016x}",
            launched=workload in self._launched,
        )
