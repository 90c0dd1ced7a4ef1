"""The commands that make a detector from normal work, and that change it."""

from pathlib import Path
from typing import Annotated

import typer

from tracecrf.cli.options import Architecture, Columns, DetectorPath, Finished, Format, share_the_cores
from tracecrf.cli.record import Capture, Cgroups, Containers, Duration, Pids, Units, names_files
from tracecrf.errors import TracecrfError

_OUTPUT = typer.Option("-o", "--output", metavar="DETECTOR", help="Where to write the new detector.")


def learn(
    context: typer.Context,
    output: Annotated[Path, _OUTPUT],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="PATH", help="Captures; or --, and a command to run.")
    ] = None,
    pids: Pids = None,
    cgroups: Cgroups = None,
    units: Units = None,
    containers: Containers = None,
    duration: Duration = None,
    capture: Capture = "auto",
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Learn what each workload normally does, from captures or by tracing it, and write a detector."""
    from tracecrf.capture.targets import find_targets
    from tracecrf.detection.learning import learn
    from tracecrf.live.learning import learn_in_place

    words, running = words or [], (pids or [], cgroups or [], units or [], containers or [])
    if not names_files(context, words, running, capture):
        if architecture or format or columns:
            raise TracecrfError("--architecture, --format and --columns are for files, not for a target")
        raise Finished(learn_in_place(find_targets(words, *running, capture), output, duration))
    if duration:
        raise TracecrfError("--duration is for a target, and a file is read whole")
    learn(words, output, architecture=architecture, format=format, columns=columns)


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
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="What watch --json wrote, or captures.")],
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
    share_the_cores()
    from tracecrf.detection.accepting import accept

    if not output and not dry_run:
        raise TracecrfError("give --output for the new detector, or --dry-run")
    output = None if dry_run else output
    accept(detector, paths, output, incident or [], architecture=architecture, format=format, columns=columns)
