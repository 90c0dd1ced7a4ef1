"""Runs each kernel test on every backend at hand."""

import os

import pytest
import torch

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["interpreter"] if INTERPRETING else ["numba", "cuda", "cuda-without-triton"])
def device(request, monkeypatch):
    if request.param == "numba":
        return "cpu"
    if request.param == "interpreter":
        for module in ("batch", "layer", "lookup"):
            monkeypatch.setattr(f"tracecrf.crf.{module}.on_triton", lambda tensor: True)
        # Tiny blocks, so that a short input crosses every kind of boundary.
        for name, value in {"LANES": 4, "FEWEST_STEPS": 3, "MOST_BLOCKS": 6, "FAN_IN": 3, "TILE": 64}.items():
            monkeypatch.setattr(f"tracecrf.crf.triton.passes.{name}", value)
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "cuda-without-triton":
        monkeypatch.setattr("tracecrf.crf.backends._triton_is_usable", lambda device: False)
    return "cuda"


@pytest.fixture
def fast_device(device):
    """For inputs that are too long for the interpreter."""
    if INTERPRETING:
        pytest.skip("too long for the interpreter")
    return device
