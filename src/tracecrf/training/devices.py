"""Which device a run uses, and how many threads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tracecrf.errors import TracecrfError
from tracecrf.models.corpus import Corpus
from tracecrf.models.tagger.encoders import Concatenation, Convolution
from tracecrf.training.settings import Settings

_DEEP_ENCODER = 25
"""How many times the convolution's time a GRU takes over a window."""
THREADED_WORK = 25_000
"""A lighter step gains nothing from more threads, and on a busy machine takes twice as long with them."""
GPU_WORK = 25_000
"""A lighter step is no faster on an H100 than on one core of its host."""


def step_work(corpus: Corpus, encoder: type | None, settings: Settings) -> float:
    """Roughly the arithmetic of a step of the tagger: its batch's distinct windows, times the cost of one."""
    index, per_trace = corpus.index, np.diff(corpus.sequences.counts.indptr).mean()
    windows = min(per_trace * settings.batch_size, index.size - index.level(index.n).start)
    return float(windows) * (1 if encoder in (Convolution, Concatenation) else _DEEP_ENCODER)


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
