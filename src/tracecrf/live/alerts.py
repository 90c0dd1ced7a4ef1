"""An alert as a readable line, or as JSON with Falco's field names."""

import json
import socket
from datetime import UTC, datetime

from tracecrf.detection.monitor import Alert
from tracecrf.detection.wording import as_date, describe_time
from tracecrf.escaping import printable


def alert_line(alert: Alert, source: str) -> str:
    when = describe_time(datetime.now(UTC).timestamp() if alert.time is None else alert.time)
    where = f"call {alert.call}" + ("" if alert.line is None else f", line {alert.line}")
    trace = trace_name(source, alert.process)
    return printable(
        f"{when} intrusion in {trace}, score {alert.score:.2f} at {where}: {alert.ngrams[0]['ngram']}"
    )


def alert_json(alert: Alert, source: str) -> str:
    date = as_date(alert.time) or datetime.now(UTC)
    return json.dumps(
        {
            "time": f"{date:%Y-%m-%dT%H:%M:%S.%f}000Z",
            "rule": "Intrusive system-call sequence",
            "priority": "Critical",
            "source": "syscall",
            "hostname": socket.gethostname(),
            "tags": ["tracecrf"],
            "output": alert_line(alert, source),
            "output_fields": {
                "evt.time": round(date.timestamp() * 1e6) * 1000,
                "evt.type": alert.last_call,
                "proc.pid": int(alert.process) if alert.process.isdecimal() else None,
                "tracecrf.trace": trace_name(source, alert.process),
                "tracecrf.score": alert.score,
                "tracecrf.call": alert.call,
                "tracecrf.line": alert.line,
                "tracecrf.features.ngrams": alert.ngrams,
            },
        }
    )


def trace_name(source: str, process: str) -> str:
    return f"{source}:{process}" if process else source
