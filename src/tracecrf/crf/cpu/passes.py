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
from tracecrf.crf.tensors import as_array

# Fewer steps over two tags than this do not repay starting a thread.
STEPS_PER_THREAD = 100_000

_NO_RULES, _NO_COUNTS = np.empty((0, kernels.STEP_WIDTH)), np.empty((0, 4, 2))


Work = Callable[[NDArray[np.int64], slice], None]
"""Takes the offsets of some sequences, and which those are."""


def over_sequences(work: Work, offsets: NDArray[np.int64], num_tags: int = 2) -> None:
    """Shares the sequences out. No thread outlives the call, so forking is safe."""
    steps = int(offsets[-1]) * num_tags // 2
    threads = min(steps // STEPS_PER_THREAD, len(offsets) - 1, torch.get_num_threads())
    if threads < 2:
        work(offsets, slice(None))
        return
    bounds = np.searchsorted(offsets, np.arange(threads + 1) * offsets[-1] // threads).tolist()
    own, *others = ((offsets[first : last + 1], slice(first, last)) for first, last in pairwise(bounds))
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(work, *part) for part in others]
        work(*own)
        for future in futures:
            future.result()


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
) -> tuple[Tensor, ...]:
    """See `tracecrf.crf.expectations.Expectations`."""
    scores, bounds = as_scores(emissions), as_array(offsets)
    stacked, count = stack_parameters(parameters), scores.shape[1]
    path = None if tags is None else np.ascontiguousarray(as_array(tags), np.int64)
    totals = np.empty(len(bounds) - 1)
    marginals = np.empty((len(scores) * wanted, count), scores.dtype)
    counts = _aligned(len(totals) * wanted, *stacked.shape)
    width = count if count < 16 else -(-count // 8) * 8

    def work(own: NDArray[np.int64], part: slice) -> None:
        chain, results = (own, scores, stacked), (totals[part], marginals, counts[part])
        scratch = _aligned(4, count, width), _aligned(2, (own[1:] - own[:-1]).max(initial=0), width)
        if scaled.scaled(chain, *scratch, results):
            scaled.logarithmic(chain, *scratch, results)
        if path is not None:
            scaled.subtract_paths(chain, path, results)

    over_sequences(work, bounds, count)
    return tuple(map(torch.from_numpy, (totals if path is None else -totals, marginals, counts)))


class PackedPass:
    """Two tags, with one row of emissions per position."""

    def __init__(self, offsets: Tensor, tags: Tensor | None) -> None:
        self.offsets = as_array(offsets).copy()
        self.tags = None if tags is None else np.ascontiguousarray(as_array(tags), np.int64)
        self.path = None if self.tags is None else self.tags.astype(np.uint8)
        """A copy for the way back."""

    def forward(self, emissions: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        scores, stacked = as_scores(emissions), stack_parameters(parameters)
        self.dtype, self.shares = scores.dtype, np.empty(scores.shape)
        totals = np.empty(len(self.offsets) - 1)
        steps = scores, self.shares, stacked, _mantissas_of(stacked), _NO_RULES

        def work(own: NDArray[np.int64], part: slice) -> None:
            exponentiate(scores[own[0] : own[-1]].ravel(), self.shares[own[0] : own[-1]].ravel())
            kernels.forward(own, None, steps, self.shares, totals[part])
            if self.tags is not None:
                scaled.subtract_paths((own, scores, stacked), self.tags, (totals[part], scores, _NO_COUNTS))

        over_sequences(work, self.offsets)
        return torch.from_numpy(totals if self.tags is None else -totals)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        weights = np.full(len(self.offsets) - 1, 1.0 if self.tags is None else -1.0) * as_array(upstream)
        gradient, counts = np.zeros(self.shares.shape, self.dtype), np.zeros((len(weights), 4, 2))

        def work(own: NDArray[np.int64], part: slice) -> None:
            kernels.backward(own, None, self.shares, weights[part], (gradient, _NO_RULES, counts[part]))
            if self.tags is not None:
                kernels.subtract_path_counts(own, self.path, weights[part], gradient, counts[part])

        over_sequences(work, self.offsets)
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
        kernels.forward_rules(rules, steps, self.rule_shares)
        over_sequences(
            lambda own, part: kernels.forward(own, symbols, steps, self.shares, totals[part]), offsets
        )
        return torch.from_numpy(totals)

    def backward(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        # One thread: sequences share rows and rules, and the order of the sums must not depend on timing.
        symbols, offsets, rules = self.grammar
        weights = np.array(as_array(upstream), np.float64)
        gradient, rule_counts = np.zeros(self.shape), np.zeros((len(rules), 4))
        counts = np.zeros((len(weights), 4, 2))
        kernels.backward(offsets, symbols, self.shares, weights, (gradient, rule_counts, counts))
        parameter_gradient = np.einsum("sij->ij", counts)
        kernels.backward_rules(rules, self.rule_shares, (gradient, rule_counts, parameter_gradient))
        return torch.from_numpy(gradient), torch.from_numpy(parameter_gradient)
