"""Output-sparse GEMV and GEMM: multiply tokens by the wanted rows of an [out, in] matrix, reading each row once.

Each output is summed in the same order in every tile, so a token's result does not depend on the batch.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.weight_formats import GROUP
from relufy.kernels.cpu.arguments import MatrixArguments, Scratch
from relufy.kernels.cpu.dot_products import group_products
from relufy.kernels.cpu.launch import locator
from relufy.kernels.cpu.llvm import (
    FLOAT,
    INT,
    LINE_BYTES,
    SHORT,
    add_lanes,
    at,
    load,
    multiply_add,
    prefetch_line,
    ptr_add,
    spread,
    store,
    to_floats,
)
from relufy.kernels.cpu.unpacking import Unpacker
from relufy.kernels.cpu.vectors import apply_mode
from relufy.numba_internals import (
    alloca_with_value,
    for_range,
    unpack_tuple,
)

ROWS = 8  # A thread streams this many rows at once, one from each segment of its list.
AHEAD_BYTES = 1024  # Shorter rows are prefetched several steps ahead, or they would arrive too late.
MAX_TOKENS = 6  # The most tokens in a tile.


def _pair_products(unpacker: Unpacker, builder: Any, weights: list[Any], inputs: Any) -> Any:
    lanes, total = unpacker.isa.lanes, ir.VectorType(INT, unpacker.isa.lanes)(None)
    for index, vector in enumerate(weights):
        shorts = load(builder, ptr_add(builder, inputs, index * lanes), SHORT, 2 * lanes)
        total = unpacker.isa.add_pair_products(builder, total, vector, shorts)
    return total


def _tile(unpacker: Unpacker, rows: int, tokens: int) -> Any:
    """Return the inner loop, which stores the dot products of that many rows and tokens as [tokens, ROWS]."""
    lanes, size = unpacker.isa.lanes, unpacker.strip * unpacker.bits // 8

    def add_strip(
        builder: Any, sums: dict[Any, Any], codes: list[Any], scales: list[Any], x: list[Any], table: Any
    ) -> None:
        if unpacker.integers:
            values = [
                unpacker.bytes(builder, [each], table) if unpacker.dots else unpacker.shorts(builder, each, table)
                for each in codes
            ]
            for (token, row), place in sums.items():
                total = (group_products if unpacker.dots else _pair_products)(unpacker, builder, values[row], x[token])
                builder.store(multiply_add(builder, to_floats(builder, total), scales[row], builder.load(place)), place)
            return
        by_row = [unpacker.floats(builder, each, table, scale) for each, scale in zip(codes, scales, strict=True)]
        for index, values in enumerate(map(list, zip(*by_row, strict=True))):
            for (token, row), place in sums.items():
                inputs = load(builder, ptr_add(builder, x[token], index * lanes), FLOAT, lanes)
                builder.store(multiply_add(builder, values[row], inputs, builder.load(place)), place)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, header, strips, count, codebook, stride = unpack_tuple(builder, args[0])
        starts, ahead = (
            [builder.gep(matrix, [builder.load(ptr_add(builder, args[1], first + row))]) for row in range(rows)]
            for first in (0, ROWS)
        )
        table, floats = unpacker.table(builder, codebook), ir.VectorType(FLOAT, lanes)
        sums = {each: alloca_with_value(builder, floats(None)) for each in product(range(tokens), range(rows))}
        with for_range(builder, count) as loop:
            column = builder.load(ptr_add(builder, strips, loop.index))
            offset = builder.add(header, builder.lshr(builder.mul(column, column.type(unpacker.bits)), column.type(3)))
            group, scales = builder.udiv(column, column.type(GROUP)), rows * [None]
            for row, start in enumerate(starts):
                for line in range(0, size, LINE_BYTES):
                    prefetch_line(builder, ptr_add(builder, ptr_add(builder, ahead[row], offset), line))
                if unpacker.packed:
                    prefetch_line(builder, ptr_add(builder, ahead[row], group, 2))
                    scales[row] = spread(builder, unpacker.scales(builder, start, group, unpacker.strip // GROUP))
            first = ptr_add(builder, args[2], loop.index, unpacker.strip // (1 + unpacker.integers))
            x = [ptr_add(builder, first, stride, token) for token in range(tokens)]
            add_strip(builder, sums, [ptr_add(builder, start, offset) for start in starts], scales, x, table)
        for (token, row), place in sums.items():
            store(builder, ptr_add(builder, args[3], token * ROWS + row), add_lanes(builder, builder.load(place)))

    return intrinsic(lambda typing, matrix, starts, x, totals: (types.void(matrix, starts, x, totals), build))


@cache
def output_sparse(unpacker: Unpacker) -> Callable[..., int]:
    """Return the locator of the worker that computes a thread's rows and updates `y` with them."""
    tall = 4 if unpacker.isa.registers > 16 or not unpacker.packed else 2  # The rows in a one-token tile.
    short = 2 if unpacker.isa.registers > 16 or not unpacker.packed else 1
    one, two, most = _tile(unpacker, tall, 1), _tile(unpacker, short, 2), _tile(unpacker, short, MAX_TOKENS)

    def multiply(thread: int, matrix: MatrixArguments, scratch: Scratch, y: np.ndarray, mode: int) -> None:
        active, row_bytes = scratch.active[scratch.bounds[thread] : scratch.bounds[thread + 1]], matrix.rows.shape[1]
        starts, totals = scratch.local[thread].view(np.int64), scratch.sums[thread].view(np.float32)
        steps, later, stride = (
            (len(active) + ROWS - 1) // ROWS,
            max(1, AHEAD_BYTES // row_bytes),
            scratch.inputs.shape[1],
        )
        weights = (
            at(matrix.rows, 0),
            matrix.header,
            at(matrix.strips, 0),
            len(matrix.strips),
            at(matrix.codebook, 0),
            stride,
        )
        for step in range(steps):
            for part in range(ROWS):  # Pad the list with its last row.
                starts[part] = active[min(part * steps + step, len(active) - 1)] * row_bytes
                starts[ROWS + part] = active[min(part * steps + step + later, len(active) - 1)] * row_bytes
            token = 0
            while token < len(y):
                count, x = (
                    MAX_TOKENS if len(y) - token > 4 else min(2, len(y) - token),
                    at(scratch.inputs, token * stride),
                )
                for part in range(0, ROWS, tall if count == 1 else short):
                    if count == 1:
                        one(weights, at(starts, part), x, at(totals, token * ROWS + part))
                    elif count == 2:
                        two(weights, at(starts, part), x, at(totals, token * ROWS + part))
                    else:
                        most(weights, at(starts, part), x, at(totals, token * ROWS + part))
                token += count
            for part in range(min(ROWS, (len(active) - step + steps - 1) // steps)):
                row = active[part * steps + step]
                bias = matrix.bias[row] if len(matrix.bias) else np.float32(0)
                for token in range(len(y)):
                    y[token, row] = apply_mode(
                        y[token, row], totals[token * ROWS + part] * scratch.units[token] + bias, mode
                    )

    return locator(multiply, f"output_sparse_{unpacker.name}", f"the output-sparse {unpacker.encoding.name} matmul")
