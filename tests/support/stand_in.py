"""A device that computes on the CPU but, like a GPU, refuses to mix its tensors with others or with NumPy.

Importing this registers the device with torch for good, so it belongs in a process of its own.
"""

import torch
from pytorch_lightning.accelerators import AcceleratorRegistry, CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy, StrategyRegistry
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
_setup_privateuseone_for_python_backend(NAME)
torch.autograd.set_multithreading_enabled(False)  # An error in the device's thread would abort the process.
DEVICE = torch.device(NAME, 0)
aten = torch.ops.aten
# As on CUDA, these may take a tensor from the CPU.
CROSSING = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_, aten.index_put}
CROSSING.add(aten._has_compatible_shallow_copy_type)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = (
            {}
            if inner.is_sparse_csr
            else {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        )
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["inner"])

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("cannot convert a tensor on the device to NumPy")
        return self.detach().cpu().numpy()

    def __format__(self, specification):
        return format(self.detach().cpu(), specification)

    def tolist(self):
        return self.detach().cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return dispatch(operation, arguments, options or {})


def dispatch(operation, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    inside, target = any(isinstance(tensor, OnDevice) for tensor in tensors), options.get("device")
    if not inside and target not in (DEVICE, torch.device(NAME)):
        return operation(*arguments, **options)
    strays = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.dim()]
    crossing = operation.overloadpacket in CROSSING and (
        isinstance(arguments[0], OnDevice) or operation.overloadpacket is aten.copy_
    )
    if inside and strays and not crossing:
        raise RuntimeError(f"{operation} was given tensors on two devices")
    StandIn.operations += 1
    unwrapped = tree_map(
        lambda leaf: leaf.inner if isinstance(leaf, OnDevice) else leaf, (arguments, options)
    )
    result = operation(*unwrapped[0], **unwrapped[1] | ({"device": "cpu"} if target else {}))
    if torch.Tag.inplace_view in operation.tags:  # The wrapper's own shape must follow.
        return return_and_correct_aliasing(operation, arguments, options, OnDevice(result))
    if operation._schema.is_mutable and isinstance(result, torch.Tensor):
        return options.get("out", arguments[0])
    if target and target.type == "cpu":
        return result
    return tree_map(lambda leaf: OnDevice(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)


class StandIn(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return dispatch(operation, arguments, options or {})


class StandInAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


AcceleratorRegistry.register(NAME, StandInAccelerator)
StrategyRegistry.register(NAME, SingleDeviceStrategy, device=DEVICE)


def _tensor(data, *, device=None, _plain=torch.tensor, **options):
    """`torch.tensor` passes by dispatch modes."""
    return _plain(data, **options).to(device or "cpu")


torch.tensor = _tensor


def _gru_cell(inputs, hidden, state, input_bias, hidden_bias):
    given, recurrent = (inputs + input_bias).chunk(3, 1), (hidden + hidden_bias).chunk(3, 1)
    reset, update = ((given[gate] + recurrent[gate]).sigmoid() for gate in (0, 1))
    return torch.lerp((given[2] + reset * recurrent[2]).tanh(), state, update), inputs


def _lstm_cell(inputs, hidden, cell, input_bias, hidden_bias):
    let_in, keep, new, let_out = (inputs + hidden + input_bias + hidden_bias).chunk(4, 1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, inputs


# Off the CPU, torch expects each device to bring these.
_library = torch.library.Library("aten", "IMPL")
for key in ("AutogradPrivateUse1", "PrivateUse1"):
    _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
