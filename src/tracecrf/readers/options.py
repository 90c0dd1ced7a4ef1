"""What a user may say about files that could be read in more than one way."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable

ROLES = ("call", "process", "run", "host", "time", "error", "result", "direction", "label", "kind", "tag")

Columns = str | Mapping[str, str] | None


@dataclass(frozen=True)
class Options:
    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """For each role, a column's name or number, or "" for no column."""
    positions: bool = True
    """Whether calls keep their lines and times."""


def parse_columns(columns: Columns) -> dict[str, str]:
    """From a mapping, or from `call=NAME,process=NAME,...`."""
    if isinstance(columns, str):
        parts = [part.partition("=") for part in columns.split(",") if part.strip()]
        if not all(equals for _, equals, _ in parts):
            raise TracecrfError(f"columns '{printable(columns)}': write them as call=NAME,process=NAME")
        pairs = [(role, name) for role, _, name in parts]
    else:
        pairs = [(role, "" if name is None else str(name)) for role, name in (columns or {}).items()]
    chosen: dict[str, str] = {}
    for spelling, name in pairs:
        role = str(spelling).strip().lower()
        if role not in ROLES:
            raise TracecrfError(f"columns: unknown role '{printable(role)}': choose from {', '.join(ROLES)}")
        if role in chosen:
            raise TracecrfError(f"columns: '{role}' is given twice")
        chosen[role] = name.strip()
    if chosen.get("call") == "":
        raise TracecrfError("columns: 'call' needs the name or number of a column")
    return chosen
