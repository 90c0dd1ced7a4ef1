"""`tracecrf.CRF` in the place of `torchcrf.CRF`, in someone else's tagger."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import pytest
import torch
import torchcrf
from torch.testing import assert_close

from tracecrf import CRF
from tracecrf.crf.cpu import passes as cpu

pytestmark = pytest.mark.filterwarnings("ignore:where received a uint8 condition")
any_tags = pytest.mark.parametrize("num_tags", [2, 9])


class Tagger(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.project, self.crf = torch.nn.Linear(3, layer.num_tags), layer

    def forward(self, features, tags, mask, reduction="sum"):
        return self.crf(self.project(features), tags, mask=mask, reduction=reduction)


def taggers(num_tags, batch_first=False):
    ours, theirs = Tagger(CRF(num_tags, batch_first)), Tagger(torchcrf.CRF(num_tags, batch_first))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def draw(num_tags, lengths=(35, 1, 16, 17)):
    mask = torch.arange(max(lengths))[:, None] < torch.tensor(lengths)
    return torch.randn(*mask.shape, 3), torch.randint(num_tags, mask.shape), mask


def outcome(tagger, *arguments):
    value = tagger(*arguments)
    return value, *torch.autograd.grad(value.sum(), list(tagger.parameters()))


@pytest.mark.parametrize("num_tags", [1, 2, 9])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.uint8])
def test_matches_the_original(num_tags, batch_first, mask_type):
    ours, theirs = (tagger.double() for tagger in taggers(num_tags, batch_first))
    features, tags, mask = (part.transpose(0, 1) if batch_first else part for part in draw(num_tags))
    features, mask = features.double(), mask_type and mask.to(mask_type)
    for reduction in ("none", "sum", "mean", "token_mean"):
        assert_close(*(outcome(tagger, features, tags, mask, reduction) for tagger in (ours, theirs)))
    emissions = ours.project(features)
    assert ours.crf.decode(emissions, mask) == theirs.crf.decode(emissions, mask)


@any_tags
def test_packed_input_matches_padded(num_tags):
    layer, (_, tags, mask) = CRF(num_tags), draw(num_tags)
    emissions, offsets = torch.randn(*mask.shape, num_tags), torch.tensor([0, 35, 36, 52, 69])
    packed = emissions.transpose(0, 1)[mask.T]
    assert_close(
        layer(packed, tags.T[mask.T], reduction="token_mean", offsets=offsets),
        layer(emissions, tags, mask, "token_mean"),
    )
    assert_close(layer.log_partition(packed, offsets=offsets), layer.log_partition(emissions, mask))
    with torch.inference_mode():
        marginals = layer.marginals(emissions.clone(), mask.clone())
        assert_close(
            layer.marginals(packed.clone(), offsets=offsets.clone()), marginals.transpose(0, 1)[mask.T]
        )
    assert_close(marginals.sum(2), mask.float())
    paths = layer.decode(packed, offsets=offsets).split(offsets.diff().tolist())
    assert [path.tolist() for path in paths] == layer.decode(emissions, mask)


@any_tags
def test_padding_may_hold_anything(num_tags):
    layer, (_, tags, mask) = CRF(num_tags), draw(num_tags)
    emissions = torch.randn(*mask.shape, num_tags)
    dirty = emissions.masked_fill(~mask[..., None], torch.nan).requires_grad_()
    likelihood = layer(dirty, tags.masked_fill(~mask, -100), mask)
    likelihood.backward()
    assert_close(likelihood, layer(emissions, tags, mask))
    assert dirty.grad.isfinite().all()
    assert not dirty.grad[~mask].any()


@any_tags
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(num_tags, dtype):
    batch = draw(num_tags)
    with torch.autocast("cpu", dtype):
        ours, theirs = (outcome(tagger, *batch) for tagger in taggers(num_tags))
    assert_close(ours[0], theirs[0])
    assert_close(ours, theirs, atol=0.05, rtol=0.02)


@any_tags
def test_a_model_in_half_precision_stays_in_it(num_tags):
    (tagger, _), (features, tags, mask) = taggers(num_tags), draw(num_tags)
    expected = [part.half() for part in outcome(tagger, features, tags, mask)]
    assert_close(outcome(tagger.half(), features.half(), tags, mask), expected, atol=0.05, rtol=0.02)


@any_tags
def test_torch_compile(num_tags):
    tagger, _ = taggers(num_tags)
    compiled = torch.compile(tagger, backend="aot_eager")
    for batch in (draw(num_tags), draw(num_tags, (4, 2))):
        assert_close(outcome(compiled, *batch), outcome(tagger, *batch))
    emissions = torch.randn(5, 2, num_tags)
    decode = torch.compile(lambda scores: tagger.crf.decode(2 * scores), backend="aot_eager")
    assert decode(emissions) == tagger.crf.decode(2 * emissions)


@any_tags
def test_gradient_penalties_match_the_original(num_tags):
    features, tags, mask = draw(num_tags, (4, 2))
    features, results = features.double().requires_grad_(), []
    for tagger in taggers(num_tags):
        (slope,) = torch.autograd.grad(tagger.double()(features, tags, mask), features, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(tagger.parameters())))
    assert_close(*results)


@any_tags
def test_backward_may_run_twice(num_tags):
    (tagger, _), batch = taggers(num_tags), draw(num_tags)
    value, parameters = tagger(*batch), list(tagger.parameters())
    assert_close(
        torch.autograd.grad(value, parameters, retain_graph=True), torch.autograd.grad(value, parameters)
    )


def test_copies_and_state_dicts():
    (ours, _), (_, theirs), batch = taggers(2), taggers(2), draw(2)
    expected = ours(*batch)
    theirs.load_state_dict(ours.state_dict())
    assert isinstance(ours.crf, torchcrf.CRF)
    for other in (theirs, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(other(*batch), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_after_threads_have_run(monkeypatch):
    monkeypatch.setattr(cpu, "STEPS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    layer, batches = CRF(2), list(torch.randn(2, 20, 4, 2))

    def label(emissions):
        return layer.decode(emissions), layer.marginals(emissions).detach()

    expected = [label(batch) for batch in batches]
    loader = torch.utils.data.DataLoader(
        batches, batch_size=None, collate_fn=label, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert_close(list(loader), expected)


def test_the_cpu_loads_neither_triton_nor_the_compiler():
    program = (
        "import sys, torch, tracecrf\n"
        "tracecrf.CRF(2).log_partition(torch.zeros(3, 1, 2)).sum().backward()\n"
        "print([name for name in ('triton', 'torch._dynamo') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@any_tags
@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 1), {"mask": torch.tensor([[1], [0], [1]])}, "holes"),
        ((2, 1), {"mask": torch.tensor([[0], [1]])}, "first timestep"),
        ((2, 1), {"mask": torch.ones(1, 2)}, "emissions and mask must match"),
        ((0, 1), {}, "at least one timestep"),
        ((3,), {}, "dimension of 3, got 2"),
        ((3, 1), {"offsets": torch.tensor([0, 3])}, "dimension of 2, got 3"),
        ((3,), {"offsets": torch.tensor([0, 3]), "mask": torch.ones(3)}, "not both"),
        ((3,), {"offsets": torch.tensor([0, 4])}, "from 0 to 3, got 0 to 4"),
        ((3,), {"offsets": torch.tensor([0, 5, 3])}, "sequence 1 has no positions"),
        ((3,), {"offsets": torch.tensor([0.0, 3.0])}, "must be integers"),
    ],
)
def test_bad_layouts_are_refused(num_tags, shape, options, message):
    layer, emissions = CRF(num_tags), torch.zeros(*shape, num_tags)
    for method in (layer.log_partition, layer.marginals, layer.decode):
        with pytest.raises(ValueError, match=message):
            method(emissions, **options)


@any_tags
def test_bad_tags_and_reductions_are_refused(num_tags):
    layer, emissions, tags = CRF(num_tags), torch.zeros(3, 1, num_tags), torch.zeros(3, 1, dtype=torch.long)
    with pytest.raises(ValueError, match="invalid reduction: median"):
        layer(emissions, tags, reduction="median")
    with pytest.raises(ValueError, match="emissions and tags must match"):
        layer(emissions, tags[:2])
    with pytest.raises(ValueError, match=f"last dimension of emissions is {num_tags}, got 3"):
        layer(torch.zeros(3, 1, 3), tags)
    with pytest.raises(ValueError, match="tags must be integers"):
        layer(emissions, tags + 0.5)
    for tag in (-1, num_tags):
        with pytest.raises(IndexError, match="tags must be"):
            layer(emissions, tags + tag)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("reduction", ["none", "mean", "token_mean"])
@any_tags
def test_a_traced_layer_serves_other_batches_and_masks(num_tags, reduction):
    class Loss(Tagger):
        def forward(self, features, tags, mask):
            return super().forward(features, tags, mask, reduction)

    def batch(*lengths):
        mask = torch.arange(5)[:, None] < torch.tensor(lengths)
        return torch.randn(*mask.shape, 3), torch.randint(num_tags, mask.shape), mask

    loss, other = Loss(CRF(num_tags)), batch(2, 5, 4)
    assert_close(torch.jit.trace(loss, batch(5, 5))(*other), loss(*other))
    with pytest.raises(RuntimeError, match="cannot record decode"):
        torch.jit.trace(lambda emissions: loss.crf.decode(emissions), torch.randn(5, 2, num_tags))
