"""Reads files, folders, globs and archives into traces."""

import os
from dataclasses import replace

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.archives import Broken, Stream, Unpacker
from tracecrf.readers.assembly import Batch
from tracecrf.readers.capture import CaptureReader
from tracecrf.readers.joining import join_batches
from tracecrf.readers.parser import Unrecognised, Vocabulary
from tracecrf.readers.recordings import link_recordings
from tracecrf.readers.sources import ErrorHandler, PathLike, find_files, is_clutter, raise_error
from tracecrf.traces import Skipped, Source, Traces

NO_CAPTURE = "not a capture"
NO_CALLS = "holds no system calls"
EMPTY = "the file is empty"
LID_DS_SIDE_FILES = ("json", "pcap", "res")


def read_traces(
    *paths: PathLike,
    architecture: str | None = None,
    positions: bool = True,
    on_error: ErrorHandler | None = None,
) -> Traces:
    """The traces in files, folders, globs and archives, in whatever formats they are.

    `architecture` turns bare call numbers into names. Without `positions`, calls have no lines and times.
    A path that is missing, broken or without calls raises `TracecrfError`; with `on_error`, the error goes
    there instead, and everything that could be read is returned.
    """
    if not paths:
        raise TracecrfError("no path to read traces from")
    reading = Reading(Vocabulary(architecture), positions, on_error)
    harmless = [error for path in paths if (error := reading.read_path(path))]
    if harmless and not reading.sources:
        reading.fail(harmless[0])
    return reading.traces()


class Reading:
    def __init__(self, vocabulary: Vocabulary, positions: bool, on_error: ErrorHandler | None) -> None:
        self.sources: list[Source] = []
        self._vocabulary = vocabulary
        self._positions = positions
        self._on_error = on_error
        self._batches: list[Batch] = []
        self._skipped: list[Skipped] = []
        self._failures: list[str] = []
        self._gave_calls: dict[str, bool] = {}
        self._next_serial = 0

    def fail(self, error: TracecrfError) -> None:
        # A cut-off archive fails in its member and again in itself.
        if self._failures[-1:] != [str(error)]:
            self._failures.append(str(error))
            (self._on_error or raise_error)(TracecrfError(str(error)))

    def read_path(self, path: PathLike) -> TracecrfError | None:
        """Returns the error for a file without calls that is harmless beside others, as a README is."""
        first_skip, failures = len(self._skipped), len(self._failures)
        files = list(find_files(path, self.fail))
        real_paths = [os.path.realpath(file) for file in files]
        repeats = all(real in self._gave_calls for real in real_paths)
        for file, real in zip(files, real_paths, strict=True):
            if real not in self._gave_calls:
                before = len(self.sources)
                Unpacker(file, self._read_file, self.fail).run()
                self._gave_calls[real] = len(self.sources) > before
        if (
            len(self._failures) > failures
            or (files and repeats)
            or any(map(self._gave_calls.get, real_paths))
        ):
            return None
        skips = sorted(self._skipped[first_skip:], key=lambda skip: not skip.lost_calls)
        error = _no_calls(os.fspath(path), files, skips)
        if [skip.path for skip in skips] == files != [] and skips[0].reason in (NO_CAPTURE, NO_CALLS):
            return error
        self._skipped[first_skip:] = [skip for skip in skips if skip.count or skip.path not in files[:1]]
        self.fail(error)
        return None

    def _read_file(self, stream: Stream) -> None:
        path = stream.path
        if is_clutter(path):
            self._skipped.append(Skipped(path, NO_CAPTURE, 0))
            return
        reader = CaptureReader(
            path, self._vocabulary, positions=self._positions, first_serial=self._next_serial
        )
        batches: list[Batch] = []
        fault: Broken | None = None
        try:
            try:
                for block in stream.blocks():
                    batches.extend(reader.feed(block))
            except Broken as error:
                fault = error
            batches.extend(reader.release(final=True))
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

    def traces(self) -> Traces:
        recordings = {source.path.removesuffix(".sc") for source in self.sources if source.kind == "sysdig"}
        skipped = []
        for skip in self._skipped:
            stem, _, suffix = skip.path.rpartition(".")
            if stem in recordings and suffix in LID_DS_SIDE_FILES:
                skip = Skipped(skip.path, NO_CAPTURE, 0)
            elif skip.reason == EMPTY and self._on_error:
                self.fail(TracecrfError(f"{printable(skip.path)}: {EMPTY}"))
            skipped.append(skip)
        link_recordings(self.sources, self._batches)
        traces, _ = join_batches(self._batches, self._vocabulary, tuple(self.sources))
        return replace(traces, skipped=tuple(skipped))


def _no_calls(path: str, files: list[str], skips: list[Skipped]) -> TracecrfError:
    if not skips:
        return TracecrfError(f"{printable(path)}: {NO_CALLS}")
    skip = skips[0]
    reason = f"line {skip.lines[0]} is {skip.reason}" if skip.count else skip.reason
    if files == [skip.path]:
        return TracecrfError(f"{printable(skip.path)}: {f'{NO_CALLS}; {reason}' if skip.count else reason}")
    return TracecrfError(f"{printable(path)}: {NO_CALLS} ({printable(skip.path)}: {reason})")
