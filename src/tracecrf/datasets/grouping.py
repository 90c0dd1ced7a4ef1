"""Which traces belong together: a capture, an attack run, or the copies of one."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tracecrf.errors import TracecrfError
from tracecrf.traces import Traces, number_sequences, offsets_of, sorted_unique

FEW_RECORDINGS = 5
_NAME_OR_DIGITS = re.compile(r"[^/]*$|\d+")


def number_traces(traces: Traces, key_of_source: Sequence[object]) -> NDArray[np.int64]:
    """Traces whose sources have the same key share a number. With no key, a trace gets its own."""
    numbers: dict[object, int] = {}
    of_source = np.array([numbers.setdefault(key, len(numbers)) if key else -1 for key in key_of_source])
    shared = of_source[traces.source_ids]
    own = len(numbers) + np.arange(len(traces))
    return np.unique(np.where(shared < 0, own, shared), return_inverse=True)[1]


def number_copies(traces: Traces, captures: NDArray[np.int64]) -> NDArray[np.int64]:
    """A number that traces share if they make the same calls on the same objects.

    A name that only one recording has, such as a temporary file's, counts as its folder without the digits.
    Among few recordings, that holds for a name that only one trace has.
    """
    if traces.objects is None:
        return traces.sequence_ids
    users = captures if len(sorted_unique(captures)) >= FEW_RECORDINGS else np.arange(len(traces))
    uses = sorted_unique(traces.objects.astype(np.int64) * len(traces) + np.repeat(users, traces.lengths))
    is_shared = np.bincount(uses // len(traces), minlength=len(traces.object_table)) > 1
    numbers: dict[tuple, int] = {}
    folded = [
        numbers.setdefault(
            each if shared else (each.action, _NAME_OR_DIGITS.sub("", each.name)), len(numbers)
        )
        for each, shared in zip(traces.object_table, is_shared, strict=True)
    ]
    return number_sequences(np.array(folded)[traces.objects] << 16 | traces.calls, traces.offsets)


def find_groups(
    traces: Traces, sequences: NDArray[np.int64], captures: NDArray[np.int64], pattern: re.Pattern[str] | None
) -> NDArray[np.int64]:
    """Numbers the runs in order of appearance. Two runs are one group only if all their traces are alike.

    Joining runs that share any one trace would chain them, since many have the same small helper process.
    """
    runs = captures
    if pattern:
        if not any(matches := [pattern.search(source.path) for source in traces.sources]):
            raise TracecrfError("data.group_pattern matches no file, so it would keep no run together")
        runs = _merged(captures, number_traces(traces, [match and match[0] for match in matches]))
    if runs.max() + 1 == len(runs):
        return sequences
    members = np.unique(np.stack([runs, sequences], axis=1), axis=0)
    bounds = pairwise(offsets_of(np.bincount(members[:, 0])).tolist())
    contents = [members[start:stop, 1].tobytes() for start, stop in bounds]
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(contents[run], len(numbers)) for run in runs.tolist()], np.int64)


def recurring(
    sequences: NDArray[np.int64], labels: NDArray[np.int8], groups: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Helper processes that recur unchanged across runs. They are trained on, and never tested.

    A trace recurs if a normal run of several processes shares it with another, or if most attacks have it.
    """
    sequences, groups = (np.unique(numbers, return_inverse=True)[1] for numbers in (sequences, groups))

    def groups_with_each(chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        pairs = sorted_unique(sequences[chosen] * len(groups) + groups[chosen])
        return np.bincount(pairs // len(groups), minlength=len(groups))[sequences]

    intrusive = labels == 1
    is_shared = groups_with_each(np.ones(len(groups), bool)) > 1
    first_sequence = sequences[np.unique(groups, return_index=True)[1]]
    in_run = np.isin(groups, groups[sequences != first_sequence[groups]])
    is_normal_process = np.isin(sequences, sequences[in_run & ~intrusive])
    is_common = groups_with_each(intrusive) > max(len(sorted_unique(groups[intrusive])) / 2, 1)
    return (is_shared & is_normal_process) | (intrusive & is_common)


def _merged(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.int64]:
    """Joins two numberings: traces that share a number in either get the same number."""
    from scipy.sparse import coo_array, csgraph

    count = len(first)
    edges = coo_array((np.ones(count), (first, count + second)), shape=(2 * count, 2 * count))
    components = csgraph.connected_components(edges, directed=False)[1]
    return np.unique(components[first], return_inverse=True)[1]
