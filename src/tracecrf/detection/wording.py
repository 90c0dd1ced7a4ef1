"""Spans and times, for people to read."""

from datetime import UTC, datetime, timedelta

from tracecrf.detection.findings import Finding
from tracecrf.detection.reasons import KINDS
from tracecrf.detection.spans import Span

_EPOCH_TIMES = (1e8, 1e11)


def as_date(time: float | None) -> datetime | None:
    """Some logs count from 1970, others from midnight or from their own start."""
    if time is None or not _EPOCH_TIMES[0] < time < _EPOCH_TIMES[1]:
        return None
    return datetime.fromtimestamp(time, UTC)


def describe_time(time: float) -> str:
    if date := as_date(time):
        return f"{date:%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"
    return str(timedelta(seconds=time)) if 0 <= time <= _EPOCH_TIMES[0] else f"{time:g}"


def describe_span(span: Span) -> str:
    parts = [f"calls {span['first_call']}-{span['last_call']}"]
    if span["first_line"] is not None:
        parts.append(f"lines {span['first_line']}-{span['last_line']}")
    if span["first_time"] is not None:
        parts.append(f"at {describe_time(span['first_time'])}")
    return ", ".join(parts)


def strongest_span(finding: Finding) -> Span:
    def strength(span: Span) -> tuple[float, float]:
        return KINDS[span["reasons"][0]["kind"]].rank if span["reasons"] else -1, span["weight"]

    return max(finding["spans"], key=strength)


def describe_evidence(span: Span) -> str:
    text = span["reasons"][0]["text"] if span["reasons"] else span["ngrams"][0]["ngram"]
    return f"{text} ({describe_kind(span['kind'])})" if "kind" in span else text


def describe_kind(kind: str) -> str:
    return f"like {kind or 'no known kind of attack'}"
