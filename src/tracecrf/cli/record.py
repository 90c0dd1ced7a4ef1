"""The command that records a process tree's calls."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tracecrf.cli.options import Finished

Pid = Annotated[
    int | None, typer.Option("-p", "--pid", metavar="PID", min=1, help="Attach to this process and its tree.")
]
Capture = Annotated[
    Literal["auto", "kernel", "strace"],
    typer.Option(help="How to trace. By default, through the kernel where that is allowed."),
]


def record(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The recording to write.")],
    command: Annotated[list[str] | None, typer.Argument(metavar="(-p PID | -- COMMAND...)")] = None,
    pid: Pid = None,
    capture: Capture = "auto",
    only_objects: Annotated[
        bool, typer.Option("--only-objects", help="Only the calls that name a file, program or peer.")
    ] = False,
) -> None:
    """Record the calls of a command or a running process, with all its threads and children.

    Ends with the last of them, or on Ctrl-C. Exits with 0, or with 2 if any call is missing.
    """
    from tracecrf.live.feeds import choose_feed
    from tracecrf.live.recording import record

    raise Finished(record(choose_feed(command or [], True, pid, capture), output, only_objects))
