"""The command that judges calls as they come."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from tracecrf.cli.options import Architecture, Columns, DetectorPath, Finished, Format
from tracecrf.cli.record import Capture, Cgroups, Containers, Pids, Units, names_files

Target = Annotated[
    list[str] | None, Argument(metavar="FILE", help="A log or -; or --, and a command to run.")
]
Output = Annotated[Path | None, Option(metavar="FILE", help="Append alerts to this file.")]
AsJson = Annotated[bool, Option("--json", help="Alerts as JSON, with Falco's fields.")]
Verdicts = Annotated[Path | None, Option(metavar="FILE", help="Append each process's final score, as JSON.")]
Syslog = Annotated[bool, Option("--syslog", help="Also send alerts to syslog, at /dev/log.")]
SyslogSocket = Annotated[Path | None, Option(metavar="PATH", help="The same, at another socket.")]
Http = Annotated[str | None, Option(metavar="URL", help="Also post alerts here, as Falco does.")]
RateLimit = Annotated[
    int, Option(metavar="N", min=0, help="Alerts a minute of each priority, to syslog and HTTP. 0: no limit.")
]
State = Annotated[
    Path | None, Option(metavar="FILE", help="Keep the place in a log here, and go on from it next time.")
]
Status = Annotated[float, Option(metavar="SECONDS", min=0, help="Time between status lines. 0: none.")]
Metrics = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Serve the status to Prometheus, here only.")
]
MaxProcesses = Annotated[int, Option(metavar="N", min=1, help="Past this, the idlest are closed.")]


def watch(
    context: Context,
    detector: DetectorPath,
    target: Target = None,
    pids: Pids = None,
    cgroups: Cgroups = None,
    units: Units = None,
    containers: Containers = None,
    capture: Capture = "auto",
    output: Output = None,
    as_json: AsJson = False,
    verdicts: Verdicts = None,
    syslog: Syslog = False,
    syslog_socket: SyslogSocket = None,
    http: Http = None,
    rate_limit: RateLimit = 120,
    state: State = None,
    status: Status = 60,
    metrics: Metrics = None,
    max_processes: MaxProcesses = 20_000,
    architecture: Architecture = None,
    format: Format = None,
    columns: Columns = None,
) -> None:
    """Raise alerts from a growing log, standard input, a command, or any number of running targets.

    SIGHUP loads the detector anew.
    Exits with 0 if all processes were normal, 1 if there was an intrusion, and 2 on any error.
    """
    from tracecrf.capture.targets import find_targets
    from tracecrf.live.feeds import from_file, traced
    from tracecrf.live.options import WatchOptions

    words, running = target or [], (pids or [], cgroups or [], units or [], containers or [])
    if not names_files(context, words, running, capture):
        feed = traced(find_targets(words, *running, capture), detector)
    elif len(words) > 1:
        raise BadParameter("watch follows one file; to run a command, put -- before it")
    else:
        feed = from_file(words[0])
    options = WatchOptions(
        output=output,
        as_json=as_json,
        verdicts=verdicts,
        syslog=syslog_socket or (Path("/dev/log") if syslog else None),
        http=http,
        rate_limit=rate_limit,
        state=state,
        status_seconds=status,
        metrics=metrics,
        max_processes=max_processes,
        architecture=architecture,
        format=format,
        columns=columns,
    )
    from tracecrf.live.watching import watch  # Only now, since bpftrace compiles meanwhile.

    raise Finished(watch(detector, feed, options))
