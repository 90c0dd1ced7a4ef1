"""The command that judges calls as they come."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tracecrf.cli.options import Architecture, Columns, DetectorPath, Finished, Format


def watch(
    detector: DetectorPath,
    target: Annotated[list[str], typer.Argument(metavar="(FILE | - | -- COMMAND...)")],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Append alerts to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Alerts as JSON, with Falco's fields.")] = False,
    verdicts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append each process's final score, as JSON.")
    ] = None,
    max_processes: Annotated[int, typer.Option(min=1, help="Past this, the idlest are closed.")] = 20_000,
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Raise alerts from a growing log, standard input or a command.

    Exits with 0 if all processes were normal, 1 if there was an intrusion, and 2 on any error.
    """
    from tracecrf.live.feeds import choose_feed
    from tracecrf.live.watching import watch

    is_command = sys.argv[-len(target) - 1] == "--"
    feed = choose_feed(target, is_command)
    raise Finished(
        watch(detector, feed, output, as_json, verdicts, max_processes, architecture, format, columns)
    )
