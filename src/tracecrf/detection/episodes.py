"""What `watch` keeps of each process beside the model's state: its episode, its last calls and some counts.

An episode is a spell in which the model's level stays above the threshold. It raises one alert.
"""

from dataclasses import replace
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from tracecrf.detection.spans import scored_positions
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.jit import kernel
from tracecrf.traces import Traces

QUIET_CALLS = 256
"""An episode is over once the level has stayed below the threshold for this many calls."""
QUIET_SECONDS = 2.0
"""Or once it has not risen for this long: a quiet process makes no calls that would bring it down."""
QUOTED_WINDOWS = 32
"""An alert quotes the heaviest of so many of the last windows."""


def state_type(vocabulary: Vocabulary) -> np.dtype:
    passed_over = vocabulary.longest_skip if vocabulary.incidental else 0
    kept = (QUOTED_WINDOWS + vocabulary.ngram - 1) * (1 + passed_over)
    return np.dtype(
        [
            ("calls", np.int64),
            ("unknown_calls", np.int64, 2),
            # The episode: the call at which it is over, and when the level last rose in it.
            ("quiet_at", np.int64),
            ("level", np.float64),
            ("rise_time", np.float64),
            ("rise_calls", np.int64),
            # Rings of the last calls, and the place of the very last.
            ("last_calls", np.uint16, kept),
            ("last_errors", np.uint16, kept),
            ("line", np.uint32),
            ("time", np.float64),
            ("has_evidence", np.bool_),
            ("is_unjudged", np.bool_),
            ("was_mostly_unknown", np.bool_),
        ]
    )


def episode_starts(states: NDArray, traces: Traces, levels: NDArray, threshold: float) -> dict[int, int]:
    """By the position of each start: how many calls have come since the level last rose before it."""
    times = np.full(len(levels), np.nan) if traces.times is None else traces.times
    starts, new_calls = _advance_episodes(states, levels, times, monotonic(), traces.offsets, threshold)
    return dict(zip(starts.tolist(), new_calls.tolist(), strict=True))


def after_calls(states: NDArray, traces: Traces, offsets: NDArray[np.int64]) -> NDArray:
    """A copy of the states, each moved over the calls between two of the offsets."""
    states, has_calls = states.copy(), np.diff(offsets) > 0
    errors, lasts = np.zeros_like(traces.calls) if traces.errors is None else traces.errors, offsets[1:] - 1
    _fill_rings(states, offsets, traces.calls, errors)
    states["line"][has_calls] = 0 if traces.lines is None else traces.lines[lasts[has_calls]]
    states["time"][has_calls] = np.nan if traces.times is None else traces.times[lasts[has_calls]]
    return states


def last_calls(state: np.void, latest: Traces, vocabulary: Vocabulary) -> Traces:
    """Those that make up the quoted windows. The `latest` traces of the stream have their names."""
    count, size = int(state["calls"]), len(state["last_calls"])
    order = np.arange(max(count - size, 0), count) % size
    ring = replace(
        Traces.from_calls([[]]),
        calls=state["last_calls"][order],
        vocabulary=latest.vocabulary,
        errors=state["last_errors"][order],
        error_names=latest.error_names,
    )
    scored = scored_positions(ring.calls, ring.vocabulary, vocabulary)
    wanted = QUOTED_WINDOWS + vocabulary.ngram - 1
    first = scored[-wanted - 1] + 1 if len(scored) > wanted else 0
    return replace(ring, offsets=np.array([first, len(order)])).part(slice(0, 1))


@kernel
def _advance_episodes(
    states: NDArray, levels: NDArray, times: NDArray, now: float, offsets: NDArray, threshold: float
) -> tuple[NDArray, NDArray]:
    starts, new_calls, found = np.empty(len(levels), np.int64), np.empty(len(levels), np.int64), 0
    for trace in range(len(states)):
        state = states[trace]
        for position in range(offsets[trace], offsets[trace + 1]):
            if levels[position] > threshold:
                calls = state.calls + position - offsets[trace] + 1
                is_over = calls > state.quiet_at
                if is_over or levels[position] > state.level:
                    time = now if np.isnan(times[position]) else times[position]
                    if is_over or abs(time - state.rise_time) > QUIET_SECONDS:
                        starts[found], new_calls[found] = position, calls - state.rise_calls
                        found += 1
                    state.rise_time, state.rise_calls = time, calls
                state.quiet_at = calls + QUIET_CALLS
            state.level = levels[position]
    return starts[:found], new_calls[:found]


@kernel
def _fill_rings(states: NDArray, offsets: NDArray, calls: NDArray, errors: NDArray) -> None:
    for trace in range(len(states)):
        state, start, stop = states[trace], offsets[trace], offsets[trace + 1]
        size = len(state.last_calls)
        for position in range(max(start, stop - size), stop):
            at = (state.calls + position - start) % size
            state.last_calls[at], state.last_errors[at] = calls[position], errors[position]
        state.calls += stop - start
