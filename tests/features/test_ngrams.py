from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracecrf import TracecrfError, Traces
from tracecrf.features.ngrams import CURSOR, NgramIndex
from tracecrf.features.vocabulary import with_error_names
from tracecrf.models.corpus import Sequences

quick = settings(max_examples=60, deadline=None, derandomize=True)
trace_lists = st.lists(
    st.lists(st.sampled_from(["0", "1", "2", "-1"]), min_size=1, max_size=25), min_size=1, max_size=5
)
orders = st.integers(1, 9)


def windows_of(calls, n):
    window = ()
    for call in calls:
        window = () if call == "-1" else (*window, call)[-n:]
        yield window


def ngrams_of(sequences, n):
    windows = [window for calls in sequences for window in windows_of(calls, n)]
    return {window[start:] for window in windows for start in range(len(window) + 1)}


@quick
@given(trace_lists, orders)
def test_the_index_holds_each_ngram_once_and_counts_its_windows(sequences, n):
    built = Sequences.of(Traces.from_calls(sequences), n)
    built.index.check()
    names = [tuple(built.index.calls_of(node)) for node in range(built.index.size)]
    assert names == sorted(ngrams_of(sequences, n), key=lambda ngram: (len(ngram), ngram))
    for calls, row in zip(sequences, built.counts.toarray(), strict=True):
        assert {names[node]: row[node] for node in np.flatnonzero(row)} == Counter(windows_of(calls, n))


@quick
@given(
    trace_lists,
    st.lists(st.sampled_from(["0", "1", "2", "9", "-1"]), max_size=40),
    orders,
    st.integers(0, 40),
)
def test_a_window_gets_its_longest_known_suffix_however_it_is_cut(sequences, calls, n, cut):
    index, _ = NgramIndex.build(Traces.from_calls(sequences), n)
    known, cursors = ngrams_of(sequences, n), np.zeros(1, CURSOR)
    rows = [
        row
        for part in (calls[:cut], calls[cut:])
        for row in index.windows(Traces.from_calls([part]), cursors).rows
    ]
    for row, window in zip(rows, windows_of(calls, n), strict=True):
        longest = next(window[start:] for start in range(n + 1) if window[start:] in known)
        assert (tuple(index.calls_of(row % index.size)), row >= index.size) == (longest, longest != window)


@quick
@given(trace_lists, trace_lists, orders)
def test_taking_traces_equals_building_from_them_alone(kept, others, n):
    everything = Sequences.of(Traces.from_calls(others + kept), n)
    chosen = len(others) + np.arange(len(kept))
    taken, used = everything.take(chosen), everything.counts[chosen].sum(axis=0) > 0
    _, row_of_node = everything.index.restrict(used)
    alone = Sequences.of(Traces.from_calls(kept), n)
    assert taken.index.vocabulary == alone.index.vocabulary
    assert taken.index.parents.tolist() == alone.index.parents.tolist()
    assert taken.nodes().tolist() == alone.nodes().tolist()
    assert (taken.counts != alone.counts).nnz == 0
    looked_up = alone.index.windows(Traces.from_calls(others)).rows
    assert everything.windows(np.arange(len(others)), row_of_node).rows.tolist() == looked_up.tolist()


@quick
@given(
    st.lists(st.sampled_from(["a", "b", "brk", "brk", "brk", "brk", "brk"]), max_size=80),
    orders,
    st.integers(0, 80),
)
def test_windows_pass_over_incidental_calls_but_not_a_long_run_of_them(calls, n, cut):
    kept = np.array(
        [call != "brk" or (at >= 8 and {*calls[at - 8 : at]} == {"brk"}) for at, call in enumerate(calls)],
        bool,
    )
    index, nodes = NgramIndex.build(Traces.from_calls([calls]), n, ("brk",))
    _, expected = NgramIndex.build(Traces.from_calls([np.array(calls)[kept]]), n)
    assert (nodes[kept].tolist(), nodes[~kept].any()) == (expected.tolist(), False)
    cursors = np.zeros(1, CURSOR)
    parts = [index.windows(Traces.from_calls([part]), cursors).rows for part in (calls[:cut], calls[cut:])]
    assert np.concatenate(parts).tolist() == nodes.tolist()


def test_the_index_grows_in_the_middle_of_a_trace():
    calls = np.random.default_rng(0).integers(30, size=20_000).astype(str).tolist()
    traces = Traces.from_calls([calls[:7], calls[7:]])
    index, nodes = NgramIndex.build(traces, 5)
    assert index.size == len(ngrams_of([calls[:7], calls[7:]], 5))
    assert index.windows(traces).rows.tolist() == nodes.tolist()


def test_a_failed_call_becomes_a_call_of_its_own():
    traces = Traces.from_calls([["openat", "openat", "read"]])
    traces = replace(traces, errors=np.array([1, 0, 0], np.uint16), error_names=("", "ENOENT"))
    assert with_error_names(traces)[0] == ["openat:ENOENT", "openat", "read"]


@pytest.mark.parametrize("n", [0, 65])
def test_the_order_has_limits(n):
    with pytest.raises(TracecrfError, match="from 1 to 64"):
        NgramIndex.build(Traces.from_calls([["1"]]), n)
