"""Tells the form of a file whose lines do not name their tool: a table, JSON, or bare calls.

The choice rests on a sample of the first lines. A file that could be two forms is refused, with the option
that settles it.
"""

import re
import string
from collections.abc import Callable
from functools import partial
from itertools import groupby, islice
from statistics import median
from typing import NamedTuple

from tracecrf.readers.formats.audit.json_logs import Auditbeat, Journal, Laurel
from tracecrf.readers.formats.plain import OneLine, Sequence, TracePerLine, Unm
from tracecrf.readers.formats.sysdig.json_logs import SysdigJson
from tracecrf.readers.formats.tables.cells import text_of
from tracecrf.readers.formats.tables.delimited import DELIMITERS, Delimited, split_sample
from tracecrf.readers.formats.tables.header_row import MAX_TITLES, find_header, schema_under
from tracecrf.readers.formats.tables.headerless import (
    HIGHEST_COMMON_CALL,
    find_bare_schema,
    is_index,
    is_marker,
)
from tracecrf.readers.formats.tables.json_records import (
    LAUREL_PREFIX,
    MAX_FIELDS,
    JsonRecords,
    JsonTable,
    field_paths,
    look_up,
)
from tracecrf.readers.formats.tables.meanings import (
    EXIT_EVENT,
    is_call,
    is_call_name,
    is_call_number,
    is_label_word,
    share,
    words_of,
)
from tracecrf.readers.formats.tables.schema import Schema, find_schema
from tracecrf.readers.formats.tracee import Tracee
from tracecrf.readers.options import Options
from tracecrf.readers.pipeline.parser import NoCapture, Parser, Unrecognised, Vocabulary, decode

Maker = Callable[[Vocabulary], Parser]

PLAIN_FORMS: dict[str, type[Parser]] = {"unm": Unm, "sequence": Sequence, "lines": TracePerLine}
SAMPLE_ROWS = 100
JSON_START = re.compile(r'[\[\s\x1e]*\{\s*("|$)')
PAIR = re.compile(r"""[\s"'\[]*(\d{1,18})(?:\.0)?[\s,;|"']+(-?[\w.]+)[\s,;|"'\]]*""", re.ASCII)
FIGURE = re.compile(r"[-\d.e]+|nan|inf", re.IGNORECASE)
WORD_CHARACTERS = string.ascii_letters + string.digits + "_.-"
NUMBERED = re.compile(r"[-\d.]*")
LATEST_PID = 10**9


class Choice(NamedTuple):
    make: Maker
    first: int = 0
    """The line of the sample where the parser starts."""


def choose_form(lines: list[str], options: Options, whole: bool) -> Choice | None:
    """None if the lines are no form at all. Unless they are a `whole` sample, more may follow at once."""
    if options.format in PLAIN_FORMS:
        return Choice(PLAIN_FORMS[options.format]) if whole else None
    if (first := find_json(lines)) is not None:
        return _choose_json(lines, first, options)
    if options.format not in (None, "table"):
        return None
    if found := find_header(lines, options.columns):
        first, header = found
        if first == len(lines) - 1 and not whole:
            return None
        schema = schema_under(header, lines[first + 1 :], options.columns)
        return Choice(_delimited(schema, header.delimiter, options), first)
    first = _count_titles(lines)
    body = lines[first:]
    # Names are for the tables among the files. With nothing above its data, this one is not meant.
    if options.columns and (first or any(map(NUMBERED.fullmatch, options.columns.values()))):
        if "call" not in options.columns:
            raise Unrecognised("no header was found, so --columns must give the calls too, as call=NUMBER")
        delimiter = next(iter(_delimiters(body)), " ")
        schema = find_schema([], split_sample(body, delimiter), options.columns)
        return Choice(_delimited(schema, delimiter, options), first)
    if first > max(3, len(body)) or (first and len(words_of(" ".join(body[:4]))) < 4):
        return None
    if re.match(r"\[\s*\[", "".join(line[:20].strip() for line in body[:2])):
        raise Unrecognised("a list of lists; put each trace on a line of its own, as with `jq -c '.[]'`")
    make = _choose_pairs(body, whole) or _choose_bare(list(map(_abridge, body)), options)
    return Choice(make, first) if make else None


def _delimited(schema: Schema, delimiter: str, options: Options) -> Maker:
    return partial(Delimited, schema=schema, delimiter=delimiter, positions=options.positions)


def is_one_trace(line: bytearray) -> bool:
    """Whether a file of this one line can be nothing else. Data sets have thousands, so this is quick."""
    firsts, lasts = decode(bytes(line[:200])).split()[:8], decode(bytes(line[-40:])).split()
    if len(firsts) < 3 or any(mark in line for mark in b",;|\t") or any(map(is_label_word, lasts[-1:])):
        return False
    return all(map(is_call_number if firsts[0].isdecimal() else is_call_name, firsts[:-1]))


def _abridge(line: str) -> str:
    """A long line without its middle, which can only be more calls."""
    if len(line) < 20_000:
        return line
    return line[:8000].rstrip(WORD_CHARACTERS) + line[-2000:].lstrip(WORD_CHARACTERS)[1:]


def is_mostly_calls(line: str) -> bool:
    return share(list(map(is_call, words_of(line, 20)))) > 0.5


def find_json(lines: list[str]) -> int | None:
    """The line where objects start, which may be an array's opening bracket."""
    starts = (
        JSON_START.match(line + following[:100]) or LAUREL_PREFIX.match(line)
        for line, following in zip(lines[:4], [*lines[1:5], ""], strict=False)
    )
    return next((at for at, start in enumerate(starts) if start), None)


def _choose_json(lines: list[str], first: int, options: Options) -> Choice | None:
    indented = any(line.strip("[ \t") == "{" for line in lines[first : first + 2])
    records = JsonRecords(indented).split(lines[first:], 1)[0][:SAMPLE_ROWS]
    if not records:
        return None
    for source in (Laurel, Auditbeat, Journal) if options.format in (None, "audit") else ():
        if any(map(source.writes, records)):
            return Choice(partial(source, indented=indented), first)
    fields = dict.fromkeys(path for record in records for path in islice(field_paths(record), MAX_FIELDS))
    paths = list(fields)[:MAX_FIELDS]
    rows = [[text_of(look_up(record, path)) for path in paths] for record in records]
    wrapped = [
        value
        for value in records[0].values()
        if isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)
    ]
    try:
        schema = find_schema([".".join(path) for path in paths], rows, options.columns)
    except NoCapture:
        if wrapped:
            raise Unrecognised(
                "JSON with its records inside an object; take them out with `jq -c '.KEY[]'`"
            ) from None
        raise
    if any(
        isinstance(look_up(records[0], paths[at]), list)
        for role, at in schema.columns.items()
        if role == "process"
    ):
        raise Unrecognised("JSON with a list for each column; write an object for each row instead")
    if options.format not in (None, "table", schema.sensor):
        return None
    return Choice(
        partial(
            {"sysdig": SysdigJson, "tracee": Tracee}.get(
                "" if schema.trace_per_row else schema.sensor, JsonTable
            ),
            schema=schema,
            paths=paths,
            indented=indented,
            positions=options.positions,
        ),
        first,
    )


def _count_titles(lines: list[str]) -> int:
    """The lines at the top with far fewer calls among their words than the rest have."""
    shares = [share(list(map(is_call, words_of(line, 20)))) for line in lines[: 2 * MAX_TITLES]]
    usual = median(sorted(shares)[len(shares) // 2 :])
    return next((at for at, found in enumerate(shares) if found > usual / 2 or PAIR.fullmatch(lines[at])), 0)


def _choose_pairs(lines: list[str], whole: bool) -> type[Parser] | None:
    lines = [line for line in lines if re.search(r"\w", line)]
    pairs = [match.groups() for line in lines if len(line) < 200 and (match := PAIR.fullmatch(line))]
    if not pairs or len(pairs) < 2 / 3 * len(lines):
        return None
    pids, calls = [pid for pid, _ in pairs], [call for _, call in pairs]
    is_named = share(list(map(is_call_name, calls))) >= 0.5
    if not is_named and share(list(map(is_call_number, calls))) < 0.75:
        if share([bool(FIGURE.fullmatch(call)) for call in calls]) > 0.5:
            raise Unrecognised(
                "pairs of figures, such as a plot's points; if they are calls, pass --format unm"
            )
        return None
    could_be_calls = not is_named and max(map(int, pids)) <= HIGHEST_COMMON_CALL
    if len(lines) == 1:
        return Sequence if whole and could_be_calls else Unm if whole or int(pids[0]) > 1 else None
    if is_named and is_index(pids):
        return None
    never_repeats = len(set(pids)) == len(pids) >= (3 if is_index(pids) else 4)
    is_restless = len(set(pids)) >= 5 and len(list(groupby(pids))) > 0.75 * len(pids)
    is_labelled = len(set(pids)) > 2 and len(calls) >= 8 and set(calls) <= {"0", "1"}
    if never_repeats or (could_be_calls and (is_restless or is_labelled)) or min(map(int, pids)) > LATEST_PID:
        raise Unrecognised(
            "two columns with no header, of which the first does not behave like a PID; pass --format unm"
            " if it is one, or else say which column holds the calls, as --columns call=2"
        )
    return Unm


def _delimiters(lines: list[str]) -> list[str]:
    """Those that most lines have. The rarest comes first, as it parts the calls from their id or label."""
    trimmed = [re.sub(r"[,;|\t] +", lambda gap: gap[0][0], line[:4000].strip()) for line in lines[:20]]
    counts = {delimiter: median(line.count(delimiter) for line in trimmed) for delimiter in DELIMITERS}
    return sorted((delimiter for delimiter in counts if counts[delimiter] >= 1), key=counts.__getitem__)


def _choose_bare(lines: list[str], options: Options) -> Maker | None:
    for delimiter in _delimiters(lines) or [" "]:
        rows = [row for row in split_sample(lines, delimiter) if any(row)]
        for row in rows:
            while not row[-1]:
                row.pop()
        if rows and (schema := find_bare_schema(rows)):
            return _plain_form(schema) or _delimited(schema, delimiter, options)
    words = [word for line in lines for word in words_of(line, 40)]
    if share([word.isidentifier() for word in words]) > 0.9 and len(set(words)) <= len(words) / 2:
        raise Unrecognised(
            "names that are not Linux's calls; for another system's, pass --format sequence or --format lines"
        )
    return None


def _plain_form(schema: Schema) -> type[Parser] | None:
    """The scanner for a file of nothing but calls."""
    if schema.trace_per_row:
        return None if schema.columns else TracePerLine if len(schema.sample) > 1 else OneLine
    has_markers = any(is_marker(cell) or EXIT_EVENT.fullmatch(cell) for cell in schema.cells("call"))
    return Sequence if schema.columns == {"call": 0} and not has_markers else None
