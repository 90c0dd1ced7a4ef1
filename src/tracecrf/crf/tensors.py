"""Types and arrays of the tensors that the kernels take."""

from functools import reduce

import torch
from numpy.typing import NDArray
from torch import Tensor


def result_type(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def as_array(tensor: Tensor) -> NDArray:
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy(force=True)
