"""Rows with no header: calls, and perhaps an id, an index or a label at either end."""

import re
from itertools import pairwise
from statistics import median

from tracecrf.readers.formats.tables import lookalikes, meanings
from tracecrf.readers.formats.tables.cells import MISSING, Row
from tracecrf.readers.formats.tables.meanings import is_call, is_call_name, share, words_of
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.pipeline.parser import Unrecognised

HIGHEST_COMMON_CALL = 511
MAX_EDGE = 3
"""How many columns that are not calls may stand at each end."""
NARROW = 5
"""Rows of up to this many numbers, all of one length, are as likely the columns of a table."""
EXPONENT = re.compile(r"\d([.,]\d+)?e[-+]\d+", re.IGNORECASE)
TIME_LIKE = re.compile(r"\d:\d\d|^\d*[.,]\d+$|^\d{10}")
NO_HEADER = (
    "columns with no header; add a first line that names them, as `time,pid,call`, or number them, as"
    " --columns time=1,process=2,call=3; if each line is a trace, pass --format lines"
)


def find_bare_schema(rows: list[Row]) -> Schema | None:
    """None if these are not calls at all."""
    schema, body = Schema([], rows), rows
    edges: dict[int, str] = {}
    for end, step in ((0, 1), (-1, -1)):
        for index in range(end, end + step * MAX_EDGE, step):
            long = [row for row in body if len(row) > 1]
            if len(long) < 0.75 * len(rows):
                break
            rest = [row[1:] if step > 0 else row[:-1] for row in long]
            if not (role := _edge_role([row[end] for row in long], rest, index)):
                break
            edges[index], body = role, rest
    traces = [_words(row) for row in body]
    if not _are_calls(traces) or (len(rows) == 1 and len(traces[0]) < 2 * len(edges)):
        return None
    schema.trace_per_row = share([len(trace) > 1 for trace in traces]) > 0.25
    start, stop = sum(index >= 0 for index in edges), -sum(index < 0 for index in edges)
    if schema.trace_per_row:
        schema.span = slice(start, stop or None)
        _check_traces(traces, body)
        for index, role in reversed(edges.items()):
            schema.columns["label" if role in ("label", "flag") else "process"] = index
    else:
        schema.columns = _call_per_row(edges, rows, [trace[0] for trace in traces if trace]) | {"call": start}
    return schema


def _words(row: Row) -> list[str]:
    return [word for word in words_of(" ".join(row[:200])) if word.lower() not in MISSING]


def _are_calls(traces: list[Row]) -> bool:
    """All names or all numbers, but for some damage, markers, and calls that are newer than our tables."""
    traces = [trace for trace in traces if trace and not meanings.MARKER.match(trace[0])]
    traces = [trace for trace in traces if len(trace) > 1 or not meanings.is_marker(trace[0])]
    words = [word for trace in traces for word in trace]
    lookalikes.refuse_library_calls(words)
    numbers, names = share(words, meanings.is_call_number), share(words, is_call_name)
    fits = meanings.is_call_number if numbers > 0.5 else is_call_name
    are_alike = (numbers >= 0.75 and names < 0.1) or (names >= 2 / 3 and numbers < 0.2)
    return are_alike and share(traces, lambda trace: share(trace, fits) > 0.5) >= 2 / 3


def is_index(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 19]
    is_long = len(numbers) >= (2 if cells[:1] in (["0"], ["1"]) else 4)
    return is_long and len(numbers) >= 0.9 * len(cells) and all(b == a + 1 for a, b in pairwise(numbers))


def _edge_role(cells: list[str], rest: list[Row], index: int) -> str:
    """What the column at one end is: a `label`, a 0/1 `flag`, an `index`, an `id`, or "" for calls."""
    held = [words_of(cell, 20) for cell in cells]
    if share([share(words, is_call) > 0.5 and len(words) > 1 for words in held]) > 0.25:
        return ""
    if any(map(meanings.is_label_word, cells)):
        return "label"
    if share([all(map(is_call_name, words)) for words in held]) >= 0.5:
        return ""
    if len(cells) == 1 and cells[0].isidentifier() and any(map(is_call_name, rest[0][:5])):
        return ""  # One row cannot show that a name among calls is not one.
    if all(map(EXPONENT.fullmatch, cells)):
        raise Unrecognised(
            "a column of numbers with exponents; save calls as whole numbers, or pass --columns call=2.."
        )
    if share([cell.isdecimal() for cell in cells]) < 0.75:
        return "id" if share([all(map(is_call, words)) for words in held]) < 0.5 else ""
    others = [word for row in rest for word in _words(row)]
    # Beside names, or beside a cell that holds a whole trace, a number is no call.
    has_trace = [any(len(words_of(cell, 2)) > 1 for cell in row[: MAX_EDGE * 2]) for row in rest]
    stands_apart = share(has_trace) >= 0.5 or share(others, is_call_name) >= 0.25
    if index >= 0 and is_index(cells) and (stands_apart or len(cells) > 2):
        return "index"
    if stands_apart:
        if set(cells) <= {"0", "1"}:
            return "flag"
        if index < 0:
            raise Unrecognised(f"a last column of numbers, which may be counts or labels: {NO_HEADER}")
        return "id"
    numbers = [int(word) for word in others if word.isdecimal() and len(word) < 19]
    highest = max(HIGHEST_COMMON_CALL, 2 * median(numbers or [0]))
    if numbers and all(len(cell) > 18 or int(cell) > highest for cell in cells if cell.isdecimal()):
        return "id" if len(cells) > 1 else ""
    is_shuffled_index = len(set(cells)) == len(cells) >= 10 and len(set(cells) - set(others)) > len(cells) / 2
    return "index" if is_shuffled_index else _label_among_numbers(cells, others, index)


def _label_among_numbers(cells: list[str], others: list[str], index: int) -> str:
    """0 and 1 are calls too. They are labels if chance would hardly put one at the end of every row."""
    values = set(cells)
    classes = set(map(str, range(max(2, len(values)))))
    if not values <= classes or len(classes) > 10 or len(others) < 2 * len(cells):
        return ""
    chance = ((sum(word in classes for word in others) + 1) / (len(others) + 2)) ** len(cells)
    if chance < 1e-6 and values == {"0", "1"}:
        return "flag"
    if chance < 0.01 and len(cells) > 2:
        which, option = ("first", "label=1,call=2..") if index >= 0 else ("last", "label=-1,call=1..-2")
        raise Unrecognised(
            f"the {which} number of each line may be a label or a call; pass --columns {option} for a label,"
            " or --format lines for a call"
        )
    return ""


def _check_traces(traces: list[Row], body: list[Row]) -> None:
    if not meanings.is_call_number(next(trace[0] for trace in traces if trace)):
        return
    rows = [row if len(row) > 1 else trace for row, trace in zip(body, traces, strict=True)]
    lookalikes.refuse_matrix(rows, "--format lines")
    if len(traces) > 2 and len(set(map(len, body))) == 1 and 1 < len(body[0]) <= NARROW:
        raise Unrecognised(NO_HEADER)


def _call_per_row(edges: dict[int, str], rows: list[Row], calls: list[str]) -> dict[str, int]:
    """Beside a name, there may be an index, a process and a label in words. More would be a guess."""
    lookalikes.refuse_list(calls)
    lookalikes.refuse_matrix([[call] for call in calls], "--format sequence")
    owners = [index for index, role in edges.items() if role == "id"]
    ids = [row[0] for row in rows]
    is_process = owners == [0] and len(set(ids)) < len(ids) and not any(map(TIME_LIKE.search, ids))
    if (
        "flag" in edges.values()
        or (owners and not is_process)
        or (edges and share(calls, is_call_name) <= 0.5)
    ):
        raise Unrecognised(NO_HEADER)
    return {("process" if role == "id" else role): index for index, role in edges.items() if role != "index"}
