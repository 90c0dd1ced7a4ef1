"""Format 3's profile, under today's rules. Its keys and gains are used as they are, one set per program."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tracecrf.detection.legacy.objects import Matcher
from tracecrf.rules.keys import Keys, key_of
from tracecrf.rules.profile import Normal, Profile, SortedKeys
from tracecrf.rules.workloads import Actor, program_name
from tracecrf.traces import Object, Traces

_COUNTS = ("call", "order", "probing", "failures")
_POOLED = "/"
"""Stands for all programs together. Those that the profile does not know are judged by that."""
_STRANGERS = "unknown programs"
_HAD_NO_OBJECTS = ("sendmmsg", "fchmod", "fchown", "fchown32", "fsetxattr", "fremovexattr")
_DESCRIPTOR = "/dev/fd/"


class Format3Profile(Profile):
    is_format_3: ClassVar[bool] = True
    arrays: ClassVar[tuple[str, ...]] = ("patterns", "windows", "accepted", "programs", "gains")

    format: Literal[3]
    muted: tuple[str, ...]
    hides_noise: bool
    """Whether the model is spared the later turns of a new loop, and new windows of ordinary calls."""
    patterns: SortedKeys
    """Of objects and of failures."""
    accepted: SortedKeys
    programs: SortedKeys
    gains: Annotated[np.ndarray, Field(exclude=True)]
    """Per program and count, what a familiar and an unfamiliar call add."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.gains.shape != (len(self.programs), len(_COUNTS), 2) or self.knows(_POOLED) != self.has_rules:
            raise ValueError("its profile is not whole")
        return self

    @property
    def has_rules(self) -> bool:
        return bool(len(self.programs))

    @cached_property
    def call_keys(self) -> Keys:
        return self.windows

    @property
    def failure_keys(self) -> Keys:
        return self.patterns

    @cached_property
    def rows(self) -> dict[int, int]:
        return {key: row for row, key in enumerate(self.programs.tolist())}

    @cached_property
    def pattern_set(self) -> frozenset[int]:
        return frozenset(self.patterns.tolist())

    def scope(self, program: str, starter: str = "") -> int:
        return key_of(self.salt, f"{starter}/{program}")

    def knows(self, program: str) -> bool:
        return self.scope(program) in self.rows

    def readable(self, traces: Traces) -> Traces:
        """Without what the readers of its time left out."""
        if traces.objects is None:
            return traces
        had_objects = np.array([call not in _HAD_NO_OBJECTS for call in traces.vocabulary], bool)
        table = [
            Object("read" if action == "open" else action, name, old_name if action == "rename" else "")
            for action, name, old_name, _ in traces.object_table
        ]
        were_named = np.array(
            [item.action != "change" or not item.name.startswith(_DESCRIPTOR) for item in table]
        )
        objects = traces.objects * (had_objects[traces.calls] & were_named[traces.objects])
        return replace(traces, objects=objects, object_table=table)

    def _normal_for(self, actor: Actor) -> Normal:
        return _Format3Normal(self, actor)


class _Format3Normal(Normal):
    profile: Format3Profile

    def __init__(self, profile: Format3Profile, actor: Actor) -> None:
        super().__init__(profile, actor, [], is_known=False)
        program = actor.workload.program
        is_known = bool(program) and profile.knows(program)
        # What a process of an unknown program did, which has the name "", is normal for every program.
        self.ids = [profile.scope(program if is_known else _POOLED), profile.scope("")]
        self.is_ignored = _STRANGERS in profile.muted and bool(program) and not is_known
        self._matcher = self._run_matcher = self._matcher_of(self.ids[0])
        # What a shell may start depends on who started the shell.
        if actor.starter and actor.starter.program:
            pair = profile.scope(program, actor.starter.program)
            if pair in profile.pattern_set or self.ids[1] in profile.pattern_set:
                self._run_matcher = self._matcher_of(pair)

    def _matcher_of(self, scope: int) -> Matcher:
        keys, anyone = self.profile.pattern_set, self.ids[1]
        return Matcher(self.profile.salt, lambda key: key ^ scope in keys or key ^ anyone in keys)

    def allows(self, item: Object) -> bool:
        muted, (workload, starter, _) = self.profile.muted, self.actor
        if item.action != "run":
            return item.action in muted or self._matcher.is_familiar(item)
        is_launch = not workload.program and starter is None
        if is_launch and (_STRANGERS in muted or self.profile.knows(program_name(item.name))):
            return True
        return "run" in muted or self._run_matcher.is_familiar(item)

    def gains(self, count: str) -> tuple[float, float]:
        fade, gain = self.profile.gains[self.profile.rows[self.ids[0]], _COUNTS.index(count)].tolist()
        return (0.0, 0.0) if count in self.profile.muted else (fade, gain)

    @cached_property
    def accepted_windows(self) -> Keys:
        scopes = np.array([[self.profile.scope(self.actor.workload.program)], self.ids[1:]], np.uint64)
        return np.union1d(self.exceptions("model").keys, self.profile.accepted ^ scopes)

    @cached_property
    def accepted_verdicts(self) -> Keys:
        return np.union1d(self.exceptions("model_verdict").keys, self.profile.accepted)
