"""Sorts events into one fragment of calls per process."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.resolver import Resolver
from tracecrf.readers.pipeline.scanning import SECOND, Scanner
from tracecrf.traces import Process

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
def group(
    events: Events, slots: NDArray[np.int32], fragments: NDArray[np.int64], labelled: bool, strays: int
) -> tuple[int, int]:
    """Fills `fragments`, joins results to their calls, and puts each call's fragment in place of its label.

    Returns the numbers of fragments and of skipped lines.
    """
    count = skipped = slot = 0
    for row in range(len(events)):
        action, process = events[row, ev.ACTION], events[row, ev.PROCESS]
        if action >= ev.IGNORED:
            skipped += action > ev.IGNORED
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
                skipped += action > ev.IGNORED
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
    return count, skipped


@Scanner
def scatter(
    events: Events,
    fragments: NDArray[np.int64],
    call_ids: NDArray[np.uint16],
    error_ids: NDArray[np.uint16],
    columns: tuple[NDArray[Any], ...],
) -> None:
    """Writes the calls out, fragment after fragment. Columns that are empty are not wanted."""
    calls, errors, lines, times, objects, tags = columns
    at = 0
    for fragment in range(len(fragments)):
        fragments[fragment, CURSOR] = at
        at += fragments[fragment, LENGTH]
    for row in range(len(events)):
        if events[row, ev.ACTION] > ev.BEGUN:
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
    """Follows the processes of one file, and numbers them in order of appearance."""

    def __init__(self, parser: Parser, positions: bool, first_serial: int) -> None:
        self.parser = parser
        self.next_serial = first_serial
        self.resolver = Resolver(parser) if parser.has_arguments and parser.vocabulary.arguments else None
        self.waiting = ev.NO_EVENTS
        """Calls whose result may still come: at most one per process."""
        self._waiting_states: list[Process] = []
        self._table = parser.vocabulary.objects
        """The one that their objects are numbered in."""
        self._serials: dict[int, int] = {}
        self._processes: dict[int, int] = {}
        has_errors, has_times = parser.has_details and parser.has_errors, parser.has_details and positions
        has_tags = parser.has_details and parser.has_labels
        self._columns = list(
            compress(COLUMN_TYPES, [True, has_errors, positions, has_times, self.resolver, has_tags])
        )

    def assemble(self, events: Events, final: bool, patient: bool = True) -> tuple[Fragments, Events]:
        """The calls that are complete, and the events that stand for skipped lines.

        Unless `patient`, no event waits for a fork to return.
        """
        parser, table = self.parser, self.parser.vocabulary.objects
        parser.calls.catch_up()
        parser.errors.catch_up()
        if self.resolver:
            events = self.resolver.resolve(events, table, patient)
        if table is not self._table:
            old, self._table = list(self._table), table
            self.waiting[:, ev.DETAIL] = [
                table[old[number]] for number in self.waiting[:, ev.DETAIL].tolist()
            ]
        if len(self.waiting):
            events = np.concatenate([self.waiting, events])
        labels = events[:, ev.EXTRA].copy() if parser.has_labels else None
        slots = np.zeros(2 << len(events).bit_length(), np.int32)
        fragments = np.empty((len(events), CURSOR + 1), np.int64)
        count, skipped = group(events, slots, fragments, parser.has_labels, parser.stray_results)
        fragments = fragments[:count]
        unfinished = fragments[:, WAITING] >= (0 if parser.has_details and not final else len(events))
        if parser.longest_wait and count:
            unfinished &= (
                events[fragments[:, WAITING], ev.TIME] + parser.longest_wait > events[:, ev.TIME].max()
            )
        rows = fragments[unfinished, WAITING]
        self.waiting = events[rows]
        if len(rows):
            self.waiting[:, ev.EXTRA] = 0 if labels is None else labels[rows]
            events[rows, ev.ACTION] = ev.IGNORED
            fragments[unfinished, LENGTH] -= 1
        batch = self._number(fragments)
        if self.resolver:
            batch.states = self._first_states(self.resolver, events, fragments)
            self._waiting_states = self._states(self.resolver, events, rows)
        total = sum(batch.lengths)
        batch.columns |= {name: np.empty(total, COLUMN_TYPES[name]) for name in self._columns}
        scatter(events, fragments, parser.calls.ids, parser.errors.ids, tuple(batch.columns.values()))
        return batch, events[events[:, ev.ACTION] > ev.IGNORED] if skipped else ev.NO_EVENTS

    def _first_states(
        self, resolver: Resolver, events: Events, fragments: NDArray[np.int64]
    ) -> list[Process]:
        """Each fragment's process before its first call, with the users that it takes on later."""
        filled = np.flatnonzero(fragments[:, LENGTH])
        states = self._states(resolver, events, fragments[filled, FIRST])
        for at, changes in enumerate(map(resolver.user_changes, fragments[filled, OWNER].tolist())):
            if changes:
                is_own = (events[:, ev.EXTRA] >> ev.TAG_BITS == filled[at]) & (
                    events[:, ev.ACTION] <= ev.BEGUN
                )
                rows = np.flatnonzero(is_own) - len(self._waiting_states)
                users = {bisect_right(rows, row): user for row, user in changes}
                later = tuple(change for change in users.items() if 0 < change[0] < len(rows))
                states[at] = replace(states[at], later_users=later)
        return states

    def _states(self, resolver: Resolver, events: Events, rows: NDArray[np.int64]) -> list[Process]:
        """The processes before the calls in these rows, of which the first were waiting."""
        known = self._waiting_states
        return [
            known[row] if row < len(known) else resolver.process_at(process, row - len(known))
            for row, process in zip(rows.tolist(), events[rows, ev.PROCESS].tolist(), strict=True)
        ]

    def _number(self, fragments: NDArray[np.int64]) -> Fragments:
        batch, gone = Fragments(), []
        for process, length, over, waiting, label, _, _ in fragments.tolist():
            serial = self._serials.get(process)
            if serial is None:
                if length == 0 and waiting < 0:
                    continue
                serial = self._serials[process] = self.next_serial
                self._processes[serial] = process
                self.next_serial += 1
            if length:
                batch.serials.append(serial)
                batch.owners.append(process)
                batch.processes.append(self.parser.process_name(process))
                batch.lengths.append(length)
                batch.labels.append(label)
            if over:
                batch.ended.append(serial)
                del self._serials[process], self._processes[serial]
                gone.append(process)
        for process in gone:
            if process not in self._serials:
                self.parser.forget(process)
        return batch

    def live_serials(self) -> list[int]:
        return list(self._processes)

    def forget(self, serials: Iterable[int]) -> None:
        processes = [self._processes.pop(serial) for serial in serials if serial in self._processes]
        for process in processes:
            del self._serials[process]
            self.parser.forget(process)
        stays = ~np.isin(self.waiting[:, ev.PROCESS], processes)
        self.waiting = self.waiting[stays]
        if self.resolver:
            self.resolver.set_aside(processes)
            self._waiting_states = list(compress(self._waiting_states, stays))
