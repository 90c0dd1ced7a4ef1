"""Chooses between the Triton and the numba kernels."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor


def on_triton(tensor: Tensor) -> bool:
    """Whether the Triton kernels serve this tensor. If not, the CPU kernels do, on a copy if need be."""
    return tensor.is_cuda and _triton_is_usable(tensor.device)


@cache
def _triton_is_usable(device: torch.device) -> bool:
    if find_spec("triton") is None or torch.cuda.get_device_capability(device) < (7, 0):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton builds its launcher on first use, and needs a C compiler for it.
        warnings.warn(f"Triton cannot start, so the CRF runs on the CPU: {error}", stacklevel=2)
        return False
    return True


@cache
def cuda_passes() -> ModuleType:
    """Imported on first use: Triton is slow to load, and may be missing."""
    return import_module("tracecrf.crf.triton.passes")
