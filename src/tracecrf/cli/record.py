"""The command that records a process tree's calls."""

from typing import Annotated, Literal

import typer

Pid = Annotated[
    int | None, typer.Option("-p", "--pid", metavar="PID", min=1, help="Attach to this process and its tree.")
]
Capture = Annotated[
    Literal["auto", "kernel", "strace"],
    typer.Option(help="How to trace. By default, through the kernel where that is allowed."),
]
