"""Format 3's profile. Its keys and gains are used as they are, one set per program."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tracecrf.detection.legacy.objects import Matcher
from tracecrf.rules.keys import Keys, key_of
from tracecrf.rules.profile import Baseline, Profile, SortedKeys
from tracecrf.rules.workloads import Actor, program_name
from tracecrf.traces import Object

_COUNTS = ("call", "order", "probing", "failures")
_POOLED = "/"
"""Stands for all programs together. Those that the profile does not know are judged by that."""
_UNKNOWN_PROGRAMS = "unknown programs"
"""If this is muted, calls by unknown programs are not judged."""


class Format3Profile(Profile):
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

    def _baseline_for(self, actor: Actor) -> Baseline:
        return Format3Baseline(self, actor)


class Format3Baseline(Baseline):
    profile: Format3Profile

    def __init__(self, profile: Format3Profile, actor: Actor) -> None:
        super().__init__(profile, actor, [], is_own=False)
        program = actor.workload.program
        is_known = bool(program) and profile.knows(program)
        # What a process of an unknown program did, which has the name "", is normal for every program.
        self.ids = [profile.scope(program if is_known else _POOLED), profile.scope("")]
        self.is_ignored = _UNKNOWN_PROGRAMS in profile.muted and bool(program) and not is_known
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
        if is_launch and (_UNKNOWN_PROGRAMS in muted or self.profile.knows(program_name(item.name))):
            return True
        return "run" in muted or self._run_matcher.is_familiar(item)

    def gains(self, count: str) -> tuple[float, float]:
        fade, gain = self.profile.gains[self.profile.rows[self.ids[0]], _COUNTS.index(count)].tolist()
        return (0.0, 0.0) if count in self.profile.muted else (fade, gain)

    @cached_property
    def accepted_windows(self) -> Keys:
        scopes = np.array([[self.profile.scope(self.actor.workload.program)], self.ids[1:]], np.uint64)
        return np.union1d(self.accepted_keys("model"), self.profile.accepted ^ scopes)

    @cached_property
    def accepted_verdicts(self) -> Keys:
        return np.union1d(self.accepted_keys("model_verdict"), self.profile.accepted)
