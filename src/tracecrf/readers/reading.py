"""Reads files, folders, globs and archives into traces."""

import os
from dataclasses import replace

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.archives import Broken, Stream, Unpacker
from tracecrf.readers.assembly import Batch
from tracecrf.readers.capture import CaptureReader
from tracecrf.readers.joining import join_batches
from tracecrf.readers.options import Columns, Options, parse_columns
from tracecrf.readers.parser import Unrecognised, Vocabulary
from tracecrf.readers.recognition import formats_of_kind
from tracecrf.readers.recordings import link_recordings
from tracecrf.readers.sources import ErrorHandler, PathLike, by_real_path, find_files, is_clutter, raise_error
from tracecrf.traces import Skipped, Source, Traces

NO_CAPTURE = "not a capture"
NO_CALLS = "holds no system calls"
EMPTY = "the file is empty"
LID_DS_SIDE_FILES = ("json", "pcap", "res")


def read_traces(
    *paths: PathLike,
    architecture: str | None = None,
    format: str | None = None,
    columns: Columns = None,
    positions: bool = True,
    on_error: ErrorHandler | None = None,
) -> Traces:
    """The traces in files, folders, globs and archives, in whatever formats they are.

    `architecture` turns bare call numbers into names. Without `positions`, calls have no lines and times.
    `format` and `columns` say how to read files that are ambiguous; `columns` is a mapping from roles to
    columns, or `call=NAME,process=NAME,...`.
    A path that is missing, broken or without calls raises `TracecrfError`; with `on_error`, the error goes
    there instead, and everything that could be read is returned.
    """
    if not paths:
        raise TracecrfError("no path to read traces from")
    reading = Reading(Vocabulary(architecture), Options(format, parse_columns(columns), positions), on_error)
    for path in paths:
        reading.read_path(path)
    return reading.finish()


class Reading:
    def __init__(self, vocabulary: Vocabulary, options: Options, on_error: ErrorHandler | None) -> None:
        self.sources: list[Source] = []
        self._vocabulary = vocabulary
        self._options = options
        formats_of_kind(options.format)
        self._on_error = on_error
        self._batches: list[Batch] = []
        self._skipped: list[Skipped] = []
        self._failures: list[str] = []
        self._gave_calls: dict[str, bool] = {}
        self._barren: list[tuple[str, range]] = []
        """Paths that gave no calls, and which of the skips are theirs."""
        self._next_serial = 0

    def fail(self, error: TracecrfError) -> None:
        # A cut-off archive fails in its member and again in itself.
        if self._failures[-1:] != [str(error)]:
            self._failures.append(str(error))
            (self._on_error or raise_error)(TracecrfError(str(error)))

    def read_path(self, path: PathLike) -> None:
        first_skip, failures = len(self._skipped), len(self._failures)
        files = by_real_path(find_files(path, self.fail))
        new_files = [(real, file) for real, file in files.items() if real not in self._gave_calls]
        for real, file in new_files:
            before = len(self.sources)
            Unpacker(file, self._read_file, self.fail).run()
            self._gave_calls[real] = len(self.sources) > before
        is_repeat = files and not new_files
        if len(self._failures) == failures and not is_repeat and not any(map(self._gave_calls.get, files)):
            name = os.path.normpath(os.path.expanduser(path))  # noqa: PTH111
            self._barren.append((name, range(first_skip, len(self._skipped))))

    def _read_file(self, stream: Stream) -> None:
        path = stream.path
        if is_clutter(path):
            self._skipped.append(Skipped(path, NO_CAPTURE, 0))
            return
        reader = CaptureReader(path, self._vocabulary, self._options, first_serial=self._next_serial)
        batches: list[Batch] = []
        fault: Broken | None = None
        try:
            try:
                for block in stream.blocks():
                    batches.extend(reader.feed(block))
            except Broken as error:
                fault = error
            batches.extend(reader.release(final=True, broken=fault is not None))
        except Unrecognised as refusal:
            if not fault:
                self._skipped.append(Skipped(path, str(refusal), 0, lost_calls=True))
                return
        except TracecrfError as error:
            fault = fault or Broken(f"{printable(path)}: {error}")
        self._keep(reader, batches)
        if fault:
            raise fault
        if reader.assembler is None:
            self._skipped.append(Skipped(path, EMPTY, 0))
        elif not any(batch.serials for batch in batches):
            self._skipped.append(Skipped(path, NO_CALLS, 0))

    def _keep(self, reader: CaptureReader, batches: list[Batch]) -> None:
        self._skipped += reader.skipped
        if reader.assembler and any(batch.serials for batch in batches):
            self._next_serial = reader.assembler.next_serial
            for batch in batches:
                batch.source = len(self.sources)
            self._batches += batches
            self.sources.append(reader.source)

    def finish(self) -> Traces:
        recordings = {source.path.removesuffix(".sc") for source in self.sources if source.kind == "sysdig"}
        skipped = dict(enumerate(self._skipped))
        for index, skip in skipped.items():
            stem, _, suffix = skip.path.rpartition(".")
            if stem in recordings and suffix in LID_DS_SIDE_FILES:
                skipped[index] = Skipped(skip.path, NO_CAPTURE, 0)
        for path, indices in self._barren:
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
        link_recordings(self.sources, self._batches)
        traces, _ = join_batches(self._batches, self._vocabulary, tuple(self.sources))
        return replace(traces, skipped=tuple(skipped.values()))


def _no_calls(path: str, skips: list[Skipped], is_file: bool) -> TracecrfError:
    if not skips:
        return TracecrfError(f"{printable(path)}: {NO_CALLS}")
    skip = min(skips, key=lambda skip: (not skip.lost_calls, skip.count > 0))
    if is_file and not skip.count:
        return TracecrfError(f"{printable(path)}: {skip.reason}")
    where = "" if is_file else f"{printable(skip.path)}: "
    reason = f"line {skip.lines[0]} is {skip.reason}" if skip.count else skip.reason
    return TracecrfError(f"{printable(path)}: {NO_CALLS} ({where}{reason})")
