"""Labelled data from traces that a program holds in memory."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracecrf.datasets.grouping import number_traces
from tracecrf.datasets.labelled import LabelledTraces
from tracecrf.errors import TracecrfError
from tracecrf.traces import NO_OBJECT, Traces

TracesLike = Traces | Sequence[Sequence[str | int]]

_LABELS = {0: 0, 1: 1, "normal": 0, "intrusion": 1}


def from_memory(
    traces: TracesLike,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    kinds: ArrayLike | None = None,
    arguments: bool = True,
) -> LabelledTraces:
    """Without `groups`, captures and copies are grouped as they are in files."""
    if not isinstance(traces, Traces):
        if not hasattr(traces, "__len__") or any(isinstance(trace, str | bytes | int) for trace in traces):
            raise TracecrfError("traces must be what read_traces gives, or a list of lists of calls")
        traces = Traces.from_calls(traces)
    if not (count := len(traces)):
        raise TracecrfError("there are no traces")
    if labels is None and (traces.labels is None or (traces.labels < 0).any()):
        raise TracecrfError("some traces have no label: pass labels, with 0 for normal and 1 for intrusion")
    given = _per_trace("labels", traces.labels if labels is None else labels, count).tolist()
    for label in set(given) - _LABELS.keys():
        raise TracecrfError(f"a label is 0 or 'normal', or 1 or 'intrusion', and not {label!r}")
    classes = np.array([_LABELS[label] for label in given], np.int8)

    if kinds is not None:
        names = _per_trace("kinds", kinds, count).tolist()
        traces = replace(traces, kinds=[name if isinstance(name, str) else "" for name in names])
    if not arguments:
        sources = tuple(replace(source, has_objects=False) for source in traces.sources)
        traces = replace(traces, sources=sources, objects=None, object_table=(NO_OBJECT,), process_table=None)
    recordings = number_traces(traces, [source.capture for source in traces.sources])
    if groups is not None:
        groups = np.unique(_per_trace("groups", groups, count).astype(str), return_inverse=True)[1]
    return LabelledTraces.of(traces, classes, recordings, np.zeros(count, bool), groups)


def _per_trace(name: str, values: object, count: int) -> NDArray[np.object_]:
    if (array := np.asarray(values, object)).shape != (count,):
        raise TracecrfError(
            f"{name} needs one value for each of the {count:,} traces, and has {array.size:,}"
        )
    return array
