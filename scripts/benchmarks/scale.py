"""Fitting and scoring the default model as data grows."""

import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import Row, require, time_once
from tracecrf import Traces
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.datasets.loading import load_dataset
from tracecrf.datasets.memory import from_memory
from tracecrf.traces import offsets_of
from tracecrf.training.fitting import Fitter


def labelled(calls: NDArray, lengths: NDArray, labels: NDArray) -> LabelledTraces:
    traces = replace(
        Traces.from_calls([range(256)]),
        calls=calls.astype(np.uint16, copy=False),
        offsets=offsets_of(lengths),
        source_ids=np.zeros(len(lengths), np.int32),
        processes=[""] * len(lengths),
    )
    return from_memory(traces, labels)


def paper(times: int) -> LabelledTraces:
    """Each trace gets four calls at its end that make it unlike all others."""
    data = load_dataset("unm_stide")
    traces = data.traces.take(np.tile(np.arange(len(data.labels)), times))
    serials = np.random.default_rng(0).permutation(len(traces))
    marks = 100 + (serials[:, None] // 20 ** np.arange(4)) % 20
    calls = np.insert(traces.calls, traces.offsets[1:].repeat(4), marks.ravel())
    return labelled(calls, traces.lengths + 4, np.tile(data.labels, times))


def random_calls(traces: int, length: int, kinds: int, seed: int = 0) -> LabelledTraces:
    """Every fiftieth trace ends with calls of its own. A lone normal trace gets ten short intrusions."""
    generator = np.random.default_rng(seed)
    lengths = np.array([length] * traces + [100] * 10)
    labels = np.append(np.arange(traces) % 50 == 49, [True] * 10)
    calls = generator.integers(kinds, size=lengths.sum(), dtype=np.uint16)
    for back in range(1, min(length, 20)):
        calls[offsets_of(lengths)[1:][labels] - back] = 200 + back % 7
    return labelled(calls, lengths, labels)


CASES = {
    "unm_stide": lambda: load_dataset("unm_stide"),
    "unm_stide, no two traces alike": lambda: paper(1),
    "Ten times that": lambda: paper(10),
    "adfa_ld": lambda: load_dataset("adfa_ld"),
}


def measure(suite: str, case: str, device: str) -> Row:
    def fit(data: LabelledTraces) -> object:
        return Fitter(data, model={"name": "crf"}, ngram=6, device=device).fit(np.arange(len(data.labels)))

    warm = random_calls(200, 50, 5)
    fit(warm).score(warm.traces)
    data = import_module(suite).CASES[case]()
    seconds, detector = time_once(lambda: fit(data))
    scoring, scores = time_once(lambda: detector.score(data.traces))
    require(np.mean((scores > 0) == data.labels) > 0.9, f"{case}: the fit failed")
    calls, megabytes = len(data.traces.calls), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    note = f"{calls / 1e6:.1f}M calls; scoring {calls / scoring / 1e6:.0f}M calls/s; peak {megabytes:,.0f} MB"
    return Row(f"Fit: {case}", seconds, note=note)


def run(device: str, suite: str = __name__) -> Iterator[Row]:
    # Each case is forked from a small server process, so that its peak memory is its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        yield from pool.map(partial(measure, suite, device=device), import_module(suite).CASES)
