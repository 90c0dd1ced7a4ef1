"""`model.cuda_graphs`: a step's hundreds of small launches become two.

A batch is the same in every epoch, so its graph needs no inputs but the weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tracecrf.errors import TracecrfError

Step = Callable[[], tuple[Tensor, ...]]


class _WithWeights(nn.Module):
    """torch gives a graphed module's parameters their gradients."""

    def __init__(self, step: Step, network: nn.Module) -> None:
        super().__init__()
        self.step, self.network = step, network

    def forward(self) -> tuple[Tensor, ...]:
        return self.step()


def captured(step: Step, network: nn.Module) -> Step:
    """Replays the step, and its way back, which must not wait for the GPU or copy from the host.

    Each graph keeps its own memory, since the epochs take the batches in any order.
    """
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not next(network.parameters()).is_cuda or is_shared or torch.is_autocast_enabled():
        raise TracecrfError("model.cuda_graphs needs trainer=gpu, with one device and precision=32-true")
    try:
        # The warm-up compiles the kernels, and moves the batch's chains to the GPU.
        return torch.cuda.make_graphed_callables(  # type: ignore[return-value]
            _WithWeights(step, network), (), num_warmup_iters=1, allow_unused_input=True
        )
    except RuntimeError as error:
        raise TracecrfError(
            f"this model's step fits no CUDA graph: leave model.cuda_graphs out ({error})"
        ) from error
