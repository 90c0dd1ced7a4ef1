"""Reads files, folders, globs and archives into traces."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tracecrf.atomic import is_stream
from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.files import finding
from tracecrf.readers.files.finding import ErrorHandler, PathLike
from tracecrf.readers.files.unpacking import Broken, Stream, Unpacker
from tracecrf.readers.formats.recognition import LINE_SAMPLE, Recogniser, check_format, log_parser
from tracecrf.readers.formats.tables.cells import Row
from tracecrf.readers.formats.tables.delimited import Delimited
from tracecrf.readers.objects import gc_paused
from tracecrf.readers.pipeline.assembler import Fragments
from tracecrf.readers.pipeline.context import Columns, ParserContext
from tracecrf.readers.pipeline.joining import join
from tracecrf.readers.pipeline.parser import NoCapture, Unrecognised
from tracecrf.readers.pipeline.tasks import Family, Task
from tracecrf.readers.recordings import File, link_recordings, split_name, unfollowed_children
from tracecrf.readers.streaming import CaptureReader
from tracecrf.traces import Skipped, Traces

NO_CAPTURE = "not a capture"
NO_CALLS = "holds no system calls"
EMPTY = "the file is empty"
LID_DS_SIDE_FILES = ("json", "pcap", "res")
MAX_PASSES = 4


def read_traces(
    *paths: PathLike,
    architecture: str | None = None,
    format: str | None = None,
    columns: Columns = None,
    positions: bool = True,
    arguments: bool = True,
    on_error: ErrorHandler | None = None,
) -> Traces:
    """The traces in files, folders, globs and archives, in whatever formats they are.

    `architecture` turns bare call numbers into names. Without `positions`, calls have no lines and times.
    Without `arguments`, no objects, programs or users are kept.
    `format` and `columns` say how to read files that are ambiguous; `columns` is a mapping from roles to
    columns, or `call=NAME,process=NAME,...`.
    A path that is missing, broken or without calls raises `TracecrfError`; with `on_error`, the error goes
    there instead, and everything that could be read is returned.
    """
    if not paths:
        raise TracecrfError("no path to read traces from")
    inherited: dict[str, dict[str, Task]] = {}
    for _ in range(MAX_PASSES):
        context = ParserContext(architecture, check_format(format), columns, positions, arguments)
        reading = Reading(context, on_error, inherited)
        for path in paths:
            reading.read_path(path)
        traces = reading.finish()
        # Under `strace -ff`, a child's file may have come before that of the fork which made it.
        if all(family.is_current for family in reading.families) or any(map(is_stream, map(Path, paths))):
            break
        on_error = on_error and (lambda error: None)
    return traces


class Reading:
    """One pass over the paths. `inherited` holds the tasks of each `strace -ff` recording between passes."""

    def __init__(
        self, context: ParserContext, on_error: ErrorHandler | None, inherited: dict[str, dict[str, Task]]
    ) -> None:
        self._context, self._on_error, self._inherited = context, on_error, inherited
        self.families: list[Family] = []
        self._files: list[File] = []
        self._named = ""
        """The path being read, as the user gave it."""
        self._skipped: list[Skipped] = []
        self._failures: list[str] = []
        self._gave_calls: dict[str, bool] = {}
        self._without_calls: list[tuple[str, range]] = []
        """Paths that gave no calls, and which of the skips are theirs."""

    def fail(self, error: TracecrfError) -> None:
        # A cut-off archive fails in its member and again in itself.
        if self._failures[-1:] != [str(error)]:
            self._failures.append(str(error))
            (self._on_error or finding.raise_error)(TracecrfError(str(error)))

    def read_path(self, path: PathLike) -> None:
        first_skip, failures = len(self._skipped), len(self._failures)
        self._named = os.path.normpath(os.path.expanduser(path))  # noqa: PTH111
        files = finding.by_real_path(finding.find_files(path, self.fail))
        new_files = [(real, file) for real, file in files.items() if real not in self._gave_calls]
        for real, file in new_files:
            before = len(self._files)
            Unpacker(file, self._read_file, self.fail).run()
            self._gave_calls[real] = len(self._files) > before
        is_repeat = files and not new_files
        if len(self._failures) == failures and not is_repeat and not any(map(self._gave_calls.get, files)):
            self._without_calls.append((self._named, range(first_skip, len(self._skipped))))

    def _read_file(self, stream: Stream) -> None:
        reader = CaptureReader(stream.path, self._context, self._family(stream.path))
        if stream.container == "Parquet":
            self._read(reader, _read_parquet(reader, stream))
        elif stream.container == "xlsx":
            from tracecrf.readers.formats.tables.xlsx import read_sheets

            for name, rows in read_sheets(stream):
                reader = CaptureReader(f"{stream.path}/{name}" if name else stream.path, self._context)
                self._read(reader, _read_sheet(reader, rows), may_be_notes=bool(name))
        elif self._is_documentation(stream):
            self._skipped.append(Skipped(stream.path, NO_CAPTURE, 0))
        else:
            self._read(reader, chain.from_iterable(map(reader.feed, stream.blocks())))

    @gc_paused()
    def _read(self, reader: CaptureReader, pending: Iterable[Fragments], may_be_notes: bool = False) -> None:
        """Keeps what came before a fault, and then raises that."""
        path, is_clutter, fault = reader.path, finding.is_clutter(reader.path), None
        parts: list[Fragments] = []
        try:
            try:
                parts.extend(pending)
            except Broken as error:
                fault = error
            parts.extend(reader.release(final=True, broken=fault is not None))
        except Unrecognised as refusal:
            if not fault:
                is_harmless = isinstance(refusal, NoCapture) and (is_clutter or may_be_notes)
                reason = NO_CAPTURE if is_harmless else str(refusal)
                self._skipped.append(Skipped(path, reason, 0, lost_calls=not is_harmless))
                return
        except TracecrfError as error:
            fault = fault or Broken(f"{printable(path)}: {error}")
        parser = reader.assembler and reader.assembler.parser
        skips, calls = parser.skipped(path) if parser else [], sum(sum(part.lengths) for part in parts)
        is_prose = not parser or sum(skip.count for skip in skips) > calls  # Though it may quote a few calls.
        if is_clutter and is_prose and not fault:
            skips = [Skipped(path, NO_CAPTURE, 0)]
        elif parser and calls:
            self._files.append(File(reader.source, parser.continuity, parts))
        elif not fault:
            skips.append(Skipped(path, NO_CALLS if parser else EMPTY, 0))
        self._skipped += skips
        if fault:
            raise fault

    def _family(self, path: str) -> Family | None:
        stem, number, _ = split_name(path)
        if number in ("", "1") or number.startswith("0"):
            return None
        self.families.append(Family(self._inherited.setdefault(stem, {}), number))
        return self.families[-1]

    def _is_documentation(self, stream: Stream) -> bool:
        """A README in a folder may quote a log, but does not start as one. A named file is always read."""
        path = stream.path
        if not finding.is_clutter(path) or finding.is_notes(path) or os.path.normpath(path) == self._named:
            return False
        return not log_parser(stream.peek(LINE_SAMPLE).lstrip().partition(b"\n")[0].strip())

    def finish(self) -> Traces:
        files, skipped = self._files, dict(enumerate(self._skipped))
        recordings = {file.source.path.removesuffix(".sc") for file in files if file.source.kind == "sysdig"}
        for index, skip in skipped.items():
            stem, _, suffix = skip.path.rpartition(".")
            if stem in recordings and suffix in LID_DS_SIDE_FILES:
                skipped[index] = Skipped(skip.path, NO_CAPTURE, 0)
        for path, indices in self._without_calls:
            skips = [skipped[index] for index in indices]
            # A shell's wildcard also names the README, and the -ff files of processes that made no call.
            is_file = bool(skips) and os.path.normpath(skips[0].path) == path
            if not (files and is_file and skips[0].reason in (NO_CAPTURE, NO_CALLS)):
                self.fail(_no_calls(path, skips, is_file))
                for index in indices:
                    del skipped[index]
        for skip in skipped.values():
            if skip.reason == EMPTY and self._on_error:
                self.fail(TracecrfError(f"{printable(skip.path)}: {EMPTY}"))
        parts = link_recordings(files)
        children = unfollowed_children(files, [skip.path for skip in self._skipped if not skip.count])
        traces, _ = join(parts, self._context, tuple(file.source for file in files))
        return replace(traces, skipped=(*skipped.values(), *children))


def _read_parquet(reader: CaptureReader, stream: Stream) -> Iterator[Fragments]:
    from tracecrf.readers.formats.tables.parquet import Parquet

    parser = Parquet(reader.context, stream)
    yield from reader.begin(parser).add(parser.read())


def _read_sheet(reader: CaptureReader, batches: Iterator[list[Row]]) -> Iterator[Fragments]:
    """The first rows are judged as lines with tabs. A sheet that is no table is read as such lines."""
    from tracecrf.readers.formats.tables.xlsx import Sheet, as_lines

    head, recogniser = next(batches, []), Recogniser(reader.context)
    width = max(map(len, head), default=0)
    found = recogniser.feed(as_lines(head, width)) or recogniser.settle(final=True)
    if isinstance(found, Delimited) and found.delimiter == "\t":
        recogniser.hand_over(sheet := Sheet(reader.context, found.schema, "xlsx"))
        assembler = reader.begin(sheet)
        for rows in chain([head[sheet.lines_read :]], batches):
            yield from assembler.add(sheet.read(rows))
    else:
        for rows in chain([head], batches):
            yield from reader.feed(as_lines(rows, width))


def _no_calls(path: str, skips: list[Skipped], is_file: bool) -> TracecrfError:
    if not skips:
        return TracecrfError(f"{printable(path)}: {NO_CALLS}")
    skip = min(skips, key=lambda skip: (not skip.lost_calls, skip.count > 0))
    if is_file and not skip.count:
        return TracecrfError(f"{printable(path)}: {skip.reason}")
    where = "" if is_file else f"{printable(skip.path)}: "
    reason = f"line {skip.lines[0]} is {skip.reason}" if skip.count else skip.reason
    return TracecrfError(f"{printable(path)}: {NO_CALLS} ({where}{reason})")
