"""Reads one capture from bytes that come in pieces. Files and live streams both go through here."""

import codecs
import json
import re
from collections.abc import Iterator

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.assembly import Assembler, Batch
from tracecrf.readers.options import Options
from tracecrf.readers.parser import (
    ACTION,
    BLOCK_SIZE,
    COMMENT,
    CUT_OFF,
    DAMAGED,
    LINE,
    LINES_READ,
    LOSSES,
    SKIP_REASONS,
    UNTERMINATED,
    Events,
    Parser,
    Vocabulary,
)
from tracecrf.readers.recognition import MAGIC_SIZE, Recogniser, formats_of_kind, refuse_binary, undecorate
from tracecrf.traces import Skipped, Source

MAX_LINE_LENGTH = 64 << 20
LINES_SHOWN = 5
RECORD_LIKE = re.compile(rb"^\d+(\s|$)|[\x00-\x08]|\) += |\w\(\S|\b(pid|syscall|res)=|evt\.")
"""Tells a damaged record from a title, above the first line that is recognised."""


class Text:
    """Turns bytes into UTF-8 with plain line ends."""

    def __init__(self, padding: bytes = b"") -> None:
        self._padding = padding
        self._head: bytes | None = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._after_return = False

    def convert(self, data: bytes, final: bool = False) -> bytes:
        if self._head is not None:
            data = self._head = (self._head + data).lstrip(self._padding)
            if len(data) < MAGIC_SIZE and not final:
                return b""
            self._head = None
            refuse_binary(data)
            if data[:1] >= b"\xef":
                self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("replace")
        if self._decoder:
            data = self._decoder.decode(data, final).encode()
        if data:
            follows_return, self._after_return = self._after_return, data.endswith(b"\r")
            data = data.removeprefix(b"\n") if follows_return else data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


class CaptureReader:
    def __init__(
        self,
        path: str,
        vocabulary: Vocabulary,
        options: Options,
        first_serial: int = 0,
    ) -> None:
        self.path = path
        self.assembler: Assembler | None = None
        """None until the format is known."""
        self._vocabulary = vocabulary
        self._options = options
        self._first_serial = first_serial
        self._text = Text()
        self._recogniser = Recogniser(formats_of_kind(options.format))
        self._tail = bytearray()
        self._skips: dict[int, tuple[int, list[int]]] = {}

    def feed(self, data: bytes, final: bool = False) -> Iterator[Batch]:
        text = self._text.convert(data, final)
        if self.assembler:
            yield from self._parse(self.assembler, text)
        elif parser := self._recogniser.feed(text):
            yield from self._begin(parser)
        else:
            self._check_length(len(self._recogniser.text))

    def release(self, final: bool, broken: bool = False) -> Iterator[Batch]:
        """What was held back, now that the input is idle or, if `final`, over: perhaps `broken` off."""
        if final:
            yield from self.feed(b"", final=True)
        if self.assembler is None and (format_ := self._recogniser.settle(final)):
            yield from self._begin(format_)
        if self.assembler is None:
            return
        parser = self.assembler.parser
        if broken:
            self._drop_tail(parser)
        if final and self._tail:
            parser.state[UNTERMINATED] = 1
            yield self._assemble(self.assembler, parser.parse(undecorate(bytes(self._tail)) + b"\n"))
            self._tail.clear()
        events = parser.release(final)
        if len(events) or (final and len(self.assembler.waiting)):
            yield self._assemble(self.assembler, events, final)

    def restart(self) -> Iterator[Batch]:
        """Goes on in a new file, with the same format and processes."""
        yield from self.release(final=False)
        self._text = Text(padding=b"\0")  # A log that was truncated under its writer starts with a hole.
        self._recogniser = Recogniser(self._recogniser.candidates)
        if self.assembler:
            self._drop_tail(self.assembler.parser)
            self.assembler.parser.state[LINES_READ] = 0

    def _drop_tail(self, parser: Parser) -> None:
        if self._tail.strip():
            self._skip(CUT_OFF, [int(parser.state[LINES_READ]) + 1])
        self._tail.clear()

    @property
    def source(self) -> Source:
        if self.assembler is None:
            return Source(self.path, "")
        parser = self.assembler.parser
        return Source(
            self.path, parser.kind, self.path if parser.is_recording else None, parser.architectures()
        )

    @property
    def skipped(self) -> list[Skipped]:
        return [
            Skipped(self.path, SKIP_REASONS[reason], count, tuple(lines), reason in LOSSES)
            for reason, (count, lines) in sorted(self._skips.items())
        ]

    def _begin(self, format_: type[Parser]) -> Iterator[Batch]:
        parser = format_(self._vocabulary)
        parser.options = self._options
        self.assembler = Assembler(parser, self._options.positions, self._first_serial)
        text, start = bytes(self._recogniser.text), self._recogniser.start
        self._recogniser.text.clear()
        if start:
            preamble = text[: start - 1].split(b"\n")
            parser.state[LINES_READ] = len(preamble)
            for number, line in enumerate(preamble, 1):
                if line.strip(b" \t,;-"):
                    is_title = line.startswith(b"#") or not RECORD_LIKE.search(line.strip())
                    self._skip(COMMENT if is_title else DAMAGED, [number])
        yield from self._parse(self.assembler, text[start:])

    def _parse(self, assembler: Assembler, text: bytes) -> Iterator[Batch]:
        parser = assembler.parser
        for start in range(0, len(text), BLOCK_SIZE):
            block = text[start : start + BLOCK_SIZE]
            cut = max(map(block.rfind, parser.separators)) + 1
            if cut:
                lines = b"".join([self._tail, block[:cut]]) if self._tail else block[:cut]
                self._tail.clear()
                yield self._assemble(assembler, parser.parse(undecorate(lines)))
            self._tail += block[cut:]
            self._check_length(len(self._tail))

    def _assemble(self, assembler: Assembler, events: Events, final: bool = False) -> Batch:
        batch, skips = assembler.assemble(events, final)
        if len(skips):
            for reason in np.flatnonzero(np.bincount(skips[:, ACTION])).tolist():
                self._skip(reason, skips[skips[:, ACTION] == reason, LINE].tolist())
        return batch

    def _skip(self, reason: int, lines: list[int]) -> None:
        count, first = self._skips.get(reason, (0, []))
        self._skips[reason] = count + len(lines), sorted(first + lines)[:LINES_SHOWN]

    def _check_length(self, length: int) -> None:
        if length > MAX_LINE_LENGTH:
            raise TracecrfError(f"a line is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB")
