from dataclasses import replace

import numpy as np
import pytest

from tracecrf import TracecrfError
from tracecrf.datasets.memory import from_memory
from tracecrf.datasets.padding import padded

CALLS = [["trained"] * 4, ["a", "b", "c"], ["d"], ["kill", "a"], ["kill", "a"]]


@pytest.mark.parametrize("padding", [1, 6, 25])
def test_a_trace_stands_amid_held_out_normal_calls_with_its_columns(padding):
    data = from_memory(CALLS, [0, 0, 0, 1, 1])
    calls = data.traces.calls
    tags = (calls == data.traces.vocabulary.index("kill")).astype(np.int8)
    data = replace(data, traces=replace(data.traces, errors=calls + 1, tags=tags))
    traces = padded(data, np.arange(1, 5), padding, seed=0)
    for found, own in zip(traces, CALLS[1:], strict=True):
        inside = slice(padding // 2, padding // 2 + len(own))
        assert found[inside] == own
        del found[inside]
        assert (len(found), set(found) <= set("abcd")) == (padding, True)
    assert traces[2] == traces[3]
    assert (traces.errors == traces.calls + 1).all()
    assert (traces.tags == (traces.calls == traces.vocabulary.index("kill"))).all()


@pytest.mark.parametrize(("chosen", "padding", "message"), [([3], 4, "has none"), ([1], 10**9, "pad less")])
def test_padding_that_cannot_be_done_is_refused(chosen, padding, message):
    with pytest.raises(TracecrfError, match=message):
        padded(from_memory(CALLS, [0, 0, 0, 1, 1]), np.array(chosen), padding, seed=0)
