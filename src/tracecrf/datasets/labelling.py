"""Reads the parts of a data set, and labels and groups their traces."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.attack_times import find_attack_times, tagged_by_time
from tracecrf.datasets.grouping import number_traces
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.options import FROM_COLUMN, ROLE_LABELS, DataOptions
from tracecrf.errors import TracecrfError
from tracecrf.readers.objects import ObjectTable
from tracecrf.readers.reading import read_traces
from tracecrf.traces import GAP, Process, Traces, offsets_of


class _Origin(NamedTuple):
    """Where a source lies, however its path was spelled."""

    file: str
    inode: tuple[int, int]
    member: str


def read_labelled(options: DataOptions, arguments: bool) -> LabelledTraces:
    @cache
    def read(*paths: str) -> Traces:
        reading = options.model_dump(include={"architecture", "format", "columns"})
        traces = read_traces(*paths, arguments=arguments, **reading)
        if attack_times := find_attack_times(traces):
            traces = tagged_by_time(traces, attack_times)
        # Only the rules and the delay of an alert need these, and they would take most of the memory.
        needs_places = traces.process_table is not None or traces.tags is not None
        return traces if needs_places else replace(traces, lines=None, times=None)

    parts = {role: _members(read(*paths), role, options) for role, paths in options.paths.items()}
    _refuse_numbers_beside_names(parts)
    origins = {source.path: _origin(source.path) for part in parts.values() for source in part.sources}
    _refuse_files_in_two_roles(parts, origins)
    parts = {role: _in_order_of_files(part, origins) for role, part in parts.items()}
    traces = _concatenate(list(parts.values()))
    labels = np.concatenate([_labels(role, part) for role, part in parts.items()])
    given_test = np.repeat([role.startswith("test_") for role in parts], list(map(len, parts.values())))
    keys = [
        source.capture and (role, source.capture) for role, part in parts.items() for source in part.sources
    ]
    patterns = {"group_pattern": options.group_pattern, "kind_pattern": options.kind_pattern}
    return LabelledTraces.of(traces, labels, number_traces(traces, keys), given_test, groups=None, **patterns)


def _members(traces: Traces, role: str, options: DataOptions) -> Traces:
    if (pattern := options.members.get(role)) is None:
        return traces
    matching = np.array([bool(pattern.search(source.path)) for source in traces.sources])
    if not len(chosen := np.flatnonzero(matching[traces.source_ids])):
        raise TracecrfError(f"data.members.{role} matches no trace of data.{role}")
    # Nobody need be told that a file which was not asked for is no capture.
    skipped = tuple(each for each in traces.skipped if each.lost_calls or pattern.search(each.path))
    return replace(traces.take(chosen), skipped=skipped)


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
            member = str(Path(path).relative_to(file))
            return _Origin(os.path.realpath(file), (status.st_dev, status.st_ino), member)
    return _Origin(path, (0, 0), path)


def _refuse_files_in_two_roles(parts: dict[str, Traces], origins: dict[str, _Origin]) -> None:
    first_use: dict[object, tuple[str, str]] = {}
    for role, traces in parts.items():
        for source in np.unique(traces.source_ids).tolist():
            origin = origins[path := traces.sources[source].path]
            other, spelling = first_use.setdefault((origin.inode, origin.member), (role, path))
            if other != role:
                also = "" if spelling == path else f" (also named {spelling})"
                raise TracecrfError(f"{path}{also} is in both data.{other} and data.{role}: keep it in one")


def _in_order_of_files(traces: Traces, origins: dict[str, _Origin]) -> Traces:
    """The folds depend on the order of the traces, so that must not depend on how the files were listed."""
    ranks = np.unique([origins[source.path].file for source in traces.sources], return_inverse=True)[1]
    ranks = ranks[traces.source_ids]
    return traces if (np.diff(ranks) >= 0).all() else traces.take(np.argsort(ranks, kind="stable"))


def _refuse_numbers_beside_names(parts: dict[str, Traces]) -> None:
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
        return parts[0]
    vocabulary, error_names, objects = dict[str, int](), {"": 0}, ObjectTable()

    def joined(name: str, blank: float, renumber: Callable = lambda part, column: column) -> Any:
        """A column that some parts may lack."""
        columns = [None if (own := getattr(part, name)) is None else renumber(part, own) for part in parts]
        if not (types := [column.dtype for column in columns if column is not None]):
            return None
        blanks = (np.broadcast_to(np.array(blank, types[0]), len(part.calls)) for part in parts)
        return np.concatenate(
            [fill if own is None else own for own, fill in zip(columns, blanks, strict=True)]
        )

    def renumber_objects(part: Traces, column: NDArray) -> NDArray:
        return np.array([objects[found] for found in part.object_table], np.uint32)[column]

    processes = None
    if any(part.process_table is not None for part in parts):
        processes = [each for part in parts for each in part.process_table or map(Process, part.processes)]
    kinds = [kind for part in parts for kind in part.kinds or [""] * len(part)]
    first_sources = offsets_of([len(part.sources) for part in parts]).tolist()
    return Traces(
        calls=joined("calls", 0, lambda part, calls: _renumber(calls, part.vocabulary, vocabulary)),
        errors=joined("errors", 0, lambda part, errors: _renumber(errors, part.error_names, error_names)),
        objects=joined("objects", 0, renumber_objects),
        lines=joined("lines", 0),
        times=joined("times", np.nan),
        tags=joined("tags", -1),
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        vocabulary=tuple(vocabulary),
        error_names=tuple(error_names),
        object_table=objects.objects(),
        sources=tuple(source for part in parts for source in part.sources),
        source_ids=np.concatenate([part.source_ids + first_sources[i] for i, part in enumerate(parts)]),
        processes=[process for part in parts for process in part.processes],
        process_table=processes,
        kinds=kinds if any(kinds) else None,
        skipped=tuple(dict.fromkeys(skipped for part in parts for skipped in part.skipped)),
    )


def _renumber(ids: NDArray[np.uint16], names: Sequence[str], shared: dict[str, int]) -> NDArray[np.uint16]:
    """`ids` as indices into `shared`, which gains the names that it lacks."""
    new_ids = [shared.setdefault(name, len(shared)) for name in names]
    if len(shared) > np.iinfo(np.uint16).max:
        raise TracecrfError(f"the data has {len(shared):,} different call names, which no system has")
    return ids if new_ids == list(range(len(names))) else np.array(new_ids, np.uint16)[ids]
