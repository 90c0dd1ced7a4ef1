"""The command that records calls, and the targets that it shares with `learn` and `watch`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option
from typer.core import TyperCommand

from tracecrf.cli.options import Finished

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}


def _seconds(text: str) -> float:
    part = r"(\d+(?:\.\d+)?)([dhms]|$) ?"
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))
    if not seconds or not re.fullmatch(f"(?:{part})+", text):
        raise BadParameter("give a time such as 90s, 30m, 2h or 1d12h")
    return seconds


Pids = Annotated[
    list[int] | None, Option("-p", "--pid", metavar="PID", min=1, help="A process and its tree.")
]
Cgroups = Annotated[list[str] | None, Option("--cgroup", metavar="PATH", help="A cgroup and those below it.")]
Units = Annotated[
    list[str] | None, Option("--unit", metavar="NAME", help="A systemd unit, through restarts.")
]
Containers = Annotated[
    list[str] | None, Option("--container", metavar="ID", help="A container, by ID or name.")
]
Capture = Annotated[
    Literal["auto", "kernel", "strace"],
    Option(help="How to trace. By default, through the kernel where that is allowed."),
]
Duration = Annotated[
    float | None, Option(metavar="TIME", parser=_seconds, help="Stop tracing after so long, as in 90s or 2h.")
]


class FilesOrCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Keeps the arguments as they were typed, since the parser drops the `--` that marks a command."""
        ctx.obj = args.copy()
        return super().parse_args(ctx, args)


def names_files(context: Context, words: list[str], running: tuple[list[Any], ...], capture: str) -> bool:
    """Whether the arguments are files to read, and not a command or nothing."""
    is_file = bool(words) and not any(running) and context.obj[-len(words) - 1 :] != ["--", *words]
    if is_file and capture != "auto":
        raise BadParameter("--capture is for a target, and a file is read as it is")
    return is_file


def record(
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="FILE", help="The recording. .zst, .gz, .xz or .bz2 compresses."),
    ],
    command: Annotated[
        list[str] | None, Argument(metavar="COMMAND", help="After --, a command to run.")
    ] = None,
    pids: Pids = None,
    cgroups: Cgroups = None,
    units: Units = None,
    containers: Containers = None,
    duration: Duration = None,
    capture: Capture = "auto",
    only_objects: Annotated[
        bool, Option("--only-objects", help="Only the calls that name an object, and a few privileged ones.")
    ] = False,
) -> None:
    """Record the calls of a command, or of any number of running targets, with all threads and children.

    Ends on Ctrl-C, at --duration, or with the last process of a command or -p.
    Exits with 0, or with 2 if any call is missing.
    """
    from tracecrf.capture.recording import record
    from tracecrf.capture.targets import find_targets

    targets = find_targets(command or [], pids or [], cgroups or [], units or [], containers or [], capture)
    raise Finished(record(targets, output, only_objects, duration))
