"""Alerts, with Falco's field names. `output` is the readable line."""

import re
import socket
from datetime import UTC, datetime
from typing import Any

from tracecrf.capture.chunks import Gone
from tracecrf.detection.incidents import Alert
from tracecrf.detection.reasons import SEQUENCE, Reason, file_name
from tracecrf.detection.wording import as_date, describe_time
from tracecrf.escaping import printable

Event = dict[str, Any]
_PID = re.compile(r"[0-9]{1,10}")


def intrusion_alert(alert: Alert, source: str) -> Event:
    now, trace = datetime.now(UTC), trace_name(source, alert.process)
    when = describe_time(now.timestamp() if alert.time is None else alert.time)
    where = f"call {alert.call}" + ("" if alert.line is None else f", line {alert.line}")
    what = _describe(alert.reason, alert) if alert.reason else alert.ngrams[0]["ngram"]
    line = f"{when} intrusion in {trace}, score {alert.score:.2f} at {where}: {what}"
    fields = _fields(source, alert.process) | {
        "evt.type": alert.last_call,
        "tracecrf.score": alert.score,
        "tracecrf.call": alert.call,
        "tracecrf.line": alert.line,
        "tracecrf.ngrams": alert.ngrams,
        "tracecrf.incident": alert.incident,
        "tracecrf.objects": list(alert.objects),
        **(_reason_fields(alert.reason) if alert.reason else {"tracecrf.reason": SEQUENCE}),
    }
    return _event(as_date(alert.time) or now, "Intrusive system-call sequence", alert.priority, line, fields)


def gap_alert(message: str, source: str, process: str = "") -> Event:
    """For calls that were not seen or not judged."""
    return _notice("System calls not judged", "Warning", f"calls not judged: {message}", source, process)


def gone_alert(target: Gone, source: str) -> Event:
    workload = target.name if target.cgroup else None
    return _notice("Target gone", "Warning", f"target gone: {target.message}", source, workload=workload)


def reload_alert(reason: str, source: str) -> Event:
    return _notice("Detector not reloaded", "Error", f"detector not reloaded: {reason}", source)


def held_back_alert(count: int, priority: str, source: str) -> Event:
    message = f"alerts held back: {count:,} of priority {priority}, over the rate limit"
    return _notice("Alerts held back", priority, message, source, held_back=count)


def status_event(source: str, lag: float, **counts: float) -> Event:
    figures = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    message = f"status of {source}: lag {lag:.1f} s, {figures}"
    return _notice("Status", "Informational", message, source, "", lag=round(lag, 3), **counts)


def _notice(rule: str, priority: str, message: str, source: str, process: str = "", **own: Any) -> Event:
    """It has an intrusion's fields too, so that one parser reads every event."""
    now = datetime.now(UTC)
    fields = _fields(source, process) | {f"tracecrf.{name}": value for name, value in own.items()}
    return _event(now, rule, priority, f"{describe_time(now.timestamp())} {message}", fields)


def trace_name(source: str, process: str) -> str:
    return f"{source}:{process}" if process else source


def _describe(reason: Reason, alert: Alert) -> str:
    details = [f"calls {alert.ngrams[0]['ngram']}"] if reason.kind in (SEQUENCE, "order") else []
    if others := [name for name in alert.objects if name != reason.object.name]:
        details.append(f"also {', '.join(others[:3])}{', ...' if others[3:] else ''}")
    if parents := [f"{file_name(older.program) or '?'}:{older.pid}" for older in reason.parents]:
        details.append(f"parents {' < '.join(parents)}")
    if reason.process.user:
        details.append(f"user {reason.process.user}")
    return f"{reason.text} ({'; '.join(details)})" if details else reason.text


def _reason_fields(reason: Reason) -> dict[str, Any]:
    """As in Falco, a process that has just started a program is that program."""
    process, names = reason.outcome, [file_name(older.program) or None for older in reason.parents]
    uid = _number(process.user)
    return {
        "tracecrf.reason": reason.kind,
        "fd.name": reason.object.name or None,
        "proc.exepath": process.program or None,
        "proc.name": file_name(process.program) or None,
        "proc.pid": _number(process.leader.pid),
        "proc.ppid": _number(process.leader.parent.pid) if process.leader.parent else None,
        "tracecrf.workload": process.workload or None,
        "proc.pname": names[0] if names else None,
        **{f"proc.aname[{level}]": name for level, name in enumerate(names[1:], 2)},
        "user.uid": uid,
        "user.name": process.user or None if uid is None else None,
    }


def _number(text: str) -> int | None:
    return int(text) if _PID.fullmatch(text) else None


def _fields(source: str, process: str) -> dict[str, Any]:
    return {
        "evt.type": None,
        "proc.pid": _number(process),
        "thread.tid": _number(process),
        "tracecrf.trace": trace_name(source, process),
        "tracecrf.score": None,
        "tracecrf.call": None,
        "tracecrf.line": None,
        "tracecrf.ngrams": [],
        "tracecrf.objects": [],
        **dict.fromkeys(
            ["tracecrf.workload", "tracecrf.incident", "tracecrf.reason", "fd.name", "user.uid", "user.name"]
        ),
        **dict.fromkeys(["proc.exepath", "proc.name", "proc.ppid", "proc.pname"]),
    }


def _event(date: datetime, rule: str, priority: str, line: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "time": f"{date:%Y-%m-%dT%H:%M:%S.%f}000Z",
        "rule": rule,
        "priority": priority,
        "source": "syscall",
        "hostname": socket.gethostname(),
        "tags": ["tracecrf"],
        "output": printable(line),
        "output_fields": {"evt.time": round(date.timestamp() * 1e6) * 1000, **fields},
    }
