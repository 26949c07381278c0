"""A linear layer for a few tokens: prepare the inputs, list the active rows, and distribute them over threads."""

from typing import Any

import numpy as np

from relufy.formats.weight_formats import GROUP
from relufy.formats.weights import Norm
from relufy.kernels.cpu.arguments import MatrixArguments, Scratch
from relufy.kernels.cpu.launch import cached, launch, locator
from relufy.kernels.cpu.llvm import LINE_BYTES, at, helper, load_fp16, prefetch
from relufy.kernels.cpu.outliers import add_outliers, take_outliers
from relufy.kernels.cpu.rows import list_rows
from relufy.kernels.cpu.team import parallel_for
from relufy.kernels.cpu.vectors import LARGEST_SHORT, ONE, ZERO, absmax_and_norm, apply_mode, normalize, round_to_int16
from relufy.kernels.cpu.workers import address_of


@cached("a linear layer")
def linear(matrix: Any, scratch: Scratch, tape: np.ndarray, *others: Any) -> None:
    """Launch the `project` of a `MatrixArguments` or a `PlaneArguments`."""
    launch(matrix.project, (matrix, scratch, *others), tape, scratch.team)


def project(
    expert: int,
    stacked: MatrixArguments,
    scratch: Scratch,
    norm: Norm,
    x: np.ndarray,
    dense: np.ndarray,
    wanted: np.ndarray,
    y: np.ndarray,
    mode: int,
) -> None:
    """Compute one expert's matmul, and update `y` according to `mode`.

    The threshold does not apply to `dense` tokens. An [out, in] matrix may skip outputs for which `wanted` is zero in
    every token. Either array may be empty.
    """
    matrix = _of_expert(stacked, expert)
    if len(matrix.largest_scales) and not matrix.largest_scales[0]:
        _find_largest_scales(matrix)
    team, before, during = scratch.team, (matrix, scratch, norm, x, dense), (matrix, scratch, y, mode)
    parallel_for(address_of(_prepare, before), before, len(x), team)
    if matrix.in_out:
        list_rows(scratch.inputs[: len(x)], len(matrix.rows), not matrix.integers, scratch)
    else:
        list_rows(wanted.view(np.int32), len(matrix.rows), False, scratch)
    parallel_for(matrix.worker, during, len(scratch.sums), team)
    if matrix.in_out:
        parallel_for(address_of(_reduce, during), during, len(x), team)


locate_project = locator(project, "project", "the norms and thresholds")


@helper()
def _of_expert(matrix: MatrixArguments, expert: int) -> MatrixArguments:
    experts = matrix.experts
    return MatrixArguments(
        matrix.project,
        matrix.worker,
        experts,
        _part(matrix.rows, expert, experts),
        matrix.header,
        matrix.bits,
        matrix.grouped,
        matrix.strip,
        matrix.strips,
        matrix.order,
        matrix.codebook,
        _part(matrix.largest_scales, expert, experts),
        matrix.column_scales,
        _part(matrix.bias, expert, experts),
        matrix.threshold,
        matrix.in_out,
        matrix.integers,
    )


@helper(inline="always")
def _part(array: np.ndarray, index: int, parts: int) -> np.ndarray:
    size = len(array) // parts
    return array[index * size : (index + 1) * size]


@helper()
def _find_largest_scales(matrix: MatrixArguments) -> None:
    """Find each row's largest scale. This runs at the first matmul, so that an unused expert is never read."""
    groups, halves = -(-len(matrix.order) // GROUP) if matrix.grouped else 1, matrix.largest_scales.view(np.int16)
    for row in range(len(matrix.rows)):
        scales, largest = matrix.rows[row, : matrix.header].view(np.int16), np.int16(0)
        for group in range(groups):
            largest = max(largest, np.int16(scales[group] & 0x7FFF))  # Magnitudes order like their bit patterns.
        halves[2 * row] = largest
        matrix.largest_scales[row] = load_fp16(at(halves, 2 * row)) if largest else np.float32(1e-30)


@helper()
def _prepare(
    token: int, matrix: MatrixArguments, scratch: Scratch, norm: Norm, x: np.ndarray, dense: np.ndarray
) -> None:
    """Convert a token's inputs to the kernel's representation and order. Integer inputs have a per-token scale."""
    count, values, inputs, unit = x.shape[1], scratch.floats[token], scratch.inputs[token], ONE
    # The weights have evicted these from the caches since the last step, and serial cache misses would add up.
    prefetch(at(matrix.codebook, 0))
    for vector in norm.weight, matrix.largest_scales:
        for index in range(0, len(vector), LINE_BYTES // 4):
            prefetch(at(vector, index))
    normalize(norm, x[token], values)
    if matrix.in_out:
        threshold = ZERO if len(dense) and dense[token] else matrix.threshold
        for row in range(count):
            values[row] = ZERO if abs(values[row]) < threshold else values[row]
    if matrix.in_out and matrix.integers:
        for row in range(count):
            values[row] = values[row] * matrix.largest_scales[row] if values[row] != 0 else ZERO
        largest, length = take_outliers(values[:count], scratch.outliers[token], scratch.outlier_values[token])
        # By Cauchy-Schwarz, no sum exceeds the inputs' L2 norm times a column's, so this prevents int32 overflow.
        unit = max(length * np.float32(np.sqrt(count) * 128 / (2**31 - 128 * count)), largest / LARGEST_SHORT)
        inverse = ONE / unit
        for row in range(count):
            inputs[row] = round_to_int16(values[row] * inverse)
        unit *= np.float32(32768 / LARGEST_SHORT)
    elif matrix.in_out:
        for row in range(count):
            inputs[row] = np.float32(values[row]).view(np.int32)
    else:
        for column in range(len(matrix.column_scales)):
            values[column] *= matrix.column_scales[column]
        values[count] = 0
        if matrix.integers:
            unit, shorts = absmax_and_norm(values[:count])[0] / LARGEST_SHORT, inputs.view(np.int16)
            inverse = ONE / unit
            for place in range(len(matrix.order)):
                shorts[place] = round_to_int16(values[matrix.order[place]] * inverse)
        else:
            for place in range(len(matrix.order)):
                inputs[place] = np.float32(values[matrix.order[place]]).view(np.int32)
    scratch.units[token] = unit


@helper()
def _reduce(token: int, matrix: MatrixArguments, scratch: Scratch, y: np.ndarray, mode: int) -> None:
    """Reduce the threads' partial sums of a split-K matmul, and restore the column order."""
    width, totals = matrix.strip, scratch.floats[token]
    for strip in range(len(matrix.strips)):
        start = (strip * len(y) + token) * width
        first, total = scratch.sums[0, start : start + width], totals[strip * width :]
        for thread in range(1, len(scratch.sums)):
            other = scratch.sums[thread, start:]
            if matrix.integers:
                for place in range(width):
                    first[place] += other[place]
            else:
                for place in range(width):
                    first.view(np.float32)[place] += other.view(np.float32)[place]
        unit = scratch.units[token]
        for place in range(width):
            total[place] = (
                np.float32(first[place]) * unit if matrix.integers else np.int32(first[place]).view(np.float32)
            )
    outputs, values = y[token], scratch.inputs[token].view(np.float32)
    for column in range(len(outputs)):
        values[column] = totals[matrix.order[column]]
    if matrix.integers:
        add_outliers(matrix, scratch.outliers[token], scratch.outlier_values[token], values[: len(outputs)])
    for column in range(len(matrix.column_scales)):
        values[column] *= matrix.column_scales[column]
    for column in range(len(matrix.bias)):
        values[column] += matrix.bias[column]
    for column in range(len(outputs)):
        outputs[column] = apply_mode(outputs[column], values[column], mode)
