"""A simulation of llama.cpp's Q4_K_M with an importance matrix, whose KL and size are the defaults of `optimize`.

It quantizes the blocks' weights and inputs, and the LM head. It leaves the input embeddings alone, so its KL is a
little lower than the real file's.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch.nn import functional

from relufy.calibration.pipeline.sweeps import Sweep
from relufy.jit import share_threads_with_numba
from relufy.jit_cache import with_disk_cache
from relufy.models.block import Block
from relufy.models.cost import matrix_weights
from relufy.models.spec import SITES, ModelConfig

SUPER_BLOCK = 256  # A row whose length is no multiple of this gets a simpler, larger type.
TOKEN_BYTES = 36  # About what a GGUF file stores of its tokenizer, for each token.
_FAST = {"reassoc", "contract", "nnan"}
_RANGE_STEPS = tuple(np.float32(each) for each in (-0.8, -0.4, 0, 0.4, 0.8))  # In codes, to try beyond a group's range.


class QuantType(NamedTuple):
    codes: int
    group: int
    has_offset: bool
    scale_codes: int  # A super-block quantizes its groups' scales and offsets to this many steps. 0 keeps them.
    bits: float  # Per weight, with the scales.


Q4_K, Q6_K = QuantType(16, 32, True, 63, 4.5), QuantType(64, 16, False, 127, 6.5625)
Q5_0, Q8_0 = QuantType(32, 32, False, 0, 5.5), QuantType(256, 32, False, 0, 8.5)


def _quant_type(inputs: int, precise: bool) -> QuantType:
    return (Q8_0 if precise else Q5_0) if inputs % SUPER_BLOCK else (Q6_K if precise else Q4_K)


def _is_precise(layer: int, layers: int) -> bool:
    """Return whether a layer's values and `down` get more bits: the first and last eighth, and every third between."""
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def file_bytes(config: ModelConfig, tied_head: bool) -> float:
    width, values = config.hidden_size, config.kv_heads * config.head_size * config.hidden_size
    ordinary = _quant_type(width, False).bits
    bits = config.vocab * width * (_quant_type(width, True).bits + ordinary * (not tied_head))
    for layer, mlp in enumerate(config.mlps):
        precise = _is_precise(layer, config.layers)
        types = {
            "o": _quant_type(config.mixer_widths(layer)[1], False),
            "down": _quant_type(mlp.expert_size, precise),
        }
        for name, count in matrix_weights(config, layer).items():
            bits += count / mlp.active_share(name) * (types[name].bits if name in types else ordinary)
        bits += values * (layer in config.attentions) * (_quant_type(width, precise).bits - ordinary)
    return bits / 8 + TOKEN_BYTES * config.vocab


def fake_quantize(importance: Sweep, block: Block) -> None:
    """Quantize a block's matrices in place, and hook their inputs. The sweep has each site's summed squares."""
    layer_is_precise, sums = _is_precise(block.layer, block.config.layers), importance.result(block.layer)
    for site in SITES:
        for projection in (readers := block.readers(site)):
            weights = block.weight(projection)
            is_values = site == "qkv" and projection is readers[-1] and not block.recurrent
            kind = _quant_type(weights.shape[1], layer_is_precise and (is_values or site == "down"))
            weights.copy_(_quantized(weights, sums[site], kind))
            projection.register_forward_pre_hook(
                partial(_quantize_inputs, SUPER_BLOCK if kind.scale_codes else kind.group)
            )


def fake_quantize_head(rows: torch.Tensor) -> torch.Tensor:
    return _quantized(rows, torch.ones(rows.shape[1]), _quant_type(rows.shape[1], True))


def _quantized(weights: torch.Tensor, importance: torch.Tensor, kind: QuantType) -> torch.Tensor:
    share_threads_with_numba()
    padding = 0, -weights.shape[1] % kind.group
    padded = functional.pad(weights.float().cpu(), padding).contiguous()
    energy = functional.pad(importance / importance.max().clamp(min=1e-30), padding) + 1e-12
    _quantize_rows(padded.numpy(), energy.numpy(), kind.codes, kind.group, kind.has_offset, kind.scale_codes)
    return padded[:, : weights.shape[1]].to(weights)


def _quantize_inputs(group: int, _: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """llama.cpp multiplies in int8 on a CPU."""
    size = inputs[0].shape[-1]
    groups = functional.pad(inputs[0], (0, -size % group)).unflatten(-1, (-1, group))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (groups / steps).round_().mul_(steps).flatten(-2)[..., :size]


@njit(fastmath=_FAST, error_model="numpy")
def _fit_group(values: np.ndarray, weights: np.ndarray, least: float, most: float) -> tuple[np.float32, np.float32]:
    """Try a few grids, and return the scale and the offset of the best weighted least-squares fit."""
    zero, has_offset = np.float32(0), least == 0
    low = high = total = mean = best = scale = offset = zero
    for index in range(len(values)):
        low, high = min(low, values[index]), max(high, values[index])
        total, mean = total + weights[index], mean + weights[index] * values[index]
    mean, origin = (mean / total, low) if has_offset else (zero, zero)
    span, reach = (high - low, most) if has_offset else (-high if high > -low else -low, -least)
    for step in _RANGE_STEPS:
        if high - low < 1e-15:
            break
        inverse, first, second, overlap = (reach + step) / span, zero, zero, zero
        for index in range(len(values)):
            code = min(max(np.rint((values[index] - origin) * inverse), least), most)
            first, second = first + weights[index] * code, second + weights[index] * code * code
            overlap += weights[index] * code * (values[index] - mean)
        center = first / total if has_offset else zero
        slope = overlap / max(second - center * first, np.float32(1e-5) * total)
        if slope * overlap >= best:
            best, scale, offset = slope * overlap, slope, mean - slope * center
    return scale, offset


@njit(error_model="numpy")
def _round_super_blocks(values: np.ndarray, count: int, codes: int) -> None:
    for first in range(0, len(values), count):
        step = np.float32(1e-30)
        for index in range(first, first + count):
            step = max(step, abs(values[index]) / np.float32(codes))
        for index in range(first, first + count):
            values[index] = np.rint(values[index] / step) * step


@with_disk_cache
@njit(parallel=True)
def _quantize_rows(
    rows: np.ndarray, importance: np.ndarray, codes: int, group: int, offset: bool, scale_codes: int
) -> None:
    for index in prange(len(rows)):
        _quantize_row(rows[index], importance, codes, group, offset, scale_codes)


@njit(fastmath=_FAST, error_model="numpy")
def _quantize_row(
    row: np.ndarray, importance: np.ndarray, codes: int, group: int, offset: bool, scale_codes: int
) -> None:
    least = np.float32(0 if offset else -codes / 2)
    most, groups, squares = least + np.float32(codes - 1), row.reshape(-1, group), row * row
    weights = (importance * np.sqrt(squares + np.float32(2 * squares.mean()))).reshape(-1, group)
    scales, offsets = np.empty((2, len(groups)), np.float32)
    for index in range(len(groups)):
        scales[index], offsets[index] = _fit_group(groups[index], weights[index], least, most)
    if scale_codes:
        _round_super_blocks(scales, SUPER_BLOCK // group, scale_codes)
        _round_super_blocks(offsets, SUPER_BLOCK // group, scale_codes)
    for index in range(len(groups)):
        values, scale, origin = groups[index], scales[index], offsets[index]
        inverse = np.float32(1) / scale if scale else scale
        for column in range(group):
            values[column] = min(max(np.rint((values[column] - origin) * inverse), least), most) * scale + origin
