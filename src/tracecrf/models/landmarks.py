"""For models that keep some training data, the *landmarks*, to compare new data with."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from tracecrf.schemas import up_to

MOST_LANDMARKS = 8192
LandmarkCount = Annotated[int, up_to(MOST_LANDMARKS)]


def unit_rows(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-30)


def take_saved_lengths(module: nn.Module, saved: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook for loading tensors with a row per landmark."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.dim() and (rows := saved[prefix + name].shape[0]) != len(tensor):
            if rows > MOST_LANDMARKS:
                raise ValueError("it holds too many landmarks")
            tensor.data = tensor.new_empty(rows, *tensor.shape[1:])
