"""The tagger's fused operations, against the same in plain torch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag, pad

from tracecrf.crf.lookup import Chains, log_partition
from tracecrf.models.tagger.chain import IntrusionCRF
from tracecrf.models.tagger.encoders import Convolution
from tracecrf.models.tagger.sums import row_sums, rows_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(fused, plain, inputs):
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (fused, plain)))


@pytest.mark.parametrize("shape", [(7,), (7, 33)])
@pytest.mark.parametrize("weights", [None, torch.linspace(-1, 2, 20)])
def test_row_sums_are_those_of_an_embedding_bag(shape, weights):
    table, rows = torch.randn(shape, requires_grad=True), torch.randint(7, (20,), dtype=torch.int32)
    starts = torch.tensor([0, 0, 1, 9, 9, 20], dtype=torch.int32)
    plain = embedding_bag(rows, table.view(7, -1), starts[:-1], mode="sum", per_sample_weights=weights)
    assert_same(row_sums(table, rows, starts, weights), plain.view(5, *shape[1:]), [table])


@pytest.mark.parametrize(("n", "layers"), [(1, 1), (6, 2)])
def test_the_convolution_of_tokens_is_that_of_their_embeddings(n, layers):
    encoder, embeddings = Convolution(4, n, 5, layers), torch.randn(9, 4, requires_grad=True)
    windows, inputs = torch.randint(9, (50, n), dtype=torch.int32), [embeddings, *encoder.parameters()]
    assert_same(encoder.of_tokens(embeddings, windows), encoder(embeddings[windows]), inputs)
    if layers == 1:
        weights = torch.randn(5)
        plain = encoder(embeddings[windows]) @ weights
        torch.testing.assert_close(encoder.weighted_sums(embeddings, windows, weights), plain)
    assert_same(rows_of(embeddings, windows), embeddings[windows], [embeddings])


def test_the_odds_of_any_stretch_are_z_less_one():
    crf = IntrusionCRF({"enter": (-9.0, 2.0), "stay": (-0.5, 0.1)}).double()
    emissions = torch.tensor([-9.0, -1, 0.3, 4], dtype=torch.float64, requires_grad=True)
    chains = Chains(np.array([0, 3, 3, 1, 2, *[1, 2, 3] * 30, 0], np.int32), np.array([0, 1, 5, 96]))
    plain = log_partition(pad(emissions[:, None], (1, 0)), chains, *crf.scores()).expm1().log()
    assert_same(crf.any_stretch(emissions, chains), plain, [emissions, *crf.parameters()])
