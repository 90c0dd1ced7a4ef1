"""A call that the workload never makes, such as `ptrace` or `setuid`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tracecrf.rules.base import Evidence, Kind, Lesson, Singular
from tracecrf.rules.calls import INWARD, ORDINARY, Calls, Positions
from tracecrf.rules.counts import CountingRule
from tracecrf.rules.profile import Profile
from tracecrf.rules.workloads import Workload
from tracecrf.traces import GAP

_ROUTINE = (
    r"v?fork|clone3?|t?g?kill|socket(pair)?|accept4?|pipe2?|dup[23]?|ioctl|inotify_\w+|sem\w+|shmdt|mincore"
    r"|io_(?!uring)\w+|io_uring_enter|m(un)?lock2?|[gs]et_mempolicy|mbind|\w*rlimit\w*|setpriority|sched_\w+"
    r"|timer_\w+|signalfd4?|arch_prctl|capget|pidfd_open|[lf]?(get|list)xattr|tee"
)
"""Load and idling bring these at any time: a pool grows, a worker is stopped, memory is handed back."""
_WITH_OBJECTS = (
    r"open(at2?)?|creat|connect|bind|(mkdir|unlink|rename|link|symlink)(at2?)?|rmdir|l?ch(mod|own)\w*"
)
"""`new_object` judges these."""
_EXEMPT_IN_FORMAT_3 = re.compile(f"{INWARD.pattern}|{ORDINARY.pattern}")
_EXEMPT = re.compile(f"{_EXEMPT_IN_FORMAT_3.pattern}|{_ROUTINE}|{GAP}")
_EXEMPT_BESIDE_PROGRAMS = re.compile(f"{_EXEMPT.pattern}|execve(at)?")
_EXEMPT_BESIDE_OBJECTS = re.compile(f"{_EXEMPT_BESIDE_PROGRAMS.pattern}|{_WITH_OBJECTS}")
_MAPS_MEMORY = re.compile("mprotect|mmap2?")


class NewCall(CountingRule):
    name = "new_call"
    kinds: ClassVar = {"call": Kind(0.6, "Warning", "called {call}, which it never does")}

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._recordings: dict[Workload, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))

    def learn(self, calls: Calls) -> None:
        positions = self._notable(calls, _EXEMPT)
        for stream, own in calls.by_stream(positions):
            for call in np.unique(calls.traces.calls[positions[own]]).tolist():
                self._recordings[stream[1]][calls.traces.vocabulary[call]].add(
                    calls.history.recordings[stream[0]]
                )

    def conclude(self, lesson: Lesson) -> None:
        for workload, calls in self._recordings.items():
            judged = [
                call for call in calls if _MAPS_MEMORY.fullmatch(call) or not self._exempt.fullmatch(call)
            ]
            lesson.fields[workload]["calls"] = sorted(judged)
            lesson.singular += [
                Singular(workload, self.name, None, call, min(calls[call]))
                for call in judged
                if len(calls[call]) == 1
            ]

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        positions = self._notable(calls, self._exempt)
        new = positions[
            self.profile.unknown(calls, positions, calls.call_keys[positions], self.profile.call_keys)
        ]
        yield Evidence("call", new, calls.names(new))

    @property
    def _exempt(self) -> re.Pattern[str]:
        if self.profile.is_format_3:
            return _EXEMPT_IN_FORMAT_3
        if "read" in self.profile.actions:
            return _EXEMPT_BESIDE_OBJECTS
        return _EXEMPT_BESIDE_PROGRAMS if self.profile.actions else _EXEMPT

    def _notable(self, calls: Calls, exempt: re.Pattern[str]) -> Positions:
        notable = ~calls.named(exempt)
        # Such a recording has these only where they make memory executable.
        if calls.traces.sources[calls.traces.source_ids[0]].only_objects and not self.profile.is_format_3:
            notable |= calls.named(_MAPS_MEMORY)
        return np.flatnonzero(notable)
