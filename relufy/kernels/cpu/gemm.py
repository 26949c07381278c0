"""GEMM of a packed matrix, in 16-bit integers, of which AVX2 multiplies twice as many as of fp32.

Inputs and weights are rounded in runs of DEPTH, each scaled to a length of LENGTH. So no value overflows 16 bits, no
sum of products overflows 32, and the error is about 0.02%.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.gemv_packed import unpack_rows
from relufy.kernels.cpu.isa import generic
from relufy.kernels.cpu.isa.generic import FLOAT, INT, at, fetch, kernel
from relufy.kernels.cpu.vectors import REORDER

DEPTH, PANEL = 256, 128  # the inputs and outputs whose weights a thread unpacks at a time
TOKENS, OUTPUTS = 6, 16  # the sums held in registers
STRIDE = PANEL + OUTPUTS  # rows a power of two apart would crowd a few sets of the cache
LENGTH = np.float32(32000)
_WORDS, _FLOATS = ir.VectorType(INT, 8), ir.VectorType(FLOAT, 8)


@intrinsic
def _add_tile(typing: Any, x: Any, x_scales: Any, pairs: Any, scales: Any, depth: Any, y: Any, stride: Any) -> Any:
    """To TOKENS rows of `y`, add rows of `x` times `pairs`, which holds two inputs' weights for each of OUTPUTS."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, x_scales, pairs, scales, depth, y, stride = args
        tile, index = list(product(range(TOKENS), range(0, OUTPUTS, 8))), depth.type
        sums = {each: cgutils.alloca_once(builder, _WORDS, zfill=True) for each in tile}
        with cgutils.for_range(builder, depth) as loop:
            inputs = builder.gep(x, [builder.mul(loop.index, index(2))])
            weights = builder.gep(pairs, [builder.mul(loop.index, index(STRIDE))])
            for (token, part), place in sums.items():
                two = generic.repeat(builder, fetch(builder, builder.gep(inputs, [INT(token * DEPTH)]), INT), 8)
                products = generic.dot_shorts(builder, two, fetch(builder, builder.gep(weights, [INT(part)]), _WORDS))
                builder.store(builder.add(builder.load(place), products), place)
        for (token, part), place in sums.items():
            own = generic.repeat(builder, fetch(builder, builder.gep(x_scales, [INT(token)]), FLOAT), 8)
            scale = builder.fmul(own, fetch(builder, builder.gep(scales, [INT(part)]), _FLOATS))
            output = builder.gep(y, [builder.add(builder.mul(stride, index(token)), index(part))])
            generic.add_scaled(builder, output, builder.load(place), scale)

    return types.void(x, x_scales, pairs, scales, types.intp, y, types.intp), build


@kernel(inline="always")
def _scale(squares: np.float32) -> np.float32:
    return np.sqrt(squares + np.float32(1e-30)) / LENGTH


@kernel(inline="always")
def _rounded(value: np.float32) -> np.int16:
    return np.int16(np.float32(value + np.float32(1.5 * 2**23)).view(np.int32))


@kernel(fastmath=REORDER)
def _round_run(values: np.ndarray, rounded: np.ndarray) -> np.float32:
    squares = np.float32(0)
    for index in range(len(values)):
        squares += values[index] * values[index]
    inverse = np.float32(1) / _scale(squares)
    for index in range(len(values)):
        rounded[index] = _rounded(values[index] * inverse)
    return _scale(squares)


@kernel(fastmath=REORDER)
def _pair_columns(weights: np.ndarray, count: int, pairs: np.ndarray, scales: np.ndarray) -> None:
    """From `count` rows of [in, out] weights."""
    for output in range(PANEL):
        scales[output] = 0
    for row in range(count):
        for output in range(PANEL):
            scales[output] += weights[row, output] * weights[row, output]
    inverses = scales[PANEL:]
    for output in range(PANEL):
        scales[output] = _scale(scales[output])
        inverses[output] = np.float32(1) / scales[output]
    for row in range(0, count, 2):
        first, second, pair = weights[row], weights[min(row + 1, count - 1)], pairs[row // 2]
        for output in range(PANEL):
            low, high = _rounded(first[output] * inverses[output]), _rounded(second[output] * inverses[output])
            pair[output] = np.int32(np.uint16(low)) | np.int32(high) << 16


@kernel()
def _pair_rows(weights: np.ndarray, count: int, run: np.ndarray, pairs: np.ndarray, scales: np.ndarray) -> None:
    """From `count` columns of [out, in] weights."""
    words = run.view(np.int32)
    for output in range(len(weights)):
        scales[output] = _round_run(weights[output, :count], run)
        for pair in range((count + 1) // 2):
            pairs[pair, output] = words[pair]


class Room(NamedTuple):
    x: np.ndarray  # rounded, [runs, tokens, DEPTH]
    x_scales: np.ndarray
    y: np.ndarray
    unpacked: np.ndarray  # from here on, each thread has its own
    unpacked_rows: np.ndarray
    run: np.ndarray
    pairs: np.ndarray
    scales: np.ndarray


def make_room(tokens: int, inputs: int, outputs: int, threads: int) -> Room:
    runs, tokens = -(-inputs // DEPTH), tokens + -tokens % TOKENS
    unpacked = np.zeros((threads, DEPTH, PANEL), np.float32)
    return Room(
        x=np.zeros((runs, tokens, DEPTH), np.int16),
        x_scales=np.zeros((runs, tokens), np.float32),
        y=torch.zeros(tokens, outputs + -outputs % GROUP + OUTPUTS).numpy(),
        unpacked=unpacked,
        unpacked_rows=unpacked.reshape(threads, PANEL, DEPTH),
        run=np.zeros((threads, DEPTH), np.int16),
        pairs=torch.zeros(threads, DEPTH // 2, STRIDE, dtype=torch.int32).numpy(),
        scales=np.zeros((threads, 2 * PANEL), np.float32),
    )


@kernel(parallel=True)
def round_tokens(x: np.ndarray, rounded: np.ndarray, scales: np.ndarray) -> None:
    """To [runs, tokens, DEPTH], which starts as zeros."""
    for token in prange(len(x)):
        for run in range(len(rounded)):
            scales[run, token] = _round_run(x[token, run * DEPTH : (run + 1) * DEPTH], rounded[run, token])


@kernel(parallel=True)
def multiply(
    weight: np.ndarray,
    columns: int,
    levels: np.ndarray,
    in_out: bool,
    x: np.ndarray,
    x_scales: np.ndarray,
    y: np.ndarray,
    unpacked: np.ndarray,
    unpacked_rows: np.ndarray,
    run: np.ndarray,
    pairs: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Takes a matrix and then a Room, as arrays: Numba's threads take no tuples."""
    groups, threads = ((columns if in_out else len(weight)) + GROUP - 1) // GROUP, len(run)
    for thread in prange(threads):
        start, stop = groups * np.intp(thread) // threads * GROUP, groups * (np.intp(thread) + 1) // threads * GROUP
        own_pairs, own_scales = pairs[thread], scales[thread]
        for output in range(start, stop, PANEL):
            for index in range(len(x)):
                first = index * DEPTH
                count = min(DEPTH, (len(weight) if in_out else columns) - first)
                if in_out:
                    unpack_rows(weight[first : first + DEPTH], columns, levels, output // GROUP, unpacked[thread])
                    _pair_columns(unpacked[thread], count, own_pairs, own_scales)
                else:
                    unpack_rows(weight[output : output + PANEL], columns, levels, first // GROUP, unpacked_rows[thread])
                    _pair_rows(unpacked_rows[thread], count, run[thread], own_pairs, own_scales)
                width = min(PANEL, stop - output)
                _add_panel(x[index], x_scales[index], own_pairs, own_scales, count, y, output, width)


@kernel()
def _add_panel(
    x: np.ndarray,
    x_scales: np.ndarray,
    pairs: np.ndarray,
    scales: np.ndarray,
    count: int,
    y: np.ndarray,
    first: int,
    width: int,
) -> None:
    depth, stride = (count + 1) // 2, y.shape[1]
    for output in range(0, width, OUTPUTS):
        weights, weight_scales = at(pairs, output), at(scales, output)
        for token in range(0, len(x), TOKENS):
            sums = at(y, token * stride + first + output)
            _add_tile(at(x, token * DEPTH), at(x_scales, token), weights, weight_scales, depth, sums, stride)
