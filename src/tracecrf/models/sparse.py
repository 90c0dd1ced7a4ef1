"""Sparse matrices of counts: how they are weighted, and their products on a torch device."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor


def with_values(matrix: csr_array, values: NDArray) -> csr_array:
    """The same entries, with other values."""
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def damped(counts: csr_array) -> csr_array:
    """1 + log(count), the sublinear term frequency."""
    return with_values(counts, 1 + np.log(counts.data))


def normalised(matrix: csr_array, power: int) -> csr_array:
    """With rows of length 1, in the norm of this power."""
    sums = with_values(matrix, matrix.data**power) @ np.ones(matrix.shape[1])
    norms = (sums ** (1 / power)).clip(min=1e-30)
    return with_values(matrix, matrix.data / np.repeat(norms, np.diff(matrix.indptr)))


def _sparse_tensor(matrix: csr_array, device: torch.device) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            torch.from_numpy(matrix.indptr).int(),
            torch.from_numpy(matrix.indices).int(),
            torch.from_numpy(matrix.data).double(),
            matrix.shape,
            check_invariants=False,
        ).to(device)


class SparseMatrix:
    """Keeps its transpose too, which torch would otherwise rebuild at each gradient."""

    def __init__(self, matrix: csr_array, device: torch.device) -> None:
        self._matrix, self._device = matrix, device

    @cached_property
    def _plain(self) -> Tensor:
        return _sparse_tensor(self._matrix, self._device)

    @cached_property
    def _transposed(self) -> Tensor:
        return _sparse_tensor(self._matrix.T.tocsr(), self._device)

    def times(self, vector: Tensor) -> Tensor:
        return _Product.apply(vector, self) if vector.requires_grad else self._plain @ vector

    def transposed_times(self, vector: Tensor) -> Tensor:
        return self._transposed @ vector


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vector: Tensor, matrix: SparseMatrix) -> Tensor:
        context.matrix = matrix
        return matrix.times(vector.detach())

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        return context.matrix.transposed_times(upstream[0].contiguous()), None
