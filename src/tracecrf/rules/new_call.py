"""A call that the workload never makes, such as `ptrace` or `setuid`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import ClassVar

import numpy as np

from tracecrf.rules.base import Draft, Evidence, Kind, Rule, Singleton
from tracecrf.rules.calls import HOUSEKEEPING, ORDINARY, Calls, History, Positions
from tracecrf.rules.exceptions import Scope
from tracecrf.rules.workloads import Workload
from tracecrf.traces import GAP

_ROUTINE = (
    r"v?fork|clone3?|t?g?kill|socket(pair)?|accept4?|pipe2?|dup[23]?|ioctl|inotify_\w+|sem\w+|shmdt|mincore"
    r"|io_(?!uring)\w+|io_uring_enter|m(un)?lock2?|[gs]et_mempolicy|mbind|\w*rlimit\w*|setpriority|sched_\w+"
    r"|timer_\w+|signalfd4?|arch_prctl|capget|pidfd_open|[lf]?(get|list)xattr|tee"
)
"""Load and idling bring these at any time: a pool grows, a worker is stopped, memory is handed back."""
_ON_FILES = r"open(at2?)?|creat|connect|bind|(mkdir|unlink|rename|link|symlink)(at2?)?|rmdir|l?ch(mod|own)\w*"
_MAPS_MEMORY = re.compile("mprotect|mmap2?")


class NewCall(Rule):
    name = "new_call"
    kinds: ClassVar = {"call": Kind(0.6, "Warning", "called {call}, which it never does")}

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._recordings: dict[Workload, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))

    def learn(self, calls: Calls) -> None:
        positions = self.judged(calls, actions=())
        for (recording, workload), own in calls.by_stream(positions):
            for call in np.unique(calls.traces.calls[positions[own]]).tolist():
                self._recordings[workload][calls.traces.vocabulary[call]].add(
                    self.history.recordings[recording]
                )

    def conclude(self, draft: Draft) -> None:
        for workload, calls in self._recordings.items():
            for call in sorted(calls):
                if _MAPS_MEMORY.fullmatch(call) or not _exempt(draft.actions).fullmatch(call):
                    draft.behaviours[workload].calls.append(call)
                    if len(calls[call]) == 1:
                        draft.singletons.append(Singleton(Scope(workload, self.name), call, min(calls[call])))

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        positions = self.judged(calls, self.profile.actions)
        new = positions[calls.is_new(positions, calls.call_keys(positions), self.profile.call_keys)]
        yield Evidence("call", new, calls.names(new))

    def judged(self, calls: Calls, actions: tuple[str, ...]) -> Positions:
        is_judged = ~calls.named(_exempt(actions))
        # Under --only-objects, these are recorded only where they make memory executable.
        if calls.traces.sources[calls.traces.source_ids[0]].only_objects:
            is_judged |= calls.named(_MAPS_MEMORY)
        return np.flatnonzero(is_judged)


@cache
def _exempt(actions: tuple[str, ...]) -> re.Pattern[str]:
    """The calls that say little, and those whose objects `new_object` judges under these actions."""
    by_action = {"run": "execve(at)?", "read": _ON_FILES}
    with_objects = [calls for action, calls in by_action.items() if action in actions]
    return re.compile("|".join([HOUSEKEEPING.pattern, ORDINARY.pattern, _ROUTINE, GAP, *with_objects]))
