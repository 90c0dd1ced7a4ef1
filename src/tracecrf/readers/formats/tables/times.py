"""Times as tables spell them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tracecrf.readers.pipeline.scanning import NO_TIME, SECOND

MOMENT = re.compile(
    r"(?:(?P<date>.{6,40}?)[ ,T]+)?(?P<hours>\d\d?):(?P<minutes>\d\d)"
    r"(?::(?P<seconds>\d\d))?(?P<fraction>[.,]\d+)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?(?:\s*(?:UTC|GMT|Z))?",
    re.IGNORECASE,
)
NUMERIC_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(?:\d\d){1,2}\b", re.ASCII)
EPOCH, LATEST = datetime(1970, 1, 1), 9e9


class Clock:
    """Reads one column. If its first rows do not show whether 01/02 is in January, dates are left out."""

    def __init__(self, sample: Iterable[str]) -> None:
        dates = [date for text in sample if (date := NUMERIC_DATE.match(text))]
        day_first = any(int(date[1]) > 12 or date[2] == "." for date in dates)
        month_first = any(int(date[3]) > 12 for date in dates)
        self._day_first = None if day_first == month_first else day_first

    def seconds(self, text: str) -> float:
        with suppress(ValueError):
            return float(text.replace(",", "."))
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if not (match := MOMENT.fullmatch(text)):
            return (NUMERIC_DATE.fullmatch(text) and _midnight(text, self._day_first)) or math.nan
        hours, minutes, seconds = (int(match[name] or 0) for name in ("hours", "minutes", "seconds"))
        if match["fraction"] and not match["seconds"]:  # A spreadsheet's mm:ss.0
            hours, minutes, seconds = 0, hours, minutes
        if match["half"]:
            hours = hours % 12 + 12 * (match["half"].lower() == "p")
        midnight = _midnight(match["date"], self._day_first) if match["date"] else 0
        fraction = float((match["fraction"] or "0").replace(",", "."))
        return midnight + hours * 3600 + minutes * 60 + seconds + fraction


@lru_cache(maxsize=1024)
def _midnight(date: str, day_first: bool | None) -> float:
    """Seconds since 1970, or 0 for a date that is unclear or has no year."""
    from dateutil.parser import parse

    is_numeric = NUMERIC_DATE.match(date) is not None
    if is_numeric and day_first is None:
        return 0
    with suppress(ValueError, ArithmeticError):
        day = parse(date, dayfirst=is_numeric and bool(day_first), default=EPOCH, ignoretz=True)
        return day.replace(tzinfo=UTC).timestamp()
    return 0


def nanoseconds(times: NDArray[np.float64]) -> NDArray[np.int64]:
    """From seconds, or from milli-, micro- or nanoseconds since 1970."""
    if len(times) and not 0 <= times.min() <= times.max() < LATEST:
        # A float has lost the last digits of such nanoseconds already.
        times = np.where(times < LATEST * 1e6, times, np.round(times / 1e3))
        times = times / np.where(times < LATEST, 1, np.where(times < LATEST * 1e3, 1e3, 1e6))
        known = (times >= 0) & (times < LATEST)
        return np.where(known, nanoseconds(np.where(known, times, 0)), NO_TIME)
    whole = times.astype(np.int64)
    return whole * SECOND + ((times - whole) * SECOND + 0.5).astype(np.int64)
