"""Joins the fragments of each process into whole traces."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tracecrf.readers.objects import gc_paused
from tracecrf.readers.pipeline.assembler import COLUMN_TYPES, Fragments
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Column
from tracecrf.traces import Process, Source, Traces, offsets_of

BLANKS = {"times": np.nan, "tags": -1}
"""What stands in a column for the files that lack it, if not 0."""


@gc_paused()
def join(
    parts: list[Fragments], context: ParserContext, sources: tuple[Source, ...]
) -> tuple[Traces, Column]:
    """A trace per serial number, and those numbers. Empties the parts' columns."""
    serials = np.array([serial for part in parts for serial in part.serials], np.int64)
    lengths = np.array([length for part in parts for length in part.lengths], np.int64)
    labels = np.array([label for part in parts for label in part.labels], np.int32)
    processes = [process for part in parts for process in part.processes]
    source_ids = np.array([part.source for part in parts for _ in part.serials], np.int32)

    # The fragments of one part are all of different processes, so they can stay as they are.
    is_sorted = len(parts) == 1 or bool(np.all(serials[1:] >= serials[:-1]))
    order = np.arange(len(serials)) if is_sorted else np.argsort(serials, kind="stable")
    bounds = np.flatnonzero(np.diff(serials[order], prepend=-1, append=-2))
    firsts, offsets = order[bounds[:-1]], offsets_of(lengths[order])
    marks = np.maximum.reduceat(labels[order], bounds[:-1]).clip(-1) if np.any(labels >= 0) else None
    kinds = ["", "", *context.kinds]
    # The last name is the best: strace may tell its first process's PID only after many calls.
    names = [processes[last] for last in order[bounds[1:] - 1].tolist()]
    table = context.objects.objects()
    columns = _join_columns(parts, None if is_sorted else offsets[np.argsort(order)], int(offsets[-1]))
    if any(source.has_objects for source in sources):
        columns.setdefault("objects", np.zeros(offsets[-1], np.uint32))
    elif "objects" in columns and not any(found.name for found in table):
        del columns["objects"]
    has_tag_column = any(role.startswith("tag=") for source in sources for role in source.columns)
    if "tags" in columns and not has_tag_column:
        # A label column stands for tags only if it changes within a trace.
        tags, starts = columns["tags"], offsets[bounds[:-1]]
        if not np.any((np.maximum.reduceat(tags, starts) == 1) & np.logical_or.reduceat(tags == 0, starts)):
            del columns["tags"]
    traces = Traces(
        **columns,
        offsets=offsets[bounds],
        vocabulary=tuple(context.calls),
        sources=sources,
        source_ids=source_ids[firsts],
        processes=names,
        error_names=tuple(context.errors),
        labels=None if marks is None else marks.clip(max=1).astype(np.int8),
        kinds=None if marks is None or marks.max() <= 1 else [kinds[mark] for mark in marks.clip(0).tolist()],
        object_table=table,
        process_table=_process_table(parts, order, offsets, bounds, names),
    )
    return traces, serials[firsts]


def _process_table(
    parts: list[Fragments], order: Column, offsets: Column, bounds: Column, names: list[str]
) -> list[Process] | None:
    """Each trace has the fragments from one bound to the next, taken in `order`."""
    if all(part.states is None for part in parts):
        return None
    states = [state for part in parts for state in part.states or [Process("")] * len(part.serials)]
    states, starts, table = [states[at] for at in order.tolist()], offsets.tolist(), []
    for (first, stop), name in zip(pairwise(bounds.tolist()), names, strict=True):
        users = [(0, states[first].user)]
        for at in range(first, stop):
            for calls, user in (0, states[at].user), *states[at].later_users:
                if user != users[-1][1]:
                    users.append((starts[at] - starts[first] + calls, user))
        state = states[first]
        is_whole = state.pid == name and len(users) == 1 and not state.later_users
        table.append(state if is_whole else replace(state, pid=name, later_users=tuple(users[1:])))
    return table


def _join_columns(parts: list[Fragments], starts: Column | None, total: int) -> dict[str, Any]:
    """Copies each fragment to its start or, with no `starts`, after the one before."""
    present = {"calls"} | {name for part in parts for name, values in part.columns.items() if len(values)}
    columns = {name: np.empty(total, COLUMN_TYPES[name]) for name in present}
    call = fragment = 0
    for part in parts:
        size = len(part.columns["calls"])
        where: slice | Column = slice(call, call + size)
        if starts is not None and size:
            shifts = starts[fragment : fragment + len(part.lengths)] - offsets_of(part.lengths)[:-1]
            where = np.repeat(shifts, part.lengths) + np.arange(size)
        for name, column in columns.items():
            values = part.columns[name]
            column[where] = values if len(values) else BLANKS.get(name, 0)
        part.columns.clear()
        call += size
        fragment += len(part.lengths)
    return columns
