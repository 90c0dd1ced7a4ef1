"""Reads a live capture, a piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable
from tracecrf.readers.capture import CaptureReader
from tracecrf.readers.formats.recognition import check_format
from tracecrf.readers.objects import ObjectTable
from tracecrf.readers.options import Columns, Options, parse_columns
from tracecrf.readers.pipeline.assembler import Fragments
from tracecrf.readers.pipeline.joining import join_batches
from tracecrf.readers.pipeline.parser import Vocabulary
from tracecrf.traces import Skipped, Traces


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
        self._vocabulary = Vocabulary(architecture, arguments)
        self._reader = CaptureReader(
            name, self._vocabulary, Options(check_format(format), parse_columns(columns))
        )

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
        live = np.array(self._reader.assembler.live_serials() if self._reader.assembler else [], np.int64)
        self.forget(live)
        return Piece(piece.traces, piece.ids, np.concatenate([piece.ended, live]))

    def forget(self, ids: ArrayLike) -> None:
        """Ends these traces. A later call under the same PID starts a new one, of the same program."""
        if self._reader.assembler:
            self._reader.assembler.forget(np.asarray(ids, np.int64).ravel().tolist())

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(self._reader.skipped)

    def _piece(self, pending: Iterator[Fragments]) -> Piece:
        try:
            batches = list(pending)
        except TracecrfError as error:
            raise TracecrfError(f"{printable(self._reader.path)}: {error}") from None
        ended = np.array([serial for batch in batches for serial in batch.ended], np.int64)
        traces, ids = join_batches(batches, self._vocabulary, (self._reader.source,))
        self._vocabulary.objects = ObjectTable()
        return Piece(traces, ids, ended)
