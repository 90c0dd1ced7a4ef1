"""What can be shown of the Triton kernels without a GPU, and what only a GPU can show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tracecrf.crf import lookup
from tracecrf.crf.layer import CRF

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs the compiler")


def test_the_kernel_tests_pass_when_interpreted():
    # Triton chooses between compiling and interpreting when it is imported, hence the second process.
    folder = Path(__file__).parent
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "interpreter", folder],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]


class Compiler:
    """Stands in for a kernel, and compiles it for the arguments of each launch instead of running it."""

    def __init__(self, kernel, compiled, capability):
        self.kernel, self.compiled, self.capability = kernel, compiled, capability

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from triton.runtime.jit import mangle_type

        signature, constants = {}, {}
        for parameter, value in zip(self.kernel.params, arguments, strict=True):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                # Otherwise Triton would compile anew for sizes of 1 and multiples of 16.
                assert isinstance(value, torch.Tensor) or parameter.do_not_specialize
                signature[parameter.name] = mangle_type(value)
        source = ASTSource(self.kernel, signature, constants)
        target = GPUTarget("cuda", self.capability, 32)
        self.compiled.append(triton.compile(source, target=target, options=options))


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_with_no_card(capability, monkeypatch, tmp_path):
    from tracecrf.crf.triton import kernels, padding, scaled
    from tracecrf.crf.triton import passes as cuda

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = []
    source = Path(cuda.__file__).read_text()
    launched = {
        module: set(re.findall(rf"\b{module.__name__.rpartition('.')[2]}\.(\w+)\[", source))
        for module in (kernels, padding, scaled)
    }
    for module, names in launched.items():
        for name in names:
            monkeypatch.setattr(module, name, Compiler(getattr(module, name), compiled, capability))
    length = 5
    offsets, parameters = torch.tensor([0, length]), [torch.zeros(2), torch.zeros(2, 2), torch.zeros(2)]
    packed = cuda.PackedPass(offsets, torch.zeros(length, dtype=torch.long))
    packed.backward(packed.forward(torch.zeros(length, 2), parameters).float())
    looked_up = cuda.LookupPass(cuda.Lookup(np.zeros(length, np.int32), offsets.numpy(), torch.device("cpu")))
    looked_up.backward(looked_up.forward(torch.zeros(1, 2).double(), [part.double() for part in parameters]))
    cuda.decode(torch.zeros(length, 2), offsets, parameters)
    for count, tags in [(3, None), (64, torch.zeros(length, dtype=torch.long))]:
        emissions, parameters = torch.zeros(length, count), CRF(count).scores()
        cuda.expectations(emissions, offsets, tags, parameters, True)
        cuda.decode(emissions, offsets, parameters)
    cuda.measure(torch.ones(1, length, dtype=torch.bool), True)
    for packing in (False, True):
        cuda.copy(emissions[None], emissions, offsets, True, packing)

    assert {kernel.name for kernel in compiled} == set().union(*launched.values())
    assert all(f"sm_{capability}" in kernel.asm["ptx"] for kernel in compiled)
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert "reverse = true" not in kernel.asm["ttir"]
        assert "tt.atomic" not in kernel.asm["ttir"] or kernel.name == "expectations"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_repeated_step_never_waits_for_the_gpu_and_fits_in_a_graph():
    layer, table = CRF(2).cuda(), torch.randn(5, 2, device="cuda", requires_grad=True)
    chains = lookup.Chains(np.arange(20_000, dtype=np.int32) % 5, np.array([0, 7, 20_000]))
    emissions = torch.randn(20_000, 2, device="cuda", requires_grad=True)
    offsets = torch.from_numpy(chains.offsets).cuda()

    wider, tags = CRF(5).cuda(), torch.randint(5, (20_000,), device="cuda")
    scores = torch.randn(20_000, 5, device="cuda", requires_grad=True)

    def step():
        parameters = layer.start_transitions, layer.transitions, layer.end_transitions
        log_z = lookup.log_partition(table, chains, *parameters) + layer.log_partition(
            emissions, offsets=offsets
        )
        likelihood = wider(scores, tags, reduction="none", offsets=offsets) + wider(
            scores, tags, offsets=offsets
        )
        inputs = [table, emissions, scores, *parameters, *wider.parameters()]
        return torch.autograd.grad((log_z + likelihood).sum(), inputs)

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, atol=0, rtol=0)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    graph.replay()
    torch.testing.assert_close(first, replayed, atol=0, rtol=0)
