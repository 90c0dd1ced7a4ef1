"""A sensitive call that the workload does make, but never amid these others.

A server's other calls change their order with its load, so only windows with a sensitive call are judged.
Where the logs name no objects there is little else to go by, and any call counts that is not ordinary.
"""

import re
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tracecrf.rules.base import Draft, Evidence, Kind
from tracecrf.rules.calls import Calls
from tracecrf.rules.counts import CountingRule, Limit
from tracecrf.rules.keys import as_text

SENSITIVE = re.compile(
    r"set(re|res|fs)?[ug]id(32)?|setgroups(32)?|capset|ptrace|process_vm_\w+|chroot|pivot_root|u?mount\w*|unshare"
    r"|setns|\w+_module|bpf|memfd_create|kexec\w+|personality|keyctl|listen"
)
_LIMIT, _LIMIT_WITHOUT_OBJECTS = Limit(5.0, 0.1, 2), Limit(12.0, 0.1, 2)
"""One call in new surroundings makes six new windows."""


class NewOrder(CountingRule):
    name = "new_order"
    kinds: ClassVar = {"order": Kind(0.1, "Warning", "made calls in an order that it never does")}

    def learn(self, calls: Calls) -> None:
        positions = np.flatnonzero(calls.ends_sensitive_window)
        self.learn_keys(calls, positions, calls.window_keys[positions])

    def conclude(self, draft: Draft) -> None:
        draft.keys["windows"] = dict(self.known)
        limit = _LIMIT if draft.actions else _LIMIT_WITHOUT_OBJECTS
        for workload, behaviour in draft.behaviours.items():
            behaviour.limits["order"], behaviour.fades["order"] = limit.fitted(self.rare_keys(workload))

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        positions = np.flatnonzero(calls.ends_sensitive_window)
        new = positions[calls.is_new(positions, calls.window_keys[positions], self.profile.windows)]
        new = new[~calls.repeats("order", new, calls.window_keys[new])]
        yield Evidence("order", new, as_text(calls.window_keys[new]))
