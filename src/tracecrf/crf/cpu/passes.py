"""Runs the numba kernels on tensors."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf.cpu import kernels, scaled
from tracecrf.crf.cpu.grammar import Grammar
from tracecrf.crf.cpu.weights import exponentiate

# Fewer steps over two tags than this do not repay starting a thread.
STEPS_PER_THREAD = 100_000

_NO_RULES = np.empty((0, kernels.STEP_WIDTH))


def over_sequences(work: Callable[[int, int], None], offsets: NDArray[np.int64], num_tags: int = 2) -> None:
    """Calls `work(first, last)` on ranges of sequences. No thread outlives the call, so forking is safe."""
    sequences = len(offsets) - 1
    steps = int(offsets[-1]) * num_tags // 2
    threads = min(steps // STEPS_PER_THREAD, sequences, torch.get_num_threads())
    if threads < 2:
        work(0, sequences)
        return
    own, *others = pairwise(
        np.searchsorted(offsets, np.arange(threads + 1) * offsets[-1] // threads).tolist()
    )
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(work, *bounds) for bounds in others]
        work(*own)
        for future in futures:
            future.result()


def as_array(tensor: Tensor) -> NDArray:
    if tensor.dtype in (torch.float16, torch.bfloat16):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def as_scores(tensor: Tensor) -> NDArray[np.floating]:
    scores = as_array(tensor)
    return np.ascontiguousarray(scores, np.promote_types(scores.dtype, np.float32))


def stack_parameters(parameters: Sequence[Tensor]) -> NDArray[np.float64]:
    """The start scores, the rows of transitions and the end scores, as one matrix."""
    start, transitions, end = map(as_array, parameters)
    stacked = np.empty((len(start) + 2, len(start)))
    stacked[0], stacked[1:-1], stacked[-1] = start, transitions, end
    return stacked


def _mantissas_of(scores: NDArray) -> NDArray[np.float64]:
    mantissas = np.empty(scores.shape)
    exponentiate(scores.ravel(), mantissas.ravel())
    return mantissas


def _aligned(*shape: int) -> NDArray[np.float64]:
    """Zeros that start on a cache line. Products are a third faster if each row does."""
    spare = np.zeros(math.prod(shape) + 7)
    first = -spare.ctypes.data // 8 % 8
    return spare[first : first + len(spare) - 7].reshape(shape)


def expectations(
    emissions: Tensor, offsets: Tensor, tags: Tensor | None, parameters: Sequence[Tensor], wanted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `tracecrf.crf.expectations.Expectations`."""
    scores, bounds = as_scores(emissions), as_array(offsets)
    stacked, count = stack_parameters(parameters), scores.shape[1]
    path = None if tags is None else np.ascontiguousarray(as_array(tags), np.int64)
    totals = np.empty(len(bounds) - 1)
    marginals = np.empty((len(scores) * wanted, count), scores.dtype)
    counts = _aligned(len(totals) * wanted, *stacked.shape)
    width = count if count < 16 else -(-count // 8) * 8

    def work(first: int, last: int) -> None:
        own = bounds[first : last + 1]
        chain, results = (own, scores, stacked), (totals[first:last], marginals, counts[first:last])
        scratch = _aligned(4, count, width), _aligned(2, (own[1:] - own[:-1]).max(initial=0), width)
        if scaled.scaled(*chain, *scratch, *results):
            scaled.logarithmic(*chain, *scratch, *results)
        if path is not None:
            scaled.subtract_paths(*chain, path, *results)

    over_sequences(work, bounds, count)
    return (
        torch.from_numpy(totals if path is None else -totals),
        torch.from_numpy(marginals),
        torch.from_numpy(counts),
    )


class PackedPass:
    """Two tags, with one row of emissions per position."""

    def __init__(self, offsets: Tensor, tags: Tensor | None) -> None:
        self.offsets = as_array(offsets).copy()
        self.tags = None if tags is None else np.ascontiguousarray(as_array(tags), np.int64)

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        scores, stacked = as_scores(emissions), stack_parameters(parameters)
        offsets, chain = self.offsets, (stacked, _mantissas_of(stacked), _NO_RULES)
        self.dtype, self.shares = scores.dtype, np.empty(scores.shape)
        totals, self.path = np.empty(len(offsets) - 1), np.empty(len(scores), np.uint8)

        def work(first: int, last: int) -> None:
            span = slice(offsets[first], offsets[last])
            exponentiate(scores[span].ravel(), self.shares[span].ravel())
            kernels.forward(first, last, offsets, None, scores, self.shares, *chain, self.shares, totals)
            if self.tags is not None:
                kernels.subtract_path_scores(
                    first, last, offsets, self.tags, scores, stacked, totals, self.path
                )

        over_sequences(work, offsets)
        return torch.from_numpy(totals if self.tags is None else -totals)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        offsets, weights = self.offsets, np.full(len(self.offsets) - 1, 1.0 if self.tags is None else -1.0)
        weights *= as_array(upstream)
        gradient, counts = np.zeros(self.shares.shape, self.dtype), np.zeros((len(weights), 4, 2))

        def work(first: int, last: int) -> None:
            kernels.backward(first, last, offsets, None, self.shares, weights, gradient, _NO_RULES, counts)
            if self.tags is not None:
                kernels.subtract_path_counts(first, last, offsets, self.path, weights, gradient, counts)

        over_sequences(work, offsets)
        return torch.from_numpy(gradient), torch.from_numpy(np.einsum("sij->ij", counts))


class GrammarPass:
    """Emissions looked up in a table, along sequences that a grammar has shortened."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar

    def forward(self, table: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        symbols, offsets, rules = self.grammar
        scores, stacked = np.ascontiguousarray(as_array(table), np.float64), stack_parameters(parameters)
        products = np.empty((len(rules), kernels.STEP_WIDTH))
        steps = (scores, _mantissas_of(scores), stacked, _mantissas_of(stacked), products)
        self.shape, self.shares = scores.shape, np.empty((len(symbols), 2))
        self.rule_shares, totals = np.empty((len(rules), 4)), np.empty(len(offsets) - 1)
        kernels.forward_rules(rules, *steps, self.rule_shares)
        over_sequences(
            lambda first, last: kernels.forward(first, last, offsets, symbols, *steps, self.shares, totals),
            offsets,
        )
        return torch.from_numpy(totals)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        # One thread: sequences share rows and rules, and the order of the sums must not depend on timing.
        symbols, offsets, rules = self.grammar
        weights = np.array(as_array(upstream), np.float64)
        gradient, rule_counts = np.zeros(self.shape), np.zeros((len(rules), 4))
        counts = np.zeros((len(weights), 4, 2))
        kernels.backward(
            0, len(weights), offsets, symbols, self.shares, weights, gradient, rule_counts, counts
        )
        parameter_gradient = np.einsum("sij->ij", counts)
        kernels.backward_rules(rules, self.rule_shares, rule_counts, gradient, parameter_gradient)
        return torch.from_numpy(gradient), torch.from_numpy(parameter_gradient)
