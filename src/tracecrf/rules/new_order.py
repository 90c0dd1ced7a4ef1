"""A sensitive call that the workload does make, but never amid these others.

A server's other calls change their order with its load, so only windows with a sensitive call are judged.
Where the logs name no objects there is little else to go by, and any call counts that is not ordinary.
"""

import re
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tracecrf.rules.base import Evidence, Kind, Lesson
from tracecrf.rules.calls import Calls
from tracecrf.rules.counts import CountingRule, Keyring, Limit
from tracecrf.rules.keys import as_text
from tracecrf.rules.profile import Profile

SENSITIVE = re.compile(
    r"set(re|res|fs)?[ug]id(32)?|setgroups(32)?|capset|ptrace|process_vm_\w+|chroot|pivot_root|u?mount\w*|unshare"
    r"|setns|\w+_module|bpf|memfd_create|kexec\w+|personality|keyctl|listen"
)
NOISE = "noise"
"""The kind of a new window that says nothing. Format 3 could hide it from the model."""
_LIMIT, _LIMIT_WITHOUT_OBJECTS = Limit(5.0, 0.1, 2), Limit(12.0, 0.1, 2)
"""One call in new surroundings makes six new windows."""


class NewOrder(CountingRule):
    name = "new_order"
    kinds: ClassVar = {"order": Kind(0.1, "Warning", "made calls in an order that it never does")}

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._windows = Keyring(self)

    def learn(self, calls: Calls) -> None:
        positions = np.flatnonzero(calls.outward & ~calls.unremarkable)
        self._windows.add(calls, positions, calls.window_keys[positions])

    def conclude(self, lesson: Lesson) -> None:
        lesson.keys["windows"] = {workload: list(keys) for workload, keys in self._windows.keys.items()}
        limit = _LIMIT if self.profile.actions else _LIMIT_WITHOUT_OBJECTS
        for workload, fields in lesson.fields.items():
            fields["limits"]["order"], fields["fades"]["order"] = limit.fitted(self._windows.lone(workload))

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        profile = self.profile
        positions = np.flatnonzero(
            calls.outward if profile.is_format_3 else calls.outward & ~calls.unremarkable
        )
        new = positions[profile.unknown(calls, positions, calls.window_keys[positions], profile.windows)]
        is_noise = calls.repeats("order", new, calls.window_keys[new]) | calls.unremarkable[new]
        yield Evidence("order", new[~is_noise], as_text(calls.window_keys[new[~is_noise]]))
        if getattr(profile, "hides_noise", False):
            yield Evidence(NOISE, new[is_noise], [])
