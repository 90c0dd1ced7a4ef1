"""A file, program or peer that the workload never uses in that way. One is enough, even if it is refused."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar, cast

import numpy as np

from tracecrf.rules.arrivals import PERIODS, Arrivals, TimeRanges, workload_patterns
from tracecrf.rules.base import NOT_JUDGED, Draft, Evidence, Kind, Rule, Singleton
from tracecrf.rules.calls import Calls, History, Positions, grouped
from tracecrf.rules.exceptions import Action, Scope
from tracecrf.rules.folders import RECURRING, is_code
from tracecrf.rules.patterns import extension_of, folded, hashed_name, is_address
from tracecrf.rules.profile import Baseline
from tracecrf.rules.workloads import Workload, program_name, with_user_name
from tracecrf.traces import Object

_ALLOWED_BY: dict[Action, tuple[Action, ...]] = {
    "read": ("read", "write", "open"),
    "open": ("open", "write"),
    "link": ("link", "read", "write"),
}
_STARTS, _OPENS_OR_STARTS = re.compile("execve(at)?"), re.compile("open(at2?)?|creat|execve(at)?|connect")
_RUNTIME = re.compile(
    r"/sys/(devices/system/cpu|fs/cgroup|kernel/mm)/.*|/proc/(meminfo|sys/vm/overcommit_memory)|/dev/u?random"
)
"""The C library and runtimes read these when load first makes them grow."""
_BYTECODE = re.compile(r"(.*/__pycache__)(?:/[^/]*\.pyc\.\d+)?")
_ROTATION = re.compile(r"[-._]\d[-._\d]*$")
_DESCRIPTOR = re.compile(r"/(proc/[^/]+|dev)/fd/\d+")
_SYSTEM = ("/etc/", "/usr/", "/bin/", "/sbin/", "/lib", "/proc/", "/sys/", "/dev/")
_LATE = PERIODS * 3 // 4
_CACHED = 1 << 15

_Objection = tuple[str, Action | None, str]
"""A kind of evidence, an action and a name."""


def _kind(rank: float, priority: str, did: str, do: str) -> Kind:
    ending = "{name}, which it never does"
    return Kind(rank, priority, f"{did} {ending}", f"tried to {do} {ending}")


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

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._objections = lru_cache(_CACHED)(self._find_objections)
        self._ranges: TimeRanges = {}
        self._arrivals: dict[Workload, dict[Action, Arrivals]] = defaultdict(dict)
        self._runs: dict[Workload, dict[str, Arrivals]] = defaultdict(dict)
        """By the program that started the workload."""
        self.new_names = 0

    def learn(self, calls: Calls) -> None:
        positions, times = calls.with_found_objects, calls.times
        numbers = np.array([self.history.recordings[recording] for recording, _ in calls.streams])
        recordings = numbers[calls.stream_ids(positions)]
        for indices in grouped(recordings, times[positions]):
            recording, own = int(recordings[indices[0]]), positions[indices]
            first, last = self._ranges.get(recording, (np.inf, -np.inf))
            self._ranges[recording] = min(first, float(times[own[0]])), max(last, float(times[own[-1]]))
            self._add(calls, own[np.sort(np.unique(_uses(calls, own), return_index=True)[1])], recording)

    def _add(self, calls: Calls, positions: Positions, recording: int) -> None:
        actors, table, actions = calls.segments.actors, calls.traces.object_table, self.profile.actions
        workloads = [with_user_name(actor.workload) for actor in actors]
        columns = calls.actor_ids(positions).data, calls.objects[positions].data, calls.times[positions].data
        for actor, number, time in zip(*columns, strict=True):
            item, (_, starter, is_launch) = table[number], actors[actor]
            if item.action not in actions or (is_launch and item.action == "run"):
                continue
            for action, name in _accesses(item):
                arrivals = self._arrivals[workloads[actor]]
                if action not in arrivals:
                    arrivals[action] = Arrivals(action, self._ranges)
                self.new_names += arrivals[action].add(name, recording, time)
                if action == "run" and starter and starter.program:
                    runs = self._runs[workloads[actor]]
                    runs.setdefault(starter.program, Arrivals(action, self._ranges)).add(
                        name, recording, time
                    )

    def conclude(self, draft: Draft) -> None:
        for workload, arrivals in self._arrivals.items():
            behaviour = draft.behaviours[workload]
            for action, patterns in workload_patterns(arrivals).items():
                behaviour.objects[action] = sorted(patterns)
                draft.singletons += [
                    Singleton(Scope(workload, self.name, action), pattern, recording, period >= _LATE)
                    for pattern, (recording, period) in patterns.items()
                    if period != RECURRING
                ]
            for starter, runs in self._runs[workload].items():
                if (programs := sorted(runs.patterns())) != behaviour.objects["run"]:
                    behaviour.run_under[starter] = programs

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        if not self.profile.actions:
            return
        positions, baselines, table = calls.with_found_objects, calls.baselines, calls.traces.object_table
        uses, inverse = np.unique(_uses(calls, positions), return_inverse=True)
        objections = [self._objections(baselines[use >> 32], table[use & 0xFFFFFFFF]) for use in uses.data]
        has_any = np.array(list(map(bool, objections)), bool)[inverse]
        found: dict[tuple[str, Action | None], list[tuple[int, str]]] = defaultdict(list)
        for position, use in zip(positions[has_any].tolist(), inverse[has_any].tolist(), strict=True):
            for kind, action, name in objections[use]:
                if kind != "read" or not self.lists_code(calls, position, name):
                    found[kind, action].append((position, name))
        for (kind, action), own in found.items():
            yield Evidence(kind, np.array([at for at, _ in own]), [name for _, name in own], action)
        hidden, why = self._without_objects(calls), "the log names no objects, and the detector judges them"
        yield Evidence(NOT_JUDGED, hidden, [why] * len(hidden))

    def is_familiar(self, baseline: Baseline, item: Object, action: Action, name: str) -> bool:
        """Of one access that the call on `item` makes."""
        return _may_run(baseline, name) if action == "run" else _allows(baseline, action, name)

    def lists_code(self, calls: Calls, position: int, name: str) -> bool:
        """Whether it lists a folder from which it has just loaded code, as Python does for a new package."""
        if extension_of(name):
            return False
        below = (item.name for item in calls.recent_objects(position) if item.name.startswith(f"{name}/"))
        return any(is_code(path) and _allows(calls.baseline_at(position), "read", path) for path in below)

    def _find_objections(self, baseline: Baseline, item: Object) -> tuple[_Objection, ...]:
        if item.action == "submit" and "read" in self.profile.actions:
            return ((NOT_JUDGED, None, "it works through io_uring, which the log does not show"),)
        if item.action not in self.profile.actions:
            return ()
        if not item.name:
            return ((NOT_JUDGED, None, f"the log does not show what it tried to {item.action}"),)
        kind, found = item.action if item.action in self.kinds else "read", list[_Objection]()
        for action, name in _accesses(item, self.profile.follows_links):
            exceptions = baseline.exceptions(self.name, action)
            if exceptions.forbid(name):
                found.append((kind, action, name))
            elif not self.is_familiar(baseline, item, action, name):
                doubt = None if exceptions.excuse(name) else _doubt(baseline, action, name)
                found.append((NOT_JUDGED, None, doubt) if doubt else (kind, action, name))
        return tuple(found)

    def _without_objects(self, calls: Calls) -> Positions:
        """For each trace of a log that names no objects, its first call that has one."""
        traces = calls.traces
        lacks_objects = np.array([not source.has_objects for source in traces.sources])[traces.source_ids]
        if not lacks_objects.any():
            return np.zeros(0, np.int64)
        positions = np.flatnonzero(
            calls.named(_OPENS_OR_STARTS if "read" in self.profile.actions else _STARTS)
        )
        owners, firsts = np.unique(calls.owners(positions), return_index=True)
        return positions[firsts[lacks_objects[owners]]]


def _uses(calls: Calls, positions: Positions) -> Positions:
    """A number for each call: its actor's in the high 32 bits, and its object's in the low ones."""
    return calls.actor_ids(positions) << 32 | calls.objects[positions]


def _accesses(item: Object, follows_links: bool = True) -> list[tuple[Action, str]]:
    """What a call does to each of its names, in the terms of a profile.

    Without `follows_links`, links that only the system or a deploy would make are not followed.
    """
    action, name, old_name, real_name = item
    found = []
    if action == "rename":
        # To rotate a log, or to put Python's bytecode in place, is no more than to write it.
        if _BYTECODE.fullmatch(old_name) and old_name.startswith(name):
            action, name, old_name = "write", old_name, ""
        elif old_name and _ROTATION.sub("", name) == _ROTATION.sub("", old_name) != name:
            action, name, old_name = "write", _ROTATION.sub("", name), ""
        else:
            found.append(("write", name))
            action, name, old_name = "remove", old_name, ""
    if action == "write" and "__pycache__" in name and (cache := _BYTECODE.fullmatch(name)):
        return [("read", f"{cache[1]}/__init__.pyc")]  # Python compiles what it imports into such a file.
    if old_name:
        found.append(("link" if action == "write" else "connect", old_name))
    if name and not (real_name and _DESCRIPTOR.fullmatch(name)):
        found.append((action, name))
    if real_name and (follows_links or _DESCRIPTOR.fullmatch(name) or _is_disguise(name, real_name)):
        found.append((action, real_name))
    return cast("list[tuple[Action, str]]", found)


def _is_disguise(name: str, real_name: str) -> bool:
    """Whether a link outside the system's folders has another file name than what it leads to."""
    own, real = (folded(path.rpartition("/")[2]) for path in (name, real_name))
    return own != real and not name.startswith(_SYSTEM) and not is_address(name)


def _allows(baseline: Baseline, action: Action, name: str) -> bool:
    for tree in baseline.trees(_ALLOWED_BY.get(action, (action,))):
        if name in tree or tree.allow_as_folder(action, name):
            return True
    return action == "read" and (name == "." or bool(_RUNTIME.fullmatch(name)))


def _doubt(baseline: Baseline, action: Action, name: str) -> str | None:
    """Why an unfamiliar name might be a familiar one, if the log showed more."""
    if action == "open" and _allows(baseline, "read", name):
        return f"the log does not show whether it read {name} or wrote it"
    if any(tree.may_match(name) for tree in baseline.trees(_ALLOWED_BY.get(action, (action,)))):
        return f"this log or training does not show the folder of {name}"
    return None


def _may_run(baseline: Baseline, name: str) -> bool:
    profile, (workload, starter, is_launch) = baseline.profile, baseline.actor
    if is_launch:
        started = profile.behaviours_of(workload._replace(program=program_name(name)), any_user=True)
        # Starting one of a unit's own programs from outside, as `docker exec sh` does, is an intrusion.
        # That takes a unit that was learned under its name, and is being judged under it.
        return any(one.launched or not one.workload or not workload.name for one in started or ())
    under = hashed_name(starter.program if starter else "", profile.salt)
    return any(
        name in profile.tree(one.objects["run"])
        and (under not in one.run_under or name in profile.tree(one.run_under[under]))
        for one in baseline.behaviours
        if "run" in one.objects
    )
