"""Sorts events into one fragment of calls per process."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Column, Events
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.resolver import Resolver
from tracecrf.readers.pipeline.scanning import SECOND, Scanner
from tracecrf.readers.pipeline.tasks import Family
from tracecrf.traces import Process, offsets_of

# The columns of the table of fragments.
OWNER, LENGTH, OVER, WAITING, LABEL, FIRST, CURSOR = range(7)
MAX_LINE = 2**32 - 1
COLUMN_TYPES = {
    "calls": np.uint16,
    "errors": np.uint16,
    "lines": np.uint32,
    "times": np.float64,
    "objects": np.uint32,
    "tags": np.int8,
}
NO_COLUMNS: dict[str, NDArray[Any]] = {name: np.empty(0, dtype) for name, dtype in COLUMN_TYPES.items()}


@Scanner
def group(events: Events, slots: NDArray[np.int32], fragments: Column, labelled: bool, strays: int) -> int:
    """Fills `fragments`, joins results to their calls, and puts each call's fragment in place of its label.

    Returns the number of fragments. `slots` is a hash table from each process to its latest fragment.
    """
    count = slot = 0
    for row in range(len(events)):
        action, process = events[row, ev.ACTION], events[row, ev.PROCESS]
        if action >= ev.IGNORED:
            continue
        if slots[slot] == 0 or fragments[slots[slot] - 1, OWNER] != process:
            slot = ((process & 0x7FFFFFFF) * 40_503 + (process >> 32) * 7919) & (len(slots) - 1)
            while slots[slot] and fragments[slots[slot] - 1, OWNER] != process:
                slot = (slot + 1) & (len(slots) - 1)
        fragment = slots[slot] - 1
        if action == ev.RESULT:
            begun = fragments[fragment, WAITING] if fragment >= 0 else -1
            if begun >= 0 and events[begun, ev.CALL] == events[row, ev.CALL]:
                events[begun, ev.ERROR] = events[row, ev.ERROR]
                events[begun, ev.DETAIL] = events[row, ev.DETAIL] or events[begun, ev.DETAIL]
                fragments[fragment, WAITING] = -1
                continue
            events[row, ev.ACTION] = action = strays
            if action != ev.CALLED:
                continue
        if fragment < 0 or fragments[fragment, OVER]:
            fragment = count
            count += 1
            slots[slot] = count
            fragments[fragment, OWNER] = process
            fragments[fragment, LENGTH] = fragments[fragment, OVER] = 0
            fragments[fragment, LABEL] = -1
            fragments[fragment, FIRST] = row
        fragments[fragment, WAITING] = row if action == ev.BEGUN else -1
        if action == ev.ENDED:
            fragments[fragment, OVER] = 1
            continue
        fragments[fragment, LENGTH] += 1
        if labelled:
            fragments[fragment, LABEL] = max(fragments[fragment, LABEL], events[row, ev.EXTRA] >> ev.TAG_BITS)
        events[row, ev.EXTRA] = fragment << ev.TAG_BITS | events[row, ev.EXTRA] & ev.TAG_MASK
    return count


@Scanner
def scatter(events: Events, fragments: Column, call_ids: NDArray, error_ids: NDArray, columns: tuple) -> int:
    """Writes the calls to the columns that are not empty, fragment after fragment. Counts skipped lines."""
    calls, errors, lines, times, objects, tags = columns
    at = skipped = 0
    for fragment in range(len(fragments)):
        fragments[fragment, CURSOR] = at
        at += fragments[fragment, LENGTH]
    for row in range(len(events)):
        if events[row, ev.ACTION] > ev.BEGUN:
            skipped += events[row, ev.ACTION] > ev.IGNORED
            continue
        fragment = events[row, ev.EXTRA] >> ev.TAG_BITS
        at = fragments[fragment, CURSOR]
        fragments[fragment, CURSOR] = at + 1
        calls[at] = call_ids[events[row, ev.CALL]]
        if len(errors):
            errors[at] = error_ids[events[row, ev.ERROR]]
        if len(lines):
            lines[at] = events[row, ev.LINE] if events[row, ev.LINE] <= MAX_LINE else 0
        if len(objects):
            objects[at] = events[row, ev.DETAIL]
        if len(tags):
            tags[at] = (events[row, ev.EXTRA] & ev.TAG_MASK) - 1
        if len(times):
            time = events[row, ev.TIME]
            times[at] = time // SECOND + time % SECOND / SECOND if time >= 0 else np.nan
    return skipped


@dataclass(slots=True)
class Fragments:
    """Parts of traces, with their calls end to end. Columns that the format lacks are empty."""

    serials: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    """The parser's number for each process."""
    processes: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    columns: dict[str, NDArray[Any]] = field(default_factory=NO_COLUMNS.copy)
    source: int = 0
    states: list[Process] | None = None
    """Each process before its first call here."""


class Assembler:
    """Follows the processes of one file, and gives each trace a serial number."""

    def __init__(self, parser: Parser, family: Family | None) -> None:
        self.parser, context = parser, parser.context
        self.resolver = Resolver(parser, family) if parser.has_arguments and context.arguments else None
        self.processes: dict[int, int] = {}
        """The parser's number for each trace that has not ended, by serial number."""
        self._serials: dict[int, int] = {}
        self._waiting = ev.NO_EVENTS
        """Calls whose result may still come: at most one per process."""
        self._waiting_states: list[Process] = []
        self._table = context.objects
        """The one that the objects of the waiting calls are numbered in."""
        has_times = context.positions and parser.has_times
        has = True, parser.has_errors, context.positions, has_times, self.resolver, parser.has_tags
        self._columns = list(compress(COLUMN_TYPES, has))

    def add(self, blocks: Iterable[Events]) -> Iterator[Fragments]:
        """The calls that are complete."""
        for events in filter(len, blocks):
            self.parser.calls.catch_up()
            self.parser.errors.catch_up()
            yield self._assemble(self.resolver.resolve(events, patient=True) if self.resolver else events)

    def release(self, final: bool) -> Iterator[Fragments]:
        """What was held back, now that the input is idle or, if `final`, over."""
        parser = self.parser
        yield from self.add(parser.release(final))
        if self.resolver and len(self.resolver.held) and (final or parser.stayed_idle()):
            yield self._assemble(self.resolver.resolve(ev.NO_EVENTS, patient=False))
        if len(self._waiting) and (final or (parser.longest_wait and parser.stayed_idle())):
            yield self._assemble(ev.NO_EVENTS, may_wait=False)
        parser.released_at = parser.lines_read

    def _assemble(self, events: Events, may_wait: bool = True) -> Fragments:
        parser, table = self.parser, self.parser.context.objects
        if len(self._waiting):
            if table is not self._table:
                old = list(self._table)
                self._waiting[:, ev.DETAIL] = [table[old[number]] for number in self._waiting[:, ev.DETAIL]]
            events = np.concatenate([self._waiting, events])
        self._table = table
        labels = events[:, ev.EXTRA].copy() if parser.has_labels else None
        slots = np.zeros(2 << len(events).bit_length(), np.int32)
        fragments = np.empty((len(events), CURSOR + 1), np.int64)
        fragments = fragments[: group(events, slots, fragments, parser.has_labels, parser.stray_results)]
        waits = fragments[:, WAITING] >= (0 if may_wait else len(events))
        if parser.longest_wait and len(fragments):
            waits &= events[fragments[:, WAITING], ev.TIME] + parser.longest_wait > events[:, ev.TIME].max()
        rows = fragments[waits, WAITING]
        self._waiting = events[rows]
        if len(rows):
            self._waiting[:, ev.EXTRA] = 0 if labels is None else labels[rows]
            events[rows, ev.ACTION] = ev.IGNORED
            fragments[waits, LENGTH] -= 1
        part = self._number(fragments)
        if self.resolver:
            part.states = self._first_states(self.resolver, events, fragments)
            self._waiting_states = self._states(self.resolver, events, rows)
        total = sum(part.lengths)
        part.columns |= {name: np.empty(total, COLUMN_TYPES[name]) for name in self._columns}
        if scatter(events, fragments, parser.calls.ids, parser.errors.ids, tuple(part.columns.values())):
            for reason in ev.SKIP_REASONS:
                parser.skip(reason, *events[events[:, ev.ACTION] == reason, ev.LINE].tolist())
        return part

    def _first_states(self, resolver: Resolver, events: Events, fragments: Column) -> list[Process]:
        """Each fragment's process before its first call, with the users that it takes on later."""
        filled = fragments[fragments[:, LENGTH] > 0]
        states = self._states(resolver, events, filled[:, FIRST])
        if any(changes := list(map(resolver.user_changes, filled[:, OWNER].tolist()))):
            calls = np.flatnonzero(events[:, ev.ACTION] <= ev.BEGUN)
            calls = calls[np.argsort(events[calls, ev.EXTRA] >> ev.TAG_BITS, kind="stable")]
            calls -= len(self._waiting_states)  # The resolver's rows start after the waiting calls.
            for at, rows in enumerate(np.split(calls, offsets_of(filled[:, LENGTH])[1:-1])):
                users = {bisect_right(rows, row): user for row, user in changes[at]}
                if later := tuple(change for change in users.items() if 0 < change[0] < len(rows)):
                    states[at] = replace(states[at], later_users=later)
        return states

    def _states(self, resolver: Resolver, events: Events, rows: Column) -> list[Process]:
        """The processes before the calls in these rows, of which the first were waiting."""
        known = self._waiting_states
        return [
            known[row] if row < len(known) else resolver.process_at(process, row - len(known))
            for row, process in zip(rows.tolist(), events[rows, ev.PROCESS].tolist(), strict=True)
        ]

    def _number(self, fragments: Column) -> Fragments:
        part, gone = Fragments(), []
        for process, length, over, waiting, label, _, _ in fragments.tolist():
            serial = self._serials.get(process)
            if serial is None:
                if length == 0 and waiting < 0:
                    continue
                serial = self._serials[process] = next(self.parser.context.serials)
                self.processes[serial] = process
            if length:
                part.serials.append(serial)
                part.owners.append(process)
                part.processes.append(self.parser.process_name(process))
                part.lengths.append(length)
                part.labels.append(label)
            if over:
                part.ended.append(serial)
                del self._serials[process], self.processes[serial]
                gone.append(process)
        for process in gone:
            if process not in self._serials:
                self.parser.forget(process)
        return part

    def forget(self, serials: Iterable[int]) -> None:
        processes = [self.processes.pop(serial) for serial in serials if serial in self.processes]
        for process in processes:
            del self._serials[process]
            self.parser.forget(process)
        stays = ~np.isin(self._waiting[:, ev.PROCESS], processes)
        self._waiting = self._waiting[stays]
        if self.resolver:
            self.resolver.set_aside(processes)
            self._waiting_states = list(compress(self._waiting_states, stays))
