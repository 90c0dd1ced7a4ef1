"""Tables and progress bars on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tracecrf.escaping import printable
from tracecrf.terminal import silence, write_lines

_UNLIMITED_WIDTH = 1000


class Terminal(Console):
    """Prints text as it is, with no markup."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self.is_terminal:
            self.width = _UNLIMITED_WIDTH

    def on_broken_pipe(self) -> None:
        silence(self.file)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int, str], bool]]:
    """Yields a function of the steps done and a detail, which says whether there is a terminal to draw on."""
    terminal = Terminal(stderr=True)
    if not terminal.is_terminal:
        yield lambda done, detail: False
        return
    name, detail = (TextColumn(f"{{task.fields[{field}]}}", markup=False) for field in ("label", "detail"))
    with Progress(name, BarColumn(20), TimeElapsedColumn(), detail, console=terminal, transient=True) as bar:
        task = bar.add_task("", total=total if total > 1 else None, label=label, detail="")

        def draw(done: int, detail: str) -> bool:
            bar.update(task, completed=done, detail=detail)
            return True

        yield draw


def show(content: RenderableType = "") -> None:
    """Results, on standard output."""
    if isinstance(content, str):
        write_lines([printable(content)])
    else:
        Terminal().print(content, crop=False)
