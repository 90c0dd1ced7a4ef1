"""The one list of exceptions. `accept`, training's mutes and a user's edits all write here."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tracecrf.rules.patterns import Patterns, checked, hashed, hashed_name
from tracecrf.rules.workloads import Workload

Pattern = Annotated[str, AfterValidator(checked)]
Action = Literal["read", "write", "open", "remove", "change", "link", "run", "connect", "bind"]
RuleName = Literal["new_object", "new_call", "new_order", "failures", "bulk", "model", "model_verdict"]
"""`model` hides windows from the model, and `model_verdict` overrules it on a process's very same calls."""
_OF_WINDOWS = ("new_order", "model", "model_verdict")


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Scope(NamedTuple):
    """What some evidence is about, and so what an exception for it would hold for."""

    workload: Workload
    rule: RuleName
    action: Action | None = None


class RuleException(StrictModel):
    """It holds for every workload, program, user, action or pattern, where it names none."""

    workload: str | None = None
    program: str | None = None
    user: str | None = None
    rule: RuleName
    action: Action | None = None
    patterns: Annotated[list[Pattern], Field(min_length=1)] | None = None
    never: bool = False
    """The opposite: these objects always raise an alert, whatever else allows them."""
    accepted: str = ""
    """When."""
    note: str = ""

    @model_validator(mode="after")
    def _fits_its_rule(self) -> Self:
        if self.never and self.rule != "new_object":
            raise ValueError("only the rule new_object can have never")
        if self.action and self.rule not in ("new_object", "bulk"):
            raise ValueError(f"the rule {self.rule} has no actions")
        if self.rule in _OF_WINDOWS and not all(0 <= int(key, 16) < 1 << 64 for key in self.patterns or ()):
            raise ValueError(f"the patterns of {self.rule} are the keys that accept wrote")
        if self.rule.startswith("model") and not self.patterns:
            raise ValueError(f"the rule {self.rule} needs the patterns that accept wrote")
        return self

    @classmethod
    def of(cls, scope: Scope, **others: Any) -> Self:
        (name, program, user), rule, action = scope
        return cls(workload=name, program=program, user=user, rule=rule, action=action, **others)

    def is_for(self, workload: Workload) -> bool:
        own = (self.workload, self.program, self.user)
        return all(part in (None, other) for part, other in zip(own, workload, strict=True))

    def without_names(self, salt: int) -> "RuleException":
        parts = {"workload": self.workload, "program": self.program, "user": self.user}
        names = {key: name and hashed_name(name, salt) for key, name in parts.items()}
        patterns = self.patterns and [hashed(one, _salt_for(self.rule, salt)) for one in self.patterns]
        return self.model_copy(update={**names, "patterns": patterns})


class Exceptions:
    """Those that hold for one workload, rule and action."""

    def __init__(self, entries: list[RuleException], salt: int) -> None:
        self._allow = _matcher([entry for entry in entries if not entry.never], salt)
        self.forbid = _matcher([entry for entry in entries if entry.never], salt)

    def excuse(self, name: str) -> bool:
        return self._allow(name) and not self.forbid(name)


def _matcher(entries: list[RuleException], salt: int) -> Callable[[str], bool]:
    if not entries or any(entry.patterns is None for entry in entries):
        return lambda name: bool(entries)
    patterns = (pattern for entry in entries for pattern in entry.patterns or ())
    return Patterns(patterns, _salt_for(entries[0].rule, salt), hidden_too=entries[0].never).__contains__


def _salt_for(rule: str, salt: int) -> int:
    """Only objects have names to hide."""
    return salt if rule in ("new_object", "failures", "bulk") else 0
