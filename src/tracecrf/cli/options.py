"""What several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Paths = Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, globs or archives.")]
DetectorPath = Annotated[Path, typer.Argument(metavar="DETECTOR", help="A detector.safetensors file.")]
Architecture = Annotated[str | None, typer.Option(help="Names bare call numbers: x86_64, i386, arm64, ...")]
Format = Annotated[str | None, typer.Option(metavar="NAME", help="The format, where a file could be in two.")]
Columns = Annotated[
    str | None,
    typer.Option(metavar="ROLE=COLUMN,...", help="A table's columns, as in call=name,process=tid."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Finished(Exception):
    """Carries a status past Typer, which itself exits with 1 on a closed pipe."""
