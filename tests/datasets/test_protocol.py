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
from tracecrf.datasets.splits import NEVER_HELD_OUT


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
    data, made = split(data, name)
    tested = made.fold_of_trace != NEVER_HELD_OUT
    assert len(set(data.groups)) == 40
    assert "helper" not in calls_of(data, np.flatnonzero(tested))
    assert made.refit == (name == "cv")
    for fold in range(made.fold_count):
        held_out, training = made.fold_of_trace == fold, made.training(fold)
        assert np.bincount(data.labels[held_out]).tolist() == [8, 8]
        assert len(set(data.captures[held_out])) == 8
        assert "helper" in calls_of(data, training[data.labels[training] == 0])


def test_attack_runs_that_share_a_trace_with_their_neighbours_are_all_tested():
    attacks = [[f"shared{run}", f"shared{run + 1}", f"own{run}"] for run in range(60)]
    data, made = split(captured([[f"n{run}"] for run in range(20)], attacks), "cv")
    assert np.bincount(made.fold_of_trace[data.labels == 1]).tolist() == [36] * 5
    for fold in range(5):
        assert not calls_of(data, made.training(fold)) & calls_of(
            data, np.flatnonzero(made.fold_of_trace == fold)
        )
    assert len(made.training(5)) == len(data.labels)


def test_an_attack_that_most_runs_repeat_is_not_kept_from_the_saved_detector():
    attacks = [["shell", f"own{run}"] for run in range(10)]
    data, made = split(captured([[f"n{run}"] for run in range(10)], attacks), "holdout")
    assert "shell" in calls_of(data, made.training(0)) - calls_of(
        data, np.flatnonzero(made.fold_of_trace == 0)
    )


def test_where_only_recurring_traces_could_be_tested_the_saved_detector_has_them_all():
    normal = [[f"n{run}", f"n{(run + 1) % 6}"] for run in range(6)]
    data, made = split(captured(normal, [["a"], ["b"]]), "holdout")
    assert (made.refit, "only identical traces" in data.notes[0]) == (True, True)


runs = st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=4), min_size=1, max_size=10)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(runs, runs | st.just([]), st.sampled_from(["cv", "holdout"]), st.integers(0, 9))
def test_no_fold_is_tested_on_a_copy_of_what_it_was_trained_on(normal, attacks, name, seed):
    try:
        data, made = split(captured(normal, attacks), name, 3, seed)
    except TracecrfError:
        return
    for fold in range(made.fold_count):
        held_out, training = made.fold_of_trace == fold, made.training(fold)
        assert not set(data.copies[held_out]) & set(data.copies[training])
        assert set(data.labels[training]) == set(data.labels)


def test_a_given_split_counts_the_test_traces_that_training_has():
    data = replace(captured([["a"], ["b"], ["a"], ["c"]], []), given_test=np.arange(4) >= 2)
    assert split(data, "given")[0].notes[0].startswith("1 of the 2 test traces")


def test_with_normal_recordings_alone_the_saved_detector_has_them_all():
    data = captured([[f"own{run}"] for run in range(8)], [])
    recorded = replace(data.traces, sources=(replace(data.traces.sources[0], capture="log"),))
    assert not split(data, "holdout")[1].refit
    division = split(replace(data, traces=recorded), "holdout")[1]
    assert (division.refit, len(division.training(0)), len(division.training(1))) == (True, 6, 8)
