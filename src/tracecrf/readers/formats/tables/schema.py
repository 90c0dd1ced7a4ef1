"""Which column of a table means what. Every container's header and first rows come here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from tracecrf.escaping import printable
from tracecrf.readers.formats.tables import headers, lookalikes, meanings
from tracecrf.readers.formats.tables.cells import Row, column_of
from tracecrf.readers.formats.tables.headers import find, key_of
from tracecrf.readers.formats.tables.meanings import MARKER, is_call, is_call_name, share, words_of
from tracecrf.readers.pipeline.events import BEGUN, RESULT
from tracecrf.readers.pipeline.parser import NoCapture, Unrecognised

DIRECTIONS = {">": BEGUN, "enter": BEGUN, "entry": BEGUN, "<": RESULT, "exit": RESULT}


@dataclass
class Schema:
    names: Row
    """The header, if there is one."""
    sample: list[Row]
    columns: dict[str, int] = field(default_factory=dict)
    """By role. A negative index counts from the end of its row."""
    span: slice | None = None
    """The columns that hold the calls, if there are several."""
    trace_per_row: bool = False
    sensor: str = ""

    def key(self, role: str) -> str:
        return key_of(self.names[self.columns[role]]) if self.names and role in self.columns else ""

    def cells(self, role: str) -> list[str]:
        return column_of(self.sample, self.columns[role]) if role in self.columns else []

    def describe(self) -> tuple[str, ...]:
        """As `--columns` would say it."""

        def name(index: int) -> str:
            return (self.names and self.names[index]) or str(index + 1 if index >= 0 else index)

        named = {role: name(index) for role, index in self.columns.items()}
        if self.span:
            named["call"] = f"{name(self.span.start)}..{name((self.span.stop or 0) - 1)}"
        return tuple(f"{role}={named[role]}" for role in sorted(named, key=lambda role: role != "call"))


def find_schema(names: Row, rows: list[Row], chosen: Mapping[str, str]) -> Schema:
    """`chosen` has the user's columns, and the header tells the rest. Refuses rather than guess."""
    keys = list(map(key_of, names))
    columns = {
        role: _choose(names, rows, role, name) for role, name in chosen.items() if name and role != "call"
    }
    schema = Schema(names, rows, columns, sensor=_sensor(keys))
    if "call" in chosen:
        _choose_calls(schema, chosen["call"])
    else:
        lookalikes.refuse_by_header(keys, rows)
        _find_calls(schema, keys)
    several = share(schema.cells("call"), lambda cell: len(_calls_in(cell)) > 1 and not MARKER.match(cell))
    is_plural = schema.key("call") in headers.SEQUENCES + headers.MAYBE_SEQUENCES
    schema.trace_per_row = schema.span is not None or several >= 0.5 or (several > 0 and is_plural)
    _find_roles(schema, keys, chosen)
    if "call" not in chosen:
        _refuse_by_cells(schema, keys)
    return schema


def _calls_in(cell: str) -> list[str]:
    """Its first words, without any arguments."""
    return words_of(cell.partition("(")[0] or cell, 20)


def _refuse_by_cells(schema: Schema, keys: list[str]) -> None:
    if schema.span:
        lookalikes.refuse_matrix([row[schema.span] for row in schema.sample], "--columns call=FIRST..LAST")
        return
    calls, processes = schema.cells("call"), schema.cells("process")
    words = [word for cell in calls for word in words_of(cell, 20 if schema.trace_per_row else 1)]
    lookalikes.refuse_library_calls(words)
    owners = processes if len(processes) == len(calls) and not schema.trace_per_row else [""] * len(calls)
    is_distinct = len(set(zip(owners, calls, strict=True))) == len(calls)
    has_counts = any(index != schema.columns["call"] for index in headers.find(keys, headers.COUNTS))
    is_total = schema.key("call") in headers.SEQUENCES and len(set(owners)) == len(calls) > 2
    is_sequence = schema.trace_per_row and schema.key("call") in headers.SEQUENCES + headers.MAYBE_SEQUENCES
    is_timed = "time" in schema.columns and schema.key("time") not in headers.MAYBE_DURATIONS
    are_counts = has_counts or (is_total and calls[0].isdecimal())
    if are_counts and len(calls) > 1 and is_distinct and not (is_sequence or is_timed):
        raise Unrecognised(lookalikes.COUNTS)
    if not schema.trace_per_row:
        lookalikes.refuse_list(calls)
    lacks_direction = schema.sensor == "sysdig" and "direction" not in schema.columns
    if lacks_direction and lookalikes.comes_twice(owners, calls):
        raise Unrecognised(
            "sysdig's events without their direction, and each call seems to come on entry and on exit; add"
            " %evt.dir to sysdig's -p, or pass --columns call=evt.type if each event is a call"
        )


def _sensor(keys: list[str]) -> str:
    is_flat = "eventname" in keys and ("argsnum" in keys or "hostthreadid" in keys)
    if is_flat or ("name" in keys and any(key.startswith("workloadprocess") for key in keys)):
        return "tracee"
    return "sysdig" if "evttype" in keys else ""


def _choose(names: Row, rows: list[Row], role: str, name: str) -> int:
    """A column by its name or else by its number, from 1 or, if negative, from the end."""
    keys = list(map(key_of, names))
    if name in names:
        return names.index(name)
    width = len(names) or max(map(len, rows), default=0)
    if name.removeprefix("-").isdecimal() and len(name) < 10 and 0 < abs(number := int(name)) <= width:
        return number - 1 if number > 0 else number + len(names)
    if key_of(name) and key_of(name) in keys:
        return keys.index(key_of(name))
    raise Unrecognised(f"the table has no column '{printable(name)}', which --columns gives for {role}")


def _choose_calls(schema: Schema, name: str) -> None:
    first, dots, last = name.partition("..")
    if not dots or name in schema.names:
        schema.columns["call"] = _choose(schema.names, schema.sample, "call", name)
        return
    start = _choose(schema.names, schema.sample, "call", first) if first else 0
    stop = _choose(schema.names, schema.sample, "call", last) + 1 if last else 0
    schema.span = slice(start, stop or None)


def _find_calls(schema: Schema, keys: list[str]) -> None:
    rows, taken = schema.sample, set(schema.columns.values())
    if schema.sensor == "tracee":  # Its `syscall` is the call during which some other event happened.
        schema.columns["call"] = find(keys, ["eventname", "name"])[0]
        return
    for index in find(keys, headers.CALLS):
        cells = column_of(rows, index)
        fitting = [bool(meanings.CALL_CELL.fullmatch(word)) for cell in cells for word in words_of(cell, 1)]
        if index not in taken and (share(fitting) >= 0.5 or not rows):
            schema.columns["call"] = index
            return
    schema.span = _numbered_columns(keys, rows)
    if schema.span:
        return
    taken.update(index for role in ("process", "label") for index in find(keys, headers.ROLES[role]))
    free = [at for at in range(min(len(keys), lookalikes.MAX_COLUMNS)) if at not in taken]
    is_labelled = bool(find(keys, headers.ROLES["label"]))
    found = [at for at in free if _holds_calls(keys[at], column_of(rows, at), is_labelled)]
    if len(found) > 1:
        choices = " or ".join(f"call={index + 1}" for index in found[:3])
        raise Unrecognised(
            f"a table with several columns of calls; choose with --columns {choices}, or call=FIRST..LAST"
        )
    if not found:
        has_calls = sum(is_call(word) for row in rows for cell in row[:20] for word in words_of(cell, 2)) >= 4
        refusal = Unrecognised if has_calls else NoCapture
        raise refusal("a table with no call column; name that column `call`, or pass --columns call=NAME")
    schema.columns["call"] = found[0]


def _numbered_columns(keys: list[str], rows: list[Row]) -> slice | None:
    """The longest run of columns such as `0`, `1`, `2` or `call_1`, `call_2`, `call_3`."""
    matches = [(index, headers.POSITION.fullmatch(key)) for index, key in enumerate(keys) if key]
    runs = groupby(matches, lambda pair: pair[1][1] if pair[1] else None)
    spans = [(prefix, [index for index, _ in run]) for prefix, run in runs if prefix is not None]
    prefix, indices = max(spans, key=lambda span: len(span[1]), default=("", []))
    if len(indices) < 3:
        return None
    words = [cell for index in indices[:20] for cell in column_of(rows, index)]
    fits = is_call if prefix in headers.POSITION_PREFIXES else is_call_name
    return slice(indices[0], indices[-1] + 1) if share(words, fits) >= 0.75 else None


def _holds_calls(key: str, cells: list[str], is_labelled: bool) -> bool:
    """Numbers could be anything, and so could a few words such as `read` and `write`."""
    cells = [cell for cell in cells if not (MARKER.match(cell) or meanings.is_kernel_event(cell))]
    words = [word for cell in cells for word in _calls_in(cell)]
    names = {word.lower() for word in words if is_call_name(word)} - {"syscall"}
    if names and share(words, is_call_name) > 0.5:
        return key in headers.MAYBE_CALLS + headers.MAYBE_SEQUENCES or len(names) >= 4
    is_named = key in headers.MAYBE_SEQUENCES and len(words) >= 2 * len(cells)
    return share(words, is_call) >= 0.8 and (is_named or (is_labelled and len(words) >= 5 * len(cells)))


def _find_roles(schema: Schema, keys: list[str], chosen: Mapping[str, str]) -> None:
    columns = schema.columns

    def take(
        role: str, candidates: Iterable[int], fits: Callable[[Row], object] = lambda cells: True
    ) -> None:
        """Gives the role to the first free column whose cells fit it, unless it is settled."""
        used = {*columns.values(), *range(len(keys))[schema.span or slice(0)]}
        for at in candidates:
            if role not in (*chosen, *columns) and at not in used and fits(column_of(schema.sample, at)):
                columns[role] = at

    for role, choices in headers.ROLES.items():
        if schema.trace_per_row and role in ("time", "error", "result", "direction"):
            continue
        if role == "direction":
            take(
                role, find(keys, choices), lambda cells: share([c.lower() in DIRECTIONS for c in cells]) > 0.5
            )
        elif role != "result" or "error" not in columns:
            take(role, find(keys, choices))
    has_owner = bool({"process", "run"} & {*columns, *chosen})
    take("label", [at for at in find(keys, headers.MAYBE_LABELS) if _holds_labels(schema, at)])
    take("label", find(keys, headers.MAYBE_LABEL_WORDS), _holds_label_words)
    if schema.trace_per_row:
        take("label", range(min(len(keys), lookalikes.MAX_COLUMNS)), _holds_label_words)
        take("process", [] if has_owner else find(keys, headers.MAYBE_IDS + headers.INDEXES))
    else:
        take("tag", find(keys, headers.MAYBE_TAGS), _holds_tags)
        ids = [] if has_owner else find(keys, headers.MAYBE_IDS)
        take("run", [at for at in ids if _holds_trace_ids(schema, keys[at], at)])


def _holds_label_words(cells: Row) -> bool:
    words = {"normal", "benign", "malicious", "malware", "attack", "intrusion"}
    return not words.isdisjoint(map(str.lower, cells))


def _holds_tags(cells: list[str]) -> bool:
    return bool(cells) and all(cell.lower() in meanings.LABELS for cell in cells)


def _holds_labels(schema: Schema, index: int) -> bool:
    """A `target` may be a call's argument, and a `class` that of the call: those change from row to row."""
    cells = column_of(schema.sample, index)
    if any(map(meanings.is_label_word, cells)) or (cells and set(cells) <= {"0", "1"}):
        return True
    if not cells or meanings.ODD in map(meanings.label_of, cells):
        return False
    owner = schema.columns.get("process", schema.columns.get("run"))
    rows = [row for row in schema.sample if len(row) == len(schema.names)]
    pairs = {("" if owner is None else row[owner], row[index]) for row in rows}
    return schema.trace_per_row or len(pairs) == len({owner for owner, _ in pairs})


def _holds_trace_ids(schema: Schema, key: str, index: int) -> bool:
    """An `id` may be the row's or the call's, and a `file` an argument: a trace's stays for several calls."""
    ids, calls = column_of(schema.sample, index), schema.cells("call")
    if len(ids) != len(schema.sample) or len(set(zip(ids, calls, strict=False))) == len(set(ids)):
        return False
    is_grouped = len(list(groupby(ids))) == len(set(ids)) <= len(ids) / 3
    return key in ("id", "sample") or (is_grouped and "label" in schema.columns)
