"""Alerts, with Falco's field names. `output` is the readable line."""

import re
import socket
from datetime import UTC, datetime
from typing import Any

from tracecrf.detection.incidents import Alert
from tracecrf.detection.reasons import SEQUENCE, Reason, file_name
from tracecrf.detection.wording import as_date, describe_kind, describe_time
from tracecrf.escaping import printable
from tracecrf.traces import Process

Event = dict[str, Any]
_PID = re.compile(r"[0-9]{1,10}")
_BLANK: dict[str, Any] = {
    **dict.fromkeys(["evt.type", "fd.name", "user.uid", "user.name"]),
    **{f"proc.{name}": None for name in ("exepath", "name", "ppid", "pname")},
    **{f"tracecrf.{name}": None for name in ("detector", "workload", "incident", "reason", "kind")},
    **{f"tracecrf.{name}": None for name in ("score", "call", "line", "repeats")},
    **{f"tracecrf.{name}": [] for name in ("ngrams", "objects", "recent", "evidence")},
}
"""Every event has these fields, so that one parser reads them all."""


def intrusion_alert(alert: Alert, source: str, is_traced: bool) -> Event:
    """No log is kept of what we trace ourselves, so its alerts give no line number."""
    now, reason = datetime.now(UTC), alert.reason
    when = describe_time(now.timestamp() if alert.time is None else alert.time)
    trace = trace_name((is_traced and reason and reason.process.workload) or source, alert.process)
    where = "" if is_traced else f" at call {alert.call}" + f", line {alert.line}" * (alert.line is not None)
    line = f"{when} intrusion in {trace}, score {alert.score:.2f}{where}: {_describe(alert)}"
    own = {
        "workload": alert.workload or (source if is_traced else None),
        "reason": reason.kind if reason else SEQUENCE,
        "objects": list(alert.objects),
        "recent": [f"{item.action} {item.name}" for item in alert.recent],
    }
    for name in ("incident", "score", "call", "line", "ngrams", "kind", "repeats", "evidence"):
        own[name] = getattr(alert, name)
    fields = _fields(source, alert.process, **own) | (_reason_fields(reason) if reason else {})
    fields["evt.type"] = alert.last_call
    return _event(as_date(alert.time) or now, "Intrusive system-call sequence", alert.priority, line, fields)


def notice(rule: str, priority: str, message: str, source: str, process: str = "", **own: Any) -> Event:
    """An event about the watching itself."""
    now = datetime.now(UTC)
    line = f"{describe_time(now.timestamp())} {message}"
    return _event(now, rule, priority, line, _fields(source, process, **own))


def trace_name(source: str, process: str) -> str:
    return f"{source}:{process}" if process else source


def _describe(alert: Alert) -> str:
    text, details = alert.ngrams[0]["ngram"], [f"incident {alert.incident}"]
    if reason := alert.reason:
        details += [f"calls {text}"] * (reason.kind in (SEQUENCE, "order"))
        text = reason.text
        if others := [name for name in alert.objects if name != reason.object.name]:
            details.append(f"also {', '.join(others[:3])}{', ...' if others[3:] else ''}")
        if parents := [f"{file_name(older.program) or '?'}:{older.pid}" for older in _parents(reason)]:
            details.append(f"parents {' < '.join(parents)}")
        if reason.process.user:
            details.append(f"user {reason.process.user}")
    if alert.kind is not None:
        details.append(describe_kind(alert.kind))
    if alert.repeats:
        details.append(f"repeats {alert.repeats:,}")
    return f"{text} ({'; '.join(details)})"


def _parents(reason: Reason) -> list[Process]:
    """A thread's creator is its own process, and no parent."""
    parents, process = [], reason.process.leader
    while process.parent:
        process = process.parent.leader
        parents.append(process)
    return parents


def _reason_fields(reason: Reason) -> dict[str, Any]:
    """As in Falco, a process that has just started a program is that program."""
    process, parents, uid = reason.outcome, _parents(reason), _number(reason.process.user)
    names = [file_name(older.program) or None for older in parents]
    return {
        "fd.name": reason.object.name or None,
        "proc.exepath": process.program or None,
        "proc.name": file_name(process.program) or None,
        "proc.pid": _number(process.leader.pid),
        "proc.ppid": _number(parents[0].pid) if parents else None,
        "proc.pname": names[0] if names else None,
        **{f"proc.aname[{level}]": name for level, name in enumerate(names[1:], 2)},
        "user.uid": uid,
        "user.name": process.user or None if uid is None else None,
    }


def _number(text: str) -> int | None:
    return int(text) if _PID.fullmatch(text) else None


def _fields(source: str, process: str, **own: Any) -> dict[str, Any]:
    own = {"trace": trace_name(source, process), **own}
    ours = {f"tracecrf.{name}": value for name, value in own.items()}
    return {"proc.pid": _number(process), "thread.tid": _number(process), **_BLANK, **ours}


def _event(date: datetime, rule: str, priority: str, line: str, fields: dict[str, Any]) -> Event:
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
