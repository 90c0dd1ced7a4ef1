"""Reads one capture from bytes that come in pieces. Files and live streams both go through here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.files.text import Text, undecorate
from tracecrf.readers.formats.foreign import refuse_binary
from tracecrf.readers.formats.recognition import Recogniser, check_format
from tracecrf.readers.objects import ObjectTable
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.assembler import Assembler, Fragments
from tracecrf.readers.pipeline.context import Columns, ParserContext
from tracecrf.readers.pipeline.joining import join
from tracecrf.readers.pipeline.parser import Parser, check_length, unfollowed
from tracecrf.readers.pipeline.tasks import Family
from tracecrf.traces import Skipped, Source, Traces

LINES_TO_ATTACH = 20
"""Under -f, this many of the parent's lines may come before the first sign of its child."""


class CaptureReader:
    """Finds the format of one file, and hands its text to that format's parser in blocks of whole lines."""

    def __init__(self, path: str, context: ParserContext, family: Family | None = None) -> None:
        self.path, self.context, self._family = path, context, family
        self.assembler: Assembler | None = None
        """None until the format is known."""
        self._text, self._recogniser = Text(refuse_binary), Recogniser(context)
        self._tail = bytearray()

    def begin(self, parser: Parser) -> Assembler:
        self.assembler = Assembler(parser, self._family if parser.kind == "strace" else None)
        return self.assembler

    def feed(self, data: bytes, final: bool = False) -> Iterator[Fragments]:
        text = self._text.convert(data, final)
        if self.assembler:
            yield from self.assembler.add(self._parse(self.assembler.parser, text))
        elif parser := self._recogniser.feed(text):
            yield from self.begin(parser).add(self._parse(parser, self._recogniser.hand_over(parser)))

    def release(self, final: bool, broken: bool = False) -> Iterator[Fragments]:
        """What was held back, now that the input is idle or, if `final`, over: perhaps `broken` off."""
        if final:
            yield from self.feed(b"", final=True)
        if self.assembler is None and (parser := self._recogniser.settle(final)):
            yield from self.begin(parser).add(self._parse(parser, self._recogniser.hand_over(parser)))
        if self.assembler:
            parser = self.assembler.parser
            if broken:
                self._drop_tail(parser)
            if final and self._tail:
                parser.state[ev.UNTERMINATED] = 1
                yield from self.assembler.add(self._parse(parser, b"\n"))
            yield from self.assembler.release(final)

    def restart(self) -> Iterator[Fragments]:
        """Goes on in a new file, with the same format and processes."""
        yield from self.release(final=False)
        # A log that was truncated under its writer starts with a hole of zeros.
        self._text, self._recogniser = Text(refuse_binary, b"\0"), Recogniser(self.context)
        if self.assembler:
            self._drop_tail(self.assembler.parser)
            self.assembler.parser.state[ev.LINES_READ] = 0

    def _drop_tail(self, parser: Parser) -> None:
        if self._tail.strip():
            parser.skip(ev.CUT_OFF, parser.lines_read + 1)
        self._tail.clear()

    def _parse(self, parser: Parser, text: bytes) -> Iterator[ev.Events]:
        for start in range(0, len(text), parser.block_size):
            block = text[start : start + parser.block_size]
            if cut := max(map(block.rfind, parser.separators)) + 1:
                lines, self._tail = b"".join([self._tail, memoryview(block)[:cut]]), bytearray()
                yield from parser.parse(undecorate(lines))
            self._tail += block[cut:]
            check_length(len(self._tail), "a line")

    @property
    def source(self) -> Source:
        if self.assembler is None:
            return Source(self.path, "")
        parser, resolver = self.assembler.parser, self.assembler.resolver
        recording = self.path if parser.is_recording else None
        form = parser.kind, recording, parser.architectures(), parser.form, parser.columns
        has_objects = resolver is not None and resolver.has_objects
        return Source(self.path, *form, parser.has_errors, has_objects, parser.only_objects)


@dataclass(frozen=True)
class Piece:
    traces: Traces
    """The new calls of each process. From piece to piece, the vocabulary and error names only grow.

    Each piece has its own table of objects, and its processes are as they were before their first call in it.
    """
    ids: NDArray[np.int64]
    """A serial number per trace, which stays with its process and is never used again."""
    ended: NDArray[np.int64]
    """The processes that ended, after their calls in this piece."""


class StreamReader:
    """Joined by id, the pieces hold what `read_traces` gives for the same bytes, however they are cut."""

    def __init__(
        self,
        name: str,
        *,
        architecture: str | None = None,
        format: str | None = None,
        columns: Columns = None,
        arguments: bool = True,
    ) -> None:
        context = ParserContext(architecture, check_format(format), columns, True, arguments)
        self._reader = CaptureReader(name, context)

    def feed(self, data: bytes) -> Piece:
        return self._piece(self._reader.feed(bytes(data)))

    def flush(self) -> Piece:
        """Stops waiting for records that are out of order, and for more lines to tell the format by.

        Audit records are otherwise held until hundreds more have come, so call this whenever no input is
        waiting. A call that has not returned stays held, since its error is part of it.
        """
        return self._piece(self._reader.release(final=False))

    def restart(self) -> Piece:
        """The log was rotated or truncated: processes run on, and lines are numbered from 1 again."""
        return self._piece(self._reader.restart())

    def close(self) -> Piece:
        """Releases everything, and ends every process."""
        piece = self._piece(self._reader.release(final=True))
        live = np.array(list(self._reader.assembler.processes) if self._reader.assembler else [], np.int64)
        self.forget(live)
        return Piece(piece.traces, piece.ids, np.concatenate([piece.ended, live]))

    def forget(self, ids: ArrayLike) -> None:
        """Ends these traces. A later call under the same PID starts a new one, of the same program."""
        if self._reader.assembler:
            self._reader.assembler.forget(np.asarray(ids, np.int64).ravel().tolist())

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        if self._reader.assembler is None:
            return ()
        parser, path = self._reader.assembler.parser, self._reader.path
        children = parser.continuity.unfollowed
        settled = max(parser.released_at, parser.lines_read - LINES_TO_ATTACH)
        is_overdue = children and next(iter(children.values())) <= settled
        return (*parser.skipped(path), *([unfollowed(path, children)] if is_overdue else []))

    def _piece(self, pending: Iterable[Fragments]) -> Piece:
        try:
            parts = list(pending)
        except TracecrfError as error:
            raise TracecrfError(f"{printable(self._reader.path)}: {error}") from None
        ended = np.array([serial for part in parts for serial in part.ended], np.int64)
        traces, ids = join(parts, self._reader.context, (self._reader.source,))
        self._reader.context.objects = ObjectTable()
        return Piece(traces, ids, ended)
