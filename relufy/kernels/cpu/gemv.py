"""GEMV: a vector times a matrix of any layout and format, shared among the threads."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange, types
from numba.extending import overload

from relufy.kernels.cpu.gemv_float import dot_rows, sum_rows
from relufy.kernels.cpu.gemv_int4 import dot_int4, sum_int4
from relufy.kernels.cpu.gemv_packed import dot_packed, sum_packed, unpack_rows
from relufy.kernels.cpu.isa.avx2 import PAIR
from relufy.kernels.cpu.isa.generic import AVX2, kernel
from relufy.kernels.cpu.vectors import add


class Matrix(NamedTuple):
    weight: np.ndarray  # packed if it is uint8, and without rows where the model has no such matrix
    columns: int
    levels: np.ndarray  # empty, but for codes of under 8 bits
    column_scales: np.ndarray  # empty where it has none
    bias: np.ndarray  # the same
    in_out: bool
    threshold: np.float32
    integers: bool  # whether 4-bit codes are multiplied in integers


class Scratch(NamedTuple):
    """Each vector has room for whole pairs of groups."""

    normed: np.ndarray
    first: np.ndarray  # qkv, or the gate
    second: np.ndarray  # the mixed values, or up
    shares: np.ndarray  # a row for each thread
    factors: np.ndarray  # for each thread, what the loops over packed rows keep at hand
    live: np.ndarray
    heads: np.ndarray  # those that attend
    every: np.ndarray  # 0, 1, 2, ...
    dense: bool  # read the weights of zeros too, to show what skipping gains


def _by_format(plain: Any, packed: Any, int4: Any) -> Any:
    """One function that is compiled as the loops that suit the matrix."""
    int4 = int4 if AVX2 else packed

    def loop(matrix: Any, columns: Any, levels: Any, integers: Any, rows: Any, x: Any, y: Any, spare: Any) -> None:
        plain(matrix, rows, x, y)

    def unpacking(matrix: Any, columns: Any, levels: Any, integers: Any, rows: Any, x: Any, y: Any, spare: Any) -> None:
        if integers:
            int4(matrix, columns, levels, rows, x, y, spare)
        else:
            packed(matrix, columns, levels, rows, x, y, spare)

    @overload(loop, jit_options=kernel.keywords)
    def choose(matrix: Any, columns: Any, levels: Any, integers: Any, rows: Any, x: Any, y: Any, spare: Any) -> Any:
        return unpacking if matrix.dtype == types.uint8 else loop

    return loop


_dot, _sum = _by_format(dot_rows, dot_packed, dot_int4), _by_format(sum_rows, sum_packed, sum_int4)


@kernel()
def project(matrix: Matrix, outputs: np.ndarray, x: np.ndarray, y: np.ndarray, scratch: Scratch) -> None:
    """Compute at least the listed `outputs`, in the way that the matrix's layout allows."""
    if matrix.in_out:
        inputs = nonzero(x, scratch.every[: len(matrix.weight)], matrix.threshold, scratch)
        input_sparse_gemv(matrix, matrix.bias, inputs, x, y, scratch)
        return
    if len(matrix.column_scales):  # into a copy, since the gate and `up` share their input
        scaled = scratch.shares[0]
        for column in range(matrix.columns):
            scaled[column] = x[column] * matrix.column_scales[column]
        x = scaled
    for padding in range(matrix.columns, matrix.columns + -matrix.columns % PAIR):
        x[padding] = 0
    _share_outputs(matrix.weight, matrix.columns, matrix.levels, matrix.integers, outputs, x, y, scratch.factors)
    if len(matrix.bias):
        for row in outputs:
            y[row] += matrix.bias[row]


@kernel()
def input_sparse_gemv(
    matrix: Matrix, bias: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray, scratch: Scratch
) -> None:
    _share_inputs(
        matrix.weight, matrix.columns, matrix.levels, matrix.integers, rows, x, scratch.shares, scratch.factors
    )
    for column in range(matrix.columns):
        y[column] = scratch.shares[0, column]
    for thread in range(1, len(scratch.shares)):
        add(scratch.shares[thread, : matrix.columns], y)
    for column in range(len(matrix.column_scales)):
        y[column] *= matrix.column_scales[column]
    add(bias, y)


@kernel(inline="always")
def nonzero(x: np.ndarray, among: np.ndarray, threshold: np.float32, scratch: Scratch) -> np.ndarray:
    """Zero what is under the threshold, and list the rest. `among` may be the previous list."""
    # No branch on the value: it would be mispredicted half of the time.
    count = 0
    for index in among:
        value = np.float32(0) if abs(x[index]) < threshold else x[index]
        x[index], scratch.live[count] = value, index
        count += (value != 0) | scratch.dense
    return scratch.live[:count]


@kernel(parallel=True)
def unpack_slab(weight: np.ndarray, columns: int, levels: np.ndarray, first: int, y: np.ndarray, threads: int) -> None:
    for thread in prange(threads):
        unpack_rows(share(weight, thread, threads), columns, levels, first, share(y, thread, threads))


@kernel(parallel=True)
def _share_outputs(
    weight: np.ndarray,
    columns: int,
    levels: np.ndarray,
    integers: bool,
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    factors: np.ndarray,
) -> None:
    for thread in prange(len(factors)):
        _dot(weight, columns, levels, integers, share(rows, thread, len(factors)), x, y, factors[thread])


@kernel(parallel=True)
def _share_inputs(
    weight: np.ndarray,
    columns: int,
    levels: np.ndarray,
    integers: bool,
    rows: np.ndarray,
    x: np.ndarray,
    shares: np.ndarray,
    factors: np.ndarray,
) -> None:
    for thread in prange(len(factors)):
        _sum(weight, columns, levels, integers, share(rows, thread, len(factors)), x, shares[thread], factors[thread])


@kernel(inline="always")
def share(rows: np.ndarray, thread: int, threads: int) -> np.ndarray:
    return rows[len(rows) * np.intp(thread) // threads : len(rows) * (np.intp(thread) + 1) // threads]
