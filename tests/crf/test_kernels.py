"""The layer's answers on every backend, against all paths and against pytorch-crf."""

import itertools
import math

import numpy as np
import pytest
import torch
import torchcrf
from torch.testing import assert_close

from tracecrf.crf.cpu import passes as cpu
from tracecrf.crf.cpu.weights import SPAN, exponentiate
from tracecrf.crf.layer import CRF
from tracecrf.traces import offsets_of

INF = math.inf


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
        ("penalties", 3000),
        ("pinned", 1),
    ],
)
@pytest.mark.parametrize("num_tags", [2, 3])
def test_agrees_with_every_path(device, num_tags, case, spread):
    lengths = [1, 6, 2, 4]
    layer, emissions, tags, offsets = draw(lengths, device, num_tags, spread)
    forbid(layer, emissions, case)
    parameters = layer.start_transitions, layer.transitions, layer.end_transitions
    everything = [every_path(sequence, *parameters) for sequence in emissions.split(lengths)]
    log_z = torch.stack([scores.logsumexp(0) for _, scores in everything])
    given = torch.cat(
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
        with_gradients(given - log_z, layer, emissions),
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
def test_agrees_with_pytorch_crf(device, lengths, batch_first):
    layer, peer = CRF(2, batch_first).to(device).double(), torchcrf.CRF(2, batch_first).to(device).double()
    peer.load_state_dict(layer.state_dict())
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    mask = mask if batch_first else mask.T.contiguous()
    emissions = torch.randn(*mask.shape, 2, dtype=torch.float64, device=device, requires_grad=True)
    tags = torch.randint(2, mask.shape, device=device)

    assert_close(
        *(with_gradients(model(emissions, tags, mask, "none"), model, emissions) for model in (layer, peer))
    )
    assert layer.decode(emissions, mask) == peer.decode(emissions, mask)


def log_partition_by_halving(emissions, start, transitions, end):
    """Log Z as a balanced tree of matrix products: a reference whose gradient is quick at any length."""
    steps, alpha = transitions + emissions[1:, None], start + emissions[0]
    while len(steps):
        if len(steps) % 2:
            alpha, steps = (alpha[:, None] + steps[0]).logsumexp(0), steps[1:]
        steps = (steps[0::2, :, :, None] + steps[1::2, None]).logsumexp(2)
    return (alpha + end).logsumexp(0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-6)])
@pytest.mark.parametrize("stickiness", [0, 20])
def test_long_ragged_sequences_keep_their_digits(fast_device, dtype, tolerance, stickiness):
    lengths = [4095, 1, 200_000, 4097, 33, 600_000]
    layer, emissions, _, offsets = draw(lengths, fast_device, dtype=dtype)
    layer.transitions.data += stickiness * torch.eye(2, device=fast_device)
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


def test_a_path_far_behind_can_still_win(device):
    layer, _, _, offsets = draw([8], device)
    forbid(layer, None, "frozen")
    emissions = torch.tensor([[0, -5000.0]] * 4 + [[-5001.0, 0]] * 4, dtype=torch.float64, device=device)
    lead = 4 + (layer.start_transitions + layer.end_transitions).diff().detach()
    assert_close(layer.marginals(emissions, offsets=offsets)[:, 1], lead.sigmoid().expand(8))


@pytest.mark.parametrize("poison", [math.nan, -INF])
def test_a_broken_sequence_leaves_its_neighbours_alone(device, poison):
    layer, emissions, _, offsets = draw([4, 3, 4], device)
    broken, others = emissions.detach().clone(), [*range(4), *range(7, 11)]
    broken[5] = poison
    expected = layer.log_partition(emissions, offsets=offsets).detach()
    expected[1] = poison
    assert_close(layer.log_partition(broken, offsets=offsets), expected, equal_nan=True)
    assert_close(
        layer.marginals(broken, offsets=offsets)[others], layer.marginals(emissions, offsets=offsets)[others]
    )


def test_inputs_may_be_reused_before_backward(device):
    layer, emissions, tags, offsets = draw([3, 4], device)
    scores = emissions * 1
    likelihood = layer(scores, tags, offsets=offsets)
    expected = torch.autograd.grad(likelihood, emissions, retain_graph=True)
    scores.detach().zero_(), tags.zero_(), offsets.zero_()
    assert_close(torch.autograd.grad(likelihood, emissions), expected)


def test_ties_go_to_the_lowest_tag(device):
    layer = CRF(2).to(device)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    assert layer.decode(torch.zeros(4, 2, 2, device=device)) == [[0] * 4] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_narrow_emissions_are_summed_in_full_precision(device, dtype):
    layer, emissions, tags, offsets = draw([5, 4], device, dtype=torch.float32)
    narrow = emissions.detach().to(dtype).requires_grad_()
    wide = narrow.detach().double().requires_grad_()
    ours, exact = layer(narrow, tags, offsets=offsets), layer(wide, tags, offsets=offsets)
    (ours + exact).backward()
    assert_close(ours, exact.float())
    assert_close(narrow.grad, wide.grad.to(dtype))


def test_an_empty_batch_has_no_totals(device):
    layer, emissions, _, offsets = draw([], device)
    log_z, *gradients = with_gradients(layer.log_partition(emissions, offsets=offsets), layer, emissions)
    assert log_z.shape == layer.decode(emissions, offsets=offsets).shape == (0,)
    assert not any(gradient.any() for gradient in gradients)


def test_every_run_and_thread_count_gives_the_same_bits(fast_device, monkeypatch):
    layer, emissions, tags, offsets = draw([3000, 1, 50, 9000, 700, 2], fast_device)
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


@pytest.mark.parametrize("num_tags", [2, 3])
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
