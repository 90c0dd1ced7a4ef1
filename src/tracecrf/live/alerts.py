"""Alerts, with Falco's field names. `output` is the readable line."""

import re
import socket
from datetime import UTC, datetime
from typing import Any

from tracecrf.detection.monitor import Alert
from tracecrf.detection.wording import as_date, describe_time
from tracecrf.escaping import printable

_PID = re.compile(r"[0-9]{1,10}")


def intrusion_alert(alert: Alert, source: str) -> dict[str, Any]:
    now, trace = datetime.now(UTC), trace_name(source, alert.process)
    when = describe_time(now.timestamp() if alert.time is None else alert.time)
    where = f"call {alert.call}" + ("" if alert.line is None else f", line {alert.line}")
    line = printable(
        f"{when} intrusion in {trace}, score {alert.score:.2f} at {where}: {alert.ngrams[0]['ngram']}"
    )
    fields = _fields(source, alert.process) | {
        "evt.type": alert.last_call,
        "tracecrf.score": alert.score,
        "tracecrf.call": alert.call,
        "tracecrf.line": alert.line,
        "tracecrf.ngrams": alert.ngrams,
    }
    return falco_event(as_date(alert.time) or now, "Intrusive system-call sequence", "Critical", line, fields)


def gap_alert(message: str, source: str, process: str) -> dict[str, Any]:
    """For calls that were not seen or not judged. It has an intrusion's fields, so one parser reads both."""
    now = datetime.now(UTC)
    line = printable(f"{describe_time(now.timestamp())} calls not judged: {message}")
    return falco_event(now, "System calls not judged", "Warning", line, _fields(source, process))


def trace_name(source: str, process: str) -> str:
    return f"{source}:{process}" if process else source


def _fields(source: str, process: str) -> dict[str, Any]:
    return {
        "evt.type": None,
        "proc.pid": int(process) if _PID.fullmatch(process) else None,
        "tracecrf.trace": trace_name(source, process),
        "tracecrf.score": None,
        "tracecrf.call": None,
        "tracecrf.line": None,
        "tracecrf.ngrams": [],
    }


def falco_event(
    date: datetime, rule: str, priority: str, line: str, fields: dict[str, Any]
) -> dict[str, Any]:
    return {
        "time": f"{date:%Y-%m-%dT%H:%M:%S.%f}000Z",
        "rule": rule,
        "priority": priority,
        "source": "syscall",
        "hostname": socket.gethostname(),
        "tags": ["tracecrf"],
        "output": line,
        "output_fields": {"evt.time": round(date.timestamp() * 1e6) * 1000, **fields},
    }
