"""Looked-up emissions, and the grammar that shortens them."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tracecrf.crf import reference
from tracecrf.crf.batch import Packed
from tracecrf.crf.cpu import grammar
from tracecrf.crf.lookup import Chains, log_partition
from tracecrf.traces import offsets_of

loops = st.builds(list.__mul__, st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(1, 12))
sequences = st.lists(
    st.builds(lambda a, b, c: a + b + c, loops, loops, loops) | loops, min_size=1, max_size=5
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def chains_of(sequences):
    return Chains(np.concatenate(sequences).astype(np.int32), offsets_of([len(rows) for rows in sequences]))


def draw(device="cpu", spread=1.0, dtype=torch.float64):
    scores = [spread * torch.randn(shape, dtype=dtype) for shape in [(7, 2), (2,), (2, 2), (2,)]]
    return [score.to(device).requires_grad_() for score in scores]


def assert_agrees_with_plain_torch(chains, scores, **tolerances):
    table, *parameters = (score.double() for score in scores)
    batch = Packed(torch.from_numpy(chains.offsets), len(chains.rows))
    plain = reference.totals(batch, None, table[torch.from_numpy(chains.rows)], *parameters)
    upstream = (torch.arange(len(chains)) % 3 - 1.0).to(scores[0]) * 1.7
    ours, expected = (
        [values, *torch.autograd.grad(values, scores, upstream, materialize_grads=True)]
        for values in (log_partition(scores[0], chains, *scores[1:]), plain.to(scores[0].dtype))
    )
    assert_close(ours, expected, **tolerances)


def spelled_out(found):
    def rows_of(symbol):
        return [symbol] if symbol >= 0 else [row for part in found.rules[~symbol] for row in rows_of(part)]

    parts = np.split(found.symbols, found.offsets[1:-1])
    assert all(part[0] >= 0 for part in parts)
    return [[row for symbol in part for row in rows_of(symbol)] for part in parts]


@seeded
@given(sequences)
def test_the_grammar_spells_its_input(sequences):
    assert spelled_out(chains_of(sequences).grammar) == sequences


def test_a_full_grammar_still_spells_its_input(monkeypatch):
    monkeypatch.setattr(grammar, "MOST_RULES", 5)
    sequences = np.random.default_rng(0).integers(0, 4, (3, 300)).tolist()
    assert spelled_out(chains_of(sequences).grammar) == sequences


def test_repeats_are_found_wherever_they_start():
    generator = np.random.default_rng(0)
    loop = np.tile(generator.integers(0, 50, 37), 300)
    found = chains_of([np.append(generator.integers(0, 50, shift), loop) for shift in range(20)]).grammar
    assert len(found.symbols) + len(found.rules) < 20 * len(loop) / 200


def test_input_that_never_repeats_gets_no_rules():
    assert len(chains_of([np.arange(5000)]).grammar.rules) == 0


@seeded
@given(sequences, st.sampled_from([0.1, 3, 500]), st.integers(0, 1000))
def test_agrees_with_plain_torch_on_any_repeats(sequences, spread, seed):
    torch.manual_seed(seed)
    assert_agrees_with_plain_torch(chains_of(sequences), draw(spread=spread))


@pytest.mark.parametrize(
    ("dtype", "spread", "absorbing"),
    [(torch.float32, 1, False), (torch.float64, 1, True), (torch.float64, 1e4, True)],
)
def test_agrees_with_plain_torch(device, dtype, spread, absorbing):
    scores = draw(device, spread, dtype)
    if absorbing:
        scores[2].data[1, 0] = -math.inf
    assert_agrees_with_plain_torch(chains_of([[0, 1, 4] * 9, [4, 4], [2], [0, 1, 4] * 2]), scores)


@pytest.mark.parametrize("emission", [-20.0, -200.0])
def test_log_z_near_zero_keeps_its_relative_accuracy(device, emission, request):
    lengths = [1, 14] if "interpreter" in request.node.name else [1, 30, 200_000]
    table = torch.tensor([[0, emission]] * 3, dtype=torch.float64, device=device, requires_grad=True)
    zeros = torch.zeros(2, 2, dtype=torch.float64, device=device)
    log_z = log_partition(table, chains_of([np.arange(n) % 3 for n in lengths]), zeros[0], zeros, zeros[0])
    expected = zeros.new_tensor(lengths) * math.log1p(math.exp(emission))
    assert_close(log_z, expected, atol=0, rtol=1e-12)
    log_z.expm1().log().sum().backward()
    slope = zeros.new_tensor(lengths) / (1 + math.exp(-emission)) / -(-expected).expm1()
    assert_close(table.grad[:, 1].sum(), slope.sum(), atol=0, rtol=1e-10)


def test_has_second_derivatives():
    chains = chains_of([[0, 1] * 3, [2]])
    assert torch.autograd.gradgradcheck(lambda table, *rest: log_partition(table, chains, *rest), draw())


def test_chains_survive_pickling():
    chains, (table, *parameters) = chains_of([[0, 1] * 30, [2]]), draw()
    expected = log_partition(table, chains, *parameters)
    assert torch.equal(log_partition(table, pickle.loads(pickle.dumps(chains)), *parameters), expected)


@pytest.mark.parametrize(
    ("rows", "offsets", "message"),
    [
        ([0, -1], [0, 2], "must lie in"),
        ([0, 2**31], [0, 2], "must lie in"),
        ([0.5], [0, 1], "must be integers"),
        ([0, 1], [0, 3], "from 0 to 2"),
        ([0, 1], [0, 0, 2], "sequence 0 has no positions"),
    ],
)
def test_bad_chains_are_refused(rows, offsets, message):
    with pytest.raises(ValueError, match=message):
        Chains(np.array(rows), np.array(offsets))


def test_scores_of_the_wrong_shape_are_refused():
    table, start, transitions, end = draw()
    with pytest.raises(ValueError, match=r"\(8 or more, 2\), got \(7, 2\)"):
        log_partition(table, chains_of([[7]]), start, transitions, end)
    with pytest.raises(ValueError, match="start, transitions and end"):
        log_partition(table, chains_of([[0]]), transitions, start, end)
