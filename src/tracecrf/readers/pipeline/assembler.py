"""Sorts events into one fragment of calls per process."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline.parser import (
    ACTION,
    BEGUN,
    CALL,
    CALLED,
    DAMAGED,
    DETAIL,
    ENDED,
    ERROR,
    EXTRA,
    IGNORED,
    LINE,
    NO_EVENTS,
    PROCESS,
    RESULT,
    TIME,
    Events,
    Parser,
)
from tracecrf.readers.pipeline.resolver import Resolver
from tracecrf.readers.pipeline.scanning import SECOND, Scanner
from tracecrf.traces import Object, Process

# The columns of the table of fragments.
OWNER, LENGTH, OVER, WAITING, LABEL, FIRST, CURSOR = range(7)
MAX_LINE = 2**32 - 1


@Scanner
def group(
    events: Events, slots: NDArray[np.int32], fragments: NDArray[np.int64], labelled: bool, strays: int
) -> tuple[int, int]:
    """Fills `fragments`, joins results to their calls, and replaces each call's EXTRA by its fragment.

    Returns the numbers of fragments and of skipped lines.
    """
    count = skipped = slot = 0
    for row in range(len(events)):
        action, process = events[row, ACTION], events[row, PROCESS]
        if action >= IGNORED:
            skipped += action > IGNORED
            continue
        if slots[slot] == 0 or fragments[slots[slot] - 1, OWNER] != process:
            slot = ((process & 0x7FFFFFFF) * 40_503 + (process >> 32) * 7919) & (len(slots) - 1)
            while slots[slot] and fragments[slots[slot] - 1, OWNER] != process:
                slot = (slot + 1) & (len(slots) - 1)
        fragment = slots[slot] - 1
        if action == RESULT:
            begun = fragments[fragment, WAITING] if fragment >= 0 else -1
            if begun >= 0 and events[begun, CALL] == events[row, CALL]:
                events[begun, ERROR] = events[row, ERROR]
                events[begun, DETAIL] = events[begun, DETAIL] or events[row, DETAIL]
                fragments[fragment, WAITING] = -1
                continue
            events[row, ACTION] = action = strays
            if action != CALLED:
                skipped += action > IGNORED
                continue
        if fragment < 0 or fragments[fragment, OVER]:
            fragment = count
            count += 1
            slots[slot] = count
            fragments[fragment, OWNER] = process
            fragments[fragment, LENGTH] = fragments[fragment, OVER] = 0
            fragments[fragment, LABEL] = -1
            fragments[fragment, FIRST] = row
        fragments[fragment, WAITING] = row if action == BEGUN else -1
        if action == ENDED:
            fragments[fragment, OVER] = 1
        else:
            fragments[fragment, LENGTH] += 1
            if labelled:
                fragments[fragment, LABEL] = max(fragments[fragment, LABEL], events[row, EXTRA])
            events[row, EXTRA] = fragment
    return count, skipped


@Scanner
def scatter(
    events: Events,
    fragments: NDArray[np.int64],
    call_ids: NDArray[np.uint16],
    error_ids: NDArray[np.uint16],
    calls: NDArray[np.uint16],
    errors: NDArray[np.uint16],
    lines: NDArray[np.uint32],
    times: NDArray[np.float64],
    objects: NDArray[np.uint32],
) -> None:
    """Writes the calls out, fragment after fragment. Outputs that are empty are not wanted."""
    at = 0
    for fragment in range(len(fragments)):
        fragments[fragment, CURSOR] = at
        at += fragments[fragment, LENGTH]
    for row in range(len(events)):
        if events[row, ACTION] > BEGUN:
            continue
        at = fragments[events[row, EXTRA], CURSOR]
        fragments[events[row, EXTRA], CURSOR] = at + 1
        calls[at] = call_ids[events[row, CALL]]
        if len(errors):
            errors[at] = error_ids[events[row, ERROR]]
        if len(lines):
            lines[at] = events[row, LINE] if events[row, LINE] <= MAX_LINE else 0
        if len(objects):
            objects[at] = events[row, DETAIL]
        if len(times):
            time = events[row, TIME]
            times[at] = time // SECOND + time % SECOND / SECOND if time >= 0 else np.nan


@dataclass(slots=True)
class Batch:
    """Fragments of traces, with their calls end to end. Columns that the format lacks are empty."""

    serials: list[int]
    owners: list[int]
    """The parser's number for each process."""
    processes: list[str]
    lengths: list[int]
    labels: list[int]
    ended: list[int]
    columns: dict[str, NDArray[Any]]
    source: int = 0
    states: list[Process] | None = None
    """Each process before its first call here."""


COLUMN_TYPES = {
    "calls": np.uint16,
    "errors": np.uint16,
    "lines": np.uint32,
    "times": np.float64,
    "objects": np.uint32,
}
NO_COLUMNS: dict[str, NDArray[Any]] = {name: np.empty(0, dtype) for name, dtype in COLUMN_TYPES.items()}


class Assembler:
    """Follows the processes of one file, and numbers them in order of appearance."""

    def __init__(self, parser: Parser, positions: bool, first_serial: int) -> None:
        self.parser = parser
        self.next_serial = first_serial
        self.waiting = NO_EVENTS
        """Calls whose result may still come: at most one per process."""
        self._serials: dict[int, int] = {}
        self._processes: dict[int, int] = {}
        self._wanted = ["calls"]
        if parser.has_details and parser.has_errors:
            self._wanted.append("errors")
        if parser.has_details and positions:
            self._wanted.append("times")
        if positions:
            self._wanted.append("lines")
        self.resolver = Resolver(parser) if parser.has_arguments and parser.vocabulary.arguments else None
        if self.resolver:
            self._wanted.append("objects")
        self._waiting_objects: list[Object] = []
        self._waiting_states: list[Process] = []

    def assemble(self, events: Events, final: bool, patient: bool = True) -> tuple[Batch, Events]:
        """The calls that are complete, and the events that stand for skipped lines.

        Unless `patient`, no event waits for a fork to return.
        """
        parser = self.parser
        parser.calls.catch_up()
        parser.errors.catch_up()
        table = parser.vocabulary.objects
        if self.resolver:
            events = self.resolver.resolve(events, table, patient)
            self.waiting[:, DETAIL] = [table[found] for found in self._waiting_objects]
        if len(self.waiting):
            events = np.concatenate([self.waiting, events])
        slots = np.zeros(2 << len(events).bit_length(), np.int32)
        fragments = np.empty((len(events), CURSOR + 1), np.int64)
        count, skipped = group(events, slots, fragments, parser.has_labels, parser.stray_results)
        fragments = fragments[:count]
        self.waiting, rows = NO_EVENTS, fragments[:0, WAITING]
        if parser.has_details and not final:
            unfinished = fragments[:, WAITING] >= 0
            rows = fragments[unfinished, WAITING]
            self.waiting = events[rows]
            events[rows, ACTION] = IGNORED
            fragments[unfinished, LENGTH] -= 1
        batch = self._number(fragments)
        if self.resolver:
            firsts = fragments[fragments[:, LENGTH] > 0, FIRST]
            batch.states = self._states(self.resolver, events, firsts)
            self._waiting_states = self._states(self.resolver, events, rows)
            self._waiting_objects = [table.objects[number] for number in self.waiting[:, DETAIL].tolist()]
        total = sum(batch.lengths)
        for name in self._wanted:
            batch.columns[name] = np.empty(total, COLUMN_TYPES[name])
        scatter(events, fragments, parser.calls.ids, parser.errors.ids, *batch.columns.values())
        return batch, events[events[:, ACTION] >= DAMAGED] if skipped else NO_EVENTS

    def _states(self, resolver: Resolver, events: Events, rows: NDArray[np.int64]) -> list[Process]:
        """The processes before the calls in these rows, of which the first were waiting."""
        known = self._waiting_states
        return [
            known[row] if row < len(known) else resolver.process_at(process, row - len(known))
            for row, process in zip(rows.tolist(), events[rows, PROCESS].tolist(), strict=True)
        ]

    def _number(self, fragments: NDArray[np.int64]) -> Batch:
        batch = Batch([], [], [], [], [], [], NO_COLUMNS.copy())
        gone = []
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
        stays = ~np.isin(self.waiting[:, PROCESS], processes)
        self.waiting = self.waiting[stays]
        if self.resolver:
            self.resolver.forget(processes)
            self._waiting_objects = list(compress(self._waiting_objects, stays))
            self._waiting_states = list(compress(self._waiting_states, stays))
