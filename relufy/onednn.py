"""fp32 matmuls through oneDNN on AMD CPUs with AVX-512, where it is twice as fast as MKL, which torch would use."""

from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MIN_WEIGHTS = 1 << 16  # For a smaller matrix, oneDNN's setup costs more than it saves.


def matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return `x @ weight.T`, without a gradient."""
    if _is_faster(weight):
        return torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), None, "none", [], "")
    return x @ weight.T


def use_in_linears(model: nn.Module) -> None:
    """Only the modules' `forward` is replaced, so their hooks and the names of their weights stay."""
    for module in model.modules():
        if type(module) is nn.Linear and hasattr(module, "weight") and _is_faster(module.weight):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


class InLinears(TorchFunctionMode):
    """Within this context, every linear layer uses oneDNN where that is faster, and no module is changed."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs and _is_faster(args[1]):
            return _linear(*args)
        return function(*args, **kwargs or {})


@cache
def _is_amd_with_avx512() -> bool:
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(cpu.get("avx512_f")) and "AMD" in cpu.get("cpu_name", "")


def _is_faster(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS and _is_amd_with_avx512()


def _forward(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    return _linear(x, module.weight, module.bias)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output = _Linear.apply(x, weight)
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return matmul(x, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = context.saved_tensors
        return (
            matmul(gradient, weight.T) if context.needs_input_grad[0] else None,
            matmul(gradient.flatten(0, -2).T, x.flatten(0, -2).T) if context.needs_input_grad[1] else None,
        )
