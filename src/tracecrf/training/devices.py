"""Which device a run uses, and how many threads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tracecrf.errors import TracecrfError


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def choose_device(accelerator: str, turn: int = 0, devices: Any = 1) -> torch.device:
    """The jobs of a sweep take the GPUs in turn, unless `devices` lists some."""
    if accelerator == "cpu":
        return torch.device("cpu")
    fault = "torch finds no GPU"
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", devices[0] if isinstance(devices, list) and devices else turn % gpus)
        if not (fault := _fault_of(device)):
            return device
    if accelerator != "auto":
        raise TracecrfError(f"the accelerator is {accelerator}, but {fault}: use auto or cpu")
    return torch.device("cpu")


def _fault_of(device: torch.device) -> str:
    """A GPU that is listed may still have too old a driver, no kernels in this build of torch, or no room."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:
        return f"torch cannot use {device} ({str(error).strip().splitlines()[0]})"
    return ""
