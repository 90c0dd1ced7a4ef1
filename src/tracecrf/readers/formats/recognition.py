"""Tells a file's format from its first lines. `FORMATS` lists every way to do so."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.files.text import undecorate
from tracecrf.readers.formats import foreign, samples
from tracecrf.readers.formats.audit.parser import Audit
from tracecrf.readers.formats.perf import PerfTrace
from tracecrf.readers.formats.plain import OneLine, Sequence, TracePerLine, Unm
from tracecrf.readers.formats.samples import SAMPLE_ROWS, Sample
from tracecrf.readers.formats.strace.parser import Strace
from tracecrf.readers.formats.sysdig.details import SysdigJson
from tracecrf.readers.formats.sysdig.parser import Sysdig
from tracecrf.readers.formats.tables.cells import is_comment
from tracecrf.readers.formats.tables.header_row import names_calls
from tracecrf.readers.formats.tables.json_records import JsonTable
from tracecrf.readers.formats.tracee import Tracee
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.parser import SIGNATURE, NoCapture, Parser, Unrecognised, check_length, decode


class Format(NamedTuple):
    name: str
    """As `--format` has it."""
    by_line: type[Parser] | None = None
    """The parser of a tracer's log, which `recognises` any one line of it."""
    by_sample: Callable[[Sample], Parser | None] | None = None
    """Looks at the first lines together, if none of them is a tracer's."""
    by_name: type[Parser] | None = None
    """The parser that `--format` calls for, whatever the lines look like."""


FORMATS = [
    Format("audit", Audit, samples.find_audit_json),
    Format("perf", PerfTrace),
    Format("strace", Strace),
    Format("sysdig", Sysdig, partial(samples.find_json_table, SysdigJson)),
    Format("tracee", by_sample=partial(samples.find_json_table, Tracee)),
    Format("table", by_sample=partial(samples.find_json_table, JsonTable)),
    Format("table", by_sample=samples.find_table),
    Format("unm", by_sample=samples.find_pairs, by_name=Unm),
    Format("table", by_sample=samples.find_bare_calls),
    Format("lines", by_name=TracePerLine),
    Format("sequence", by_name=Sequence),
]
"""The first that answers wins."""

MAX_PREAMBLE_LINES = 1000
MAX_PREAMBLE_SIZE = 16 << 20
LINE_SAMPLE = 2048
"""A log's line is judged by this many bytes."""
SAMPLE_SIZE = 1 << 20
MAX_ROW_SIZE = 16 << 20
"""A longer line is judged by its start, so it can be a trace but have no label after it."""
ONE_PROCESS = re.compile(rb"(\d{1,9})[ \t]+\d{1,4}[ \t]*\n(?:\1[ \t]+\d{1,4}[ \t]*\n){7}")
SYSTEM_LOG = re.compile(
    rb"(<\d+>)?(\[ *\d+\.\d+\] |\[\w{3} \w{3} |\w{3} +\d\d? \d\d:\d\d:\d\d |\d{4}-\d\d-\d\dT\S+ \S+ \S+: )"
)
BINARY = re.compile(rb"[\x00-\x06]")
COMMENTED_HEADER = re.compile(rb"# ?\w+([,;\t]\w+)+")
"""As NumPy writes one."""


def format_names() -> str:
    return ", ".join(sorted({known.name for known in FORMATS}))


def log_parser(line: bytes) -> type[Parser] | None:
    return next((parser for _, parser, *_ in FORMATS if parser and parser.recognises(line)), None)


def check_format(name: str | None) -> str | None:
    if name is not None and not any(known.name == str(name).lower() for known in FORMATS):
        raise TracecrfError(f"unknown format '{printable(str(name))}': choose one of {format_names()}")
    return name and name.lower()


class Recogniser:
    """Takes lines until one is a tracer's, or until they make a sample that shows the format."""

    def __init__(self, context: ParserContext) -> None:
        self._context, self._text = context, bytearray()
        self._start = self._next_line = 0
        """Where the parser's first line begins, and the first line that has not been looked at."""
        self._formats = [known for known in FORMATS if context.format in (None, known.name)]
        self._named = self._formats[0].by_name if context.format else None
        self._is_undirected = context.format is None and not context.columns
        self._lines = self._binary_lines = 0
        self._sample: list[str] = []
        self._starts: list[int] = []
        self._heads: list[bytes] = []
        """How the first lines begin, to name the tool that wrote them."""
        self._has_header = self._is_judged = False
        self._advice: Unrecognised | None = None
        """Why the sample was refused. It is raised only if no later line turns out to be a tracer's."""

    def feed(self, text: bytes) -> Parser | None:
        searched = len(self._text)
        self._text += text
        if self._is_undirected and searched < 256 and ONE_PROCESS.match(self._text):
            return Unm(self._context)  # A shortcut for data sets, which have thousands of such files.
        while (stop := self._text.find(b"\n", max(self._next_line, searched))) >= 0:
            if parser := self._take_line(stop):
                return parser
        check_length(length := len(self._text) - self._next_line, "a line")
        is_json = self._text.find(b"{", self._next_line, self._next_line + 8) >= 0
        return self.settle(final=True) if length > MAX_ROW_SIZE and not is_json else None

    def hand_over(self, parser: Parser) -> bytes:
        """The text from the parser's first line on. The lines above that are skipped."""
        for number, line in parser.numbered_lines(bytes(self._text[: self._start])):
            if line.strip(' \t,;-"') not in ("", SIGNATURE.decode()):
                is_title = line.startswith("#") or not parser.fragment.search(line.strip(" \t\v\f").encode())
                parser.skip(ev.COMMENT if is_title else ev.DAMAGED, number)
        text, self._text = self._text[self._start :], bytearray()
        return bytes(text)

    def settle(self, final: bool) -> Parser | None:
        """The format, if it is clear now that no more lines are coming for a while or, if `final`, at all."""
        if not final:
            return self._judge(whole=False)
        is_one_line = self._text.find(b"\n") in (-1, len(self._text) - 1)
        if self._is_undirected and is_one_line and samples.is_one_trace(self._text):
            return OneLine(self._context)
        parser = self._take_line(len(self._text)) if self._next_line < len(self._text) else None
        if not (parser := parser or self._judge(whole=True)) and self._text.strip():
            raise self._refusal()
        return parser

    def _take_line(self, stop: int) -> Parser | None:
        start, self._next_line = self._next_line, stop + 1
        line = undecorate(bytes(self._text[start:stop]))
        head = line[:LINE_SAMPLE].strip()
        self._lines += not SYSTEM_LOG.match(head)
        is_sampling = len(self._sample) > self._binary_lines and not self._is_judged
        is_too_far = self._lines > MAX_PREAMBLE_LINES + 1 or start > MAX_PREAMBLE_SIZE
        if start >= 8 * MAX_PREAMBLE_SIZE or (is_too_far and not is_sampling):
            raise self._refusal()
        if head.strip(b' \t,;"'):
            if len(self._heads) < SAMPLE_ROWS:
                self._heads.append(head)
            if not self._has_header and (parser := self._recognise(head)):
                self._start = start
                return parser(self._context)
            if BINARY.search(head):
                self._binary_lines += 1
            elif not is_comment(decode(head[:16])) or COMMENTED_HEADER.fullmatch(head):
                return self._add_to_sample(decode(line), start)
        return None

    def _recognise(self, line: bytes) -> type[Parser] | None:
        wanted = self._context.format
        parser = log_parser(line)
        if parser is Strace and not wanted and any(map(foreign.is_like_strace, self._heads)):
            raise self._refusal()
        if parser and (self._named or wanted == "table"):
            raise Unrecognised(f"the format is {parser.kind}, and not {wanted}")
        return parser if parser and wanted in (None, parser.kind) else None

    def _add_to_sample(self, line: str, start: int) -> Parser | None:
        if self._named and samples.share_of_calls(line) > 0.5:
            self._start = start
            return self._named(self._context)
        is_header = not self._has_header and names_calls(line, self._context.columns)
        if is_header and Sample(self._sample, self._context, False).json_start is None:
            self._has_header = len(line.split()) > 1 or not line.strip().isalpha() or not self._sample
            if self._has_header and (self._is_judged or len(self._sample) > 10):
                self._sample, self._starts, self._is_judged = [], [], False
        if self._is_judged:
            return None
        self._sample.append(line)
        self._starts.append(start)
        is_indented = self._sample[0].strip("[{ \t") == ""
        has_lines = len(self._sample) >= (10 * SAMPLE_ROWS if is_indented else SAMPLE_ROWS)
        if has_lines or (len(self._sample) > 3 and self._next_line - self._starts[0] > SAMPLE_SIZE):
            return self._judge(whole=True)
        return None

    def _judge(self, whole: bool) -> Parser | None:
        if self._is_judged or len(self._sample) < max(1, self._binary_lines):
            return None
        self._is_judged = whole
        if self._named:
            self._start = self._starts[0]
            return self._named(self._context) if whole else None
        sample = Sample(self._sample, self._context, whole)
        try:
            for known in self._formats:
                if known.by_sample and (parser := known.by_sample(sample)):
                    self._start = self._starts[sample.first]
                    return parser
        except Unrecognised as advice:
            if whole and self._has_header:
                raise
            self._advice = self._advice or (advice if whole else None)
        return None

    def _refusal(self) -> Unrecognised:
        kinds = self._context.format or format_names()
        tool = None if self._advice and self._context.columns else foreign.name_tool(self._heads)
        return tool or self._advice or NoCapture(f"no system calls in a format that we read ({kinds})")
