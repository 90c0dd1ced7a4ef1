"""Which traces belong together: a capture, an attack run, or the copies of one."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tracecrf.traces import Traces, offsets_of


def number_traces(traces: Traces, key_of_source: Sequence[object]) -> NDArray[np.int64]:
    """One number for all traces whose sources have the same key, and its own for a trace with none."""
    numbers: dict[object, int] = {}
    of_source = np.array([numbers.setdefault(key, len(numbers)) if key else -1 for key in key_of_source])
    shared = of_source[traces.source_ids]
    own = len(numbers) + np.arange(len(traces))
    return np.unique(np.where(shared < 0, own, shared), return_inverse=True)[1]


def find_groups(traces: Traces, captures: NDArray[np.int64], pattern: str | None) -> NDArray[np.int64]:
    """Numbers the runs in order of appearance. Two runs are one group only if all their traces are alike.

    Joining runs that share any one trace would chain them, since many have the same small helper process.
    """
    runs = captures
    if pattern:
        matches = [re.search(pattern, source.path) for source in traces.sources]
        runs = merge(captures, number_traces(traces, [match and match[0] for match in matches]))
    if runs.max() + 1 == len(runs):
        return traces.sequence_ids
    members = np.unique(np.stack([runs, traces.sequence_ids], axis=1), axis=0)
    bounds = pairwise(offsets_of(np.bincount(members[:, 0])).tolist())
    contents = [members[start:stop, 1].tobytes() for start, stop in bounds]
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(contents[run], len(numbers)) for run in runs.tolist()], np.int64)


def recurring(
    sequences: NDArray[np.int64], labels: NDArray[np.int8], groups: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """The traces that new runs will have too, so that a detector must not be trained without them.

    They are the processes that a normal run shares with any other run, and those of most intrusive runs.
    """

    def groups_with_each(chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        pairs = np.unique(sequences[chosen] * len(groups) + groups[chosen])
        return np.bincount(pairs // len(groups), minlength=len(groups))[sequences]

    intrusive = labels == 1
    is_shared = groups_with_each(np.ones(len(groups), bool)) > 1
    first_sequence = sequences[np.unique(groups, return_index=True)[1]]
    in_run = np.isin(groups, groups[sequences != first_sequence[groups]])
    is_normal_process = np.isin(sequences, sequences[in_run & ~intrusive])
    is_common = groups_with_each(intrusive) > max(len(np.unique(groups[intrusive])) / 2, 1)
    return (is_shared & is_normal_process) | (intrusive & is_common)


def merge(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.int64]:
    """Numbers that traces share if they do in either."""
    from scipy.sparse import coo_array, csgraph

    count = len(first)
    edges = coo_array((np.ones(count), (first, count + second)), shape=(2 * count, 2 * count))
    components = csgraph.connected_components(edges, directed=False)[1]
    return np.unique(components[first], return_inverse=True)[1]
