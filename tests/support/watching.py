"""Runs `watch` on made-up feeds."""

import json
import time
from itertools import pairwise
from threading import Event

import numpy as np

from tracecrf.capture.targets import Targets
from tracecrf.live.feeds import Feed
from tracecrf.live.options import WatchOptions
from tracecrf.live.watching import watch

COMMAND = Targets("log", command=["service"])
"""For a feed that stands in for our own tracing."""


def made_up(chunks, **kind):
    """`chunks` is called with the event that stops `watch`."""
    return Feed("log", chunks(stop := Event()), stop, **kind)


def run_watch(detector, feed, **options):
    return watch(detector, feed, WatchOptions(**{"max_processes": 1000, **options}))


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def watch_chunks(detector, chunks, folder, **options):
    """Gives the status, the alerts and the verdicts."""
    files = {"output": folder / "alerts", "verdicts": folder / "verdicts"}
    status = run_watch(detector, made_up(chunks), as_json=True, **files, **options)
    return status, json_lines(folder / "alerts"), json_lines(folder / "verdicts")


def replay(detector, text, folder, seed=0, **options):
    data = text.encode()
    cuts = [0, *np.sort(np.random.default_rng(seed).integers(len(data), size=40)), len(data)]
    return watch_chunks(detector, lambda _: (data[a:b] for a, b in pairwise(cuts)), folder, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
