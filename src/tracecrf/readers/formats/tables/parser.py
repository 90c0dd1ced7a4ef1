"""Turns the rows of a table into events, whichever container they came in."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import without_prefix
from tracecrf.readers.formats.tables import headers, meanings
from tracecrf.readers.formats.tables.cells import MISSING, Cells, Distinct, read_times
from tracecrf.readers.formats.tables.meanings import INTRUSION, ODD, is_call, is_call_name
from tracecrf.readers.formats.tables.order import AS_LISTED, RowOrder
from tracecrf.readers.formats.tables.schema import DIRECTIONS, Schema
from tracecrf.readers.formats.tables.times import Clock
from tracecrf.readers.formats.tables.trace_rows import scan_traces
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Column, Events
from tracecrf.readers.pipeline.pairing import RETURNED_ZERO, Pairing
from tracecrf.readers.pipeline.parser import Parser
from tracecrf.readers.pipeline.scanning import NO_TIME
from tracecrf.readers.pipeline.words import MAX_WORDS

NO_PROCESS = -1
ID_ROLES = ("host", "run", "process")


class TableParser(Parser):
    """A subclass takes the `wanted` columns out of its container, and gives their cells to `convert`."""

    kind = "table"
    stray_results = ev.CALLED

    def __init__(self, context: ParserContext, schema: Schema, container: str) -> None:
        super().__init__(context)
        self.schema, self.columns, self._container = schema, schema.describe(), container
        self.has_times = not schema.trace_per_row
        self.has_errors = self.has_times and not schema.columns.keys().isdisjoint(["error", "result"])
        self.has_labels = not schema.columns.keys().isdisjoint(["label", "kind", "tag"])
        self.has_tags = self.has_times and self.has_labels
        self._names: dict[int, str] = {}
        """Of the processes that have not ended."""
        self._clock = Clock(schema.cells("time"))
        self._order = RowOrder(schema.key("time") in headers.MAYBE_DURATIONS)
        if "time" not in schema.columns:
            self._order.found = AS_LISTED
        calls = schema.cells("call")
        self._names_events = schema.sensor != "" or schema.key("call") in headers.EVENT_COLUMNS
        self._is_lower_case = any(is_call(call) and call == call.lower() for call in calls)
        self._has_exits = any(map(_exit_of, calls))
        has_halves = self._has_exits or "direction" in schema.columns or schema.sensor == "sysdig"
        self._pairing = Pairing(self) if has_halves else None
        self._is_thread = schema.key("process") in headers.THREADS
        self._exits = ["exit_group"] * (schema.key("process") in headers.PIDS) + ["exit"] * self._is_thread
        self._event = lru_cache(maxsize=4096)(self._read_event)

    @property
    def form(self) -> str:  # type: ignore[override]
        rows = "a trace per row" if self.schema.trace_per_row else "a call per row"
        return ", ".join(filter(None, [self._container, rows, self._order.found]))

    def process_name(self, process: int) -> str:
        return self._names.get(process, "")

    def neighbour(self, process: int, pid: int) -> int:
        return hash("".join(self.process_name(process).rpartition("/")[:2]) + str(pid))

    def forget(self, process: int) -> None:
        self._names.pop(process, None)

    def wanted(self) -> dict[str, int]:
        """The column of each role that `convert` needs now."""
        needs_time = self.context.positions or self._order.found != AS_LISTED
        return {role: at for role, at in self.schema.columns.items() if role != "time" or needs_time}

    def convert(self, cells: dict[str, Cells], lines: Column) -> Iterator[Events]:
        if self.schema.trace_per_row:
            yield from self._traces(cells, lines)
        else:
            yield self._paired(self._order.add(self._calls(cells, lines)))

    def _traces(self, cells: dict[str, Cells], lines: Column) -> Iterator[Events]:
        """Every trace ends in its own row, so the rows can be numbered from 0 each time."""
        ids = [Distinct(cells[role]).map(str, object) for role in ID_ROLES if role in cells]
        for row, (line, *parts) in enumerate(zip(numbers := lines.tolist(), *ids, strict=True)):
            self._names[row] = "/".join(filter(None, parts)) or str(line)
        if (labels := self._labels(cells)) is not None:
            self.skip(ev.ODD_LABEL, *set(lines[labels == ODD].tolist()))
        for events in scan_traces(self, self.schema, cells["call"], numbers):
            rows = events[:, ev.LINE] - 1
            events[:, ev.PROCESS], events[:, ev.LINE] = rows, lines.take(rows)
            if labels is not None:
                events[:, ev.EXTRA] = labels.take(rows) << ev.TAG_BITS
            yield events

    def _calls(self, cells: dict[str, Cells], lines: Column) -> Events:
        calls = Distinct(cells["call"])
        by_call = np.zeros((len(calls.values), ev.COLUMNS), np.int64)
        by_call[:, ev.TIME] = NO_TIME
        by_call[:, [ev.ACTION, ev.CALL]] = list(map(self._event, calls.values))
        events = by_call.take(calls.codes, axis=0, mode="clip")
        events[:, ev.LINE], events[:, ev.PROCESS], actions = (
            lines,
            self._processes(cells),
            events[:, ev.ACTION],
        )
        if "detail" in cells:
            events[:, ev.DETAIL], events[:, ev.EXTRA] = cells.pop("detail"), -1
        if "action" in cells:
            np.copyto(actions, cells.pop("action"), where=actions == ev.CALLED)
        if "time" in cells:
            events[:, ev.TIME] = read_times(cells["time"], self._clock)
        if "error" in cells or "result" in cells:
            role, meaning = ("error", self._error) if "error" in cells else ("result", self._result)
            events[:, ev.ERROR] = Distinct(cells[role]).map(meaning)
        if "direction" in cells:
            halves = Distinct(cells["direction"]).map(lambda text: DIRECTIONS.get(text.lower(), ev.DAMAGED))
            np.copyto(actions, halves, where=actions < ev.ENDED)
        if NO_PROCESS in self._names or ev.DAMAGED in by_call[:, ev.ACTION] or "direction" in cells:
            self._mark_damage(events, cells)
        if (labels := self._labels(cells)) is not None:
            tags = (Distinct(cells["tag"]).map(self._label) if "tag" in cells else labels).clip(-1, 1)
            events[:, ev.EXTRA] = np.maximum(labels, tags) << ev.TAG_BITS | tags + 1
            if labels.min() == ODD:
                self.skip(ev.ODD_LABEL, *lines[(labels == ODD) & (actions < ev.ENDED)].tolist())
        return events

    def release(self, final: bool) -> Iterator[Events]:
        yield self._paired(self._order.release(final))
        if self._pairing and final:
            yield self._pairing.release()

    def _paired(self, events: Events) -> Events:
        events = self.with_ends(events, *self._exits)
        return self._pairing.pair(events) if self._pairing and len(events) else events

    def _mark_damage(self, events: Events, cells: dict[str, Cells]) -> None:
        """A row that lacks its call or its process is damaged, unless it has nothing that we read."""
        actions = events[:, ev.ACTION]
        actions[(events[:, ev.PROCESS] == NO_PROCESS) & (actions <= ev.ENDED)] = ev.DAMAGED
        is_blank = actions == ev.DAMAGED
        if is_blank.any():
            for role in cells.keys() - {"time"}:
                is_blank &= Distinct(cells[role]).map(lambda text: text.lower() in MISSING, np.bool_)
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
        elif not is_call_name(word) and without_prefix(word) == word.lower():
            is_heading = word[0].isupper() and self._is_lower_case
            if meanings.is_kernel_event(word) or (word.isidentifier() and (self._names_events or is_heading)):
                action = ev.NOT_A_CALL
        if action == ev.NOT_A_CALL:
            return action, 0
        number = self.calls.number(without_prefix(word))
        self.calls.catch_up()
        return action, number

    def _error(self, text: str) -> int:
        return self.errors.number(match[1]) if (match := meanings.ERROR_CELL.fullmatch(text)) else 0

    def _result(self, text: str) -> int:
        zero, number, name = meanings.RESULT_CELL.match(text).groups()  # type: ignore[union-attr]
        if zero:
            return RETURNED_ZERO if self._pairing else 0
        # The C library returns -1 for any error. Only a sensor sees the kernel's own number.
        is_error = number and 0 < int(number) < 4096 and (int(number) > 1 or self.schema.sensor)
        return self.errors.number(name or (number if is_error else "") or "")

    def _labels(self, cells: dict[str, Cells]) -> Column | None:
        """A label for each row; from 2 on, that of a named attack."""
        roles = [role for role in ("label", "kind", "tag") if role in cells]
        if roles[:2] != ["label", "kind"]:
            return Distinct(cells[roles[0]]).map(self._label) if roles else None
        labels, kinds = (Distinct(cells[role]).map(self._label) for role in roles[:2])
        return np.where((labels >= INTRUSION) & (kinds > INTRUSION), kinds, labels)

    def _label(self, text: str) -> int:
        label = meanings.NO_LABEL if text.lower() in MISSING else meanings.label_of(text)
        if isinstance(label, int):
            return label
        if len(kinds := self.context.kinds) >= MAX_WORDS:
            raise TracecrfError(
                f"more than {MAX_WORDS:,} different labels; name the right column with --columns"
            )
        return kinds.setdefault(label, len(kinds) + INTRUSION + 1)

    def _processes(self, cells: dict[str, Cells]) -> Column | int:
        """A hash of each row's process, so that nothing need be kept of those that have ended."""
        if not (columns := [Distinct(cells[role]) for role in ID_ROLES if role in cells]):
            return 0
        keys: list[tuple[str, ...]] = [(value,) for value in columns[0].values]
        codes = columns[0].codes
        for column in columns[1:]:
            width = len(column.values)
            pairs, codes = np.unique(codes * width + column.codes, return_inverse=True)
            keys = [(*keys[pair // width], column.values[pair % width]) for pair in pairs.tolist()]
        is_needed, numbers = "process" in cells or "run" in cells, []
        for key in keys:
            name = "/".join(filter(None, key))
            numbers.append(NO_PROCESS if is_needed and key[-1].lower() in MISSING else hash(name))
            self._names[numbers[-1]] = name
        return np.array(numbers, np.int64).take(codes)


def _exit_of(word: str) -> str:
    """The call whose return a tracepoint such as `sys_exit_read` marks. `sys_exit_group` is a call."""
    match = meanings.EXIT_EVENT.fullmatch(word.lower())
    return match[1] if match and match[1] != "group" else ""
