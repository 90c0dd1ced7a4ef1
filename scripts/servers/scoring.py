"""Turns alerts into stand-ins caught and false alerts."""

from math import inf
from typing import Any

GRACE_SECONDS = 1
Outcome = dict[str, Any]
"""A recording's entry in the manifest, with its `server` and its `alerts`."""


def intrusion_times(outcome: Outcome) -> list[float]:
    return [alert["time"] for alert in outcome["alerts"] if not alert.get("not_judged")]


def caught(stand_ins: list[Outcome], grace: float = GRACE_SECONDS) -> dict[str, int]:
    """An alert counts from the stand-in's start until `grace` seconds after its end."""
    hits = [
        any(run["start"] <= time <= run["stop"] + grace for time in intrusion_times(run)) for run in stand_ins
    ]
    return {"caught": sum(hits), "of": len(hits)}


def false_alerts(outcomes: list[Outcome]) -> dict[str, float]:
    """Over the normal recordings, and each stand-in's recording up to its start."""
    alerts = sum(time < run.get("start", inf) for run in outcomes for time in intrusion_times(run))
    requests = sum(run["requests_before" if "kind" in run else "requests"] for run in outcomes)
    return {"alerts": alerts, "requests": requests, "per_10000": 10_000 * alerts / requests}


def score(outcomes: list[Outcome]) -> dict[str, dict]:
    """One detector's column of the table."""
    stand_ins = [run for run in outcomes if "kind" in run]
    rows: dict[str, dict] = {}
    for kind in sorted({run["kind"] for run in stand_ins}):
        rows[f"`{kind}`"] = caught([run for run in stand_ins if run["kind"] == kind])
    rows["All stand-ins"] = caught(stand_ins)
    rows["With later alerts counted too"] = caught(stand_ins, grace=inf)
    rows["Those that name no object"] = caught([run for run in stand_ins if not run["has_object"]])
    for server in dict.fromkeys(run["server"] for run in stand_ins):
        rows[f"Stand-ins, {server}"] = caught([run for run in stand_ins if run["server"] == server])
    for server in dict.fromkeys(run["server"] for run in outcomes):
        rows[f"False alerts, {server}"] = false_alerts([run for run in outcomes if run["server"] == server])
    rows["False alerts per 10,000 requests"] = false_alerts(outcomes)
    gaps = sum(alert.get("not_judged", False) for run in outcomes for alert in run["alerts"])
    return rows | {"Alerts of calls not judged": {"alerts": gaps}}


def cell(figures: dict) -> str:
    if "caught" in figures:
        return "{caught} of {of}".format(**figures)
    return ("{per_10000:,.2f}" if "per_10000" in figures else "{alerts:,}").format(**figures)


def table(columns: dict[str, dict[str, dict]]) -> str:
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    for row in next(iter(columns.values())):
        lines.append([row, *(cell(column[row]) for column in columns.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
