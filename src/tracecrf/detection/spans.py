"""Where in a flagged trace the intrusion is, and which n-grams say so."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from tracecrf.jit import kernel
from tracecrf.traces import Traces

MAX_SPANS = 50
_NGRAMS_SHOWN = 3


class WeightedNgram(TypedDict):
    ngram: str
    weight: float


class Span(TypedDict):
    first_call: int
    """Counted from 0 within the trace. `last_call` is part of the span."""
    last_call: int
    first_line: int | None
    last_line: int | None
    first_time: float | None
    last_time: float | None
    weight: float
    ngrams: list[WeightedNgram]


def find_spans(
    traces: Traces, evidence: NDArray[np.float64], tags: NDArray[np.bool_], n: int
) -> Iterator[list[Span]]:
    """Each trace's runs of tagged calls, joined where a window apart; with none, its strongest stretch."""
    for start, stop in pairwise(traces.offsets.tolist()):
        calls, weights = traces.calls[start:stop], evidence[start:stop]
        tagged = np.flatnonzero(tags[start:stop])
        if len(tagged):
            breaks = np.flatnonzero(np.diff(tagged) > n)
            bounds = np.stack([tagged[np.append(0, breaks + 1)], tagged[np.append(breaks, -1)]], axis=1)
        else:
            bounds = np.array([_strongest_stretch(weights)])
        totals = np.append(0, np.cumsum(weights))
        sums = totals[bounds[:, 1] + 1] - totals[bounds[:, 0]]
        spans = []
        for kept in np.sort(np.argsort(-sums, kind="stable")[:MAX_SPANS]):
            first, last = bounds[kept].tolist()
            (first_line, first_time), (last_line, last_time) = (
                place(traces, start + at) for at in (first, last)
            )
            spans.append(
                Span(
                    first_call=first,
                    last_call=last,
                    first_line=first_line,
                    last_line=last_line,
                    first_time=first_time,
                    last_time=last_time,
                    weight=float(sums[kept]),
                    ngrams=heaviest_ngrams(calls, weights, first, last, n, traces.vocabulary),
                )
            )
        yield spans


def place(traces: Traces, position: int) -> tuple[int | None, float | None]:
    """The line and time of a call, where the log has them."""
    line = 0 if traces.lines is None else int(traces.lines[position])
    time = math.nan if traces.times is None else float(traces.times[position])
    return line or None, None if math.isnan(time) else time


def heaviest_ngrams(
    calls: NDArray[np.uint16],
    weights: NDArray[np.float64],
    first: int,
    last: int,
    n: int,
    vocabulary: tuple[str, ...],
) -> list[WeightedNgram]:
    """Of the windows that end from `first` to `last`, with the weights of repeats summed."""
    _, ends, window = np.unique(_window_hashes(calls, first, last, n), return_index=True, return_inverse=True)
    totals = np.bincount(window, weights[first : last + 1])
    best = np.lexsort((ends, -totals))[:_NGRAMS_SHOWN]
    return [
        WeightedNgram(
            ngram=" ".join(vocabulary[call] for call in calls[max(end + 1 - n, 0) : end + 1]), weight=total
        )
        for end, total in zip((first + ends[best]).tolist(), totals[best].tolist(), strict=True)
    ]


@kernel
def _window_hashes(calls: NDArray, first: int, last: int, n: int) -> NDArray:
    hashes = np.zeros(last + 1 - first, np.int64)
    for end in range(first, last + 1):
        for position in range(max(end + 1 - n, 0), end + 1):
            hashes[end - first] = (hashes[end - first] ^ (calls[position] + 1)) * 0x100000001B3
    return hashes


@kernel
def _strongest_stretch(weights: NDArray) -> tuple[int, int]:
    best, bounds, total, first = -np.inf, (0, 0), 0.0, 0
    for position in range(len(weights)):
        if total <= 0:
            total, first = 0.0, position
        total += weights[position]
        if total > best:
            best, bounds = total, (first, position)
    return bounds
