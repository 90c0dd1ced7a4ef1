"""What the readers of each container have in common."""

from collections.abc import Iterator

from tracecrf.readers.formats.tables.call_rows import CallRows
from tracecrf.readers.formats.tables.schema import Schema
from tracecrf.readers.formats.tables.trace_rows import TraceRows
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.context import ParserContext
from tracecrf.readers.pipeline.events import Events
from tracecrf.readers.pipeline.parser import Parser


class TableParser(Parser):
    """A subclass takes the wanted columns out of its container, and gives their cells to `rows.convert`."""

    kind = "table"
    stray_results = ev.CALLED

    def __init__(self, context: ParserContext, schema: Schema, container: str) -> None:
        super().__init__(context)
        self.schema, self.columns, self._container = schema, schema.describe(), container
        self.rows = TraceRows(self, schema) if schema.trace_per_row else CallRows(self, schema)
        self.has_times = not schema.trace_per_row
        self.has_errors = self.has_times and not schema.columns.keys().isdisjoint(["error", "result"])
        self.has_labels = not schema.columns.keys().isdisjoint(["label", "kind", "tag"])
        self.has_tags = self.has_times and self.has_labels

    @property
    def form(self) -> str:  # type: ignore[override]
        return f"{self._container}, {self.rows.form}"

    def release(self, final: bool) -> Iterator[Events]:
        return self.rows.release(final)

    def process_name(self, process: int) -> str:
        return self.rows.names.get(process, "")

    def neighbour(self, process: int, pid: int) -> int:
        return hash("".join(self.process_name(process).rpartition("/")[:2]) + str(pid))

    def forget(self, process: int) -> None:
        self.rows.names.pop(process, None)
