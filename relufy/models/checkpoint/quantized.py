"""Checkpoints that are published in FP8 or MXFP4. Each tensor is dequantized when it is read."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from relufy.errors import UserError

_E2M1 = torch.tensor([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])  # By code.
_MX_BLOCK, _E8M0_BIAS = 32, 127
_FP8_SCALES = "_scale_inv", "_scale"  # Despite its name, the first multiplies the codes too.
_ACTIVATION_SCALES = ".activation_scale", "_activation_scale", ".input_scale", ".k_scale", ".v_scale"


class Quantized(NamedTuple):
    shape: tuple[int, ...]
    keys: tuple[str, ...]  # Of its stored tensors.
    dequantize: Callable[..., torch.Tensor]  # It takes those tensors.


def check_quantization(settings: Any, name: str) -> None:
    """Refuse a `quantization_config` that relufy cannot dequantize."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    in_fp8 = method == "compressed-tensors" and settings.get("format") == "float-quantized"
    if not (method in ("mxfp4", "fp8", "fbgemm_fp8") or in_fp8) or settings.get("transform_config"):
        raise UserError(f"{name} is already quantized, and not in plain FP8 or MXFP4. Give its original.")
    _say_errors_add_up(name, "MXFP4" if method == "mxfp4" else "FP8")


def find_quantized(meta: dict[str, torch.Tensor], settings: dict[str, Any]) -> dict[str, Quantized]:
    """Return the weights that the stored tensors encode, by name. `meta` has those tensors' shapes and dtypes."""
    found = {}
    block = settings.get("weight_block_size") or _block_structure(settings)
    for key, tensor in meta.items():
        if key.endswith("_blocks") and (scales := (name := key.removesuffix("_blocks")) + "_scales") in meta:
            if tensor.ndim != 4 or tensor.shape != (*meta[scales].shape, _MX_BLOCK // 2):
                raise _misfit(key)
            experts, outputs, blocks, _ = tensor.shape
            found[name] = Quantized((experts, blocks * _MX_BLOCK, outputs), (key, scales), _from_mxfp4)
        elif tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) and not key.endswith(_FP8_SCALES):
            if not (scales := next((key + each for each in _FP8_SCALES if key + each in meta), "")):
                raise _misfit(key)
            spans = _scale_spans(key, tensor.shape, meta[scales].shape, block)
            found[key] = Quantized(tuple(tensor.shape), (key, scales), partial(_from_fp8, spans))
    return found


def is_activation_scale(key: str) -> bool:
    """relufy does not quantize activations as the checkpoint's own runtime would, so it needs no such scale."""
    return key.endswith(_ACTIVATION_SCALES)


def _block_structure(settings: dict[str, Any]) -> list[int] | None:
    groups = (settings.get("config_groups") or {}).values()
    return next(filter(None, ((each.get("weights") or {}).get("block_structure") for each in groups)), None)


def _scale_spans(key: str, shape: torch.Size, scales: torch.Size, block: list[int] | None) -> list[int]:
    """Return how many weights share a scale along each dimension. A matrix's last blocks may be short."""
    counts = [*scales, *[1] * (len(shape) - len(scales))]
    if len(shape) < 2 or len(counts) > len(shape):
        raise _misfit(key)
    steps = [*[1] * (len(shape) - 2), *(block or (1, 1))]
    spans = [size if count == 1 else step for size, count, step in zip(shape, counts, steps, strict=True)]
    if [-(-size // span) for size, span in zip(shape, spans, strict=True)] != counts:
        raise _misfit(key)
    return spans


def _from_fp8(spans: list[int], codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.view(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    for dimension, (size, span) in enumerate(zip(codes.shape, spans, strict=True)):
        if span < size:
            scales = scales.index_select(dimension, torch.arange(size) // span)
    return codes.float().mul_(scales)


def _from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return [experts, in, out] in bf16, which holds MXFP4 exactly. A byte has its first code in its low bits."""
    pairs = torch.cartesian_prod(_E2M1, _E2M1).flip(1)
    weights = torch.empty(len(blocks), blocks.shape[2] * _MX_BLOCK, blocks.shape[1], dtype=torch.bfloat16)
    for expert, codes, exponents in zip(weights, blocks, scales, strict=True):
        expert.copy_((pairs[codes.int()].flatten(-2) * _powers_of_two(exponents)[..., None]).flatten(1).T)
    return weights


def _powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents.float() - _E8M0_BIAS).exp2()


def _misfit(key: str) -> UserError:
    return UserError(f"The scales of the quantized tensor {key} are missing or do not fit it. Give the original model.")


@cache
def _say_errors_add_up(name: str, kind: str) -> None:
    logging.getLogger(__name__).warning(
        f"{name} is in {kind}, and counts as the original. Quantizing it again adds to its error."
    )
