"""Where in a flagged trace the intrusion is, and which n-grams say so."""

import math
from functools import lru_cache
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from tracecrf.features.vocabulary import Vocabulary, without_error_name
from tracecrf.jit import kernel
from tracecrf.traces import GAP, Traces

MAX_SPANS = 50
_NGRAMS_SHOWN = 3


class WeightedNgram(TypedDict):
    ngram: str
    weight: float


class SpanReason(TypedDict):
    kind: str
    text: str
    object: str | None
    call: int
    line: int | None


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
    reasons: list[SpanReason]
    kind: NotRequired[str]


def find_spans(trace: Traces, weights: NDArray, tags: NDArray, vocabulary: Vocabulary) -> list[Span]:
    """One trace's runs of tagged calls, joined where a window apart; with none, its strongest stretch."""
    n, scored = vocabulary.ngram, scored_positions(trace.calls, trace.vocabulary, vocabulary)
    if len(tagged := np.flatnonzero(tags)):
        breaks = np.flatnonzero(np.diff(np.searchsorted(scored, tagged)) > n)
        bounds = np.stack([tagged[np.append(0, breaks + 1)], tagged[np.append(breaks, -1)]], axis=1)
    else:
        bounds = np.array([_strongest_stretch(weights)])
    totals = np.append(0, np.cumsum(weights))
    sums = totals[bounds[:, 1] + 1] - totals[bounds[:, 0]]
    spans = []
    for kept in np.sort(np.argsort(-sums, kind="stable")[:MAX_SPANS]):
        first, last = bounds[kept].tolist()
        (first_line, first_time), (last_line, last_time) = place(trace, first), place(trace, last)
        span = Span(
            first_call=first,
            last_call=last,
            first_line=first_line,
            last_line=last_line,
            first_time=first_time,
            last_time=last_time,
            weight=float(sums[kept]),
            ngrams=heaviest_ngrams(trace, weights, scored, first, last, n),
            reasons=[],
        )
        spans.append(span)
    return spans


def place(traces: Traces, position: int) -> tuple[int | None, float | None]:
    """The line and time of a call, where the log has them."""
    line = 0 if traces.lines is None else int(traces.lines[position])
    time = math.nan if traces.times is None else float(traces.times[position])
    return line or None, None if math.isnan(time) else time


def scored_positions(calls: NDArray, names: tuple[str, ...], vocabulary: Vocabulary) -> NDArray[np.int64]:
    """The calls of one trace that are part of its windows."""
    is_incidental, positions = _incidental(names, vocabulary.incidental)[calls], np.arange(len(calls))
    in_a_row = positions - np.maximum.accumulate(np.where(is_incidental, -1, positions))
    return np.flatnonzero(~is_incidental | (in_a_row > vocabulary.longest_skip))


@lru_cache(4)
def _incidental(names: tuple[str, ...], incidental: tuple[str, ...]) -> NDArray[np.bool_]:
    return np.array([without_error_name(name) in incidental for name in names], bool)


def heaviest_ngrams(
    trace: Traces, weights: NDArray[np.float64], scored: NDArray[np.int64], first: int, last: int, n: int
) -> list[WeightedNgram]:
    """Of the windows that end from `first` to `last`, with the weights of repeats summed."""
    calls, names = trace.calls, trace.vocabulary
    start, stop = np.searchsorted(scored, [first, last + 1]).tolist()
    if start == stop:  # No window ends here.
        return [WeightedNgram(ngram=names[calls[last]], weight=float(weights[first : last + 1].sum()))]
    lead = min(start, n - 1)
    kept = calls[scored[start - lead : stop]]
    hashes, starts = _windows(kept, lead, n, names.index(GAP) if GAP in names else -1)
    _, ends, window = np.unique(hashes, return_index=True, return_inverse=True)
    totals = np.bincount(window, weights[scored[start:stop]])
    return [
        WeightedNgram(
            ngram=" ".join(names[call] for call in kept[starts[ends[best]] : lead + ends[best] + 1]),
            weight=float(totals[best]),
        )
        for best in np.lexsort((ends, -totals))[:_NGRAMS_SHOWN]
    ]


@kernel
def _windows(calls: NDArray, lead: int, n: int, gap: int) -> tuple[NDArray, NDArray]:
    """The hash and the start of the window at each call past the first `lead`."""
    hashes, starts = np.zeros(len(calls) - lead, np.int64), np.empty(len(calls) - lead, np.int64)
    for at in range(len(hashes)):
        start = end = lead + at
        while start > max(end + 1 - n, 0) and calls[start] != gap and calls[start - 1] != gap:
            start -= 1
        for position in range(start, end + 1):
            hashes[at] = (hashes[at] ^ (calls[position] + 1)) * 0x100000001B3
        starts[at] = start
    return hashes, starts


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
