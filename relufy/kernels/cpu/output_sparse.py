"""Output-sparse GEMV and GEMM: tokens times the wanted rows of an [out, in] matrix, each of which is read once.

Every output is summed in the same order in every tile, so a token's result does not depend on its neighbours.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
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
    fetch,
    multiply_add,
    past,
    prefetch_line,
    put,
    to_floats,
)
from relufy.kernels.cpu.unpacking import Unpacker
from relufy.kernels.cpu.vectors import combined

ROWS = 8  # A thread reads this many side by side, one from each part of its list.
AHEAD_BYTES = 1024  # Shorter rows are prefetched several steps ahead, or they would come too late.
MOST_TOKENS = 6  # in a tile


def _pair_products(unpacker: Unpacker, builder: Any, weights: list[Any], inputs: Any) -> Any:
    lanes, total = unpacker.isa.lanes, ir.VectorType(INT, unpacker.isa.lanes)(None)
    for index, vector in enumerate(weights):
        shorts = fetch(builder, past(builder, inputs, index * lanes), SHORT, 2 * lanes)
        total = unpacker.isa.add_pair_products(builder, total, vector, shorts)
    return total


def _tile(unpacker: Unpacker, rows: int, tokens: int) -> Any:
    """Return the inner loop, which stores the products of that many rows and tokens as [tokens, ROWS]."""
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
                inputs = fetch(builder, past(builder, x[token], index * lanes), FLOAT, lanes)
                builder.store(multiply_add(builder, values[row], inputs, builder.load(place)), place)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix, header, strips, count, codebook, stride = cgutils.unpack_tuple(builder, args[0])
        starts, ahead = (
            [builder.gep(matrix, [builder.load(past(builder, args[1], first + row))]) for row in range(rows)]
            for first in (0, ROWS)
        )
        table, floats = unpacker.table(builder, codebook), ir.VectorType(FLOAT, lanes)
        sums = {each: cgutils.alloca_once_value(builder, floats(None)) for each in product(range(tokens), range(rows))}
        with cgutils.for_range(builder, count) as loop:
            column = builder.load(past(builder, strips, loop.index))
            offset = builder.add(header, builder.lshr(builder.mul(column, column.type(unpacker.bits)), column.type(3)))
            group, scales = builder.udiv(column, column.type(GROUP)), rows * [None]
            for row, start in enumerate(starts):
                for line in range(0, size, LINE_BYTES):
                    prefetch_line(builder, past(builder, past(builder, ahead[row], offset), line))
                if unpacker.packed:
                    prefetch_line(builder, past(builder, ahead[row], group, 2))
                    scales[row] = unpacker.spread(
                        builder, unpacker.scales(builder, start, group, unpacker.strip // GROUP)
                    )
            first = past(builder, args[2], loop.index, unpacker.strip // (1 + unpacker.integers))
            x = [past(builder, first, stride, token) for token in range(tokens)]
            add_strip(builder, sums, [past(builder, start, offset) for start in starts], scales, x, table)
        for (token, row), place in sums.items():
            put(builder, past(builder, args[3], token * ROWS + row), add_lanes(builder, builder.load(place)))

    return intrinsic(lambda typing, matrix, starts, x, totals: (types.void(matrix, starts, x, totals), build))


@cache
def output_sparse(unpacker: Unpacker) -> Callable[..., int]:
    """Return the locator of the worker that computes a thread's rows, and combines them with `y`."""
    tall = 4 if unpacker.isa.registers > 16 or not unpacker.packed else 2  # the rows in a tile of one token
    short = 2 if unpacker.isa.registers > 16 or not unpacker.packed else 1
    one, two, most = _tile(unpacker, tall, 1), _tile(unpacker, short, 2), _tile(unpacker, short, MOST_TOKENS)

    def multiply(thread: int, matrix: MatrixArguments, scratch: Scratch, y: np.ndarray, mode: int) -> None:
        live, row_bytes = scratch.live[scratch.bounds[thread] : scratch.bounds[thread + 1]], matrix.rows.shape[1]
        starts, totals = scratch.own[thread].view(np.int64), scratch.sums[thread].view(np.float32)
        steps, later, stride = (len(live) + ROWS - 1) // ROWS, max(1, AHEAD_BYTES // row_bytes), scratch.inputs.shape[1]
        weights = (
            at(matrix.rows, 0),
            matrix.header,
            at(matrix.strips, 0),
            len(matrix.strips),
            at(matrix.codebook, 0),
            stride,
        )
        for step in range(steps):
            for part in range(ROWS):  # Past the end of the list, its last row stands in.
                starts[part] = live[min(part * steps + step, len(live) - 1)] * row_bytes
                starts[ROWS + part] = live[min(part * steps + step + later, len(live) - 1)] * row_bytes
            token = 0
            while token < len(y):
                count, x = (
                    MOST_TOKENS if len(y) - token > 4 else min(2, len(y) - token),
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
            for part in range(min(ROWS, (len(live) - step + steps - 1) // steps)):
                row = live[part * steps + step]
                bias = matrix.bias[row] if len(matrix.bias) else np.float32(0)
                for token in range(len(y)):
                    y[token, row] = combined(
                        y[token, row], totals[token * ROWS + part] * scratch.units[token] + bias, mode
                    )

    return locator(multiply, f"output_sparse_{unpacker.name}", f"the output-sparse {unpacker.format} product")
