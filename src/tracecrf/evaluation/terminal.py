"""Tables and progress bars on the terminal."""

from rich.console import Console, RenderableType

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


def show(content: RenderableType = "") -> None:
    """Results, on standard output."""
    if isinstance(content, str):
        write_lines([printable(content)])
    else:
        Terminal().print(content)
