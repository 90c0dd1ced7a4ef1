"""Parquet files. Only the columns that are used are unpacked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tracecrf.errors import TracecrfError
from tracecrf.readers.files.unpacking import Stream
from tracecrf.readers.formats.tables.cells import Cells, text_of
from tracecrf.readers.formats.tables.parser import TableParser
from tracecrf.readers.formats.tables.schema import find_schema
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events

SAMPLE_ROWS = 100
BATCH_ROWS = 1 << 16
CALL_SIZE = 8
"""What a call counts towards the limit on unpacking. Parquet holds a run of any length in a few bytes."""


@contextmanager
def _blaming_parquet() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        raise TracecrfError("the Parquet file is damaged, cut off or encrypted") from None


def _flatten(batch: Any) -> Any:
    """With a column for each field of a struct, named `struct.field`."""
    table = pa.Table.from_batches([batch])
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _as_text(cells: Any) -> Any:
    """Lists as words with blanks between, and anything else that Arrow can spell as a string."""
    kind = cells.type
    if (
        isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        and not kind.value_type.num_fields
    ):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), " ")
    if kind.num_fields or isinstance(kind, pa.BaseExtensionType):
        return pa.nulls(len(cells), pa.string())
    return cells if pa.types.is_dictionary(kind) or pa.types.is_binary(kind) else cells.cast(pa.string())


def _each(cells: Any) -> Iterator[Any]:
    """One at a time, as a dictionary may give the same long trace to every row."""
    return (cell.as_py() for cell in cells)


class Parquet(TableParser):
    def __init__(self, context: ParserContext, stream: Stream) -> None:
        self._charge = stream.charge
        with _blaming_parquet():
            metadata = pq.read_metadata(stream.file)
            groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
            leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
            values = [sum(group.column(index).num_values for group in groups) for index in range(len(leaves))]
            self._prepaid = max([metadata.num_rows, 0, *values])
            self._charge(CALL_SIZE * self._prepaid + sum(max(0, group.total_byte_size) for group in groups))
            flat = [leaf for leaf in leaves if not leaf.max_repetition_level]
            words = [leaf.path for leaf in flat if leaf.physical_type == "BYTE_ARRAY"]
            self._file = pq.ParquetFile(
                stream.file, metadata=metadata, read_dictionary=words, pre_buffer=False
            )
            empty = pa.RecordBatch.from_pylist([], self._file.schema_arrow)
            head = _flatten(next(self._file.iter_batches(SAMPLE_ROWS, use_threads=False), empty))
            columns = [_each(_as_text(cells.combine_chunks())) for cells in head.columns]
            rows = [[text_of(cell)[:4096] for cell in row] for row in zip(*columns, strict=True)]
        super().__init__(context, find_schema(head.column_names, rows, context.columns), "Parquet")

    def read(self) -> Iterator[Events]:
        """A row's number is its line."""
        names, span = self.schema.names, self.schema.span
        used = [*(names[index] for index in self.schema.columns.values()), *names[span or slice(0)]]
        size, columns = BATCH_ROWS // max(1, len(used) // 8), list(dict.fromkeys(used))
        with _blaming_parquet():
            for batch in filter(len, self._file.iter_batches(size, columns=columns, use_threads=False)):
                lines = self.number_rows(len(batch)).start + np.arange(len(batch))
                for events in self.convert(self._cells(_flatten(batch)), lines):
                    self._prepaid -= len(events)
                    self._charge(CALL_SIZE * max(0, -self._prepaid))
                    self._prepaid = max(0, self._prepaid)
                    yield events

    def _cells(self, table: Any) -> dict[str, Cells]:
        def column(name: str) -> Any:
            return table.column(table.column_names.index(name)).combine_chunks()

        names = self.schema.names
        cells = {role: column(names[index]) for role, index in self.wanted().items()}
        if self.schema.span:
            words = [_as_text(column(name)).cast(pa.string()) for name in names[self.schema.span]]
            cells["call"] = _each(pc.binary_join_element_wise(*words, " ", null_handling="replace"))
        elif self.schema.trace_per_row:
            cells["call"] = _each(_as_text(cells["call"]))
        return cells
