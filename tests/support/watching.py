"""Runs `watch` on made-up feeds."""

import json
import time
from itertools import pairwise

import numpy as np

from tracecrf.live.feeds import Feed
from tracecrf.live.watching import watch


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def watch_chunks(detector, chunks, folder, max_processes=1000):
    """Gives the status, the alerts and the verdicts. `chunks` is called with the event that stops `watch`."""
    status = watch(
        detector, Feed("log", chunks), folder / "alerts", True, folder / "verdicts", max_processes, None
    )
    return status, json_lines(folder / "alerts"), json_lines(folder / "verdicts")


def replay(detector, text, folder, seed=0, max_processes=1000):
    data = text.encode()
    cuts = [0, *np.sort(np.random.default_rng(seed).integers(len(data), size=40)), len(data)]
    return watch_chunks(detector, lambda _: (data[a:b] for a, b in pairwise(cuts)), folder, max_processes)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
