"""Times as tables and JSON spell them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from tracecrf.readers.scanning import NO_TIME, SECOND, read_time

NUMBER = re.compile(r"\d{1,20}([.,]\d*)?(e[-+]?\d\d?)?", re.ASCII | re.IGNORECASE)
TIME_OF_DAY = re.compile(r"(?:^|\s)(\d\d?:\d\d:\d\d(?:[.,]\d+)?)$", re.ASCII)
LATEST = 9 * 10**9


def parse_time(text: str) -> int:
    """Nanoseconds. A date that is not ISO is left out, as its day and month cannot be told apart."""
    if NUMBER.fullmatch(text):
        seconds = Decimal(text.replace(",", "."))
        while seconds >= LATEST:  # Milli-, micro- or nanoseconds since 1970.
            seconds /= 1000
        return int(seconds * SECOND)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        since_1970 = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return round(since_1970 * 1e6) * 1000 if 0 <= since_1970 < LATEST else NO_TIME
    match = TIME_OF_DAY.search(text)
    return read_time(f"{match[1]}\n".encode(), 0, 0)[0] if match else NO_TIME
