"""Reads the parts of a data set, and labels and groups their traces."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.grouping import find_groups, number_traces
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.recipes import FROM_COLUMN, ROLE_LABELS, Part, Recipe
from tracecrf.errors import TracecrfError
from tracecrf.hashing import hash_values
from tracecrf.readers.objects import ObjectTable
from tracecrf.readers.reading import read_traces
from tracecrf.traces import GAP, Process, Traces, offsets_of


class _Origin(NamedTuple):
    """Where a source lies, however its path was spelled."""

    file: str
    inode: tuple[int, int]
    member: str


def read_labelled(recipe: Recipe, arguments: bool) -> LabelledTraces:
    read = {
        paths: read_traces(
            *paths,
            architecture=recipe.architecture,
            format=recipe.format,
            columns=recipe.columns,
            positions=False,
            arguments=arguments,
        )
        for paths in dict.fromkeys(part.paths for part in recipe.parts)
    }
    parts = {part.role: _choose_members(read[part.paths], part) for part in recipe.parts}
    _check_parts_agree(parts)
    origins = {source.path: _origin(source.path) for part in parts.values() for source in part.sources}
    _check_parts_differ(parts, origins)
    parts = {role: _in_order_of_files(part, origins) for role, part in parts.items()}
    traces = _concatenate(list(parts.values()))
    labels = np.concatenate([_labels(role, part) for role, part in parts.items()])
    given_test = np.concatenate(
        [np.full(len(part), role.startswith("test_")) for role, part in parts.items()]
    )

    recordings = [(role, source) for role, part in parts.items() for source in part.sources]
    capture_keys = [source.capture and (role, source.capture) for role, source in recordings]
    captures = number_traces(traces, capture_keys)
    groups = find_groups(traces, captures, recipe.group_pattern)

    digest = hash_values(
        *(traces.calls, traces.offsets, traces.vocabulary, traces.errors, traces.error_names),
        *(labels, groups, captures, given_test),
        *(() if traces.objects is None else (traces.objects, traces.object_table)),
        *(() if traces.process_table is None else [[process.program for process in traces.process_table]]),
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


def _origin(path: str) -> _Origin:
    for file in (Path(path), *Path(path).parents):
        with suppress(OSError):
            status = file.stat()
            return _Origin(
                os.path.realpath(file), (status.st_dev, status.st_ino), str(Path(path).relative_to(file))
            )
    return _Origin(path, (0, 0), path)


def _check_parts_differ(parts: dict[str, Traces], origins: dict[str, _Origin]) -> None:
    first_use: dict[object, tuple[str, str]] = {}
    for role, traces in parts.items():
        for source in np.unique(traces.source_ids).tolist():
            origin = origins[path := traces.sources[source].path]
            other, spelling = first_use.setdefault((origin.inode, origin.member), (role, path))
            if other != role:
                also = "" if spelling == path else f" (also named {spelling})"
                raise TracecrfError(f"{path}{also} is in both data.{other} and data.{role}: keep it in one")


def _in_order_of_files(traces: Traces, origins: dict[str, _Origin]) -> Traces:
    """A split deals out traces by their places, which must not depend on how the files were listed."""
    ranks = np.unique([origins[source.path].file for source in traces.sources], return_inverse=True)[1]
    ranks = ranks[traces.source_ids]
    return traces if (np.diff(ranks) >= 0).all() else traces.take(np.argsort(ranks, kind="stable"))


def _check_parts_agree(parts: dict[str, Traces]) -> None:
    role_of_style = {
        frozenset(call.isdigit() for call in traces.vocabulary if call != GAP): role
        for role, traces in parts.items()
    }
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
    table, objects, processes = ObjectTable(), None, None
    if any(part.objects is not None for part in parts):
        numbers = [np.array([table[found] for found in part.object_table], np.uint32) for part in parts]
        objects = np.concatenate(
            [
                np.zeros(len(part.calls), np.uint32) if part.objects is None else new[part.objects]
                for part, new in zip(parts, numbers, strict=True)
            ]
        )
    if any(part.process_table is not None for part in parts):
        processes = [
            process for part in parts for process in part.process_table or map(Process, part.processes)
        ]
    kinds = [kind for part in parts for kind in part.kinds or [""] * len(part)]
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
        kinds=kinds if any(kinds) else None,
        skipped=tuple(dict.fromkeys(skipped for part in parts for skipped in part.skipped)),
        objects=objects,
        object_table=tuple(table),
        process_table=processes,
    )


def _renumber(ids: NDArray[np.uint16], names: Sequence[str], shared: dict[str, int]) -> NDArray[np.uint16]:
    """`ids` as indices into `shared`, which gains the names that it lacks."""
    new_ids = [shared.setdefault(name, len(shared)) for name in names]
    if len(shared) > np.iinfo(np.uint16).max:
        raise TracecrfError(f"the data has {len(shared):,} different call names, which no system has")
    return ids if new_ids == list(range(len(names))) else np.array(new_ids, np.uint16)[ids]
