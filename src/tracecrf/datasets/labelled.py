"""Traces with the labels and groups that training needs."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.grouping import find_groups, number_copies
from tracecrf.datasets.kinds import attack_kinds
from tracecrf.datasets.splits import enough_groups
from tracecrf.hashing import hash_values
from tracecrf.traces import Traces


def _unset() -> NDArray:
    return np.zeros(0, bool)


@dataclass(frozen=True, eq=False)
class LabelledTraces:
    traces: Traces
    labels: NDArray[np.int8]
    groups: NDArray[np.int64]
    """Traces with the same number stay on one side of a grouped split."""
    captures: NDArray[np.int64]
    """Traces that share a label as one recording share a number; every other trace has its own."""
    given_test: NDArray[np.bool_] = field(default_factory=_unset)
    """Per trace, whether `split=given` holds it out."""
    digest: str = ""
    """A hash of the calls, labels and groups, which does not depend on where the files are."""
    sequence_ids: NDArray[np.int64] = field(default_factory=_unset)
    """A number that traces share if they make the same calls on the same objects; see `number_copies`."""

    def __post_init__(self) -> None:
        if not len(self.sequence_ids):
            object.__setattr__(self, "sequence_ids", number_copies(self.traces, self.captures))

    @classmethod
    def of(
        cls,
        traces: Traces,
        labels: NDArray[np.int8],
        recordings: NDArray[np.int64],
        given_test: NDArray[np.bool_],
        groups: NDArray[np.int64] | None = None,
        group_pattern: re.Pattern[str] | None = None,
        kind_pattern: re.Pattern[str] | None = None,
    ) -> "LabelledTraces":
        """Finds the copies, the groups and the kinds of attack."""
        sequences = number_copies(traces, recordings)
        if groups is None:
            groups = find_groups(traces, sequences, recordings, group_pattern)
        captures = np.unique(2 * recordings + labels, return_inverse=True)[1]
        kinds = attack_kinds(traces, labels == 1, given_test, kind_pattern).tolist()
        tags = None if traces.tags is None else _completed_tags(traces, labels, captures)
        traces = replace(traces, labels=None, kinds=kinds if any(kinds) else None, tags=tags)
        if traces.objects is None:
            vars(traces)["sequence_ids"] = sequences  # Fills the cached property, which `replace` emptied.
        programs = [each.program for each in traces.process_table or ()]
        digest = hash_values(
            *(traces.calls, traces.offsets, traces.vocabulary, traces.errors, traces.error_names),
            *(traces.objects, list(traces.object_table), programs),
            *(labels, groups, captures, given_test, traces.kinds, tags),
        )
        return cls(traces, labels, groups, captures, given_test, digest, sequences)

    @property
    def kinds(self) -> NDArray[np.object_]:
        """Per trace, its kind of attack; "" for a normal one, and for an attack of no named kind."""
        return np.array(self.traces.kinds or [""] * len(self.labels), object)

    @property
    def copies(self) -> NDArray[np.int64]:
        """A number that traces share if they have the same sequence and the same label."""
        return 2 * self.sequence_ids + self.labels

    def take(self, chosen: NDArray[np.int64]) -> "LabelledTraces":
        """Groups, captures and sequences keep their numbers, so that samples can be compared."""
        columns = {name: each[chosen] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return LabelledTraces(self.traces.take(chosen), digest=hash_values(self.digest, chosen), **columns)

    def with_enough_groups(self) -> "LabelledTraces":
        """If a class has but one group, only copies are grouped."""
        return self if enough_groups(self.labels, self.groups, 2) else replace(self, groups=self.sequence_ids)


def _completed_tags(traces: Traces, labels: NDArray[np.int8], captures: NDArray[np.int64]) -> NDArray | None:
    """A normal trace's calls are all normal. In an intrusive capture with no tagged call, all are unknown."""
    assert traces.tags is not None
    owners = np.repeat(np.arange(len(labels)), traces.lengths)
    is_tagged = np.isin(captures, captures[owners[traces.tags == 1]]) & (labels == 1)
    return np.where(is_tagged[owners], traces.tags, -labels[owners]) if is_tagged.any() else None
