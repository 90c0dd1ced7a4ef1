"""What the readers of each container have in common."""

from collections.abc import Iterator

from tracecrf.readers.formats.tables.call_rows import CallRows
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.formats.tables.trace_rows import TraceRows
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser, Vocabulary


class TableParser(Parser):
    """A subclass takes the wanted columns out of its container, and gives their cells to `rows.convert`."""

    kind = "table"
    stray_results = ev.CALLED

    def __init__(self, vocabulary: Vocabulary, schema: Schema, container: str, positions: bool) -> None:
        super().__init__(vocabulary)
        self.schema = schema
        self.rows = TraceRows(self, schema) if schema.trace_per_row else CallRows(self, schema, positions)
        self.has_labels = not schema.columns.keys().isdisjoint(["label", "kind", "tag"])
        self.has_details = not schema.trace_per_row
        self.has_errors = "error" in schema.columns or "result" in schema.columns
        self.columns = schema.describe()
        self._container = container

    def form(self) -> str:
        return f"{self._container}, {self.rows.form}"

    def released_blocks(self, final: bool) -> Iterator[Events]:
        return self.rows.release(final)

    def process_name(self, process: int) -> str:
        return self.rows.names.get(process, "")

    def neighbour(self, process: int, pid: int) -> int:
        return hash("".join(self.process_name(process).rpartition("/")[:2]) + str(pid))

    def forget(self, process: int) -> None:
        self.rows.names.pop(process, None)
