"""JSON objects as rows: one on each line, several in an array, or indented."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.formats.tables.cells import Cells
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.objects import MAX_PATH, Detail
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events, State
from tracecrf.readers.pipeline.parser import MAX_LINE_LENGTH, Vocabulary, decode

JsonObject = dict[str, Any]
FieldPath = tuple[str, ...]
Split = tuple[list[JsonObject], list[int], dict[int, int]]
"""The objects, their line numbers, and the reason to skip each other line."""
LAUREL_PREFIX = re.compile(r'[^{"#]{1,200}(?=\{"ID":)')
MAX_DEPTH = 4
MAX_FIELDS = 1000
LOST_EVENTS = re.compile(r"lost \d+ .*events", re.IGNORECASE)
_DECODER = json.JSONDecoder(strict=False)


class JsonRecords:
    def __init__(self, indented: bool) -> None:
        self.indented = indented
        self._open: list[str] = []
        """The lines so far of an indented object."""
        self._size = self._first = 0

    def split(self, lines: list[str], first: int, final: bool = False) -> Split:
        records: list[JsonObject] = []
        numbers: list[int] = []
        reasons: dict[int, int] = {}
        scan = _DECODER.raw_decode
        for number, line in self._join(lines, first, final) if self.indented else enumerate(lines, first):
            try:
                record, end = scan(line)
                if end == len(line) and type(record) is dict:
                    records.append(record)
                    numbers.append(number)
                    continue
            except (ValueError, RecursionError):
                pass
            if (several := _load_several(line)) is None:
                reasons[number] = ev.COMMENT if line.startswith(("#", "//")) else ev.DAMAGED
            else:
                records += several
                numbers += [number] * len(several)
        return records, numbers, reasons

    def _join(self, lines: list[str], first: int, final: bool) -> Iterator[tuple[int, str]]:
        """Each object as one line. It ends at a brace that is indented like its first."""
        for number, line in enumerate(lines, first):
            if not self._open and line.strip("[, \t") != "{":
                yield number, line
                continue
            self._first = self._first if self._open else number
            self._open.append(line)
            self._size += len(line)
            if self._size > MAX_LINE_LENGTH:
                raise TracecrfError(f"an object is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB")
            if 0 <= (depth := line.find("}")) <= self._open[0].find("{") and not line[:depth].strip():
                self._open[-1] = "}"
                yield self._first, "".join(self._open)
                self._open, self._size, self._first = (
                    [line[:depth] + "{"] * line.rstrip().endswith("{"),
                    0,
                    number,
                )
        if final and self._open:
            yield self._first, "".join(self._open)
            self._open = []

    def read(self, state: State, text: bytes, final: bool = False) -> Split:
        lines = decode(text).split("\n")[:-1]
        state[ev.LINES_READ] += len(lines)
        return self.split(lines, int(state[ev.LINES_READ]) - len(lines) + 1, final)


def _load_several(line: str) -> list[JsonObject] | None:
    """The objects on a line of an array."""
    with suppress(ValueError, RecursionError):
        records = _DECODER.decode(
            "["
            + (line[prefix.end() :] if (prefix := LAUREL_PREFIX.match(line)) else line).strip("[], \t\x1e")
            + "]"
        )
        if all(isinstance(record, dict) for record in records):
            return records
    return None


def field_paths(value: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """The way to each field that could be a column. In a list of named values, only the result is one."""
    is_wrapper = (
        isinstance(value, dict)
        and bool(path)
        and (value.keys() <= {"value"} or value.keys() <= {"seconds", "nanos"})
    )
    if isinstance(value, dict) and not is_wrapper:
        for key in value if len(path) < MAX_DEPTH else ():
            yield from field_paths(value[key], (*path, key))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        if look_up(value, ("returnValue",)) is not None:
            yield (*path, "returnValue")
    else:
        yield path


def look_up(value: Any, path: FieldPath) -> Any:
    for key in path:
        if isinstance(value, list):  # Tracee's [{"name": NAME, TYPE: VALUE}, ...]
            items = (item for item in value if isinstance(item, dict) and item.get("name") == key)
            value = next(
                (item[field] for item in items for field in item if field not in ("name", "type")), None
            )
        elif isinstance(value, dict):
            value = value.get(key)
        else:
            return None
    return value


def value_at(record: Any, paths: tuple[str | FieldPath, ...]) -> str | int:
    """The first of these fields that holds a word or a number, or else an empty word."""
    if type(record) is dict:
        for path in paths:
            value = record.get(path) if type(path) is str else look_up(record, tuple(path))
            if type(value) is dict:  # Protocol buffers wrap numbers.
                value = value.get("value")
            if type(value) is int or (type(value) is str and value):
                return value
    return ""


def text_at(record: Any, *paths: str | FieldPath) -> str:
    return str(value_at(record, paths))[:MAX_PATH]


def number_at(record: Any, *paths: str | FieldPath) -> int | None:
    value = value_at(record, paths)
    if isinstance(value, int):
        return value if abs(value) < 10**11 else None
    return int(value) if len(value) < 12 and value.removeprefix("-").isdecimal() else None


class JsonTable(TableParser):
    def __init__(
        self, vocabulary: Vocabulary, schema: Schema, paths: list[FieldPath], indented: bool, positions: bool
    ) -> None:
        super().__init__(vocabulary, schema, "JSON", positions)
        self._paths = paths
        self._records = JsonRecords(indented)

    def blocks(self, text: bytes, final: bool = False) -> Iterator[Events]:
        records, lines, reasons = self._records.read(self.state, text, final)
        cells = {role: _column(records, self._paths[index]) for role, index in self.rows.wanted().items()}
        if self.schema.span:
            columns = [_column(records, path) for path in self._paths[self.schema.span]]
            cells["call"] = list(map(list, zip(*columns, strict=True)))
        if None in cells["call"]:  # Tracee's own log, if stderr went to the same file.
            reasons |= {
                line: ev.DROPPED
                for record, line in zip(records, lines, strict=True)
                if "level" in record and LOST_EVENTS.search(str(record.get("msg"))[:200])
            }
        if reasons:
            yield ev.skips(self.state, reasons)
        if records:
            self.add_cells(cells, records)
            yield from self.rows.convert(cells, np.array(lines, np.int64))

    def add_cells(self, cells: dict[str, Cells], records: list[JsonObject]) -> None:
        """What a sensor's records say beyond their columns."""

    def released_blocks(self, final: bool) -> Iterator[Events]:
        if final:
            yield from self.blocks(b"", final=True)
        yield from super().released_blocks(final)


class SensorTable(JsonTable):
    """A sensor's JSON, whose records also name objects and processes."""

    has_arguments = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.is_recording = not self.has_labels

    def identify(self, event: str, record: JsonObject) -> tuple[str, int]:
        """The call that an event stands for, and its action."""
        return event, ev.CALLED

    def describe(self, call: str, record: JsonObject) -> Detail:
        raise NotImplementedError

    def add_cells(self, cells: dict[str, Cells], records: list[JsonObject]) -> None:
        events = zip(cells["call"], records, strict=True)
        calls = [
            self.identify(*event) if isinstance(event[0], str) else (event[0], ev.CALLED) for event in events
        ]
        cells["call"], cells["action"] = map(list, zip(*calls, strict=True))
        if self.vocabulary.arguments:
            cells["detail"] = [
                self.keep_detail(self.describe(call, record)) if str(call) in KNOWN_CALLS else 0
                for call, record in zip(cells["call"], records, strict=True)
            ]


def _column(records: list[JsonObject], path: FieldPath) -> list[Any]:
    if len(path) == 1:
        return [record.get(path[0]) for record in records]
    return [look_up(record, path) for record in records]
