"""Reads the parts of a data set, and labels and groups their traces."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.recipes import FROM_COLUMN, ROLE_LABELS, Part, Recipe
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_values
from tracecrf.readers.reading import read_traces
from tracecrf.traces import GAP, Traces, offsets_of


def read_labelled(recipe: Recipe) -> LabelledTraces:
    read = {
        paths: read_traces(*paths, architecture=recipe.architecture, positions=False)
        for paths in dict.fromkeys(part.paths for part in recipe.parts)
    }
    parts = {part.role: _choose_members(read[part.paths], part) for part in recipe.parts}
    _check_parts_agree(parts)
    traces = _concatenate(list(parts.values()))
    labels = np.concatenate([_labels(role, part) for role, part in parts.items()])
    given_test = np.concatenate(
        [np.full(len(part), role.startswith("test_")) for role, part in parts.items()]
    )

    recordings = [(role, source) for role, part in parts.items() for source in part.sources]
    capture_keys = [source.capture and (role, source.capture) for role, source in recordings]
    captures = _number_traces(traces, capture_keys)
    links = [captures]
    if recipe.group_pattern:
        matches = [re.search(recipe.group_pattern, source.path) for source in traces.sources]
        links.append(_number_traces(traces, [match and match[0] for match in matches]))
    groups = _connect(traces.sequence_ids, links)

    digest = hash_values(
        *(traces.calls, traces.offsets, traces.vocabulary, traces.errors, traces.error_names),
        *(labels, groups, captures, given_test),
    )
    return LabelledTraces(traces, labels, groups, captures, given_test, digest)


def _choose_members(traces: Traces, part: Part) -> Traces:
    if part.members is None:
        return traces
    matching = np.array([bool(re.search(part.members, source.path)) for source in traces.sources])
    chosen = np.flatnonzero(matching[traces.source_ids])
    if not len(chosen):
        raise TracecrfError(f"data.members.{part.role} matches no trace of data.{part.role}")
    return traces.take(chosen)


def _labels(role: str, traces: Traces) -> NDArray[np.int8]:
    column = np.full(len(traces), -1, np.int8) if traces.labels is None else traces.labels
    label = ROLE_LABELS[role]
    if label == FROM_COLUMN:
        if (column < 0).any():
            raise TracecrfError(
                f"data.{role} takes tables with a label column, but {traces.names[int(column.argmin())]} "
                "has no label: pass unlabelled traces as data.normal or data.intrusion"
            )
        return column
    if (contrary := column == 1 - label).any():
        raise TracecrfError(
            f"{traces.names[int(contrary.argmax())]} is in data.{role}, but its label column says otherwise: "
            "pass a table of both classes as data.labelled"
        )
    return np.full(len(traces), label, np.int8)


def _check_parts_agree(parts: dict[str, Traces]) -> None:
    role_of_path: dict[str, str] = {}
    role_of_style: dict[frozenset[bool], str] = {}
    for role, traces in parts.items():
        for source in np.unique(traces.source_ids).tolist():
            path = traces.sources[source].path
            other = role_of_path.setdefault(path, role)
            if ROLE_LABELS[other] != ROLE_LABELS[role]:
                raise TracecrfError(f"{path} is in both data.{other} and data.{role}: keep it in one")
        role_of_style[frozenset(call.isdigit() for call in traces.vocabulary if call != GAP)] = role
    numbered, named = role_of_style.get(frozenset([True])), role_of_style.get(frozenset([False]))
    if numbered and named:
        raise TracecrfError(
            f"data.{numbered} has call numbers but data.{named} has names: set data.architecture, "
            "such as x86_64 or i386, to name the numbers"
        )


def _concatenate(parts: Sequence[Traces]) -> Traces:
    if len(parts) == 1:
        return replace(parts[0], labels=None)
    vocabulary: dict[str, int] = {}
    error_names = {"": 0}
    calls = np.concatenate([_renumber(part.calls, part.vocabulary, vocabulary) for part in parts])
    errors = None
    if any(part.errors is not None for part in parts):
        errors = np.concatenate(
            [
                np.zeros_like(part.calls)
                if part.errors is None
                else _renumber(part.errors, part.error_names, error_names)
                for part in parts
            ]
        )
    first_sources = offsets_of([len(part.sources) for part in parts]).tolist()
    return Traces(
        calls=calls,
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        vocabulary=tuple(vocabulary),
        sources=tuple(source for part in parts for source in part.sources),
        source_ids=np.concatenate([part.source_ids + first_sources[i] for i, part in enumerate(parts)]),
        processes=[process for part in parts for process in part.processes],
        errors=errors,
        error_names=tuple(error_names),
        skipped=tuple(dict.fromkeys(skipped for part in parts for skipped in part.skipped)),
    )


def _renumber(ids: NDArray[np.uint16], names: Sequence[str], shared: dict[str, int]) -> NDArray[np.uint16]:
    """`ids` as indices into `shared`, which gains the names that it lacks."""
    new_ids = [shared.setdefault(name, len(shared)) for name in names]
    if len(shared) > np.iinfo(np.uint16).max:
        raise TracecrfError(f"the data has {len(shared):,} different call names, which no system has")
    return ids if new_ids == list(range(len(names))) else np.array(new_ids, np.uint16)[ids]


def _number_traces(traces: Traces, key_of_source: Sequence[object]) -> NDArray[np.int64]:
    """One number for all traces whose sources have the same key, and its own for a trace with none."""
    numbers: dict[object, int] = {}
    of_source = np.array([numbers.setdefault(key, len(numbers)) if key else -1 for key in key_of_source])
    shared = of_source[traces.source_ids]
    own = len(numbers) + np.arange(len(traces))
    return np.unique(np.where(shared < 0, own, shared), return_inverse=True)[1]


def _connect(groups: NDArray[np.int64], links: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Merges the groups of any traces that share a number in one of `links`."""
    for numbers in links:
        if numbers.max() + 1 < len(numbers):
            from scipy.sparse import coo_array, csgraph

            nodes = 2 * len(groups)
            edges = coo_array((np.ones(len(groups)), (groups, len(groups) + numbers)), shape=(nodes, nodes))
            components = csgraph.connected_components(edges, directed=False)[1]
            groups = np.unique(components[groups], return_inverse=True)[1]
    return groups
