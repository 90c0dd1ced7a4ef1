"""strace's text, under any mix of its output options."""

import math
import re
from collections.abc import Iterator

from tracecrf.readers.calls import KNOWN_CALLS, call_name
from tracecrf.readers.formats.foreign import is_like_strace, name_tool
from tracecrf.readers.formats.strace import lines
from tracecrf.readers.formats.strace.details import read_detail
from tracecrf.readers.formats.strace.owners import Owners
from tracecrf.readers.objects import Memo
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events, Spans
from tracecrf.readers.pipeline.parser import Parser, Unrecognised
from tracecrf.readers.pipeline.words import copy_of, known_calls, texts_of
from tracecrf.traces import Object

LINES_TO_CHECK = 30
LINES_TO_EXIT = 200
"""In a stream that never rests, an exit is taken as real this many lines later."""
LINE = re.compile(
    rb"(?P<prefix>(?:\[pid +\d+<[^>]*>\] *|\[[^\]]*\] *|\d+<[^>]*> *|\d[\d:.]*[ \t]+|\(\+ *[\d.]+\) *){0,7})"
    rb"(?:(?P<call>\w+)\((?P<result>.*\)\s+= [-?\d]|.* \.\.\.>$)?"
    rb"|<\.\.\. \w+ resumed>|\+\+\+ (exited|killed|attached|only calls|io_uring f|lost \d)|--- sig)"
)
ATTACHED = re.compile(rb"(?:\S*strace: )?(process \d+ attached|attach: ptrace\()")


class Strace(Parser):
    kind = "strace"
    block_size = ev.BLOCK_SIZE
    is_recording = has_arguments = True
    stray_results = ev.STRAY_RESULT
    fragment = re.compile(rb"[\x00-\x06]|\) += |^(\d+ +|\[pid ).*\w\(")

    def __init__(self, context: ParserContext) -> None:
        super().__init__(context)
        self._owners = Owners(self)
        self._lines_to_check = LINES_TO_CHECK
        self._foreign_lines: list[bytes] = []
        self._details = Memo(read_detail)

    @staticmethod
    def recognises(line: bytes) -> bool:
        line = line.lower()
        if match := LINE.match(line):
            if not match["call"]:
                return True
            return match["call"].decode() in KNOWN_CALLS or bool(match["prefix"] and match["result"])
        return ATTACHED.match(line) is not None

    @staticmethod
    def call_name(word: str, architecture: str | None) -> str:
        # strace's spelling of a call that is newer than itself.
        if match := re.fullmatch(r"syscall_(?:0x([0-9a-f]+)|([0-9]+))", word):
            word = match[2] or str(int(match[1], 16))
        return call_name(word, architecture)

    def parse(self, text: bytes) -> Iterator[Events]:
        if self._lines_to_check:
            self._refuse_other_tools(text)
        events, spans = self.scan_lines(lines.scan_strace, text, *known_calls())
        if len(spans):
            self._read_spans(text, spans)
        self.only_objects, has_pids = bool(self.state[lines.ONLY_OBJECTS]), self.state[lines.PID_COLUMN] == 1
        yield events if has_pids else self._owners.assign(events, self.is_call(events, "execve"))

    def _read_spans(self, text: bytes, spans: Spans) -> None:
        keys, is_text = spans[:, ev.KEY], spans[:, ev.KIND] == lines.TEXT
        details = map(self._details.__getitem__, texts_of(text, spans[is_text]))
        self.details.update(zip(keys[is_text].tolist(), details, strict=True))
        paths = copy_of(text, spans[~is_text], as_lines=True)[0].decode().split("\n")[:-1]
        self.details.update(zip(keys[~is_text].tolist(), paths, strict=True))
        for key in keys[spans[:, ev.KIND] == lines.WRITE].tolist():
            self.details[key] = Object("write", str(self.details[key]))

    def _refuse_other_tools(self, text: bytes) -> None:
        """ltrace and truss may begin with a line such as `close(3) = 0`, but never with an execve."""
        first = text.split(b"\n", self._lines_to_check)[:-1]
        if self._lines_to_check == LINES_TO_CHECK and b"execve(" in first[0]:
            self._lines_to_check = 0
            return
        self._lines_to_check -= len(first)
        self._foreign_lines += filter(is_like_strace, (line[:2048].strip() for line in first))
        if len(self._foreign_lines) >= 3:
            raise name_tool(self._foreign_lines) or Unrecognised("not strace's log")

    def release(self, final: bool) -> Iterator[Events]:
        if final and self.state[lines.OPEN_LINE]:
            self.skip(ev.CUT_OFF, self.state.item(lines.OPEN_LINE))
        is_quiet = final or self.stayed_idle()
        yield self._owners.release(math.inf if is_quiet else self.lines_read - LINES_TO_EXIT)

    def process_name(self, process: int) -> str:
        return str(process) if process >= 0 else self._owners.names.get(process, "")
