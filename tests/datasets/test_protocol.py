"""Captures are held out whole, and no trace is tested on a detector that was trained on its copy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracecrf import TracecrfError, Traces
from tracecrf.datasets.grouping import find_groups
from tracecrf.datasets.memory import from_memory
from tracecrf.datasets.protocol import split_data


def captured(normal, attacks):
    """A capture is a list of processes, and a process is one call."""
    runs = [*normal, *attacks]
    traces = Traces.from_calls([[process] for run in runs for process in run])
    captures = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
    data = from_memory(traces, captures >= len(normal))
    return replace(data, captures=captures, groups=find_groups(traces, data.sequence_ids, captures, None))


def split(data, name, folds=5, seed=0):
    return split_data(
        data, {"split": {"name": name, "folds": folds}, "seed": seed, "data": {"pool_test": False}}
    )


def calls_of(data, traces):
    return {data.traces[trace][0] for trace in traces}


@pytest.mark.parametrize("name", ["cv", "holdout"])
def test_a_process_that_every_capture_has_chains_none_and_is_always_trained_on(name):
    data = captured(*([["helper", f"{kind}{run}", f"{kind}{run}b"] for run in range(20)] for kind in "na"))
    made = split(data, name)
    assert len(set(made.data.groups)) == 40
    assert (made.refit, len(made.folds)) == ((True, 5) if name == "cv" else (False, 1))
    for train, test in made.folds:
        assert np.bincount(data.labels[test]).tolist() == [8, 8]
        assert len(set(data.captures[test])) == 8
        assert "helper" in calls_of(data, train[data.labels[train] == 0]) - calls_of(data, test)


def test_attack_runs_that_share_a_trace_with_their_neighbours_are_all_tested():
    attacks = [[f"shared{run}", f"shared{run + 1}", f"own{run}"] for run in range(60)]
    made = split(data := captured([[f"n{run}"] for run in range(20)], attacks), "cv")
    assert [data.labels[test].sum() for _, test in made.folds] == [36] * 5
    assert not any(calls_of(data, train) & calls_of(data, test) for train, test in made.folds)


def test_an_attack_that_most_runs_repeat_is_not_kept_from_the_saved_detector():
    attacks = [["shell", f"own{run}"] for run in range(10)]
    data = captured([[f"n{run}"] for run in range(10)], attacks)
    [(train, test)] = split(data, "holdout").folds
    assert "shell" in calls_of(data, train) - calls_of(data, test)


def test_where_only_recurring_traces_could_be_tested_the_saved_detector_has_them_all():
    normal = [[f"n{run}", f"n{(run + 1) % 6}"] for run in range(6)]
    made = split(captured(normal, [["a"], ["b"]]), "holdout")
    assert (made.refit, "only identical traces" in made.notes[0]) == (True, True)


runs = st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=4), min_size=1, max_size=10)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(runs, runs | st.just([]), st.sampled_from(["cv", "holdout"]), st.integers(0, 9))
def test_no_fold_is_tested_on_a_copy_of_what_it_was_trained_on(normal, attacks, name, seed):
    try:
        made = split(data := captured(normal, attacks), name, 3, seed)
    except TracecrfError:
        return
    for training, held_out in made.folds:
        assert not set(data.copies[held_out]) & set(data.copies[training])
        assert set(data.labels[training]) == set(data.labels)


def test_a_given_split_counts_the_test_traces_that_training_has():
    data = replace(captured([["a"], ["b"], ["a"], ["c"]], []), given_test=np.arange(4) >= 2)
    assert split(data, "given").notes[0].startswith("1 of the 2 test traces")


def test_with_normal_recordings_alone_the_saved_detector_has_them_all():
    data = captured([[f"own{run}"] for run in range(8)], [])
    recorded = replace(data.traces, sources=(replace(data.traces.sources[0], capture="log"),))
    assert not split(data, "holdout").refit
    made = split(replace(data, traces=recorded), "holdout")
    assert (made.refit, len(made.folds[0].train)) == (True, 6)
