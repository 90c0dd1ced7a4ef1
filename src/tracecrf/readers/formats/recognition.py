"""Tells a file's format from its first lines.

One line is enough to know a tracer's log by. Any other file is judged by a sample, in `forms.py`.
"""

import re
from contextlib import suppress

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.formats import foreign
from tracecrf.readers.formats.audit.parser import Audit
from tracecrf.readers.formats.forms import (
    PLAIN_FORMS,
    SAMPLE_ROWS,
    Maker,
    choose_form,
    find_json,
    is_mostly_calls,
    is_one_trace,
)
from tracecrf.readers.formats.perf import PerfTrace
from tracecrf.readers.formats.plain import OneLine, Unm
from tracecrf.readers.formats.strace.parser import Strace
from tracecrf.readers.formats.sysdig.parser import Sysdig
from tracecrf.readers.formats.tables.cells import is_comment
from tracecrf.readers.formats.tables.header_row import names_calls
from tracecrf.readers.options import Options
from tracecrf.readers.pipeline.parser import NoCapture, Parser, Unrecognised, decode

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


LOG_FORMATS: tuple[type[Parser], ...] = (Audit, PerfTrace, Strace, Sysdig)
"""The tracers' logs, which one line is enough to tell."""


def format_names() -> list[str]:
    return sorted({*(parser.kind for parser in LOG_FORMATS), *PLAIN_FORMS, "table", "tracee"})


def check_format(name: str | None) -> str | None:
    if name is not None and str(name).lower() not in format_names():
        raise TracecrfError(
            f"unknown format '{printable(str(name))}': choose one of {', '.join(format_names())}"
        )
    return name and name.lower()


def starts_as_log(head: bytes) -> bool:
    line = head.lstrip().partition(b"\n")[0].strip()
    return any(parser.recognises(line) for parser in LOG_FORMATS)


def undecorate(text: bytes) -> bytes:
    """Without the colours of a terminal, the fences of Markdown, and the no-break spaces of a web page."""
    if b"`" in text:
        text = re.sub(rb"(?m)^```\w*$", b"", text)
    if b"\x1b" in text:
        text = re.sub(rb"\x1b\[[0-9;]*m", b"", text)
    return text.replace(b"\xc2\xa0", b" ") if b"\xc2" in text else text


class Recogniser:
    def __init__(self, options: Options) -> None:
        self.text = bytearray()
        self.start = 0
        """Where the parser's first line begins."""
        self._options = options
        self._is_open = options.format is None and not options.columns
        self._next_line = 0
        self._lines = 0
        self._sample: list[str] = []
        self._starts: list[int] = []
        self._heads: list[bytes] = []
        """How the first lines begin, to name the tool that wrote them."""
        self._junk = 0
        self._has_header = False
        self._is_judged = False
        self._advice: Unrecognised | None = None

    def feed(self, text: bytes) -> Maker | None:
        searched = len(self.text)
        self.text += text
        if (
            self._is_open and searched < 256 and ONE_PROCESS.match(self.text)
        ):  # The most common file, at once.
            return Unm
        while (stop := self.text.find(b"\n", max(self._next_line, searched))) >= 0:
            if make := self._take_line(stop):
                return make
        is_json = b"{" in self.text[self._next_line : self._next_line + 8]
        return self.settle(final=True) if self.unfinished > MAX_ROW_SIZE and not is_json else None

    @property
    def unfinished(self) -> int:
        """The length of the line that has not ended."""
        return len(self.text) - self._next_line

    def settle(self, final: bool) -> Maker | None:
        """The format, if it is clear now that no more lines are coming for a while or, if `final`, at all."""
        if not final:
            with suppress(Unrecognised):
                return self._judge(whole=False)
            return None
        is_one_line = self.text.find(b"\n") in (-1, len(self.text) - 1)
        if self._is_open and is_one_line and is_one_trace(self.text):
            return OneLine
        if self._next_line < len(self.text) and (make := self._take_line(len(self.text))):
            return make
        if make := self._judge(whole=True):
            return make
        if self.text.strip():
            raise self._refusal()
        return None

    def _take_line(self, stop: int) -> Maker | None:
        start, self._next_line = self._next_line, stop + 1
        line = undecorate(bytes(self.text[start:stop]))
        head = line[:LINE_SAMPLE].strip()
        self._lines += not SYSTEM_LOG.match(head)
        is_sampling = len(self._sample) > self._junk and not self._is_judged and start < 8 * MAX_PREAMBLE_SIZE
        if not is_sampling and (self._lines > MAX_PREAMBLE_LINES + 1 or start > MAX_PREAMBLE_SIZE):
            raise self._refusal()
        if head.strip(b' \t,;"'):
            if len(self._heads) < SAMPLE_ROWS:
                self._heads.append(head)
            if not self._has_header and (parser := self._recognise(head)):
                self.start = start
                return parser
            if BINARY.search(head):
                self._junk += 1
            elif not is_comment(decode(head[:16])) or COMMENTED_HEADER.fullmatch(head):
                return self._add_to_sample(decode(line), start)
        return None

    def _recognise(self, line: bytes) -> type[Parser] | None:
        wanted = self._options.format
        try:
            parser = next((parser for parser in LOG_FORMATS if parser.recognises(line)), None)
        except Unrecognised as advice:
            self._advice = self._advice or advice
            return None
        if (
            parser
            and parser.kind == "strace"
            and not wanted
            and any(map(foreign.is_like_strace, self._heads))
        ):
            raise self._refusal()
        if parser and wanted not in (None, parser.kind):
            if wanted in (*PLAIN_FORMS, "table"):
                raise Unrecognised(f"the format is {parser.kind}, and not {wanted}")
            return None
        return parser

    def _add_to_sample(self, line: str, start: int) -> Maker | None:
        if self._options.format in PLAIN_FORMS and is_mostly_calls(line):
            self.start = start
            return PLAIN_FORMS[self._options.format]
        if (
            not self._has_header
            and names_calls(line, self._options.columns)
            and not (self._sample and find_json(self._sample) is not None)
        ):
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

    def _judge(self, whole: bool) -> Maker | None:
        if self._is_judged or len(self._sample) < max(1, self._junk):
            return None
        self._is_judged = whole
        try:
            choice = choose_form(self._sample, self._options, whole)
        except Unrecognised as advice:
            if not whole:
                return None
            choice, self._advice = None, self._advice or advice
            if self._has_header:
                raise
        if choice:
            self.start = self._starts[choice.first]
        return choice.make if choice else None

    def _refusal(self) -> Unrecognised:
        kinds = self._options.format or ", ".join(format_names())
        is_users = self._advice and self._options.columns
        return (
            (None if is_users else foreign.name_tool(self._heads))
            or self._advice
            or NoCapture(f"no system calls in a format that we read ({kinds})")
        )
