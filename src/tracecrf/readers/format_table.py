"""CSV and TSV: a row per call, under a header that names the columns."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.format_plain import CALL_PATTERN
from tracecrf.readers.parser import (
    ACTION,
    CALL,
    CALLED,
    COLUMNS,
    COMMENT,
    CUT_OFF,
    DAMAGED,
    ENDED,
    ERROR,
    EXTRA,
    IGNORED,
    LINE,
    LINES_READ,
    NO_EVENTS,
    ODD_LABEL,
    PROCESS,
    TIME,
    UNTERMINATED,
    Events,
    Parser,
    Unrecognised,
    Vocabulary,
    follow,
)
from tracecrf.readers.scanning import NO_TIME
from tracecrf.readers.times import parse_time

# Headers, in lower case and without punctuation. Where a table has several for one role, the first wins.
HEADERS = {
    "call": "syscallname systemcallname callname syscall systemcall call syscalls systemcalls calls evttype "
    "syscallnumber systemcallnumber callnumber syscallnr syscallid callid eventname",
    "pid": "tid threadid threadtid thread pid processid procpid",
    "process": "process proc processname",
    "run": "trace traceid run runid host hostname node",
    "time": "time timestamp ts datetime evttime seconds times",
    "error": "error errno errorname err",
    "label": "label class intrusion attack malicious isattack isintrusion",
}
LABELS = {
    "": -1,
    **dict.fromkeys(["0", "normal", "benign", "false", "no"], 0),
    **dict.fromkeys(["1", "intrusion", "intrusive", "attack", "malicious", "true", "yes"], 1),
    **dict.fromkeys(["abnormal", "anomaly", "anomalous"], 1),
}
DELIMITERS = ",\t;| "
MAX_ROW_LINES = 100
CALL_CELL = re.compile(CALL_PATTERN, re.ASCII)
ERROR_CELL = re.compile(r"-?(E[A-Z0-9_]{1,30}|[1-9][0-9]{0,3})", re.ASCII | re.IGNORECASE)
HEADER_LIKE = re.compile(rb'"?[a-z][\w.]*"?([,;\t]"?[a-z][\w.]*"?)+')
MISSING = ("", "nan", "n/a", "na", "null", "#n/a")
NOT_A_CALL = ODD = -2

Row = list[str]


def read_header(line: str) -> tuple[str, Row, dict[str, int]] | None:
    """The delimiter, the cells, and the column of each role."""
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
            columns = {
                role: names.index(name)
                for role, choices in HEADERS.items()
                for name in reversed(choices.split())
                if name in names
            }
            if "call" not in columns or (len(cells) == 1 and re.search(r"[,\t;|]", line)):
                continue
            if any(name.isdecimal() for name in names):  # A row of data that happens to say "syscall".
                return None
            if delimiter != " " or len(columns) == len([name for name in names if name]):
                return delimiter, cells, columns
    return None


def tidy(cell: str) -> str:
    """Without blanks, or the `.0` that data frames give whole numbers."""
    cell = cell.strip()
    return cell[:-2] if cell.endswith(".0") and cell[:-2].lstrip("-").isdecimal() else cell


class TableParser(Parser):
    kind = "table"
    precedence = 2

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._delimiter = ","
        self._header: Row = []
        self._columns: dict[str, int] = {}
        self._lines: list[str] = []
        self._names: dict[int, str] = {}

    @staticmethod
    def recognises(line: bytes) -> bool:
        lowered = line.lower()
        if lowered == line.upper():
            return False
        if re.search(rb"call|evt.?type|event.?name", lowered) and read_header(line.decode(errors="replace")):
            return not line.startswith(b"#") or line[1:2] in b",;\t"
        if HEADER_LIKE.fullmatch(lowered) and KNOWN_CALLS.isdisjoint(
            set(re.findall(r"\w+", lowered.decode())) - {"time"}
        ):
            raise Unrecognised("a table with no call column; name that column `call` or `syscall`")
        return False

    def parse(self, text: bytes) -> Events:
        lines = text.decode(errors="replace").split("\n")[:-1]
        if not self._header:
            header = read_header(lines[0]) or read_header(lines[0].strip())
            if header is None:
                raise Unrecognised("the table's header is damaged")
            self._delimiter, self._header, self._columns = header
            for role, name in self.options.columns.items():
                if name and name not in self._header:
                    raise Unrecognised(f"the table has no column for --columns {role}")
                self._columns.pop("pid" if role == "process" else "", None)
                self._columns.pop(role, None)
                if name:
                    self._columns[role] = self._header.index(name)
            self.has_labels = "label" in self._columns
            self.state[LINES_READ] += 1
            del lines[0]
        self._lines += lines
        return self._events(final=False)

    def release(self, final: bool) -> Events:
        return self._events(final=True) if final and self._lines else NO_EVENTS

    def process_name(self, process: int) -> str:
        return self._names[process]

    def _reader(self, lines: Iterator[str]) -> Iterator[Row]:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)

    def _split_rows(self, final: bool) -> tuple[list[Row], Sequence[int], Sequence[int]]:
        """The rows to convert, and for each complete record its row and the index of its first line.

        Records that repeat share a row. A stray quote damages one line only.
        """
        lines = self._lines
        distinct = {line: index for index, line in enumerate(dict.fromkeys(lines))}
        with suppress(csv.Error):
            rows = list(self._reader(iter([*distinct, ""])))
            if len(rows) == len(distinct) + 1:
                self._lines = []
                return rows[:-1], list(map(distinct.__getitem__, lines)), range(len(lines))
        rows, starts, at = [], [], 0
        while at < len(lines):
            window = lines[at : at + MAX_ROW_LINES]
            rest = iter([*window, "", ""])
            try:
                row = next(self._reader(rest))
            except csv.Error:
                row, rest = ["?"] * (len(self._header) + 1), iter([*window[1:], "", ""])
            used = len(window) + 2 - rest.__length_hint__()  # type: ignore[attr-defined]
            if used > len(window) and len(window) < MAX_ROW_LINES and not final:
                break
            if used > len(window) or (used > 1 and not self._is_well_quoted(window[:used])):
                row, used = ["?"] * (len(self._header) + 1), 1
            rows.append(row)
            starts.append(at)
            at += used
        self._lines = lines[at:]
        return rows, range(len(rows)), starts

    def _is_well_quoted(self, lines: list[str]) -> bool:
        with suppress(csv.Error):
            rows = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
            return len(next(rows)) == len(self._header)
        return False

    def _events(self, final: bool) -> Events:
        count = len(self._lines)
        rows, records, starts = self._split_rows(final)
        events = np.zeros((len(rows), COLUMNS), np.int64)
        width = len(self._header)
        fitted = [row if len(row) == width else self._fit(row) for row in rows]

        def convert(role: str, meaning: Callable[[str], int], default: int) -> list[int] | int:
            if role not in self._columns:
                return default
            column = self._columns[role]
            cells = [row[column] for row in fitted]
            meanings = {cell: meaning(tidy(cell)) for cell in dict.fromkeys(cells)}
            return [meanings[cell] for cell in cells]

        events[:, CALL] = convert("call", self._call, 0)
        events[:, ERROR] = convert("error", self._error, 0)
        events[:, TIME] = convert("time", parse_time, NO_TIME)
        events[:, EXTRA] = convert("label", lambda cell: LABELS.get(cell.lower(), ODD), -1)
        events[:, PROCESS] = self._processes(fitted)
        for index in np.flatnonzero((events[:, CALL] == NOT_A_CALL) | (events[:, PROCESS] == -1)).tolist():
            events[index, ACTION] = self._reason_to_skip(rows[index])
        events = events[np.array(records, np.int64)]
        events[:, LINE] = np.array(starts, np.int64) + self.state[LINES_READ] + 1
        self.state[LINES_READ] += count - len(self._lines)
        calls = events[:, ACTION] == CALLED
        events = follow(events, calls & (events[:, EXTRA] == ODD), ODD_LABEL)
        if "pid" in self._columns:
            events = follow(events, self.is_call(events, "exit_group"), ENDED)
        return events

    def _fit(self, row: Row) -> Row:
        """The row at the header's width, or an empty one if cells that matter are missing or shifted."""
        width = len(self._header)
        needed = max(column for role, column in self._columns.items() if role != "error")
        cut_off = self.state[UNTERMINATED] and len(row) < width
        if len(row) <= needed or cut_off or any(cell.strip() for cell in row[width:]):
            return [""] * width
        return (row + [""] * width)[:width]

    def _call(self, cell: str) -> int:
        is_call = CALL_CELL.fullmatch(cell) and cell.lower() not in MISSING
        is_header = cell.lower() == self._header[self._columns["call"]].strip().lower()
        return self.calls.number(cell) if is_call and not is_header else NOT_A_CALL

    def _error(self, cell: str) -> int:
        return self.errors.number(match[1]) if (match := ERROR_CELL.fullmatch(cell)) else 0

    def _processes(self, rows: list[Row]) -> list[int] | int:
        """A hash of each row's process, so that no table of all the names so far is needed; -1 if blank."""
        roles = ["run", "pid" if "pid" in self._columns else "process"]
        columns = [self._columns[role] for role in roles if role in self._columns]
        if not columns:
            self._names = {0: ""}
            return 0
        cells = list(zip(*([row[column] for row in rows] for column in columns), strict=True))
        names = {key: "/".join(map(tidy, key)) for key in dict.fromkeys(cells)}
        numbers = {
            key: -1 if key[-1].strip().lower() in MISSING else hash(name) for key, name in names.items()
        }
        self._names = {numbers[key]: name for key, name in names.items()}
        return [numbers[key] for key in cells]

    def _reason_to_skip(self, row: Row) -> int:
        if row == self._header or not "".join(row).strip():
            return IGNORED
        if row[0].startswith("#"):
            return COMMENT
        return CUT_OFF if self.state[UNTERMINATED] else DAMAGED
