"""What each workload normally does, and which of that a running process is judged by."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tracecrf.rules.exceptions import Action, Exceptions, Pattern, RuleException, StrictModel
from tracecrf.rules.keys import Keys, key_of
from tracecrf.rules.patterns import Patterns, hashed, hashed_name
from tracecrf.rules.workloads import Actor, Workload, spellings_of
from tracecrf.traces import sorted_unique

Count = Literal["order", "probing", "failures"]
Hexadecimal = Annotated[str, Field(pattern=r"^[\da-f]{1,16}$")]
_CACHED = 4096


def _sorted_keys(keys: np.ndarray) -> np.ndarray:
    if keys.dtype != np.uint64 or keys.ndim != 1 or (keys[1:] <= keys[:-1]).any():
        raise ValueError("its profile is not whole")
    return keys


SortedKeys = Annotated[np.ndarray, AfterValidator(_sorted_keys), Field(exclude=True)]


class Behaviour(StrictModel):
    """Of one program, under one user, in one unit or container."""

    workload: str = ""
    program: str = ""
    user: str = ""
    uid: str = ""
    """If the logs gave the user as a number."""
    id: Hexadecimal = "0"
    """The windows and failures that were learned are filed under it."""
    launched: bool = False
    """In a unit or container: whether it may be started from outside, as by systemd or `docker exec`."""
    objects: dict[Action, list[Pattern]] = Field(default_factory=dict)
    run_under: dict[str, list[Pattern]] = Field(default_factory=dict)
    """By the program that started this one: which of the programs in `objects` it may start."""
    bulk: dict[Action, dict[Pattern, PositiveInt]] = Field(default_factory=dict)
    calls: list[str] = Field(default_factory=list)
    limits: dict[Count, PositiveFloat] = Field(default_factory=dict)
    fades: dict[Count, NonNegativeFloat] = Field(default_factory=dict)

    @property
    def who(self) -> Workload:
        return Workload(self.workload, self.program, self.user)

    def without_names(self, salt: int) -> "Behaviour":
        def hide(patterns: Iterable[str]) -> list[str]:
            return sorted({hashed(pattern, salt) for pattern in patterns})

        names = {key: hashed_name(getattr(self, key), salt) for key in ("workload", "program", "user", "uid")}
        patterns = {
            "objects": {action: hide(own) for action, own in self.objects.items()},
            "run_under": {hashed_name(name, salt): hide(runs) for name, runs in self.run_under.items()},
            "bulk": {
                action: {hashed(folder, salt): limit for folder, limit in limits.items()}
                for action, limits in self.bulk.items()
            },
        }
        return self.model_copy(update=names | patterns)


class Document(StrictModel):
    """The part of a profile that people read and edit."""

    unknown_programs: Literal["judged", "ignored"] = "judged"
    workloads: list[Behaviour] = Field(default_factory=list)
    exceptions: list[RuleException] = Field(default_factory=list)


class Profile(Document):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    arrays: ClassVar[tuple[str, ...]] = ("windows", "failures")

    salt: Annotated[int, Field(ge=0, lt=1 << 64)] = 0
    """Of the hashes that stand for names. With 0, the names are there to read."""
    actions: tuple[str, ...] = ()
    """Those whose objects it judges."""
    follows_links: bool = False
    """Whether its recordings showed where links lead."""
    windows: SortedKeys = np.zeros(0, np.uint64)
    """Each is the exclusive or of a window's key and a behaviour's id."""
    failures: SortedKeys = np.zeros(0, np.uint64)
    """The same for objects, and windows, on which a workload has failed."""

    def changed(self, **fields: Any) -> Self:
        """Unlike `model_copy`, this leaves the cached properties behind."""
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_construct(**own | fields)

    def __getstate__(self) -> dict[Any, Any]:
        return Document.__getstate__(self.changed())

    def with_document(self, document: Document) -> Self:
        """Its names are hashed here, if this profile keeps none."""
        return self.changed(
            unknown_programs=document.unknown_programs,
            workloads=[one.without_names(self.salt) for one in document.workloads],
            exceptions=[one.without_names(self.salt) for one in document.exceptions],
        )

    def with_exceptions(self, added: Iterable[RuleException]) -> Self:
        return self.changed(exceptions=[*self.exceptions, *(one.without_names(self.salt) for one in added)])

    @property
    def has_rules(self) -> bool:
        """If not, it only holds what was accepted for a model."""
        return bool(self.workloads)

    @cached_property
    def call_keys(self) -> Keys:
        keys = [key_of(0, call) ^ int(one.id, 16) for one in self.workloads for call in one.calls]
        return sorted_unique(np.array(keys, np.uint64))

    @property
    def failure_keys(self) -> Keys:
        return self.failures

    @cached_property
    def baseline_for(self) -> Callable[[Actor], "Baseline"]:
        return lru_cache(_CACHED)(self._baseline_for)

    def spelled(self, workload: Workload) -> Workload:
        """As this profile writes it."""
        return Workload(*(hashed_name(part, self.salt) for part in workload))

    def _baseline_for(self, actor: Actor) -> "Baseline":
        """A program that has no behaviour of its own is judged by its starter's, or else by any."""
        own = self.behaviours_of(actor.workload) if actor.workload.program else None
        if own is not None:
            return Baseline(self, actor, own, is_own=True)
        inherited = self.behaviours_of(actor.starter) if actor.starter and actor.starter.program else None
        if inherited is None:
            name = self.spelled(actor.workload).name
            pool = self._by_name.get(name, self.workloads) if name else self.workloads
            inherited = pool if actor.workload.program else self._of_user(pool, actor.workload.user) or pool
        return Baseline(self, actor, inherited, is_own=False)

    def behaviours_of(self, workload: Workload, any_user: bool = False) -> list[Behaviour] | None:
        """None for an unknown program. In a unit with no profile, a program is judged as in any other."""
        name, program, _ = self.spelled(workload)
        found = self._by_program.get(program, [])
        if name in self._by_name:
            found = [one for one in found if one.workload == name] or ([] if name else found)
        if len({one.user for one in found}) > 1 and not any_user:
            return self._of_user(found, workload.user)
        return found or None

    def _of_user(self, behaviours: Sequence[Behaviour], user: str) -> list[Behaviour]:
        """Those of this user; or failing that, those whose user may be the same under another spelling."""
        spelled = hashed_name(user, self.salt)
        same = [one for one in behaviours if spelled == one.user or (user and spelled == one.uid)]
        return same or [
            one
            for one in behaviours
            if not user or not one.user or (not one.uid if user.isdecimal() else one.uid == one.user)
        ]

    @cached_property
    def _by_name(self) -> dict[str, list[Behaviour]]:
        return self._index(lambda one: one.workload)

    @cached_property
    def _by_program(self) -> dict[str, list[Behaviour]]:
        return self._index(lambda one: one.program)

    def _index(self, key: Callable[[Behaviour], str]) -> dict[str, list[Behaviour]]:
        index = defaultdict(list)
        for one in self.workloads:
            index[key(one)].append(one)
        return dict(index)

    @cached_property
    def _trees(self) -> dict[int, Patterns]:
        return {}

    def tree(self, patterns: Iterable[str]) -> Patterns:
        """Of one of this profile's own lists, built on first use."""
        if id(patterns) not in self._trees:
            self._trees[id(patterns)] = Patterns(patterns, self.salt)
        return self._trees[id(patterns)]


class Baseline:
    """The behaviours and exceptions that one actor is judged by. `is_own`: they are its own program's."""

    def __init__(self, profile: Profile, actor: Actor, behaviours: list[Behaviour], is_own: bool) -> None:
        self.profile, self.actor, self.behaviours = profile, actor, behaviours
        self.ids = [int(one.id, 16) for one in behaviours]
        is_unknown_program = not is_own and bool(actor.workload.program or actor.is_launch)
        self.is_ignored = is_unknown_program and profile.unknown_programs == "ignored"
        # Where a log is vague about the user, the exceptions of one user must not hold for another.
        self._only = behaviours[0] if is_own and len(behaviours) == 1 else None
        self.trees, self.exceptions = cache(self._trees), cache(self._exceptions)

    @cached_property
    def accepted_windows(self) -> Keys:
        return self.accepted_keys("model")

    @cached_property
    def accepted_verdicts(self) -> Keys:
        return self.accepted_keys("model_verdict")

    def accepted_keys(self, rule: str) -> Keys:
        keys = [int(key, 16) for entry in self._entries(rule) for key in entry.patterns or ()]
        return sorted_unique(np.array(keys, np.uint64))

    def gains(self, count: Any) -> tuple[float, float]:
        """What a familiar call and an unfamiliar one add to a count, as shares of its limit."""
        own = [(one.limits[count], one.fades.get(count, 0)) for one in self.behaviours if count in one.limits]
        limit, fade = max(own, default=(np.inf, 0.0))
        return -fade / limit, 1 / limit

    @cached_property
    def _names(self) -> list[Workload]:
        """By which an exception may name the actor. It may give the user by name or by number."""
        profile, workload, only = self.profile, self.actor.workload, self._only
        spelled = profile.spelled(workload)
        users = {hashed_name(user, profile.salt) for user in (workload.user, *spellings_of(workload.user))}
        for one in profile.workloads:
            if one.uid and spelled.user in (one.user, one.uid):
                users |= {one.user, one.uid}
        names = [spelled._replace(user=user) for user in users]
        return [*names, only.who, only.who._replace(user=only.uid or only.user)] if only else names

    def _trees(self, actions: tuple[Action, ...]) -> list[Patterns]:
        lists = (one.objects.get(action) for action in actions for one in self.behaviours)
        return [self.profile.tree(patterns) for patterns in lists if patterns]

    def _exceptions(self, rule: str, action: str | None) -> Exceptions:
        return Exceptions(self._entries(rule, action), self.profile.salt)

    def _entries(self, rule: str, action: str | None = None) -> list[RuleException]:
        entries = (
            one for one in self.profile.exceptions if one.rule == rule and one.action in (None, action)
        )
        return [entry for entry in entries if any(map(entry.is_for, self._names))]
