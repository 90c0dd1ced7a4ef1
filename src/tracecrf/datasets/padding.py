"""`split.padding`: traces set amid normal calls, as an attack is inside a long-lived process."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.errors import TracecrfError
from tracecrf.traces import Traces, offsets_of, take_ranges

_MOST_CALLS = 100_000_000


def padded(data: LabelledTraces, chosen: NDArray[np.int64], padding: int, seed: int) -> Traces:
    """Each chosen trace amid `padding` calls of the normal ones among them, half on each side.

    The distinct normal traces are shuffled and joined into a ring. Each side is a stretch of that ring.
    """
    traces = data.traces.take(chosen)
    if not padding or not len(chosen):
        return traces
    if padding * len(chosen) > _MOST_CALLS:
        raise TracecrfError(
            f"split.padding={padding} would add more than {_MOST_CALLS:,} calls to the {len(chosen):,} "
            "traces of a fold: pad less, or use more folds"
        )
    generator, sequences = np.random.default_rng(seed % 2**64), data.sequence_ids[chosen]
    normal = np.flatnonzero(data.labels[chosen] == 0)
    fillers = generator.permutation(normal[np.unique(sequences[normal], return_index=True)[1]])
    if not traces.lengths[fillers].any():
        raise TracecrfError("split.padding takes its calls from held-out normal traces, and a fold has none")

    # Everything below is a position in `traces.calls`, so that all per-call columns move together.
    own = np.arange(len(traces.calls))
    ring = take_ranges(own, traces.offsets[fillers], traces.offsets[fillers + 1])
    before, after = padding // 2, padding - padding // 2
    starts = generator.integers(len(ring), size=(sequences.max() + 1, 2))[sequences]
    steps = np.hstack([starts[:, :1] + np.arange(before), starts[:, 1:] + np.arange(after)])
    offsets = offsets_of(traces.lengths + padding)
    is_own = np.zeros(offsets[-1], bool)
    is_own[own + np.repeat(offsets[:-1] + before - traces.offsets[:-1], traces.lengths)] = True
    positions = np.empty(offsets[-1], np.int64)
    positions[is_own], positions[~is_own] = own, ring[steps.ravel() % len(ring)]

    def moved(column: NDArray | None) -> NDArray | None:
        return None if column is None else column[positions]

    def blanked(column: NDArray | None, blank: float) -> NDArray | None:
        return None if column is None else np.where(is_own, column[positions], blank)

    return replace(
        traces,
        calls=traces.calls[positions],
        offsets=offsets,
        errors=moved(traces.errors),
        objects=moved(traces.objects),
        tags=blanked(traces.tags, 0),
        lines=blanked(traces.lines, 0),
        times=blanked(traces.times, np.nan),
    )
