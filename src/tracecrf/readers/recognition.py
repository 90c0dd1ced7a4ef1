"""Tells a file's format from its first usable lines."""

import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path

from tracecrf.errors import TracecrfError
from tracecrf.readers.parser import Parser, Unrecognised

MAX_PREAMBLE_LINES = 1000
SAMPLE_SIZE = 2048
"""A line is judged by this many bytes."""

BINARY_CAPTURES = {
    (b"\x0a\x0d\x0d\x0a",): "a binary sysdig or pcapng capture; for sysdig, run `sysdig -r FILE > FILE.txt`",
    (b"\xd4\xc3\xb2\xa1", b"\xa1\xb2\xc3\xd4", b"\x4d\x3c\xb2\xa1"): (
        "a packet capture, which holds no system calls; record with `strace -f -o FILE COMMAND`"
    ),
    (b"PERFILE2", b"\x17\x08\x44tracing", b"\xc1\x1f\xfc\xc1"): (
        "a binary perf, ftrace or LTTng capture; record with `strace -f -o FILE COMMAND`"
    ),
    (b"LPKSHHRH",): "a binary systemd journal; export the audit log with `ausearch --raw > FILE`",
    (b"\x28\xb5\x2f\xfd",): "compressed with Zstandard; unpack it with `zstd -d FILE`",
    (b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07"): "a 7-Zip or RAR archive; unpack it with `7z x FILE`",
}
MAGIC_SIZE = 4
_BINARY_MAGIC = tuple(magic for magics in BINARY_CAPTURES for magic in magics)


@cache
def formats() -> list[type[Parser]]:
    parsers = [
        member
        for module in pkgutil.iter_modules([str(Path(__file__).parent)])
        if module.name.startswith("format_")
        for member in vars(import_module(f"{__package__}.{module.name}")).values()
        if isinstance(member, type) and issubclass(member, Parser) and member.__module__.endswith(module.name)
    ]
    return sorted(parsers, key=lambda parser: (parser.precedence, parser.__name__))


def formats_of_kind(kind: str | None) -> list[type[Parser]]:
    if kind is None:
        return formats()
    chosen = [parser for parser in formats() if parser.kind == kind]
    if not chosen:
        kinds = ", ".join(sorted({parser.kind for parser in formats()}))
        raise TracecrfError(f"unknown format {kind!r}: choose one of {kinds}")
    return chosen


def refuse_binary(head: bytes) -> None:
    if head.startswith(_BINARY_MAGIC):
        raise Unrecognised(next(why for magics, why in BINARY_CAPTURES.items() if head.startswith(magics)))


def undecorate(text: bytes) -> bytes:
    """Without the colours of a terminal, and the no-break spaces of a web page."""
    if b"\x1b" in text:
        text = re.sub(rb"\x1b\[[0-9;]*m", b"", text)
    return text.replace(b"\xc2\xa0", b" ") if b"\xc2" in text else text


class Recogniser:
    """Lines vote for the first format that recognises them, until one format has the votes it needs."""

    def __init__(self, candidates: list[type[Parser]]) -> None:
        self.text = bytearray()
        self.start = 0
        """Where the first recognised line begins."""
        self.candidates = candidates
        self._votes: dict[type[Parser], int] = {}
        self._ballots: list[bytes] = []
        self._next_line = 0
        self._lines = 0
        self._strangers = 0
        self._doubts = 0
        self._advice: Unrecognised | None = None

    def feed(self, text: bytes) -> type[Parser] | None:
        searched = len(self.text)
        self.text += text
        while self._next_line < len(self.text):
            start = self._next_line
            stop = self.text.find(b"\n", max(start, searched))
            if stop < 0 and len(self.text) - start <= SAMPLE_SIZE:
                break
            parser, votes = self._vote(start, stop if stop >= 0 else len(self.text))
            if parser and parser.votes_needed == 1:
                return parser
            if parser and votes >= parser.votes_needed + self._doubts and not self._advice:
                return parser
            if stop < 0:
                break
            self._count(parser, start, stop)
        return None

    def settle(self, final: bool) -> type[Parser] | None:
        """The likeliest format, as no more lines are coming for now."""
        if final and not self.text.endswith(b"\n"):
            parser = self.feed(b"\n")
            self.text.pop()
            if parser:
                return parser
        best = max(self._votes, key=self._votes.__getitem__, default=None)
        if (
            best is not None
            and self._votes[best] > self._doubts
            and self._strangers <= 3
            and not self._advice
        ):
            return best.settle(self._ballots) if final else best
        if final and self.text.strip():
            raise self._refusal()
        return None

    def _vote(self, start: int, stop: int) -> tuple[type[Parser] | None, int]:
        line = undecorate(bytes(self.text[start : min(stop, start + SAMPLE_SIZE)])).strip()
        try:
            for parser in self.candidates:
                if parser.recognises(line):
                    if not self._votes or parser.votes_needed == 1:
                        self.start = start
                    weight = parser.votes_needed if stop - start > SAMPLE_SIZE else 1
                    return parser, self._votes.get(parser, 0) + weight
        except Unrecognised as advice:
            self._advice = self._advice or advice
        return None, 0

    def _count(self, parser: type[Parser] | None, start: int, stop: int) -> None:
        self._next_line = stop + 1
        self._lines += 1
        line = bytes(self.text[start:stop])
        if parser:
            self._votes[parser] = self._votes.get(parser, 0) + 1
            self._ballots.append(line)
        elif line.strip(b" \t,;") and not line.startswith(b"#"):
            self._strangers += 1
            self._doubts += bool(self._votes)
        if self._lines > MAX_PREAMBLE_LINES or self._next_line > 1 << 24:
            raise self._refusal()

    def _refusal(self) -> Unrecognised:
        kinds = ", ".join(sorted({parser.kind for parser in self.candidates}))
        return self._advice or Unrecognised(f"no system calls in a format that we read ({kinds})")
