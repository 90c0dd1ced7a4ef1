"""What `watch` is told, besides its detector and its feed."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class WatchOptions:
    output: Path | None = None
    as_json: bool = False
    verdicts: Path | None = None
    syslog: Path | None = None
    """Its socket."""
    http: str | None = None
    rate_limit: int = 0
    """Alerts a minute and priority, for syslog and HTTP; 0 for no limit."""
    state: Path | None = None
    status_seconds: float = 0
    metrics: str | None = None
    """HOST:PORT."""
    max_processes: int
    architecture: str | None = None
    format: str | None = None
    columns: str | None = None
