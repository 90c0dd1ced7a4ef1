"""Tables that are about system calls, and yet hold no sequence of them."""

from itertools import groupby, islice, pairwise

from tracecrf.readers.formats.tables import headers
from tracecrf.readers.formats.tables.cells import Row
from tracecrf.readers.formats.tables.meanings import LIBRARY_CALL, is_call_name, share
from tracecrf.readers.pipeline.parser import NoCapture, Unrecognised

MAX_COLUMNS = 200
"""How many columns are searched for calls."""
SHORTEST_LIST = 50
"""No process makes this many calls without repeating one."""
COUNTS = "counts of calls, which have no order; export the calls themselves"
FALCO = "Falco's alerts, which are only the events that matched a rule; record with `sysdig` instead"
USE_STRACE = "record with `strace -f -o FILE COMMAND`"
SUMMARY = f"counts of calls, as from `strace -c`, which have no order; {USE_STRACE}"
LIBRARY_CALLS = f"library calls, not system calls; {USE_STRACE}"


def refuse_by_header(keys: list[str], rows: list[Row]) -> None:
    if "rule" in keys and ("priority" in keys or "output" in keys):
        raise Unrecognised(FALCO)
    if "syscall" in keys and "calls" in keys:
        raise Unrecognised(SUMMARY)
    named = [index for index, key in enumerate(keys) if key not in headers.KNOWN and is_call_name(key)]
    if len(named) >= 3 and not headers.find(keys, headers.CALLS):
        cells = {row[index].lower() for row in rows for index in named if index < len(row)}
        what = "a 0/1 matrix of calls" if cells <= {"0", "1", "true", "false", ""} else "counts of calls"
        raise Unrecognised(f"{what}, with a column for each, and so no order; export the calls themselves")


def comes_twice(threads: list[str], calls: list[str]) -> bool:
    events = sorted(zip(threads, calls, strict=True), key=lambda event: event[0])
    runs = [len(list(run)) for (_, call), run in groupby(events) if is_call_name(call)]
    return len(runs) > 1 and share([length % 2 == 0 for length in runs]) > 0.5


def refuse_library_calls(words: list[str]) -> None:
    if share(words, LIBRARY_CALL.fullmatch) >= 0.2:
        raise Unrecognised(LIBRARY_CALLS)


def refuse_list(calls: list[str]) -> None:
    if len(set(calls)) == len(calls) >= SHORTEST_LIST:
        raise NoCapture(
            "a list in which no call comes twice, so no trace; if it is one,"
            " pass --format sequence or --columns call=NAME"
        )


def refuse_matrix(rows: list[Row], option: str) -> None:
    """Rows of numbers, all as long as each other, that are features and not calls."""
    cells = [cell for row in rows for cell in row]
    if len(rows) < 2 or len(cells) < 20 or len(set(map(len, rows))) > 1:
        return
    if set(cells) <= {"0", "1"}:
        raise Unrecognised(f"a 0/1 matrix, which holds no calls; if these are calls, pass {option}")
    # Any call may stand anywhere in a trace, while each feature keeps to a range of its own.
    columns = [set(column) for column in islice(zip(*rows, strict=True), MAX_COLUMNS)]
    apart = [max(len(left), len(right)) > 3 and left.isdisjoint(right) for left, right in pairwise(columns)]
    if len(rows) >= 20 and share(apart) > 0.5 and all(map(str.isdecimal, rows[0])):
        raise Unrecognised(
            f"columns of figures that have no values in common; if they are calls, pass {option}"
        )
    padded = [row[-4:] == ["0"] * 4 or row[:4] == ["0"] * 4 for row in rows]
    if len(rows[0]) > 1 and (cells.count("0") > len(cells) / 2 or share(padded) > 1 / 3):
        raise Unrecognised(
            f"counts of calls, or traces padded with zeros; remove any padding,"
            f" and if 0 is a call, pass {option}"
        )
