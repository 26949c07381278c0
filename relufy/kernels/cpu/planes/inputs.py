"""Preparing each token's inputs: the norm, the threshold, the depths, and quantization to int8."""

from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.bit_planes import INPUT_GROUP, MAX_LANE_SUM, MULTIPLIER_BUDGET, PLANES, STEP_ROWS, level_offset
from relufy.formats.weights import Norm
from relufy.kernels.cpu.llvm import FLOAT, INT, LINE_BYTES, at, helper, load, prefetch, ptr_add, shuffle
from relufy.kernels.cpu.planes.arguments import TILE_TOKENS, PlaneArguments, PlaneScratch
from relufy.kernels.cpu.vectors import ONE, ZERO, normalize, round_to_int16

PREFETCHED_WORDS = 1024  # After this many, the hardware prefetcher keeps up.
# By depth, the bits of a code that are read. Twice those bits of a code, minus this same number, is its level.
MASKS = np.array([level_offset(depth) for depth in range(PLANES + 1)], np.uint8)


@helper(inline="always")
def input_index(row: int, token: int, tokens: int) -> int:
    """Return the index of a token's input for that row, in the scratch's `inputs` and `masks`."""
    return (row // INPUT_GROUP * (tokens + TILE_TOKENS) + token) * INPUT_GROUP + row % INPUT_GROUP


@helper(inline="always")
def side_inputs(matrix: PlaneArguments, scratch: PlaneScratch, token: int) -> np.ndarray:
    return scratch.side_inputs[token * (matrix.outlier_rows.shape[1] + matrix.exact_rows.shape[1]) :]


@helper()
def prepare(
    thread: int,
    expert: int,
    matrix: PlaneArguments,
    scratch: PlaneScratch,
    norm: Norm,
    x: np.ndarray,
    dense: np.ndarray,
) -> None:
    """Prepare a thread's share of the tokens."""
    tokens, threads, buffer = len(x), len(scratch.floats), scratch.floats[thread]
    size = x.shape[1] + -x.shape[1] % INPUT_GROUP
    values, scaled, steps = buffer[: x.shape[1]], buffer[size : 2 * size], buffer[2 * size :][: size // INPUT_GROUP]
    share = -(-tokens // threads)
    # The weights have evicted these from the caches since the last step, and serial cache misses would add up.
    prefetch_words(norm.weight)
    prefetch_words(matrix.outlier_values[expert])
    prefetch_words(matrix.outlier_rows[expert])
    for plane in range(matrix.thresholds.shape[1]):
        prefetch_words(matrix.thresholds[expert, plane, :PREFETCHED_WORDS])
    prefetch_words(matrix.row_scales[expert, :PREFETCHED_WORDS])
    for token in range(thread * share, min(tokens, (thread + 1) * share)):
        is_dense = len(dense) > 0 and dense[token]
        normalize(norm, x[token], values)
        for row in range(0 if is_dense or not matrix.threshold else len(values)):
            values[row] = ZERO if abs(values[row]) < matrix.threshold else values[row]
        _gather_side_inputs(expert, matrix, values, side_inputs(matrix, scratch, token))
        total = ZERO
        for group in range(len(steps)):
            first = group * INPUT_GROUP
            masks = scratch.masks[input_index(first, token, tokens) :][:INPUT_GROUP]
            own = values[first : first + INPUT_GROUP]
            _choose_masks(own, matrix.thresholds[expert], first, is_dense, masks)
            step = _scale(own, matrix.row_scales[expert, first:], masks, scaled[first:]) / np.float32(127)
            least = _largest_lane_sum(at(scaled, first)) / np.float32(MAX_LANE_SUM)
            steps[group] = least if least > step else step
            total += steps[group]
        unit = (np.float32(1e-30) if total < 1e-30 else total) / np.float32(MULTIPLIER_BUDGET - 2 * len(steps))
        correction = 0
        for group in range(len(steps)):
            multiplier = np.floor(steps[group] / unit + np.float32(1.25))
            start = input_index(group * INPUT_GROUP, token, tokens)
            scratch.multipliers[group, token] = np.int32(multiplier) if multiplier <= MULTIPLIER_BUDGET else 0
            masks, inputs = scratch.masks[start:], scratch.inputs[start : start + INPUT_GROUP]
            own_sum = _quantize(scaled[group * INPUT_GROUP :], ONE / (multiplier * unit), masks, inputs)
            correction += scratch.multipliers[group, token] * own_sum
        scratch.units[token], scratch.corrections[token] = unit, correction


@helper(inline="always")
def prefetch_words(words: np.ndarray) -> None:
    for index in range(0, len(words), LINE_BYTES // 4):
        prefetch(at(words, index))


@helper()
def _gather_side_inputs(expert: int, matrix: PlaneArguments, values: np.ndarray, gathered: np.ndarray) -> None:
    rows, weights, exact = matrix.outlier_rows[expert], matrix.outlier_values[expert], matrix.exact_rows[expert]
    for index in range(len(rows)):
        gathered[index] = values[np.uint32(rows[index])] * weights[index]
    for index in range(len(exact)):
        gathered[len(rows) + index] = values[exact[index]]


@helper()
def _choose_masks(values: np.ndarray, thresholds: np.ndarray, first: int, is_dense: bool, masks: np.ndarray) -> None:
    for row in range(len(masks)):
        masks[row] = 0
    if is_dense:
        every = MASKS[len(thresholds)]
        for row in range(len(values)):
            masks[row] = every if values[row] != 0 else np.uint8(0)
        return
    for plane in range(len(thresholds)):
        own, bits = thresholds[plane, first:], np.uint8(MASKS[plane + 1] - MASKS[plane])
        for row in range(len(values)):
            masks[row] |= np.uint8(0) if abs(values[row]) <= own[row] else bits


@helper()
def _scale(values: np.ndarray, scales: np.ndarray, masks: np.ndarray, scaled: np.ndarray) -> np.float32:
    """Fill a group of `scaled`, and return its largest magnitude. A NaN propagates."""
    most = np.int32(0)
    for row in range(len(values)):
        product = values[row] * scales[row]
        scaled[row] = product = product if masks[row] else ZERO
        # Magnitudes order like their bit patterns, and the compiler vectorizes only an integer maximum.
        most = max(most, np.int32(np.float32(product).view(np.int32) & 0x7FFFFFFF))
    for row in range(np.uint64(len(values)), np.uint64(INPUT_GROUP)):
        scaled[row] = 0
    return np.int32(most).view(np.float32)


@intrinsic
def _largest_lane_sum(typing: Any, group: Any) -> Any:
    """Return the largest sum of a group's magnitudes that share a lane and a sign. LLVM would not vectorize this."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def larger(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        largest = ir.VectorType(FLOAT, 4)(None)
        for step in range(0, INPUT_GROUP, STEP_ROWS):
            parts = [load(builder, ptr_add(builder, args[0], step + row), FLOAT, 8) for row in range(0, STEP_ROWS, 8)]
            positive = reduce(builder.fadd, (larger(each, each.type(None)) for each in parts))
            both = positive, builder.fsub(positive, reduce(builder.fadd, parts))
            for firsts, distance in ([0, 1, 2, 3, 8, 9, 10, 11], 4), ([0, 2, 4, 6], 1):  # Add quads, and then pairs.
                halves = (
                    shuffle(builder, both[0], [each + half for each in firsts], both[1]) for half in (0, distance)
                )
                both = 2 * (builder.fadd(*halves),)
            largest = larger(both[0], largest)
        return reduce(larger, (builder.extract_element(largest, INT(lane)) for lane in range(4)))

    return types.float32(group), build


@helper()
def _quantize(scaled: np.ndarray, inverse: np.float32, masks: np.ndarray, inputs: np.ndarray) -> np.int32:
    """Round a group's inputs, and return the sum of each times its mask."""
    correction = np.int32(0)
    for row in range(len(inputs)):
        inputs[row] = rounded = np.int8(round_to_int16(scaled[row] * inverse))
        correction = np.int32(correction + rounded * masks[row])
    return correction
