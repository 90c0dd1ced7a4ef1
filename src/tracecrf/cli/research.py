"""The commands that train and measure detectors."""

from pathlib import Path
from typing import Annotated

import typer


def train(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Train, test and save a detector, or sweep several."""
    from tracecrf.runs.main import main

    main(arguments or [])


def report(sweep_dir: Path) -> None:
    """Print a sweep's table, and write it as Markdown, CSV, LaTeX and HTML."""
    from tracecrf.evaluation.report import report

    report(sweep_dir)
