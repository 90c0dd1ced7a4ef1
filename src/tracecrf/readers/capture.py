"""Reads one capture from bytes that come in pieces. Files and live streams both go through here."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO

import numpy as np

from tracecrf.errors import TracecrfError
from tracecrf.readers.files.text import Text, undecorate
from tracecrf.readers.formats.foreign import refuse_binary
from tracecrf.readers.formats.recognition import Recogniser
from tracecrf.readers.formats.samples import Choice
from tracecrf.readers.formats.tables.cells import Row
from tracecrf.readers.options import Options
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.assembler import Assembler, Fragments
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import BLOCK_SIZE, MAX_LINE_LENGTH, SIGNATURE, Parser, Vocabulary
from tracecrf.readers.pipeline.tasks import Family
from tracecrf.traces import Skipped, Source

LINES_SHOWN = 5
LINES_TO_ATTACH = 20


def _skipped(path: str, reason: int, count: int, lines: Iterable[int], lost: int = 0) -> Skipped:
    shown = tuple(islice(lines, LINES_SHOWN))
    return Skipped(
        path, ev.SKIP_REASONS[reason], count, shown, reason in ev.LOSSES, lost * (reason == ev.DROPPED)
    )


def unfollowed(path: str, children: dict[int, int]) -> Skipped:
    return _skipped(path, ev.UNFOLLOWED, len(children), children.values())


class CaptureReader:
    def __init__(
        self,
        path: str,
        vocabulary: Vocabulary,
        options: Options,
        first_serial: int = 0,
        family: Family | None = None,
    ) -> None:
        self.path = path
        self.assembler: Assembler | None = None
        """None until the format is known."""
        self._vocabulary = vocabulary
        self._options = options
        self._first_serial = first_serial
        self._family = family
        self._text = Text(refuse_binary)
        self._recogniser = Recogniser(options)
        self._tail = bytearray()
        self._skips: dict[int, tuple[int, list[int]]] = {}

    def feed(self, data: bytes, final: bool = False) -> Iterator[Fragments]:
        text = self._text.convert(data, final)
        if self.assembler:
            yield from self._parse(self.assembler, text)
        elif choice := self._recogniser.feed(text):
            yield from self._begin_text(choice)
        else:
            self._check_length(self._recogniser.unfinished)

    def release(self, final: bool, broken: bool = False) -> Iterator[Fragments]:
        """What was held back, now that the input is idle or, if `final`, over: perhaps `broken` off."""
        if final:
            yield from self.feed(b"", final=True)
        if self.assembler is None and (choice := self._recogniser.settle(final)):
            yield from self._begin_text(choice)
        if self.assembler is None:
            return
        parser = self.assembler.parser
        if broken:
            self._drop_tail(parser)
        if final and self._tail:
            parser.state[ev.UNTERMINATED] = 1
            yield from self._assemble(self.assembler, parser.blocks(undecorate(bytes(self._tail)) + b"\n"))
            self._tail.clear()
        yield from self._assemble(self.assembler, parser.released_blocks(final))
        resolver = self.assembler.resolver
        if resolver and len(resolver.held) and (final or parser.stayed_idle()):
            yield self._batch(self.assembler, ev.NO_EVENTS, patient=False)
        if (final or (parser.longest_wait and parser.stayed_idle())) and len(self.assembler.waiting):
            yield self.assembler.assemble(ev.NO_EVENTS, final=True)[0]
        parser.released_at = int(parser.state[ev.LINES_READ])

    def read_parquet(self, file: IO[bytes], charge: Callable[[int], None]) -> Iterator[Fragments]:
        from tracecrf.readers.formats.tables.parquet import Parquet

        parser = Parquet(self._vocabulary, file, charge, self._options)
        yield from self._assemble(self._begin(parser), parser.read())

    def read_sheet(self, batches: Iterator[list[Row]]) -> Iterator[Fragments]:
        """The first rows are judged as lines with tabs. A sheet that is no table holds such lines."""
        from tracecrf.readers.formats.tables.xlsx import Sheet

        def lines(rows: list[Row]) -> bytes:
            padded = ("\t".join(row + [""] * (width - len(row))) + "\n" for row in rows)
            return "".join(padded).encode(errors="replace")

        head = next(batches, [])
        width = max(map(len, head), default=0)
        choice = self._recogniser.feed(lines(head)) or self._recogniser.settle(final=True)
        if choice and choice.schema and choice.schema.delimiter == "\t":
            sheet = Sheet(self._vocabulary, choice.schema, "xlsx", self._options.positions)
            assembler = self._begin(sheet)
            for rows in chain([head[sheet.state[ev.LINES_READ] :]], batches):
                yield from self._assemble(assembler, sheet.convert(rows))
        elif choice:
            yield from self._begin_text(choice)
            for rows in batches:
                yield from self.feed(lines(rows))

    def restart(self) -> Iterator[Fragments]:
        """Goes on in a new file, with the same format and processes."""
        yield from self.release(final=False)
        self._text = Text(refuse_binary, b"\0")  # A log that was truncated under its writer has a hole.
        self._recogniser = Recogniser(self._options)
        if self.assembler:
            self._drop_tail(self.assembler.parser)
            self.assembler.parser.restart()

    def _drop_tail(self, parser: Parser) -> None:
        if self._tail.strip():
            self._skip(ev.CUT_OFF, [int(parser.state[ev.LINES_READ]) + 1])
        self._tail.clear()

    @property
    def source(self) -> Source:
        if self.assembler is None:
            return Source(self.path, "")
        parser = self.assembler.parser
        return Source(
            self.path,
            parser.kind,
            self.path if parser.is_recording else None,
            parser.architectures(),
            parser.form(),
            parser.columns,
            parser.has_details and parser.has_errors,
            bool(self.assembler.resolver and self.assembler.resolver.has_objects),
            parser.only_objects,
        )

    @property
    def skipped_lines(self) -> list[Skipped]:
        lost = self.assembler.parser.state.item(ev.EVENTS_LOST) if self.assembler else 0
        return [_skipped(self.path, reason, *where, lost) for reason, where in sorted(self._skips.items())]

    @property
    def skipped(self) -> list[Skipped]:
        """With the children that were not followed, as if no other file could hold them."""
        skips = self.skipped_lines
        if self.assembler and (children := self.assembler.parser.continuity.unfollowed):
            parser = self.assembler.parser
            # Under -f, a few more of the parent's lines may come before the first sign of the child.
            if next(iter(children.values())) <= max(
                parser.released_at, parser.state[ev.LINES_READ] - LINES_TO_ATTACH
            ):
                skips.append(unfollowed(self.path, children))
        return skips

    def _begin(self, parser: Parser) -> Assembler:
        """Skips the lines above the parser's first."""
        self.assembler = Assembler(parser, self._options.positions, self._first_serial)
        if self.assembler.resolver and parser.kind == "strace":
            self.assembler.resolver.family = self._family
        preamble = bytes(self._recogniser.text[: self._recogniser.start]).split(b"\n")[:-1]
        parser.state[ev.LINES_READ] = len(preamble)
        for number, line in enumerate(preamble, 1):
            if line.strip(b' \t,;-"') not in (b"", SIGNATURE):
                is_title = line.startswith(b"#") or not parser.fragment.search(line.strip())
                self._skip(ev.COMMENT if is_title else ev.DAMAGED, [number])
        return self.assembler

    def _begin_text(self, choice: Choice) -> Iterator[Fragments]:
        assembler = self._begin(choice.make(self._vocabulary))
        text = bytes(self._recogniser.text[self._recogniser.start :])
        self._recogniser.text.clear()
        return self._parse(assembler, text)

    def _parse(self, assembler: Assembler, text: bytes) -> Iterator[Fragments]:
        parser = assembler.parser
        for start in range(0, len(text), BLOCK_SIZE):
            block = text[start : start + BLOCK_SIZE]
            cut = max(map(block.rfind, parser.separators)) + 1
            if cut:
                lines = b"".join([self._tail, block[:cut]]) if self._tail else block[:cut]
                self._tail.clear()
                yield from self._assemble(assembler, parser.blocks(undecorate(lines)))
            self._tail += block[cut:]
            self._check_length(len(self._tail))

    def _assemble(self, assembler: Assembler, blocks: Iterable[Events]) -> Iterator[Fragments]:
        return (self._batch(assembler, events) for events in blocks if len(events))

    def _batch(self, assembler: Assembler, events: Events, patient: bool = True) -> Fragments:
        batch, skips = assembler.assemble(events, final=False, patient=patient)
        for reason in np.unique(skips[:, ev.ACTION]).tolist() if len(skips) else ():
            self._skip(reason, skips[skips[:, ev.ACTION] == reason, ev.LINE].tolist())
        return batch

    def _skip(self, reason: int, lines: list[int]) -> None:
        count, first = self._skips.get(reason, (0, []))
        self._skips[reason] = count + len(lines), sorted(first + lines)[:LINES_SHOWN]

    def _check_length(self, length: int) -> None:
        if length > MAX_LINE_LENGTH:
            raise TracecrfError(f"a line is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB")
