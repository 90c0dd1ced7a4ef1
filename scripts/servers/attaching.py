"""Runs `record -p` or `watch -p` beside a server."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import TRACECRF, require

from servers.base import Server, wait_until


@contextmanager
def attached(server: Server, messages: Path, *arguments: str | Path) -> Iterator[subprocess.Popen]:
    """Gives `tracecrf` once it is tracing, and stops it as Ctrl-C would."""
    command = [TRACECRF, *arguments, "-p", str(server.pid)]
    with messages.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: "Tracing" in messages.read_text() or process.poll() is not None, "a tracer")
            require(process.poll() is None, f"{arguments[0]} did not start:\n{messages.read_text()[-2000:]}")
            yield process
        finally:
            process.send_signal(signal.SIGINT)
