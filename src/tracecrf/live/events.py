"""What `watch` says about itself, in the form of an alert."""

from datetime import UTC, datetime
from typing import Any

from tracecrf.detection.wording import describe_time
from tracecrf.escaping import printable
from tracecrf.live.alerts import falco_event, gap_alert

Event = dict[str, Any]


def reload_alert(reason: str, source: str) -> Event:
    return _event("Detector not reloaded", "Error", f"detector not reloaded: {reason}", source, {})


def held_back_alert(count: int, priority: str, source: str) -> Event:
    message = f"alerts held back: {count:,} of priority {priority}, over the rate limit"
    return _event("Alerts held back", priority, message, source, {"tracecrf.held_back": count})


def status_event(source: str, lag: float, counts: dict[str, int]) -> Event:
    figures = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    fields = {f"tracecrf.{name}": value for name, value in {"lag": round(lag, 3), **counts}.items()}
    return _event(
        "Status", "Informational", f"status of {source}: lag {lag:.1f} s, {figures}", source, fields
    )


def _event(rule: str, priority: str, message: str, source: str, fields: dict[str, Any]) -> Event:
    """It has the fields of every other alert too, so that one parser reads them all."""
    now = datetime.now(UTC)
    line = printable(f"{describe_time(now.timestamp())} {message}")
    return falco_event(now, rule, priority, line, gap_alert("", source, "")["output_fields"] | fields)
