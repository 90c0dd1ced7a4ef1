"""The `tracecrf` command. Each subcommand imports what it needs only when it runs."""

import atexit
import gc
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tracecrf.errors import FAILED, TracecrfError
from tracecrf.terminal import tell

app = typer.Typer(
    help="Finds intrusions in system-call traces, and shows where they are.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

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


@app.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
def train(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Train, test and save a detector, or sweep several."""
    from tracecrf.runs.main import main

    main(arguments or [])


@app.command()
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


@app.command()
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
    from tracecrf.detection.scanning import scan

    raise Finished(
        scan(
            detector,
            paths,
            architecture=architecture,
            format=format,
            columns=columns,
            as_json=as_json,
            html=html,
        )
    )


@app.command()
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


@app.command()
def report(sweep_dir: Path) -> None:
    """Print a sweep's table, and write it as Markdown, CSV, LaTeX and HTML."""
    from tracecrf.evaluation.report import report

    report(sweep_dir)


def run(arguments: list[str] | None = None) -> int:
    """Status 1 means an intrusion, so no failure may end with it, a crash included."""
    try:
        app(arguments)
    except Finished as finished:
        return finished.args[0]
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) and stop.code != 1 else FAILED
    except TracecrfError as error:
        tell(f"error: {error}")
    except OSError as error:
        tell(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except Exception:
        traceback.print_exc()
    return FAILED


def main(arguments: list[str] | None = None) -> None:
    """torch brings a million objects. Walking them, and freeing them at exit, takes over a second."""
    gc.set_threshold(200_000)
    status = FAILED

    @atexit.register  # The first to be registered, so the last to run.
    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # An error here would end in status 0. A closed stream is None.
                stream.flush()
        os._exit(status)

    status = run(arguments)
