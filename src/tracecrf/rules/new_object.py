"""A file, program or peer that the workload never uses in that way. One is enough, even if it is refused."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

import numpy as np

from tracecrf.rules.acts import Act, acts_of
from tracecrf.rules.arrivals import PERIODS, Arrivals, Spans, workload_patterns
from tracecrf.rules.base import NOT_JUDGED, Evidence, Kind, Lesson, Rule, Singular
from tracecrf.rules.calls import Calls, Positions
from tracecrf.rules.code import is_code
from tracecrf.rules.exceptions import Action
from tracecrf.rules.folders import RECURRING
from tracecrf.rules.patterns import extension_of, hashed_name
from tracecrf.rules.profile import Normal, Profile
from tracecrf.rules.workloads import Actor, Workload, program_name, with_user_name
from tracecrf.traces import Object

_IMPLIED: dict[Action, tuple[Action, ...]] = {
    "read": ("read", "write", "open"),
    "open": ("open", "write"),
    "link": ("link", "read", "write"),
}
"""For an action, those that allow it."""
_HAVE_OBJECTS = {True: re.compile(r"open(at2?)?|creat|execve(at)?|connect"), False: re.compile("execve(at)?")}
"""By whether files are judged."""
_RUNTIME = re.compile(
    r"/sys/(devices/system/cpu|fs/cgroup|kernel/mm)/.*|/proc/(meminfo|sys/vm/overcommit_memory)|/dev/u?random"
)
"""The C library and runtimes read these when load first makes them grow."""
_LATE = PERIODS * 3 // 4
_REMEMBERED = 1 << 14

Finding = tuple[str, Action | None, str]
"""A kind of evidence, an action and a name."""


def _kind(rank: float, priority: str, did: str, do: str) -> Kind:
    return Kind(
        rank, priority, f"{did} {{name}}, which it never does", f"tried to {do} {{name}}, which it never does"
    )


class NewObject(Rule):
    name = "new_object"
    kinds: ClassVar = {
        "run": _kind(3, "Critical", "started", "start"),
        "connect": _kind(3, "Critical", "connected to", "connect to"),
        "bind": _kind(3, "Critical", "bound", "bind"),
        "write": _kind(2, "Error", "wrote", "write"),
        "rename": _kind(2, "Error", "renamed", "rename"),
        "remove": _kind(2, "Error", "removed", "remove"),
        "change": _kind(2, "Error", "changed", "change"),
        "read": _kind(1, "Warning", "read", "read"),
    }

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._judged = lru_cache(_REMEMBERED)(self._judge)
        self._spans: Spans = {}
        self._arrivals: dict[Workload, dict[Action, Arrivals]] = defaultdict(dict)
        self._runs: dict[Workload, dict[str, Arrivals]] = defaultdict(dict)
        """By the program that started the workload."""
        self.new_names = 0

    def learn(self, calls: Calls) -> None:
        traces, positions, actors = calls.traces, calls.with_found_objects, calls.segments.actors
        times = calls.times
        numbers = np.array([calls.history.recordings[recording] for recording, _ in calls.streams])
        recordings = calls.segments.per_call(numbers[calls.segment_streams[0]].astype(np.int32))
        positions = positions[np.lexsort((times[positions], recordings[positions]))]
        workloads = [with_user_name(actor.workload) for actor in actors]
        for own in (
            np.split(positions, np.flatnonzero(np.diff(recordings[positions])) + 1) if len(positions) else ()
        ):
            recording = int(recordings[own[0]])
            first, last = self._spans.get(recording, (np.inf, -np.inf))
            self._spans[recording] = min(first, float(times[own[0]])), max(last, float(times[own[-1]]))
            pairs = calls.actor_ids[own].astype(np.int64) << 32 | calls.objects[own]
            own = own[np.sort(np.unique(pairs, return_index=True)[1])]
            columns = calls.actor_ids[own].data, calls.objects[own].data, times[own].data
            for actor, number, moment in zip(*columns, strict=True):
                item = traces.object_table[number]
                if item.action in self.profile.actions and not (
                    item.action == "run" and actors[actor].is_launch
                ):
                    for act in acts_of(item):
                        self._add(workloads[actor], actors[actor].starter, act, recording, moment)

    def _add(
        self, workload: Workload, starter: Workload | None, act: Act, recording: int, moment: float
    ) -> None:
        (action, name), arrivals = act, self._arrivals[workload]
        if action not in arrivals:
            arrivals[action] = Arrivals(action, self._spans)
        self.new_names += arrivals[action].add(name, recording, moment)
        if action == "run" and starter and starter.program:
            self._runs[workload].setdefault(starter.program, Arrivals(action, self._spans)).add(
                name, recording, moment
            )

    def conclude(self, lesson: Lesson) -> None:
        for workload, arrivals in self._arrivals.items():
            learned, fields = workload_patterns(arrivals), lesson.fields[workload]
            fields["objects"] = {action: sorted(patterns) for action, patterns in learned.items()}
            runs = {starter: sorted(names.patterns()) for starter, names in self._runs[workload].items()}
            fields["run_under"] = {
                starter: own for starter, own in runs.items() if own != fields["objects"]["run"]
            }
            lesson.singular += [
                Singular(workload, self.name, action, pattern, recording, period >= _LATE)
                for action, patterns in learned.items()
                for pattern, (recording, period) in patterns.items()
                if period != RECURRING
            ]

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        if not self.profile.actions:
            return
        positions = calls.with_found_objects
        uses, inverse = calls.uses(positions)
        normals = [self.profile.normal_for(actor) for actor in calls.segments.actors]
        findings = [self._judged(normals[actor], item) for actor, item in uses]
        is_found = np.array(list(map(bool, findings)), bool)[inverse]
        found: dict[tuple[str, Action | None], tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
        for position, use in zip(positions[is_found].tolist(), inverse[is_found].tolist(), strict=True):
            for kind, action, name in findings[use]:
                if kind != "read" or not self._lists_code(calls, position, name):
                    found[kind, action][0].append(position)
                    found[kind, action][1].append(name)
        for (kind, action), (own, names) in found.items():
            yield Evidence(kind, np.array(own), names, action)
        hidden = self._without_objects(calls)
        yield Evidence(
            NOT_JUDGED, hidden, ["the log names no objects, and the detector judges them"] * len(hidden)
        )

    def _judge(self, normal: Normal, item: Object) -> tuple[Finding, ...]:
        actions = self.profile.actions
        if item.action == "submit" and "read" in actions:
            return ((NOT_JUDGED, None, "it works through io_uring, which the log does not show"),)
        if item.action not in actions:
            return ()
        if not item.name:
            return ((NOT_JUDGED, None, f"the log does not show what it tried to {item.action}"),)
        findings: list[Finding] = []
        for action, name in acts_of(item, self.profile.follows_links):
            kind = item.action if item.action in self.kinds else "read"
            if normal.exceptions(self.name, action).forbid(name):
                findings.append((kind, action, name))
            elif not (normal.allows(item) if self.profile.is_format_3 else _allows(normal, action, name)):  # type: ignore[attr-defined]
                findings.append(self._doubted(normal, action, name) or (kind, action, name))
        return tuple(findings)

    def _doubted(self, normal: Normal, action: Action, name: str) -> Finding | None:
        if normal.exceptions(self.name, action).excuse(name):
            return None
        if action == "open" and _allows(normal, "read", name):
            return NOT_JUDGED, None, f"the log does not show whether it read {name} or wrote it"
        if any(tree.may_match(name) for one in _IMPLIED.get(action, [action]) for tree in normal.trees(one)):
            return NOT_JUDGED, None, f"this log or training does not show the folder of {name}"
        return None

    def _lists_code(self, calls: Calls, position: int, name: str) -> bool:
        """Whether it lists a folder from which it has just loaded code, as Python does for a new package."""
        if self.profile.is_format_3 or extension_of(name):
            return False
        normal = self.profile.normal_for(calls.segments.actors[calls.actor_ids[position]])
        below = (item.name for item in calls.recent_objects(position) if item.name.startswith(f"{name}/"))
        return any(is_code(path) and _allows(normal, "read", path) for path in below)

    def _without_objects(self, calls: Calls) -> Positions:
        """For each trace of a log that names no objects, its first call that has one."""
        traces = calls.traces
        is_blind = np.array([not source.has_objects for source in traces.sources])[traces.source_ids]
        if not is_blind.any():
            return np.zeros(0, np.int64)
        positions = np.flatnonzero(calls.named(_HAVE_OBJECTS["read" in self.profile.actions]))
        owners, firsts = np.unique(calls.owners(positions), return_index=True)
        return positions[firsts[is_blind[owners]]]


def _allows(normal: Normal, action: Action, name: str) -> bool:
    if action == "run":
        return _may_run(normal, normal.actor, name)
    trees = [tree for one in _IMPLIED.get(action, [action]) for tree in normal.trees(one)]
    if any(name in tree for tree in trees) or any(tree.allow_as_folder(action, name) for tree in trees):
        return True
    return action == "read" and (name == "." or bool(_RUNTIME.fullmatch(name)))


def _may_run(normal: Normal, actor: Actor, name: str) -> bool:
    profile = normal.profile
    if actor.is_launch:
        started = profile.behaviours_of(actor.workload._replace(program=program_name(name)), any_user=True)
        # Only a workload that was learned under its name has shown all that is started in it.
        return any(one.launched or not one.workload for one in started or ())
    starter = hashed_name(actor.starter.program if actor.starter else "", profile.salt)
    return any(
        name in profile.tree(one.objects["run"])
        and (starter not in one.run_under or name in profile.tree(one.run_under[starter]))
        for one in normal.behaviours
        if "run" in one.objects
    )
