"""What the readers of each container have in common."""

from collections.abc import Iterator

from tracecrf.readers.formats.tables.call_rows import CallRows
from tracecrf.readers.formats.tables.layout import Layout
from tracecrf.readers.formats.tables.trace_rows import TraceRows
from tracecrf.readers.pipeline.parser import CALLED, Events, Parser, Vocabulary


class TableParser(Parser):
    """A subclass takes the wanted columns out of its container, and gives their cells to `rows.convert`."""

    kind = "table"
    stray_results = CALLED

    def __init__(self, vocabulary: Vocabulary, layout: Layout, container: str, positions: bool) -> None:
        super().__init__(vocabulary)
        self.layout = layout
        self.rows = TraceRows(self, layout) if layout.trace_per_row else CallRows(self, layout, positions)
        self.has_labels = "label" in layout.columns or "kind" in layout.columns
        self.has_details = not layout.trace_per_row
        self.has_errors = "error" in layout.columns or "result" in layout.columns
        self.columns = layout.describe()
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
