"""A fake GPU for machines without one. Its tensors live on the CPU, but report a CUDA device and follow its rules.

This detects a missing `.to()`, except in a backward pass, which autograd runs outside the mode. It also lists
the calls that would make the host wait for a real GPU, and the bytes that are uploaded.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from accelerate import PartialState
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# These take only a shape or a dtype from their other tensor, or copy between devices.
ACROSS_DEVICES = {"copy_", "view_as", "reshape_as", "expand_as", "__set__", "_has_compatible_shallow_copy_type"}
# These return values to Python, or a tensor whose shape depends on the values.
READS_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_Generator = torch.Generator


class Generator(_Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.on_gpu = torch.device(device).type == "cuda"


def on_gpu(tensor):
    """The tag is on the storage, so views and `.data` share it."""
    return hasattr(tensor.untyped_storage(), "on_gpu")


def pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def index_waits(index):
    """A list or a tensor on the host is uploaded, a mask is converted to indices, and a scalar on the GPU is read."""
    if not isinstance(index, Tensor):
        return isinstance(index, list)
    return index.dtype == torch.bool or on_gpu(index) != bool(index.ndim)


def placed_like(tensor, gradient):
    if gradient is not None and on_gpu(tensor):
        gradient.untyped_storage().on_gpu = True
    return gradient


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = 0  # The number of ops that had a tensor on the GPU.
        self.syncs = []  # The name of each call that waits for the GPU.
        self.uploads = []  # The bytes of each copy to the GPU.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name == "pin_memory":
            return pinned(args[0].clone())
        if function is torch.autograd.grad:
            return tuple(map(placed_like, args[1], function(*args, **kwargs)))
        inputs, target = tensors_in(args, kwargs), None
        if kwargs.get("device") is not None and (target := torch.device(kwargs["device"])).type == "cuda":
            kwargs["device"] = CPU
        if kwargs.pop("pin_memory", None):
            return pinned(function(*args, **kwargs))
        involved = any(map(on_gpu, inputs))
        tagged = target.type == "cuda" if target else involved
        if involved and not target:
            self.operations += 1
            self._check(name, args, inputs)
            self._note_syncs(name, args, kwargs)
        if kwargs.get("generator") and getattr(kwargs["generator"], "on_gpu", False) != tagged:
            raise RuntimeError(f"{name} got a generator of another device.")
        result = function(*args, **kwargs)
        if target and any(result is each and on_gpu(each) != tagged for each in inputs):
            result = result.clone()
        if name in FROM_HOST_DATA and tagged and not (involved and target):
            self.syncs.append(name)
            self.uploads.append(result.nbytes)
        given = [each.untyped_storage() for each in inputs]
        for tensor in tensors_in(result) if tagged else ():
            if all(tensor.untyped_storage() is not storage for storage in given):
                tensor.untyped_storage().on_gpu = True
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name == "grad":
            return placed_like(tensor, value)
        return {"device": GPU, "is_cuda": True, "is_cpu": False}.get(name, value) if on_gpu(tensor) else value

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            device, dtype = torch.device(name), None
        elif args and isinstance(args[0], Tensor):
            device, dtype = GPU if on_gpu(args[0]) else args[0].device, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        tagged = device.type == "cuda" if device else on_gpu(tensor)
        result = tensor.to(CPU if tagged else device, dtype, copy=copy or tagged != on_gpu(tensor))
        if tagged:
            result.untyped_storage().on_gpu = True
        self._note_copy(name, result, tensor, kwargs.get("non_blocking"))
        return result

    def _note_copy(self, name, target, source, non_blocking=False):
        """A copy between devices waits unless it is non-blocking, and its memory on the host is pinned."""
        if on_gpu(target) == on_gpu(source):
            return
        if on_gpu(target):
            self.uploads.append(source.nbytes)
        if not (non_blocking and (is_pinned(source) or is_pinned(target))):
            self.syncs.append(name)

    def _note_syncs(self, name, args, kwargs):
        if name in READS_VALUES or (name == "where" and len(args) == 1):
            self.syncs.append(name)
        elif name == "copy_":
            self._note_copy(name, *args[:2], kwargs.get("non_blocking"))
        elif name in ("__getitem__", "__setitem__"):
            if any(map(index_waits, args[1] if isinstance(args[1], tuple) else args[1:2])):
                self.syncs.append(name)
            for values in tensors_in(args[2:]):
                self._note_copy(name, args[0], values)

    def _check(self, name, args, inputs):
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become a NumPy array.")
        if name in ("__getitem__", "__setitem__"):
            if not any(index.ndim for index in tensors_in(args[1])):
                return  # A slice is filled by `copy_`.
            if on_gpu(args[0]):  # Its indices may be on the CPU.
                inputs = tensors_in(args[2:])
        changed = args[0] if args and name.endswith("_") and not name.endswith("__") else None
        if name not in ACROSS_DEVICES and any(not on_gpu(each) and (each.ndim or each is changed) for each in inputs):
            raise RuntimeError(f"{name} mixes tensors on the GPU and on the CPU.")


@contextmanager
def pretending():
    """Provide one fake GPU with 80 GB. Triton's interpreter runs its kernels, and CUDA graphs are not captured."""
    from triton.runtime.interpreter import GridExecutor

    launch, enter_autocast = GridExecutor.__call__, torch.autocast.__init__

    def checked_launch(self, *args, **kwargs):
        if not all(tensor.is_cuda for tensor in tensors_in(args, kwargs)):
            raise RuntimeError(f"The kernel {self.fn.__name__} got a tensor on the CPU.")
        with torch._C.DisableTorchFunction():
            launch(self, *args, **kwargs)

    def synchronize(device=None):
        mode.syncs.append("synchronize")

    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0)}
    answers |= {"is_bf16_supported": True, "is_current_stream_capturing": False, "mem_get_info": (80 * 10**9,) * 2}
    answers |= {"get_device_name": "NVIDIA H100 80GB HBM3"}
    answers |= dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated"], 0)
    answers |= dict.fromkeys(["device", "device_of", "stream"], nullcontext())
    answers |= dict.fromkeys(["set_device", "empty_cache"])
    answers |= dict.fromkeys(["Stream", "current_stream"], Mock(synchronize=synchronize))
    answers["get_device_properties"] = Mock(multi_processor_count=1)
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "synchronize", synchronize)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(
            torch.autocast, "__init__", lambda self, device_type, *a, **k: enter_autocast(self, "cpu", *a, **k)
        )
        patch.setattr(PartialState, "default_device", GPU)
        patch.setattr(GridExecutor, "__call__", checked_launch)
        patch.setattr("relufy.kernels.choice._triton_obstacle", lambda device: None)
        patch.setattr("relufy.engine.graph.capture", lambda step, device: step)
        with FakeGpu() as mode:
            yield mode


@contextmanager
def using_gpu():
    """Run the body on the real GPU if there is one, or else on a fake one, and assert that the GPU was used."""
    if torch.cuda.is_available():
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        yield
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > before, "Nothing ran on the GPU."
    else:
        with pretending() as mode:
            yield
        assert mode.operations, "Nothing ran on the GPU."
