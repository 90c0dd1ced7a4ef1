"""The commands that make a detector from normal work, and that change it."""

from pathlib import Path
from typing import Annotated

import typer

from tracecrf.cli.options import Architecture, Columns, DetectorPath, Format, Paths
from tracecrf.errors import TracecrfError

_OUTPUT = typer.Option(metavar="DETECTOR", help="Where to write the new detector.")


def learn(
    paths: Paths,
    output: Annotated[Path, _OUTPUT],
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Learn what each workload normally does, and write a detector."""
    from tracecrf.detection.learning import learn

    learn(paths, output, architecture=architecture, format=format, columns=columns)


def profile(
    detector: DetectorPath,
    edited: Annotated[Path | None, typer.Option("--set", metavar="FILE", help="Put this profile in.")] = None,
    output: Annotated[Path | None, _OUTPUT] = None,
) -> None:
    """Print a detector's profile as YAML, or put an edited one in."""
    from tracecrf.detection.learning import set_profile, show_profile

    if edited and output:
        set_profile(detector, edited, output)
    elif edited or output:
        raise TracecrfError("--set and --output go together. To save the profile, redirect the output")
    else:
        show_profile(detector)


def accept(
    detector: DetectorPath,
    paths: Annotated[
        list[str],
        typer.Argument(metavar="(ALERTS.jsonl | PATH...)", help="What watch --json wrote, or captures."),
    ],
    output: Annotated[Path | None, _OUTPUT] = None,
    incident: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Only this incident of the alerts.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would become allowed.")] = False,
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Teach a detector that some alerts were false, or that some captures were fine."""
    from tracecrf.detection.accepting import accept

    if not output and not dry_run:
        raise TracecrfError("give --output for the new detector, or --dry-run")
    output = None if dry_run else output
    accept(detector, paths, output, incident or [], architecture=architecture, format=format, columns=columns)
