"""The commands that read finished captures."""

from pathlib import Path
from typing import Annotated

import typer

from tracecrf.cli.options import (
    Architecture,
    Columns,
    DetectorPath,
    Finished,
    Format,
    Json,
    Paths,
    share_the_cores,
)


def inspect(
    paths: Paths,
    as_json: Json = False,
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Show what is in some captures, and what was skipped."""
    from tracecrf.readers.summary import inspect

    inspect(paths, architecture=architecture, format=format, columns=columns, as_json=as_json)


def scan(
    detector: DetectorPath,
    paths: Paths,
    as_json: Json = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with timelines.")] = None,
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Judge every process in some captures.

    Exits with 0 if all are normal, 1 if there is an intrusion, and 2 on any error.
    """
    share_the_cores()
    from tracecrf.detection.scanning import scan

    reading = {"architecture": architecture, "format": format, "columns": columns}
    raise Finished(scan(detector, paths, as_json, html, **reading))
