"""What every rule provides. To add one, write its file, and list it in `judge.RULES` and `RuleName`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.rules.calls import Calls, History, Positions
from tracecrf.rules.exceptions import Action, RuleName, Scope
from tracecrf.rules.profile import Behaviour
from tracecrf.rules.workloads import Workload

NOT_JUDGED = "not judged"
"""The kind of evidence for a call that a rule cannot judge. Its names say why."""
HIDDEN = "hidden"
"""The kind of evidence for a call that is harmless, and is to be hidden from the model."""


class Kind(NamedTuple):
    """A kind of evidence. Alerts give it as their reason."""

    rank: float
    """Of two reasons, the higher says more. From 1 up it is also the score of the process."""
    priority: str
    text: str
    """It follows the program's name, and may use {call} and {name}."""
    failed_text: str = ""


@dataclass(frozen=True, eq=False)
class Evidence:
    kind: str
    positions: Positions
    names: list[str]
    """For each call, what an exception would have to match."""
    action: Action | None = None
    earlier: dict[int, list[str]] = field(default_factory=dict)
    """By position, the names of the calls that led up to an alarm."""
    support: Positions = field(default_factory=lambda: np.zeros(0, np.int64))
    """Those calls, as far as they are in this batch."""
    rule: RuleName = "new_object"
    """The judge sets it."""

    def names_at(self, position: int, name: str) -> list[str]:
        return [*self.earlier.get(position, ()), name]

    def take(self, chosen: NDArray) -> "Evidence":
        """By a mask or by indices."""
        indices = np.arange(len(self.names))[chosen].tolist()
        return replace(self, positions=self.positions[chosen], names=[self.names[at] for at in indices])


class Singleton(NamedTuple):
    """A pattern or a call that only one training recording has."""

    scope: Scope
    pattern: str
    recording: int
    is_late: bool = False
    """Whether it first came in the last quarter of that recording."""


@dataclass
class Draft:
    """A profile in the making, into which each rule writes what it has learned."""

    behaviours: dict[Workload, Behaviour]
    actions: tuple[str, ...]
    """Those whose objects it will judge: none, if the recordings named no objects."""
    keys: dict[str, dict[Workload, Iterable[int]]] = field(default_factory=dict)
    """For `windows` and `failures` of the profile."""
    singletons: list[Singleton] = field(default_factory=list)


class Rule(ABC):
    """An instance either learns or judges, and keeps what it needs from one batch of calls to the next.

    While it learns, `profile` has the settings and no workloads.
    """

    name: ClassVar[RuleName]
    kinds: ClassVar[dict[str, Kind]]

    def __init__(self, history: History) -> None:
        self.history, self.profile = history, history.profile

    @abstractmethod
    def learn(self, calls: Calls) -> None:
        """From normal calls, in memory that does not grow with their number."""

    @abstractmethod
    def conclude(self, draft: Draft) -> None:
        """Writes down what it has learned so far. It may learn more afterwards."""

    @abstractmethod
    def advance(self, calls: Calls) -> Iterator[Evidence]:
        """The unfamiliar calls, before exceptions."""

    def alarms(self, calls: Calls, evidence: Evidence) -> Evidence:
        """Of the evidence that no exception covers, that which raises an alarm."""
        return evidence

    def forget(self, ids: Iterable[int]) -> None:  # noqa: B027
        """These processes have ended."""
