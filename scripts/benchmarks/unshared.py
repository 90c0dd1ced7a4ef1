"""Fitting and scoring the default model on random calls, which leave it little to share."""

from collections.abc import Iterator

from benchmarks import scale
from benchmarks.harness import Row
from benchmarks.scale import random_calls

CASES = {
    "Random calls of 5 kinds, in unm_stide's amount": lambda: random_calls(13_800, 1_145, 5),
    "Random calls of 100 kinds: no window repeats": lambda: random_calls(1_000, 1_000, 100),
    "Twice that": lambda: random_calls(2_000, 1_000, 100),
    "One trace of 10M random calls of 5 kinds": lambda: random_calls(1, 10_000_000, 5),
    "A million traces of 8 random calls of 8 kinds": lambda: random_calls(1_000_000, 8, 8),
}


def run(device: str) -> Iterator[Row]:
    return scale.run(device, __name__)
