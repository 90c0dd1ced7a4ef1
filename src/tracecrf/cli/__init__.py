"""The `tracecrf` command. Each subcommand imports what it needs only when it runs."""

import atexit
import gc
import os
import sys
import traceback
from contextlib import suppress

import typer

from tracecrf.cli import captures, learn, record, research, watch
from tracecrf.cli.options import Finished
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

app.command(add_help_option=False, context_settings={"ignore_unknown_options": True})(research.train)
app.command()(research.report)
app.command()(research.evaluate)

app.command()(record.record)
app.command()(captures.inspect)
app.command()(captures.scan)
app.command(cls=record.FilesOrCommand)(learn.learn)
app.command()(learn.profile)
app.command()(learn.accept)

app.command(cls=record.FilesOrCommand)(watch.watch)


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
    except BrokenPipeError:
        pass  # The reader has seen enough, as `head` has.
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
