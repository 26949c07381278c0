"""Running a model that stays in its stored dtype on the CPU, with all of it or one module at a time on the device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from relufy.hardware import Compute, free_memory
from relufy.models.attention import without_cudnn_attention

USABLE_SHARE = 0.8  # Of a GPU's free memory. The rest allows for fragmentation in torch's allocator.


def fits_on_gpu(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size <= USABLE_SHARE * free_memory(device)


@contextmanager
def resident_if_fits(model: nn.Module, compute: Compute, activation_bytes: int) -> Iterator[None]:
    """Keep the weights on a GPU that has room for them and the activations, so that `computing_on` uploads nothing."""
    stored = {parameter: parameter.data for parameter in model.parameters()}
    size = sum(each.numel() for each in stored) * compute.dtype.itemsize + activation_bytes
    try:
        for parameter in stored if fits_on_gpu(compute.device, size) else ():
            parameter.data = parameter.data.to(compute.device, compute.dtype)
        yield
    finally:
        for parameter, data in stored.items():
            parameter.data = data


@contextmanager
def computing_on(model: nn.Module, compute: Compute) -> Iterator[None]:
    """Inside, forward passes take their inputs on `compute.device` and run in `compute.dtype`, without gradients."""
    stored: dict[nn.Parameter, torch.Tensor] = {}

    def fetch(module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            stored[parameter] = parameter.data
            parameter.data = parameter.data.to(compute.device, compute.dtype)

    def put_back(*_: Any) -> None:
        while stored:
            parameter, data = stored.popitem()
            parameter.data = data

    with ExitStack() as hooks, torch.no_grad(), without_cudnn_attention():
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(fetch))
                hooks.enter_context(module.register_forward_hook(put_back, always_call=True))
            elif next(module.buffers(recurse=False), None) is not None:
                module.to(compute.device)
        yield
