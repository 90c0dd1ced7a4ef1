"""Where format 3's rules differ from today's. It had no rule `bulk`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracecrf.detection.legacy.profile import Format3Baseline, Format3Profile
from tracecrf.rules.base import HIDDEN, Evidence
from tracecrf.rules.calls import HOUSEKEEPING, ORDINARY, Calls, Positions
from tracecrf.rules.counts import CountingRule
from tracecrf.rules.exceptions import Action
from tracecrf.rules.failures import Failures
from tracecrf.rules.judge import Judge
from tracecrf.rules.keys import as_text, failure_key
from tracecrf.rules.new_call import NewCall
from tracecrf.rules.new_object import NewObject
from tracecrf.rules.new_order import NewOrder
from tracecrf.rules.profile import Baseline
from tracecrf.traces import Object, Traces

_HAD_NO_OBJECTS = ("sendmmsg", "fchmod", "fchown", "fchown32", "fsetxattr", "fremovexattr")


class _NewObject(NewObject):
    def is_familiar(self, baseline: Baseline, item: Object, action: Action, name: str) -> bool:
        return isinstance(baseline, Format3Baseline) and baseline.allows(item)

    def lists_code(self, calls: Calls, position: int, name: str) -> bool:
        return False


class _NewCall(NewCall, CountingRule):
    def judged(self, calls: Calls, actions: tuple[str, ...]) -> Positions:
        return np.flatnonzero(~calls.named(HOUSEKEEPING) & ~calls.named(ORDINARY))


class _NewOrder(NewOrder):
    profile: Format3Profile

    def advance(self, calls: Calls) -> Iterator[Evidence]:
        positions = np.flatnonzero(~calls.named(HOUSEKEEPING))
        new = positions[calls.is_new(positions, calls.window_keys[positions], self.profile.windows)]
        is_noise = calls.repeats("order", new, calls.window_keys[new]) | ~calls.ends_sensitive_window[new]
        yield Evidence("order", new[~is_noise], as_text(calls.window_keys[new[~is_noise]]))
        if self.profile.hides_noise:
            yield Evidence(HIDDEN, new[is_noise], [])


class _Failures(Failures):
    counts_threads_together = False

    def key_of(self, name: str) -> int:
        return failure_key(self.profile.salt, name)

    def is_search_for_code(self, name: str) -> bool:
        return False


class Format3Judge(Judge):
    rules = (_NewObject, _NewCall, _NewOrder, _Failures)

    def begin(self, traces: Traces, ids: list[int]) -> Calls:
        """Leaves out of the objects what the readers of its time did."""
        if traces.objects is not None:
            had_objects = np.array([call not in _HAD_NO_OBJECTS for call in traces.vocabulary], bool)
            table = [
                Object("read" if action == "open" else action, name, old_name if action == "rename" else "")
                for action, name, old_name, _ in traces.object_table
            ]
            had_names = np.array(
                [one.action != "change" or not one.name.startswith("/dev/fd/") for one in table]
            )
            objects = traces.objects * (had_objects[traces.calls] & had_names[traces.objects])
            traces = replace(traces, objects=objects, object_table=table)
        return self.history.begin(traces, ids)
