"""Terminal output that never ends a run: once nobody reads it, the work goes on in silence."""

import os

from rich.console import Console, RenderableType

from tracecrf.escaping import printable

_UNLIMITED_WIDTH = 1000


class Terminal(Console):
    """Prints text as it is, with no markup."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)
        if not self.is_terminal:
            self.width = _UNLIMITED_WIDTH

    def on_broken_pipe(self) -> None:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())

    def say(self, content: RenderableType) -> None:
        if isinstance(content, str):
            encodable = printable(content).encode(self.encoding, "backslashreplace").decode(self.encoding)
            self.print(encodable, soft_wrap=True)
        else:
            self.print(content, crop=False)


def show(content: RenderableType = "") -> None:
    """Results, on standard output."""
    Terminal().say(content)


def tell(message: str) -> None:
    """Progress, notes and errors, on standard error."""
    Terminal(stderr=True).say(message)
