"""Reads files, folders, globs and archives into traces."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from tracecrf.atomic import is_stream
from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.capture import CaptureReader, unfollowed
from tracecrf.readers.files import finding
from tracecrf.readers.files.finding import ErrorHandler, PathLike
from tracecrf.readers.files.unpacking import Broken, Stream, Unpacker
from tracecrf.readers.formats.recognition import LINE_SAMPLE, check_format, log_parser
from tracecrf.readers.options import Columns, Options, parse_columns
from tracecrf.readers.pipeline.assembler import Fragments
from tracecrf.readers.pipeline.joining import join_batches
from tracecrf.readers.pipeline.parser import Continuity, NoCapture, Unrecognised, Vocabulary
from tracecrf.readers.pipeline.tasks import Family, Task
from tracecrf.readers.recordings import PART, find_children, link_recordings
from tracecrf.traces import Skipped, Source, Traces

NO_CAPTURE = "not a capture"
NO_CALLS = "holds no system calls"
EMPTY = "the file is empty"
LID_DS_SIDE_FILES = ("json", "pcap", "res")
MAX_PASSES = 4

Births = dict[str, dict[str, Task]]
Reader = Callable[[CaptureReader], Iterator[Fragments]]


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
    births: Births = {}
    options = Options(check_format(format), parse_columns(columns), positions)
    for _ in range(MAX_PASSES):
        reading = Reading(Vocabulary(architecture, arguments), options, on_error, births)
        for path in paths:
            reading.read_path(path)
        traces = reading.finish()
        # Under `strace -ff`, a child's file may have come before that of the fork which made it.
        if reading.has_all_births or any(is_stream(Path(path)) for path in paths):
            break
        on_error = on_error and (lambda error: None)
    return traces


class Reading:
    def __init__(
        self, vocabulary: Vocabulary, options: Options, on_error: ErrorHandler | None, births: Births
    ) -> None:
        self._births = births
        self._families: list[Family] = []
        self.sources: list[Source] = []
        self._vocabulary = vocabulary
        self._options = options
        self._on_error = on_error
        self._batches: list[Fragments] = []
        self._continuities: list[Continuity] = []
        self._named = ""
        """The path being read, as the user gave it."""
        self._skipped: list[Skipped] = []
        self._failures: list[str] = []
        self._gave_calls: dict[str, bool] = {}
        self._without_calls: list[tuple[str, range]] = []
        """Paths that gave no calls, and which of the skips are theirs."""
        self._next_serial = 0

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
            before = len(self.sources)
            Unpacker(file, self._read_file, self.fail).run()
            self._gave_calls[real] = len(self.sources) > before
        is_repeat = files and not new_files
        if len(self._failures) == failures and not is_repeat and not any(map(self._gave_calls.get, files)):
            self._without_calls.append((self._named, range(first_skip, len(self._skipped))))

    def _read_file(self, stream: Stream) -> None:
        if stream.container == "Parquet":
            self._read(stream.path, lambda reader: reader.read_parquet(stream.file, stream.charge))
        elif stream.container == "xlsx":
            self._read_workbook(stream)
        elif self._is_bystander(stream):
            self._skipped.append(Skipped(stream.path, NO_CAPTURE, 0))
        else:
            self._read(stream.path, lambda reader: chain.from_iterable(map(reader.feed, stream.blocks())))

    def _read_workbook(self, stream: Stream) -> None:
        from tracecrf.readers.formats.tables.xlsx import Damaged, read_sheets

        try:
            for name, rows in read_sheets(stream.file, stream.charge):
                path = f"{stream.path}/{name}" if name else stream.path
                self._read(path, partial(CaptureReader.read_sheet, batches=rows), may_be_notes=bool(name))
        except Damaged as error:
            raise Broken(f"{printable(stream.path)}: {error}") from None

    def _read(self, path: str, read: Reader, may_be_notes: bool = False) -> None:
        reader = CaptureReader(path, self._vocabulary, self._options, self._next_serial, self._family(path))
        batches: list[Fragments] = []
        fault: Broken | None = None
        try:
            try:
                batches.extend(read(reader))
            except Broken as error:
                fault = error
            batches.extend(reader.release(final=True, broken=fault is not None))
        except Unrecognised as refusal:
            if not fault:
                is_harmless = isinstance(refusal, NoCapture) and (finding.is_clutter(path) or may_be_notes)
                reason = NO_CAPTURE if is_harmless else str(refusal)
                self._skipped.append(Skipped(path, reason, 0, lost_calls=not is_harmless))
                return
        except TracecrfError as error:
            fault = fault or Broken(f"{printable(path)}: {error}")
        calls = sum(sum(batch.lengths) for batch in batches)
        if (
            finding.is_clutter(path)
            and not fault
            and sum(skip.count for skip in reader.skipped_lines) > calls
        ):
            self._skipped.append(Skipped(path, NO_CAPTURE, 0))  # Prose that quotes a few calls.
            return
        self._keep(reader, batches)
        if fault:
            raise fault
        if reader.assembler is None:
            self._skipped.append(Skipped(path, NO_CAPTURE if finding.is_clutter(path) else EMPTY, 0))
        elif not calls:
            self._skipped.append(Skipped(path, NO_CALLS, 0))

    def _family(self, path: str) -> Family | None:
        if not (match := PART.fullmatch(path)) or not match[2] or match[2] == "1" or match[2].startswith("0"):
            return None
        self._families.append(Family(self._births.setdefault(match[1], {}), match[2]))
        return self._families[-1]

    @property
    def has_all_births(self) -> bool:
        return all(family.is_current for family in self._families)

    def _is_bystander(self, stream: Stream) -> bool:
        """A README in a folder may quote a log, but does not start as one. A named file is always read."""
        if (
            not finding.is_clutter(stream.path)
            or finding.is_notes(stream.path)
            or os.path.normpath(stream.path) == self._named
        ):
            return False
        return not log_parser(stream.peek(LINE_SAMPLE).lstrip().partition(b"\n")[0].strip())

    def _keep(self, reader: CaptureReader, batches: list[Fragments]) -> None:
        self._skipped += reader.skipped_lines
        if reader.assembler and any(batch.serials for batch in batches):
            self._next_serial = reader.assembler.next_serial
            for batch in batches:
                batch.source = len(self.sources)
            self._batches += batches
            self.sources.append(reader.source)
            self._continuities.append(reader.assembler.parser.continuity)

    def finish(self) -> Traces:
        recordings = {source.path.removesuffix(".sc") for source in self.sources if source.kind == "sysdig"}
        skipped = dict(enumerate(self._skipped))
        for index, skip in skipped.items():
            stem, _, suffix = skip.path.rpartition(".")
            if stem in recordings and suffix in LID_DS_SIDE_FILES:
                skipped[index] = Skipped(skip.path, NO_CAPTURE, 0)
        for path, indices in self._without_calls:
            skips = [skipped[index] for index in indices]
            # A shell's wildcard also names the README, and the -ff files of processes that made no call.
            is_file = bool(skips) and os.path.normpath(skips[0].path) == path
            if not (self.sources and is_file and skips[0].reason in (NO_CAPTURE, NO_CALLS)):
                self.fail(_no_calls(path, skips, is_file))
                for index in indices:
                    del skipped[index]
        for skip in skipped.values():
            if skip.reason == EMPTY and self._on_error:
                self.fail(TracecrfError(f"{printable(skip.path)}: {EMPTY}"))
        link_recordings(self.sources, self._continuities, self._batches)
        find_children(
            self.sources, self._continuities, [skip.path for skip in self._skipped if not skip.count]
        )
        children = [
            unfollowed(source.path, continuity.unfollowed)
            for source, continuity in zip(self.sources, self._continuities, strict=True)
            if continuity.unfollowed
        ]
        traces, _ = join_batches(self._batches, self._vocabulary, tuple(self.sources))
        return replace(traces, skipped=(*skipped.values(), *children))


def _no_calls(path: str, skips: list[Skipped], is_file: bool) -> TracecrfError:
    if not skips:
        return TracecrfError(f"{printable(path)}: {NO_CALLS}")
    skip = min(skips, key=lambda skip: (not skip.lost_calls, skip.count > 0))
    if is_file and not skip.count:
        return TracecrfError(f"{printable(path)}: {skip.reason}")
    where = "" if is_file else f"{printable(skip.path)}: "
    reason = f"line {skip.lines[0]} is {skip.reason}" if skip.count else skip.reason
    return TracecrfError(f"{printable(path)}: {NO_CALLS} ({where}{reason})")
