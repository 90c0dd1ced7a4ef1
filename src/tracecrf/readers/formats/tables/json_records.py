"""JSON objects as rows: one on each line, several in an array, or indented."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.objects import MAX_PATH, Detail
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import check_length

JsonObject = dict[str, Any]
FieldPath = tuple[str, ...]
Lines = Iterable[tuple[int, str]]
LAUREL_PREFIX = re.compile(r'[^{"#]{1,200}(?=\{"ID":)')
WRAPPERS = {"value"}, {"seconds", "nanos"}
"""The fields in which protocol buffers wrap a number or a time."""
MAX_DEPTH = 4
MAX_FIELDS = 1000
LOST_EVENTS = re.compile(r"lost \d+ .*events", re.IGNORECASE)
_DECODER = json.JSONDecoder(strict=False)


class JsonRecords:
    def __init__(self, indented: bool, skip: Callable[[int, int], None] = lambda reason, line: None) -> None:
        self._indented, self._skip = indented, skip
        self._open: list[str] = []
        """The lines so far of an indented object."""
        self._size = self._first = 0

    def split(self, lines: Lines, final: bool = False) -> tuple[list[JsonObject], list[int]]:
        """The objects, and their line numbers."""
        records, numbers = [], []
        for number, line in self._join(lines, final) if self._indented else lines:
            if (found := _load(line)) is None:
                is_comment = line.startswith(("#", "//"))
                self._skip(ev.CUT_OFF if final else ev.COMMENT if is_comment else ev.DAMAGED, number)
            for record in found or ():
                records.append(record)
                numbers.append(number)
        return records, numbers

    def _join(self, lines: Lines, final: bool) -> Lines:
        """Each object as one line. It ends at a brace that is indented like its first."""
        for number, line in lines:
            if not self._open and line.strip("[, \t") != "{":
                yield number, line
                continue
            self._first, self._size = self._first if self._open else number, self._size + len(line)
            check_length(self._size, "an object")
            self._open.append(line)
            if 0 <= (depth := line.find("}")) <= self._open[0].find("{") and not line[:depth].strip():
                yield self._first, "".join([*self._open[:-1], "}"])
                self._open = [line[:depth] + "{"] if line.rstrip().endswith("{") else []
                self._first, self._size = number, 0
        if final and self._open:
            yield self._first, "".join(self._open)
            self._open = []


def _load(line: str) -> list[JsonObject] | None:
    """The object on a line, or those on a line of an array."""
    try:
        record, end = _DECODER.raw_decode(line)
        if end == len(line) and type(record) is dict:
            return [record]
    except (ValueError, RecursionError):
        pass
    items = (line[prefix.end() :] if (prefix := LAUREL_PREFIX.match(line)) else line).strip("[], \t\x1e")
    with suppress(ValueError, RecursionError):
        records = _DECODER.decode(f"[{items}]")
        return records if all(isinstance(record, dict) for record in records) else None
    return None


def field_paths(value: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """The way to each field that could be a column. In a list of named values, only the result is one."""
    if isinstance(value, dict) and not (path and any(value.keys() <= keys for keys in WRAPPERS)):
        for key in value if len(path) < MAX_DEPTH else ():
            yield from field_paths(value[key], (*path, key))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        if look_up(value, ("returnValue",)) is not None:
            yield (*path, "returnValue")
    else:
        yield path


def named_values(items: Any) -> JsonObject:
    """From Tracee's `[{"name": NAME, TYPE: VALUE}, ...]`."""
    items = [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
    return {str(item.get("name")): item[key] for item in items for key in item if key not in ("name", "type")}


def look_up(value: Any, path: FieldPath) -> Any:
    for key in path:
        if isinstance(value, list):
            value = named_values(value)
        value = value.get(key) if isinstance(value, dict) else None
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
    """A sensor's subclass sets `has_arguments`, and reads objects and processes in `describe`."""

    def __init__(
        self, context: ParserContext, schema: Schema, paths: list[FieldPath], indented: bool
    ) -> None:
        super().__init__(context, schema, "JSON")
        self._paths, self._records = paths, JsonRecords(indented, self.skip)
        self.is_recording = self.has_arguments and not self.has_labels

    def parse(self, text: bytes, final: bool = False) -> Iterator[Events]:
        records, lines = self._records.split(self.numbered_lines(text), final)
        cells = {role: _column(records, self._paths[index]) for role, index in self.wanted().items()}
        if self.schema.span:
            columns = [_column(records, path) for path in self._paths[self.schema.span]]
            cells["call"] = list(map(list, zip(*columns, strict=True)))
        if None in cells["call"]:  # Tracee's own log, if stderr went to the same file.
            for record, line in zip(records, lines, strict=True):
                if "level" in record and LOST_EVENTS.search(str(record.get("msg"))[:200]):
                    self.skip(ev.DROPPED, line)
        if records and self.has_arguments:
            calls = list(map(self.identify, cells["call"], records))
            cells["call"], cells["action"] = map(list, zip(*calls, strict=True))
            if self.context.arguments:
                cells["detail"] = list(map(self._detail, cells["call"], records))
        if records:
            yield from self.convert(cells, np.array(lines, np.int64))

    def _detail(self, call: Any, record: JsonObject) -> int:
        return self.keep_detail(self.describe(call, record)) if str(call) in KNOWN_CALLS else 0

    def identify(self, event: Any, record: JsonObject) -> tuple[Any, int]:
        """The call that an event stands for, and its action."""
        return event, ev.CALLED

    def describe(self, call: str, record: JsonObject) -> Detail:
        raise NotImplementedError

    def release(self, final: bool) -> Iterator[Events]:
        if final:
            yield from self.parse(b"", final=True)
        yield from super().release(final)


def _column(records: list[JsonObject], path: FieldPath) -> list[Any]:
    if len(path) == 1:
        return [record.get(path[0]) for record in records]
    return [look_up(record, path) for record in records]
