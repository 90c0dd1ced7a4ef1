"""Signals as events."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event


@contextmanager
def set_by(*signals: signal.Signals) -> Iterator[Event]:
    """Under nohup SIGHUP stays ignored, since a command inherits that from us."""
    event = Event()
    handlers = {
        number: signal.signal(number, lambda *_: event.set())
        for number in signals
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
    }
    try:
        yield event
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
