"""Spans and times, for people to read."""

from datetime import UTC, datetime, timedelta

from tracecrf.detection.findings import Finding
from tracecrf.detection.reasons import rank_of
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
        return rank_of(span["reasons"][0]["kind"]) if span["reasons"] else -1, span["weight"]

    return max(finding["spans"], key=strength)


def describe_evidence(span: Span) -> str:
    return span["reasons"][0]["text"] if span["reasons"] else span["ngrams"][0]["ngram"]
