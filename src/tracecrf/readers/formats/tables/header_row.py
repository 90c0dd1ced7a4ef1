"""Finds the header among the first lines of a text, and the delimiter with it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tracecrf.readers.formats.tables import headers
from tracecrf.readers.formats.tables.cells import Row
from tracecrf.readers.formats.tables.delimited import DELIMITERS, split_sample
from tracecrf.readers.formats.tables.headerless import is_index
from tracecrf.readers.formats.tables.meanings import is_call, is_call_name, share, words_of
from tracecrf.readers.formats.tables.schema import Schema, find_schema

MAX_TITLES = 30
MAX_HEADER_LENGTH = 1 << 20
LONGEST_NAMES = 20_000
"""A longer line of calls is a trace, and no header that names each call."""
ROWS_COMPARED = 8
CALL_HINT = re.compile(r"call|evt.?type|event.?name|sysno")
JSON_LINE = re.compile(r'[\[\s]*(\{|"[^"]*" ?:)')
FIGURES = re.compile(r"[-\d\s.,:/\[\]]+")
AMOUNT = re.compile(r"[\d.]+|true|false", re.IGNORECASE)


class Header(NamedTuple):
    delimiter: str
    names: Row

    @property
    def keys(self) -> list[str]:
        return list(map(headers.key_of, self.names))

    @property
    def known_share(self) -> float:
        return share([key in headers.KNOWN for key in self.keys])

    def is_wordy(self) -> bool:
        """Whether these could be names. Of numbers, they may hold only a data frame's 0, 1, 2 and so on."""
        if numbers := [name for name in self.names if FIGURES.fullmatch(name)]:
            # Under a data frame's nameless index column, some of the numbered ones may have been dropped.
            rising = sorted(set(filter(str.isdecimal, numbers)), key=lambda name: (len(name), name))
            is_range = is_index(numbers) or (numbers == rising and not self.names[0])
            return (is_range and numbers[0] in ("0", "1") and len(numbers) > 2) or self.names == ["", "0"]
        cells = (words_of(name, 20) for name in self.names)
        return not any(len(words) > 2 and share(words, is_call) > 0.6 for words in cells)


def _as_header(line: str) -> Header:
    """By the delimiter that gives the most cells. Blanks count only if nothing else does."""
    line = line[:MAX_HEADER_LENGTH]
    splits = [Header(mark, row) for mark in DELIMITERS if mark in line for row in split_sample([line], mark)]
    splits = [split for split in splits if len(split.names) > 1]
    best = max(splits, key=lambda split: (split.delimiter != " ", len(split.names)), default=None)
    if best is None or (best.delimiter == " " and headers.key_of(line) in headers.CALLS):
        return Header("\t", [line.strip().strip('"')])
    return best


def names_calls(line: str, chosen: Mapping[str, str]) -> bool:
    """Whether a line is a header with a column that can only be the calls."""
    wanted = headers.key_of(chosen.get("call", "").partition("..")[0])
    is_named = wanted != "" and not wanted.isdecimal()
    if not (is_named or CALL_HINT.search(line[:4096].lower())) or JSON_LINE.match(line):
        return False
    header = _as_header(line)
    if is_named and wanted in header.keys:
        return True
    is_prose = header.delimiter == " " and header.known_share <= 0.5
    return bool(headers.find(header.keys, headers.CALLS)) and header.is_wordy() and not is_prose


def find_header(lines: list[str], chosen: Mapping[str, str]) -> tuple[int, Header] | None:
    """The line that names the calls or, failing that, the last line of words above the data."""
    found = None
    for at, line in enumerate(lines[:MAX_TITLES]):
        words = words_of(line, 20)
        if len(line) > LONGEST_NAMES and share(words, is_call) > 0.5 and not is_index(words):
            break
        header, below = _as_header(line), lines[at + 1 : at + 1 + ROWS_COMPARED]
        is_title = not any(header.names[1:]) and any(names_calls(later, chosen) for later in below[:3])
        if line.startswith("#") and not all(header.delimiter in row for row in below[:1]):  # A comment.
            continue
        if names_calls(line, chosen) and not is_title:
            return at, header
        rows = split_sample(below, header.delimiter if len(header.names) > 1 else " ", len(header.names))
        names = [name.strip("[]'") for name in header.names]
        calls = [name for name in names if is_call_name(name) and name.lower() not in headers.KNOWN]
        if rows and _heads_matrix_or_series(header, len(calls), rows):
            return at, header
        if calls or not header.is_wordy():
            break
        if rows and any(map(FIGURES.fullmatch, header.names)):
            return at, header
        if rows and _heads(header, rows):
            found = at, header
            is_likely = header.known_share and len(header.names) > 1
            if is_likely and not any(names_calls(row, chosen) for row in below):
                break
    return found


def _heads_matrix_or_series(header: Header, calls: int, rows: list[Row]) -> bool:
    """A column for each call above amounts, or a data frame's nameless column above names."""
    if header.names == ["0"]:
        return all(is_call_name(row[0]) for row in rows)
    return calls >= 3 and all(share(row, AMOUNT.fullmatch) > 0.5 for row in rows)


def _heads(header: Header, rows: list[Row]) -> bool:
    """Whether a line of words is the header of these rows, and not a title above them."""
    width = len(header.names)
    fitting = share([len(row) == width for row in rows])
    if width > 1 and not any(header.names[1:]):  # A spreadsheet pads its titles.
        return False
    if width > 1 and header.delimiter != " ":
        return fitting >= 0.5 or header.known_share > 0
    if header.known_share >= 0.3:
        return fitting >= 0.5 or width == 1
    return len(rows) > 1 and fitting == 1 and not any(is_call_name(cell) for row in rows for cell in row)


def schema_under(header: Header, lines: list[str], chosen: Mapping[str, str]) -> Schema:
    names = header.names
    rows = [row for row in split_sample(lines, header.delimiter, len(names)) if row != names]
    sequences = headers.find(header.keys, headers.SEQUENCES + headers.MAYBE_SEQUENCES)
    if not sequences or share([any(row[len(names) :]) for row in rows]) <= 0.5:
        return find_schema(names, rows, chosen)
    # The calls are separated like the columns and not quoted, so the columns after them count from the end.
    column, after = sequences[0], sequences[0] + 1 - len(names)
    rows = [[*row[:column], " ".join(row[column : after or None]), *row[len(row) + after :]] for row in rows]
    schema = find_schema(names, rows, chosen)
    if schema.columns.get("call") == column:
        del schema.columns["call"]
        schema.span = slice(column, after or None)
        schema.columns = {role: at - len(names) * (at > column) for role, at in schema.columns.items()}
    return schema
