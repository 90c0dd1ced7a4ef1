"""What several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

Paths = Annotated[list[str], typer.Argument(metavar="PATH", help="Files, folders, globs or archives.")]
DetectorPath = Annotated[Path, typer.Argument(metavar="DETECTOR", help="A detector.safetensors file.")]
Architecture = Annotated[
    str | None, typer.Option(metavar="NAME", help="Names bare call numbers, as in x86_64.")
]
Format = Annotated[str | None, typer.Option(metavar="NAME", help="The format, where a file could be in two.")]
Columns = Annotated[
    str | None,
    typer.Option(metavar="ROLE=COLUMN,...", help="A table's columns, as in call=name,process=tid."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def share_the_cores() -> None:
    """By default torch's threads spin as they wait, which is three times slower on a busy machine.

    Call it before torch is imported, and not where a traced command would inherit the setting.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


class Finished(Exception):
    """Carries a status past Typer, which itself exits with 1 on a closed pipe."""
