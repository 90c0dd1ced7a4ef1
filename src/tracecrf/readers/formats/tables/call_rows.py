"""A table with a call per row."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.calls import without_prefix
from tracecrf.readers.formats.tables import headers, meanings
from tracecrf.readers.formats.tables.cells import MISSING, Cells, Column, read_times
from tracecrf.readers.formats.tables.meanings import is_call, is_call_name
from tracecrf.readers.formats.tables.order import AS_LISTED, RowOrder
from tracecrf.readers.formats.tables.rows import Lines, Rows
from tracecrf.readers.formats.tables.schema import DIRECTIONS, Schema
from tracecrf.readers.formats.tables.times import Clock
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.pairing import RETURNED_ZERO, Pairing
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import NO_TIME

NO_PROCESS = -1


class CallRows(Rows):
    def __init__(self, parser: Parser, schema: Schema) -> None:
        super().__init__(parser, schema)
        self._clock = Clock(schema.cells("time"))
        self._order = RowOrder(schema.key("time") in headers.MAYBE_DURATIONS)
        if "time" not in schema.columns:
            self._order.found = AS_LISTED
        calls = schema.cells("call")
        self._names_events = schema.sensor != "" or schema.key("call") in headers.EVENT_COLUMNS
        self._is_lower_case = any(is_call(call) and call == call.lower() for call in calls)
        self._has_exits = any(map(_exit_of, calls))
        self._has_directions = self._has_exits or "direction" in schema.columns
        self._pairing = Pairing(parser) if self._has_directions or schema.sensor == "sysdig" else None
        self._is_thread = schema.key("process") in headers.THREADS
        self._exits = ["exit_group"] * (schema.key("process") in headers.PIDS) + ["exit"] * self._is_thread
        self._event = lru_cache(maxsize=4096)(self._read_event)

    @property
    def form(self) -> str:
        return ", ".join(filter(None, ["a call per row", self._order.found]))

    def wanted(self) -> dict[str, int]:
        needs_time = self.parser.context.positions or self._order.found != AS_LISTED
        return {role: at for role, at in self.schema.columns.items() if role != "time" or needs_time}

    def convert(self, cells: dict[str, Cells], lines: Lines) -> Iterator[Events]:
        events = np.empty((len(lines), ev.COLUMNS), np.int64)
        calls = Column(cells["call"])
        by_call = np.zeros((len(calls.values), ev.COLUMNS), np.int64)
        by_call[:, ev.TIME] = NO_TIME
        by_call[:, [ev.ACTION, ev.CALL]] = list(map(self._event, calls.values))
        by_call.take(calls.codes, axis=0, out=events, mode="clip")
        events[:, ev.LINE] = lines
        if "detail" in cells:
            events[:, ev.DETAIL], events[:, ev.EXTRA] = cells.pop("detail"), -1
        if "action" in cells:
            events[:, ev.ACTION] = np.where(
                events[:, ev.ACTION] == ev.CALLED, cells.pop("action"), events[:, ev.ACTION]
            )
        events[:, ev.PROCESS] = processes = self._processes(cells)
        if "time" in cells:
            events[:, ev.TIME] = read_times(cells["time"], self._clock)
        if "error" in cells or "result" in cells:
            role, meaning = ("error", self._error) if "error" in cells else ("result", self._result)
            events[:, ev.ERROR] = Column(cells[role]).map(meaning)
        if "direction" in cells:
            halves = Column(cells["direction"]).map(
                lambda text: {True: ev.BEGUN, False: ev.RESULT, None: ev.DAMAGED}[
                    DIRECTIONS.get(text.lower())
                ]
            )
            events[:, ev.ACTION] = np.where(events[:, ev.ACTION] < ev.ENDED, halves, events[:, ev.ACTION])
        if (
            np.any(processes == NO_PROCESS)
            or np.any(by_call[:, ev.ACTION] == ev.DAMAGED)
            or "direction" in cells
        ):
            self._mark_damage(events, cells)
        if (labels := self.labels(cells)) is not None:
            tags = (Column(cells["tag"]).map(self._label) if "tag" in cells else labels).clip(-1, 1)
            events[:, ev.EXTRA] = np.maximum(labels, tags) << ev.TAG_BITS | tags + 1
            if labels.min() == meanings.ODD:
                events = ev.follow(
                    events, (labels == meanings.ODD) & (events[:, ev.ACTION] < ev.ENDED), ev.ODD_LABEL
                )
        yield self._with_ends(self._order.add(events))

    def release(self, final: bool) -> Iterator[Events]:
        yield self._with_ends(self._order.release(final))
        if self._pairing and final:
            yield self._pairing.release()

    def _with_ends(self, events: Events) -> Events:
        if not len(events):
            return events
        events = ev.follow(events, self.parser.is_call(events, *self._exits), ev.ENDED)
        return self._pairing.pair(events) if self._pairing else events

    def _mark_damage(self, events: Events, cells: dict[str, Cells]) -> None:
        """A row that lacks its call or its process is damaged, unless it has nothing that we read."""
        actions = events[:, ev.ACTION]
        actions[(events[:, ev.PROCESS] == NO_PROCESS) & (actions <= ev.ENDED)] = ev.DAMAGED
        is_blank = actions == ev.DAMAGED
        if is_blank.any():
            for role in cells.keys() - {"time"}:
                is_blank &= Column(cells[role]).map(lambda text: text.lower() in MISSING, np.bool_)
            actions[is_blank] = ev.IGNORED

    def _read_event(self, text: str) -> tuple[int, int]:
        """The action and the call."""
        lowered = text.lower()
        if self.schema.names and text == self.schema.names[self.schema.columns["call"]] and text:
            return ev.IGNORED, 0
        if lowered in ("procexit", "sched_process_exit") and self._is_thread:
            return ev.ENDED, 0
        if lowered == "drop" and self._names_events:
            return ev.DROPPED, 0
        match = meanings.CALL_CELL.fullmatch(text)
        if meanings.MARKER.match(text):
            return ev.NOT_A_CALL, 0
        if lowered in MISSING or not (match or lowered == "<unknown>"):
            return ev.DAMAGED, 0
        word, action = match[1] if match else lowered, ev.CALLED
        if returned := _exit_of(word):
            word, action = returned, ev.RESULT if self._has_exits else ev.NOT_A_CALL
        elif self._has_exits and without_prefix(word) != word.lower():
            action = ev.BEGUN
        elif word.isidentifier() or meanings.is_kernel_event(word):
            is_marker = word[0].isupper() and self._is_lower_case
            is_new = without_prefix(word) != word.lower()
            if not (is_call_name(word) or is_new) and (
                self._names_events or is_marker or meanings.is_kernel_event(word)
            ):
                action = ev.NOT_A_CALL
        if action == ev.NOT_A_CALL:
            return action, 0
        number = self.parser.calls.number(without_prefix(word))
        self.parser.calls.catch_up()
        return action, number

    def _error(self, text: str) -> int:
        return self.parser.errors.number(match[1]) if (match := meanings.ERROR_CELL.fullmatch(text)) else 0

    def _result(self, text: str) -> int:
        zero, number, name = (
            match.groups() if (match := meanings.RESULT_CELL.match(text)) else (None, None, None)
        )
        if zero:
            return RETURNED_ZERO if self._pairing else 0
        # The C library returns -1 for any error. Only a sensor sees the kernel's own number.
        is_error = number and 0 < int(number) < 4096 and (int(number) > 1 or self.schema.sensor)
        return self.parser.errors.number(name or (number if is_error else "") or "")

    def _processes(self, cells: dict[str, Cells]) -> NDArray[np.int64]:
        """A hash of each row's process, so that nothing need be kept of those that have ended."""
        columns = [Column(cells[role]) for role in ("host", "run", "process") if role in cells]
        if not columns:
            self.names[0] = ""
            return np.zeros(1, np.int64)
        keys: list[tuple[str, ...]] = [(value,) for value in columns[0].values]
        codes = columns[0].codes
        for column in columns[1:]:
            width = len(column.values)
            pairs, codes = (
                (np.arange(width), column.codes)
                if len(keys) == 1
                else np.unique(codes * width + column.codes, return_inverse=True)
            )
            keys = [(*keys[pair // width], column.values[pair % width]) for pair in pairs.tolist()]
        names = ["/".join(filter(None, key)) for key in keys]
        may_lack = "process" not in cells and "run" not in cells
        numbers = [
            NO_PROCESS if key[-1].lower() in MISSING and not may_lack else hash(name)
            for key, name in zip(keys, names, strict=True)
        ]
        self.names.update(zip(numbers, names, strict=True))
        return np.array(numbers, np.int64).take(codes)


def _exit_of(word: str) -> str:
    """The call whose return a tracepoint such as `sys_exit_read` marks. `sys_exit_group` is a call."""
    match = meanings.EXIT_EVENT.fullmatch(word.lower())
    return match[1] if match and match[1] != "group" else ""
