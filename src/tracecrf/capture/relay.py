"""Stands between strace and us, as a program of its own: `python relay.py PID`, where PID is strace's.

While we are paused or behind, it keeps strace's lines, and then drops them, so that strace never waits. If we
are killed, it kills strace, which would otherwise pass a SIGPIPE on to its command.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

SOURCE, SINK = 0, 1
MOST_KEPT = 64 << 20
REST_SECONDS = 0.005


def relay() -> bool:
    """Returns whether strace's output has ended. If not, the sink was closed."""
    os.set_blocking(SINK, False)
    kept, unfinished, lost, prefix, has_ended = bytearray(), b"", 0, b"", False
    while kept or lost or not has_ended:
        if lost and len(kept) < MOST_KEPT // 2:
            kept += b"%s +++ lost %d events +++\n" % (prefix, lost)
            lost = 0
        poll = select.poll()
        poll.register(SINK, select.POLLOUT if kept else 0)
        if not has_ended:
            poll.register(SOURCE, select.POLLIN)
        ready = dict(poll.poll())
        if ready.get(SINK, 0) & select.POLLERR:
            return has_ended or bool(ready.get(SOURCE, 0) & select.POLLHUP)
        if SINK in ready:
            with suppress(BlockingIOError, BrokenPipeError):
                del kept[: os.write(SINK, kept)]
        if SOURCE in ready:
            has_ended = not (data := os.read(SOURCE, 1 << 20))
            lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
            if newline and (lost or len(kept) > MOST_KEPT):
                lost, prefix = lost + lines.count(b"\n") + 1, b" ".join(lines.split(maxsplit=2)[:2])
            else:
                kept += lines + newline
            if len(data) < 1 << 14 and not kept:
                time.sleep(REST_SECONDS)
    return True


if __name__ == "__main__":
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if not relay():
        os.kill(int(sys.argv[1]), signal.SIGKILL)
