"""Sparse matrices of counts: how they are weighted, and their products on a torch device."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor


def damped(counts: csr_array) -> csr_array:
    """1 + log(count), the sublinear term frequency."""
    return csr_array((1 + np.log(counts.data), counts.indices, counts.indptr), counts.shape)


def normalised(matrix: csr_array, power: int) -> csr_array:
    """With rows of length 1, in the norm of this power."""
    owners = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    norms = np.bincount(owners, matrix.data**power) ** (1 / power)
    return csr_array(
        (matrix.data / norms.clip(min=1e-30)[owners], matrix.indices, matrix.indptr), matrix.shape
    )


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
