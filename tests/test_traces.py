from dataclasses import replace

import numpy as np
import pytest

from tracecrf.traces import Traces


@pytest.mark.parametrize("longest", [4, 400])
def test_take_agrees_with_indexing_a_list(longest):
    random = np.random.default_rng(0)
    sequences = [list(map(str, random.integers(0, 9, random.integers(longest)))) for _ in range(30)]
    chosen = random.integers(0, 30, 50)
    taken = Traces.from_calls(sequences).take(chosen)
    assert [taken[trace] for trace in range(50)] == [sequences[trace] for trace in chosen]
    assert taken.processes == list(map(str, chosen))


def test_take_by_mask_and_of_nothing():
    traces = Traces.from_calls([[1], [2, 3]])
    assert traces.take([False, True])[0] == ["2", "3"]
    assert len(traces.take([])) == 0


def test_identical_traces_share_a_sequence_id():
    assert Traces.from_calls([[0, 1], [0], [0, 1], [], [1, 0]]).sequence_ids.tolist() == [0, 1, 0, 2, 3]


def test_kinds_follow_their_traces():
    traces = replace(Traces.from_calls([[1], [2], [3]]), kinds=["", "Hydra_FTP", "Adduser"])
    assert traces.take([2, 0]).kinds == ["Adduser", ""]
    assert traces.part(slice(1, 2)).kinds == ["Hydra_FTP"]
