"""Tells the form of a file whose lines do not name their tool: JSON, a table, or bare calls.

Each `find_` function looks at a sample of the first lines. A file that could be two forms is refused, with
the option that settles it.
"""

import re
import string
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count, groupby, islice
from statistics import median

from tracecrf.readers.formats.audit.json_logs import Auditbeat, Journal, Laurel
from tracecrf.readers.formats.plain import OneLine, Sequence, TracePerLine, Unm
from tracecrf.readers.formats.tables import json_records as js
from tracecrf.readers.formats.tables import meanings
from tracecrf.readers.formats.tables.cells import text_of, trimmed
from tracecrf.readers.formats.tables.delimited import DELIMITERS, Delimited, split_sample
from tracecrf.readers.formats.tables.header_row import MAX_TITLES, find_header, schema_under
from tracecrf.readers.formats.tables.headerless import HIGHEST_COMMON_CALL, find_bare_schema, is_index
from tracecrf.readers.formats.tables.meanings import is_call, is_call_name, share, words_of
from tracecrf.readers.formats.tables.schema import Schema, find_schema
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.parser import NoCapture, Parser, Unrecognised, decode

SAMPLE_ROWS = 100
JSON_START = re.compile(r'[\[\s\x1e]*\{\s*("|$)')
PAIR = re.compile(r"""[\s"'\[]*(\d{1,18})(?:\.0)?[\s,;|"']+(-?[\w.]+)[\s,;|"'\]]*""", re.ASCII)
FIGURE = re.compile(r"[-\d.e]+|nan|inf", re.IGNORECASE)
WORD_CHARACTERS = string.ascii_letters + string.digits + "_.-"
NUMBERED = re.compile(r"[-\d.]*")
LATEST_PID = 10**9


@dataclass
class Sample:
    lines: list[str]
    context: ParserContext
    is_whole: bool
    """If not, more lines may follow at once."""

    @cached_property
    def json_start(self) -> int | None:
        """The line where objects start, which may be an array's opening bracket."""
        for at, line in enumerate(self.lines[:4]):
            start = line + "".join(self.lines[at + 1 : at + 2])[:100]
            if JSON_START.match(start) or js.LAUREL_PREFIX.match(line):
                return at
        return None

    @cached_property
    def first(self) -> int:
        """The line where the parser starts."""
        return self.titles if self.json_start is None else self.json_start

    @cached_property
    def is_indented(self) -> bool:
        return any(line.strip("[ \t") == "{" for line in self.lines[self.json_start :][:2])

    @cached_property
    def records(self) -> list[js.JsonObject]:
        lines = [] if self.json_start is None else self.lines[self.json_start :]
        return js.JsonRecords(self.is_indented).split(enumerate(lines))[0][:SAMPLE_ROWS]

    @cached_property
    def json_columns(self) -> tuple[list[js.FieldPath], Schema]:
        fields = (path for record in self.records for path in islice(js.field_paths(record), js.MAX_FIELDS))
        paths, first = list(dict.fromkeys(fields))[: js.MAX_FIELDS], self.records[0]
        rows = [[text_of(js.look_up(record, path)) for path in paths] for record in self.records]
        try:
            schema = find_schema([".".join(path) for path in paths], rows, self.context.columns)
        except NoCapture:
            lists = [value for value in first.values() if isinstance(value, list) and len(value) > 1]
            if any(isinstance(items[0], dict) for items in lists):
                advice = "JSON with its records inside an object; take them out with `jq -c '.KEY[]'`"
                raise Unrecognised(advice) from None
            raise
        process = schema.columns.get("process")
        if process is not None and isinstance(js.look_up(first, paths[process]), list):
            raise Unrecognised("JSON with a list for each column; write an object for each row instead")
        return paths, schema

    @cached_property
    def titles(self) -> int:
        """The lines at the top with far fewer calls among their words than the rest have."""
        shares = list(map(share_of_calls, self.lines[: 2 * MAX_TITLES]))
        usual = median(sorted(shares)[len(shares) // 2 :])
        is_data = (part > usual / 2 or PAIR.fullmatch(self.lines[at]) for at, part in enumerate(shares))
        return next(compress(count(), is_data), 0)

    @cached_property
    def body(self) -> list[str]:
        """The lines below the titles, if they are text and enough to judge by."""
        body = self.lines[self.titles :]
        is_thin = self.titles > max(3, len(body)) or (self.titles and len(words_of(" ".join(body[:4]))) < 4)
        return [] if is_thin or self.json_start is not None else body


def find_audit_json(sample: Sample) -> Parser | None:
    for source in Laurel, Auditbeat, Journal:
        if any(map(source.writes, sample.records)):
            return source(sample.context, sample.is_indented)
    return None


def find_json_table(parser: type[js.JsonTable], sample: Sample) -> Parser | None:
    if not sample.records:
        return None
    paths, schema = sample.json_columns
    if parser is not js.JsonTable and (schema.sensor != parser.kind or schema.trace_per_row):
        return None
    return parser(sample.context, schema, paths, sample.is_indented)


def find_table(sample: Sample) -> Parser | None:
    """One with a header, or with columns that the user has numbered."""
    lines, chosen = sample.lines, sample.context.columns
    if sample.json_start is not None:
        return None
    if found := find_header(lines, chosen):
        sample.first, header = found
        if sample.first == len(lines) - 1 and not sample.is_whole:
            raise Unrecognised("a header with no rows")
        schema = schema_under(header, lines[sample.first + 1 :], chosen)
        return Delimited(sample.context, schema, header.delimiter)
    # Columns that are given by name apply only to files that could have a header.
    if not chosen or not (sample.titles or any(map(NUMBERED.fullmatch, chosen.values()))):
        return None
    if "call" not in chosen:
        raise Unrecognised("no header was found, so --columns must give the calls too, as call=NUMBER")
    body = lines[sample.titles :]
    delimiter = _delimiters(body)[0]
    return Delimited(sample.context, find_schema([], split_sample(body, delimiter), chosen), delimiter)


def find_pairs(sample: Sample) -> Parser | None:
    """Lines of a PID and a call."""
    if re.match(r"\[\s*\[", "".join(line[:20].strip() for line in sample.body[:2])):
        raise Unrecognised("a list of lists; put each trace on a line of its own, as with `jq -c '.[]'`")
    lines = [line for line in sample.body if re.search(r"\w", line)]
    pairs = [match.groups() for line in lines if len(line) < 200 and (match := PAIR.fullmatch(line))]
    if not pairs or len(pairs) < 2 / 3 * len(lines):
        return None
    pids, calls = [pid for pid, _ in pairs], [call for _, call in pairs]
    is_named = share(calls, is_call_name) >= 0.5
    if not is_named and share(calls, meanings.is_call_number) < 0.75:
        if share(calls, FIGURE.fullmatch) > 0.5:
            raise Unrecognised(
                "pairs of figures, such as a plot's points; if they are calls, pass --format unm"
            )
        return None
    could_be_calls = not is_named and max(map(int, pids)) <= HIGHEST_COMMON_CALL
    if len(lines) == 1:
        make = Sequence if sample.is_whole and could_be_calls else Unm
        return make(sample.context) if sample.is_whole or int(pids[0]) > 1 else None
    if is_named and is_index(pids):
        return None
    never_repeats = len(set(pids)) == len(pids) >= (3 if is_index(pids) else 4)
    keeps_changing = len(set(pids)) >= 5 and len(list(groupby(pids))) > 0.75 * len(pids)
    is_labelled = len(set(pids)) > 2 and len(calls) >= 8 and set(calls) <= {"0", "1"}
    is_time = min(map(int, pids)) > LATEST_PID
    if never_repeats or is_time or (could_be_calls and (keeps_changing or is_labelled)):
        raise Unrecognised(
            "two columns with no header, of which the first does not behave like a PID; pass --format unm"
            " if it is one, or else say which column holds the calls, as --columns call=2"
        )
    return Unm(sample.context)


def find_bare_calls(sample: Sample) -> Parser | None:
    """Calls, and perhaps an id or a label beside them."""
    if not (lines := list(map(_abridge, sample.body))):
        return None
    for delimiter in _delimiters(lines):
        rows = [trimmed(row) for row in split_sample(lines, delimiter) if any(row)]
        if not rows or not (schema := find_bare_schema(rows)):
            continue
        if schema.trace_per_row and not schema.columns:
            return (TracePerLine if len(rows) > 1 else OneLine)(sample.context)
        calls = schema.cells("call")
        has_markers = any(map(meanings.is_marker, calls)) or any(map(meanings.EXIT_EVENT.fullmatch, calls))
        if schema.columns == {"call": 0} and not has_markers:
            return Sequence(sample.context)
        return Delimited(sample.context, schema, delimiter)
    words = [word for line in lines for word in words_of(line, 40)]
    if share(words, str.isidentifier) > 0.9 and len(set(words)) <= len(words) / 2:
        raise Unrecognised(
            "names that are not Linux's calls; for another system's, pass --format sequence or --format lines"
        )
    return None


def is_one_trace(line: bytearray) -> bool:
    """Whether a file of this one line can be nothing else. Data sets have thousands, so this is quick."""
    firsts, lasts = decode(bytes(line[:200])).split()[:8], decode(bytes(line[-40:])).split()
    has_label = any(map(meanings.is_label_word, lasts[-1:]))
    if len(firsts) < 3 or has_label or any(mark in line for mark in b",;|\t"):
        return False
    return all(map(meanings.is_call_number if firsts[0].isdecimal() else is_call_name, firsts[:-1]))


def share_of_calls(line: str) -> float:
    return share(words_of(line, 20), is_call)


def _abridge(line: str) -> str:
    """A long line without its middle, which can only be more calls."""
    if len(line) < 20_000:
        return line
    return line[:8000].rstrip(WORD_CHARACTERS) + line[-2000:].lstrip(WORD_CHARACTERS)[1:]


def _delimiters(lines: list[str]) -> list[str]:
    """Those that most lines have. The rarest comes first, as it parts the calls from their id or label."""
    starts = [re.sub(r"[,;|\t] +", lambda gap: gap[0][0], line[:4000].strip()) for line in lines[:20]]
    counts = {delimiter: median(line.count(delimiter) for line in starts) for delimiter in DELIMITERS}
    return sorted((mark for mark in counts if counts[mark] >= 1), key=counts.__getitem__) or [" "]
