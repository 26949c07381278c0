"""The int4 codebook, and the loops that choose a group's scale and codes. These run on the CPU."""

from itertools import pairwise

import numpy as np
import torch
from numba import njit, prange

from relufy.formats.weight_formats import GROUP
from relufy.jit_cache import with_disk_cache

# Lloyd's algorithm on Gaussian groups, each with the scale that `_best_scale` gives it. Their squared error is
# 0.0053 of the weights' variance, where uniform steps up to the largest weight give 0.0074.
_CODEBOOK = np.array([-127, -95, -75, -59, -45, -32, -20, -8, 3, 15, 27, 40, 55, 71, 91, 117], np.float32)
CODEBOOK = torch.from_numpy(_CODEBOOK).to(torch.int8)
_STEPS = tuple((np.float32((low + high) / 2), np.float32(high - low)) for low, high in pairwise(_CODEBOOK))
# The values that a group's largest weight may be scaled to. The scale takes whichever sign that needs.
_TARGETS = tuple(np.float32(target) for target in (-142, -134, -127, -120, 130, 122, 114))
_FAST = {"reassoc", "contract", "nnan"}


@njit(fastmath=_FAST, forceinline=True)
def _nearest(value: np.float32) -> tuple[np.int32, np.float32]:
    """Return the nearest code and its value. Comparisons vectorize, where a binary search would not."""
    code, entry = np.int32(0), _CODEBOOK[0]
    for edge, step in _STEPS:
        code, entry = np.int32(code + (value > edge)), entry + (step if value > edge else np.float32(0))
    return code, entry


@njit(fastmath=_FAST, error_model="numpy")
def _best_scale(group: np.ndarray) -> np.float32:
    """Try a few assignments of codes, and return the least-squares scale of the best, rounded to fp16."""
    largest, best, most = np.float32(0), np.float32(0), np.float32(0)
    for index in range(GROUP):
        largest = group[index] if abs(group[index]) > abs(largest) else largest
    if abs(largest) < 1e-10:
        return np.float32(0)
    for target in _TARGETS:
        inverse, overlap, energy = target / largest, np.float32(0), np.float32(0)
        for index in range(len(group)):
            entry = _nearest(group[index] * inverse)[1]
            overlap, energy = overlap + entry * group[index], energy + entry * entry
        if overlap * overlap / energy > most:
            best, most = overlap / energy, overlap * overlap / energy
    unit = 2.0 ** max(np.floor(np.log2(abs(best))) - 10, -24)
    return np.float32(np.rint(best / unit) * unit)


@with_disk_cache
@njit(parallel=True)
def best_scales(groups: np.ndarray) -> np.ndarray:
    scales = np.empty(len(groups), np.float32)
    for group in prange(len(groups)):
        scales[group] = _best_scale(groups[group])
    return scales


@with_disk_cache
@njit(parallel=True, fastmath=_FAST, error_model="numpy")
def quantize_rows(
    weights: np.ndarray, wanted: np.ndarray, feedback: np.ndarray, scales: np.ndarray, codes: np.ndarray
) -> None:
    """Quantize the rows of `wanted` in order. `weights` become the errors, which `feedback` passes to later rows."""
    for group in prange(weights.shape[1] // GROUP):
        span = slice(group * GROUP, (group + 1) * GROUP)
        tile, error, scale = wanted[:, span].copy(), np.empty(GROUP, np.float32), np.empty(GROUP, np.float32)
        for row in range(len(tile)):
            if scales.shape[1] == weights.shape[1]:
                scale[:] = scales[row, span]
            else:
                scale[:] = scales[row, group] = _best_scale(tile[row])
            for index in range(GROUP):
                column = group * GROUP + index
                codes[row, column], entry = _nearest(tile[row, index] / scale[index] if scale[index] else np.float32(0))
                weights[row, column] = error[index] = weights[row, column] - entry * scale[index]
            for later in range(row + 1, len(tile)):
                share = feedback[row, later]
                for index in range(GROUP):
                    tile[later, index] += share * error[index]
