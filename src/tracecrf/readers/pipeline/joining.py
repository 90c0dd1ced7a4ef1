"""Joins the fragments of each process into whole traces."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline.assembler import COLUMN_TYPES, Fragments
from tracecrf.readers.pipeline.parser import Vocabulary
from tracecrf.traces import Process, Source, Traces, offsets_of

Indices = NDArray[np.int64]
BLANKS = {"times": np.nan, "tags": -1}
"""What stands in a column for the files that lack it, if not 0."""


def join_batches(
    batches: list[Fragments], vocabulary: Vocabulary, sources: tuple[Source, ...]
) -> tuple[Traces, NDArray[np.int64]]:
    """A trace per serial number, and those numbers. Empties the batches' columns."""
    serials = np.array([serial for batch in batches for serial in batch.serials], np.int64)
    lengths = np.array([length for batch in batches for length in batch.lengths], np.int64)
    labels = np.array([label for batch in batches for label in batch.labels], np.int32)
    processes = [process for batch in batches for process in batch.processes]
    source_ids = np.array([batch.source for batch in batches for _ in batch.serials], np.int32)

    # The fragments of one batch are all of different processes, so they can stay as they are.
    is_sorted = len(batches) == 1 or bool(np.all(serials[1:] >= serials[:-1]))
    order = np.arange(len(serials)) if is_sorted else np.argsort(serials, kind="stable")
    is_bound = np.ones(len(serials) + 1, np.bool_)
    is_bound[1:-1] = serials[order[1:]] != serials[order[:-1]]
    bounds = np.flatnonzero(is_bound)
    firsts = order[bounds[:-1]]
    offsets = offsets_of(lengths[order])
    moves = None
    if not is_sorted:
        moves = np.empty_like(lengths)
        moves[order] = offsets[:-1]
    marks = np.maximum.reduceat(labels[order], bounds[:-1]).clip(-1) if np.any(labels >= 0) else None
    kinds = ["", "", *vocabulary.kinds]
    # The last name is the best: strace may tell its first process's PID only after many calls.
    names = [processes[last] for last in order[bounds[1:] - 1].tolist()]
    table = vocabulary.objects.objects()
    columns = _join_columns(batches, moves, int(offsets[-1]))
    if any(source.has_objects for source in sources):
        columns.setdefault("objects", np.zeros(offsets[-1], np.uint32))
    elif "objects" in columns and not any(found.name for found in table):
        del columns["objects"]
    if "tags" in columns and not any(
        column.startswith("tag=") for source in sources for column in source.columns
    ):
        # A label column stands for tags only if it changes within a trace.
        tags, starts = columns["tags"], offsets[bounds[:-1]]
        if not np.any((np.maximum.reduceat(tags, starts) == 1) & np.logical_or.reduceat(tags == 0, starts)):
            del columns["tags"]
    traces = Traces(
        **columns,
        offsets=offsets[bounds],
        vocabulary=tuple(vocabulary.calls),
        sources=sources,
        source_ids=source_ids[firsts],
        processes=names,
        error_names=tuple(vocabulary.errors),
        labels=None if marks is None else marks.clip(max=1).astype(np.int8),
        kinds=[kinds[mark] for mark in marks.clip(0).tolist()]
        if marks is not None and marks.max() > 1
        else None,
        object_table=table,
        process_table=_process_table(batches, order, offsets, bounds, names),
    )
    return traces, serials[firsts]


def _process_table(
    batches: list[Fragments], order: Indices, offsets: Indices, bounds: Indices, names: list[str]
) -> list[Process] | None:
    """Each trace has the fragments from one bound to the next, taken in `order`."""
    if all(batch.states is None for batch in batches):
        return None
    states = [state for batch in batches for state in batch.states or [Process("")] * len(batch.serials)]
    states, starts, table = [states[at] for at in order.tolist()], offsets.tolist(), []
    for (first, stop), name in zip(pairwise(bounds.tolist()), names, strict=True):
        users = [(0, states[first].user)]
        for at in range(first, stop):
            for calls, user in (0, states[at].user), *states[at].later_users:
                if user != users[-1][1]:
                    users.append((starts[at] - starts[first] + calls, user))
        is_whole = states[first].pid == name and len(users) == 1 and not states[first].later_users
        table.append(
            states[first] if is_whole else replace(states[first], pid=name, later_users=tuple(users[1:]))
        )
    return table


def _join_columns(batches: list[Fragments], starts: NDArray[np.int64] | None, total: int) -> dict[str, Any]:
    """Copies each fragment to its start or, with no `starts`, after the one before."""
    present = {"calls"} | {name for batch in batches for name, values in batch.columns.items() if len(values)}
    columns = {name: np.empty(total, COLUMN_TYPES[name]) for name in present}
    call = fragment = 0
    for batch in batches:
        size = len(batch.columns["calls"])
        where: slice | NDArray[np.int64] = slice(call, call + size)
        if starts is not None and size:
            shifts = starts[fragment : fragment + len(batch.lengths)] - offsets_of(batch.lengths)[:-1]
            where = np.repeat(shifts, batch.lengths) + np.arange(size)
        for name, column in columns.items():
            values = batch.columns[name]
            column[where] = values if len(values) else BLANKS.get(name, 0)
        batch.columns.clear()
        call += size
        fragment += len(batch.lengths)
    return columns
