"""The layer's answers on every backend, against all paths and against pytorch-crf."""

import itertools
import math
import os

import numpy as np
import pytest
import torch
import torchcrf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tracecrf.crf import layer as layer_module
from tracecrf.crf import reference
from tracecrf.crf.batch import Packed
from tracecrf.crf.cpu import passes as cpu
from tracecrf.crf.cpu import scaled
from tracecrf.crf.cpu.weights import SPAN, exponentiate
from tracecrf.crf.layer import CRF
from tracecrf.traces import offsets_of

INF = math.inf
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
any_tags = pytest.mark.parametrize("num_tags", [2, 3])


def draw(lengths, device, num_tags=2, spread=1.0, dtype=torch.float64):
    layer = CRF(num_tags, batch_first=True)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    emissions = (spread * torch.randn(sum(lengths), num_tags)).to(device, dtype).requires_grad_()
    tags = torch.randint(num_tags, (sum(lengths),)).to(device)
    return layer.to(device, dtype), emissions, tags, torch.from_numpy(offsets_of(lengths)).to(device)


def with_gradients(values, layer, emissions):
    upstream = torch.linspace(-1, 2, len(values), dtype=values.dtype, device=values.device)
    return values, *torch.autograd.grad(
        values, [emissions, *layer.parameters()], upstream, materialize_grads=True
    )


def every_path(emissions, start, transitions, end):
    """All tag paths of one sequence, and their scores."""
    length, num_tags = emissions.shape
    paths = torch.tensor(list(itertools.product(range(num_tags), repeat=length)), device=emissions.device)
    scores = start[paths[:, 0]] + emissions[torch.arange(length), paths].sum(1) + end[paths[:, -1]]
    return paths, scores + transitions[paths[:, :-1], paths[:, 1:]].sum(1)


def forbid(layer, emissions, case):
    with torch.no_grad():
        if case == "no return":
            layer.transitions[1, 0] = layer.start_transitions[1] = -INF
        elif case == "nothing reaches 1":
            layer.transitions[:, 1] = -INF
        elif case == "frozen":
            layer.transitions.copy_(torch.full_like(layer.transitions, -INF).fill_diagonal_(0.5))
        elif case == "penalties":
            layer.transitions[0, 1] = layer.end_transitions[0] = -1e4
        elif case == "pinned":
            emissions[::3, 0] = -INF
            emissions[1::5, 1] = torch.finfo(torch.float32).min * torch.isfinite(emissions[1::5, 0])


@pytest.mark.parametrize(
    ("case", "spread"),
    [
        ("free", 1),
        ("free", 3000),
        ("no return", 3000),
        ("nothing reaches 1", 1),
        ("frozen", 1),
        ("penalties", 1),
        ("penalties", 3000),
        ("pinned", 1),
    ],
)
@any_tags
def test_agrees_with_every_path(device, num_tags, case, spread):
    lengths = [1, 6, 2, 4]
    layer, emissions, tags, offsets = draw(lengths, device, num_tags, spread)
    forbid(layer, emissions, case)
    parameters = layer.start_transitions, layer.transitions, layer.end_transitions
    everything = [every_path(sequence, *parameters) for sequence in emissions.split(lengths)]
    log_z = torch.stack([scores.logsumexp(0) for _, scores in everything])
    chosen = torch.cat(
        [
            scores[(paths == own).all(1)]
            for (paths, scores), own in zip(everything, tags.split(lengths), strict=True)
        ]
    )

    assert_close(layer.log_partition(emissions, offsets=offsets), log_z)
    assert_close(
        layer.marginals(emissions, offsets=offsets),
        *torch.autograd.grad(log_z.sum(), emissions, retain_graph=True),
    )
    assert_close(
        with_gradients(layer(emissions, tags, reduction="none", offsets=offsets), layer, emissions),
        with_gradients(chosen - log_z, layer, emissions),
    )
    assert_close(
        layer.decode(emissions, offsets=offsets),
        torch.cat([paths[scores.argmax()] for paths, scores in everything]),
    )


@pytest.mark.parametrize(
    ("lengths", "batch_first"),
    [([1], False), ([12], False), ([1, 1, 70, 3], False), ([3, 1, 7], True)],
    ids=str,
)
@any_tags
def test_agrees_with_pytorch_crf(device, num_tags, lengths, batch_first):
    layer, peer = (kind(num_tags, batch_first).to(device).double() for kind in (CRF, torchcrf.CRF))
    peer.load_state_dict(layer.state_dict())
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    mask = mask if batch_first else mask.T.contiguous()
    emissions = torch.randn(*mask.shape, num_tags, dtype=torch.float64, device=device, requires_grad=True)
    tags = torch.randint(num_tags, mask.shape, device=device)

    assert_close(
        *(with_gradients(model(emissions, tags, mask, "none"), model, emissions) for model in (layer, peer))
    )
    assert layer.decode(emissions, mask) == peer.decode(emissions, mask)


@pytest.mark.parametrize("num_tags", [1, 4, 9, 70] if INTERPRETING else [1, 4, 9, 32, 33, 64, 70])
@pytest.mark.parametrize("case", ["free", "frozen"])
def test_any_number_of_tags_agrees_with_plain_torch(device, num_tags, case):
    lengths = [7, 1, 2] if INTERPRETING else [7, 1, 2, 600, 34]
    layer, emissions, tags, offsets = draw(lengths, device, num_tags, 1 if case == "free" else 300)
    forbid(layer, emissions, case)
    tags, batch = tags if case == "free" else torch.zeros_like(tags), Packed(offsets, len(tags))
    expected = reference.totals(batch, tags, emissions, *layer.scores())
    assert_close(
        with_gradients(layer(emissions, tags, offsets=offsets)[None], layer, emissions),
        with_gradients(expected.sum()[None], layer, emissions),
    )
    with torch.no_grad():
        assert_close(layer(emissions, tags, reduction="none", offsets=offsets), expected)
        marginals = reference.marginals(batch, emissions, *layer.scores())
        assert_close(layer.marginals(emissions, offsets=offsets), marginals)
    peer = torchcrf.CRF(num_tags).double()
    peer.load_state_dict(layer.state_dict())
    paths = [
        tag
        for part in emissions.cpu().split(lengths)
        for tag in peer.decode(part[:, None], torch.ones(len(part), 1).bool())[0]
    ]
    assert layer.decode(emissions, offsets=offsets).tolist() == paths


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.integers(3, 6), st.sampled_from([1, 30, 100, 300]), st.floats(0, 0.6), st.integers(0, 10**6))
def test_no_path_is_lost_to_underflow(num_tags, spread, forbidden, seed):
    torch.manual_seed(seed)
    layer, emissions, _, offsets = draw([1, 2, 12, 5], "cpu", num_tags, spread)
    for scores in layer.parameters():
        scores.data *= spread
    for scores in (emissions, *layer.parameters()):
        scores.data[..., 1:][torch.rand(scores[..., 1:].shape) < forbidden] = -INF
    layer.transitions.data[1:, 0][torch.rand(num_tags - 1) < forbidden] = -INF
    expected = reference.totals(Packed(offsets, len(emissions)), None, emissions, *layer.scores())
    assert_close(
        with_gradients(layer.log_partition(emissions, offsets=offsets), layer, emissions),
        with_gradients(expected, layer, emissions),
    )


@pytest.mark.parametrize("penalty", [-1e4, -INF])
def test_the_constraints_of_bio_tagging_need_no_logarithms(monkeypatch, penalty):
    layer, emissions, _, offsets = draw([200, 3], "cpu", 4, spread=20)
    outside, inside, unused = 0, 2, 3
    with torch.no_grad():
        layer.transitions[outside, inside] = layer.start_transitions[inside] = penalty
        layer.transitions[:, unused] = penalty
    monkeypatch.delattr(scaled, "logarithmic")
    expected = reference.totals(Packed(offsets, len(emissions)), None, emissions, *layer.scores())
    assert_close(layer.log_partition(emissions, offsets=offsets), expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_padded_input_may_have_any_strides(device, batch_first):
    layer = CRF(3, batch_first).to(device)
    mask = (torch.arange(5) < torch.tensor([[5], [2], [4]])).to(device)
    emissions, tags = torch.randn(3, 10, 3, device=device).permute(2, 1, 0)[:, ::2], mask.long().flip(1)
    expected = layer(emissions[mask], tags[mask], offsets=torch.tensor([0, 5, 7, 11]))
    inputs = (part if batch_first else part.transpose(0, 1) for part in (emissions, tags, mask))
    assert_close(layer(*inputs), expected)


@pytest.mark.parametrize(("off", "message"), [(0, "first timestep"), (1, "holes"), (598, "holes")])
def test_bad_masks_are_refused(device, off, message):
    mask = torch.ones(600, 2, dtype=torch.bool, device=device)
    mask[off, 1] = False
    with pytest.raises(ValueError, match=message):
        CRF(2).to(device).log_partition(torch.zeros(600, 2, 2, device=device), mask)


@any_tags
@pytest.mark.parametrize("tag", [-1, 3])
def test_an_unknown_tag_is_refused_or_spoils_its_own_sequence(device, num_tags, tag):
    layer, emissions, tags, offsets = draw([2, 3, 2], device, num_tags)
    tags[3] = tag
    if layer_module.on_triton(emissions):
        assert layer(emissions, tags, reduction="none", offsets=offsets).isnan().tolist() == [0, 1, 0]
    else:
        with pytest.raises(IndexError, match="tags must be"):
            layer(emissions, tags, offsets=offsets)


def log_partition_by_halving(emissions, start, transitions, end):
    """Log Z as a balanced tree of matrix products: a reference whose gradient is quick at any length."""
    steps, alpha = transitions + emissions[1:, None], start + emissions[0]
    while len(steps):
        if len(steps) % 2:
            alpha, steps = (alpha[:, None] + steps[0]).logsumexp(0), steps[1:]
        steps = (steps[0::2, :, :, None] + steps[1::2, None]).logsumexp(2)
    return (alpha + end).logsumexp(0)


@any_tags
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-6)])
@pytest.mark.parametrize("stickiness", [0, 20])
def test_long_ragged_sequences_keep_their_digits(fast_device, num_tags, dtype, tolerance, stickiness):
    lengths = [4095, 1, 200_000, 4097, 33, 1_000_000] if num_tags == 2 else [4095, 1, 100_000, 33]
    layer, emissions, _, offsets = draw(lengths, fast_device, num_tags, dtype=dtype)
    layer.transitions.data += stickiness * torch.eye(num_tags, device=fast_device)
    parameters = [p.double() for p in (layer.start_transitions, layer.transitions, layer.end_transitions)]
    expected = torch.stack(
        [log_partition_by_halving(part, *parameters) for part in emissions.double().split(lengths)]
    )
    assert_close(
        with_gradients(layer.log_partition(emissions, offsets=offsets), layer, emissions),
        with_gradients(expected.to(dtype), layer, emissions),
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("num_tags", [2, 3, 64])
@pytest.mark.parametrize("score", [-50, 0, 50])
def test_equal_scores_count_the_paths(fast_device, num_tags, score):
    layer, emissions, _, offsets = draw([3000], fast_device, num_tags, spread=0)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    log_z = layer.log_partition(emissions + score, offsets=offsets)
    assert log_z.item() == pytest.approx(3000 * (score + math.log(num_tags)), rel=1e-12)


def test_likelihood_of_200_000_positions_is_that_of_pytorch_crf(fast_device):
    layer, emissions, tags, _ = draw([200_000], fast_device)
    peer = torchcrf.CRF(2).double()
    peer.load_state_dict(layer.state_dict())
    with torch.inference_mode():
        everywhere = torch.ones(200_000, 1, dtype=torch.bool)
        expected = peer._compute_normalizer(emissions.cpu()[:, None], everywhere)
    assert_close(layer.log_partition(emissions[None]).cpu(), expected, atol=0, rtol=1e-11)
    path = emissions.gather(1, tags[:, None]).sum() + layer.transitions[tags[:-1], tags[1:]].sum()
    path += layer.start_transitions[tags[0]] + layer.end_transitions[tags[-1]]
    assert_close(layer(emissions[None], tags[None]).cpu(), path.cpu() - expected[0], atol=0, rtol=1e-10)


@any_tags
@pytest.mark.parametrize("gap", [150, 170, 180, 5000])
def test_a_path_far_behind_can_still_win(device, num_tags, gap):
    layer, _, _, offsets = draw([8], device, num_tags)
    forbid(layer, None, "frozen")
    emissions = torch.tensor([[0, -gap, -gap]] * 4 + [[-gap - 1, 0, -gap]] * 4, device=device)
    emissions = emissions[:, :num_tags].double()
    lead = 4 + (layer.start_transitions + layer.end_transitions)[:2].diff().detach()
    assert_close(layer.marginals(emissions, offsets=offsets)[:, 1], lead.sigmoid().expand(8))


@any_tags
@pytest.mark.parametrize("poison", [math.nan, -INF])
def test_a_broken_sequence_leaves_its_neighbours_alone(device, num_tags, poison):
    layer, emissions, _, offsets = draw([4, 3, 4], device, num_tags)
    broken, others = emissions.detach().clone(), [*range(4), *range(7, 11)]
    broken[5] = poison
    expected = layer.log_partition(emissions, offsets=offsets).detach()
    expected[1] = poison
    assert_close(layer.log_partition(broken, offsets=offsets), expected, equal_nan=True)
    assert_close(
        layer.marginals(broken, offsets=offsets)[others], layer.marginals(emissions, offsets=offsets)[others]
    )
    kept, spoilt = (
        with_gradients(layer.log_partition(scores, offsets=offsets)[::2], layer, scores)
        for scores in (emissions, broken.requires_grad_())
    )
    assert_close(spoilt, kept)
    assert set(layer.decode(broken, offsets=offsets).tolist()) <= set(range(num_tags))


@any_tags
def test_inputs_may_be_reused_before_backward(device, num_tags):
    layer, emissions, tags, offsets = draw([3, 4], device, num_tags)
    scores = emissions * 1
    likelihood = layer(scores, tags, reduction="none", offsets=offsets).diff()
    expected = torch.autograd.grad(likelihood, emissions, retain_graph=True)
    scores.detach().zero_(), tags.zero_(), offsets.zero_()
    assert_close(torch.autograd.grad(likelihood, emissions), expected)


@any_tags
def test_ties_go_to_the_lowest_tag(device, num_tags):
    layer = CRF(num_tags).to(device)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    assert layer.decode(torch.zeros(4, 2, num_tags, device=device)) == [[0] * 4] * 2


@any_tags
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_narrow_emissions_are_summed_in_full_precision(device, num_tags, dtype):
    layer, emissions, tags, offsets = draw([5, 4], device, num_tags, dtype=torch.float32)
    narrow = emissions.detach().to(dtype).requires_grad_()
    wide = narrow.detach().double().requires_grad_()
    ours, exact = layer(narrow, tags, offsets=offsets), layer(wide, tags, offsets=offsets)
    (ours + exact).backward()
    assert_close(ours, exact.float())
    assert_close(narrow.grad, wide.grad.to(dtype))


@any_tags
def test_emissions_may_be_whole_numbers(device, num_tags):
    layer, emissions, _, offsets = draw([5, 4], device, num_tags, spread=3, dtype=torch.float32)
    whole = emissions.long()
    assert_close(*(layer.marginals(scores, offsets=offsets) for scores in (whole, whole.float())))


@any_tags
def test_an_empty_batch_has_no_totals(device, num_tags):
    layer, emissions, _, offsets = draw([], device, num_tags)
    log_z, *gradients = with_gradients(layer.log_partition(emissions, offsets=offsets), layer, emissions)
    assert log_z.shape == layer.decode(emissions, offsets=offsets).shape == (0,)
    assert not any(gradient.any() for gradient in gradients)


@any_tags
def test_every_run_and_thread_count_gives_the_same_bits(fast_device, num_tags, monkeypatch):
    layer, emissions, tags, offsets = draw([3000, 1, 50, 9000, 700, 2], fast_device, num_tags)
    monkeypatch.setattr(cpu, "STEPS_PER_THREAD", 1)
    results = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        likelihood = layer(emissions, tags, reduction="none", offsets=offsets)
        results.append(
            [*with_gradients(likelihood, layer, emissions), layer.decode(emissions, offsets=offsets)]
        )
    assert_close(results[1:], results[:-1], atol=0, rtol=0)


def test_exponentiate_is_exact_to_the_last_digits():
    scores = np.append(np.random.default_rng(0).uniform(-SPAN / 2, SPAN / 2, 10_000), 0)
    mantissas = np.empty_like(scores)
    exponentiate(scores, mantissas)
    np.testing.assert_allclose(mantissas, np.exp(scores), rtol=1e-15)
    assert mantissas[-1] == 1


@any_tags
@pytest.mark.parametrize("packed", [False, True])
def test_marginals_have_the_gradient_that_finite_differences_give(fast_device, num_tags, packed):
    layer = CRF(num_tags).double().to(fast_device)
    mask = (torch.arange(7)[:, None] < torch.tensor([7, 1, 4])).to(fast_device)
    emissions = 2 * torch.randn((12, num_tags) if packed else (7, 3, num_tags)).double()
    layout = {"offsets": torch.tensor([0, 7, 8, 12])} if packed else {"mask": mask}
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)

    def marginals(emissions, *_):
        return layer.marginals(emissions, **layout)

    inputs = (emissions.to(fast_device).requires_grad_(), *layer.parameters())
    assert torch.autograd.gradcheck(marginals, inputs)
    assert torch.autograd.gradgradcheck(marginals, inputs, fast_mode=True)
