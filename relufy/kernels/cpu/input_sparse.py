"""Input-sparse GEMV and GEMM: tokens times the live rows of an [in, out] matrix, each of which is read once.

A thread takes a panel of rows at a time, and goes along it strip by strip. With few tokens the weights go from memory
straight to the products. With more, each strip is unpacked once into the L1 cache, and serves all of them.

In integers, an input times a group's scale is rounded to 16 bits, and two rows are multiplied in one instruction. The
sums are exact. In fp32 a thread adds its rows in order, and a zero adds nothing. So either way a token's result is the
same to the bit, whatever rows its neighbours need.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.arguments import DEPTH, TOKENS, MatrixArguments, Scratch
from relufy.kernels.cpu.llvm import (
    FLOAT,
    INT,
    LINE_BYTES,
    SHORT,
    at,
    cast,
    fetch,
    helper,
    multiply_add,
    past,
    prefetch,
    put,
    repeat,
)
from relufy.kernels.cpu.parallel import locator
from relufy.kernels.cpu.unpacking import VECTORS, Unpacker
from relufy.kernels.cpu.vectors import LARGEST_SHORT, ROUNDER

SHALLOW = int(os.environ.get("SH", 8))  # The rows in a panel that is read straight from memory.
MID = int(os.environ.get("MID", 32))
FROM_MEMORY, UNPACK, FROM_PANEL = range(3)
# Where a thread's own memory holds a panel's unpacked strip, its inputs by step and token, and its scales by step.
_FACTORS, _SCALES = DEPTH * 128, DEPTH * (128 + TOKENS)


def _tile(unpacker: Unpacker, mode: int, tokens: int) -> Any:
    """Return the inner loop, which adds a panel's strip to the sums of that many tokens, held in registers."""
    isa, lanes, together = unpacker.isa, unpacker.isa.lanes, 1 + unpacker.integers
    element = INT if unpacker.integers else FLOAT

    def weights(builder: Any, codes: Any, row_bytes: Any, rows: Any, table: Any, scales: Any) -> list[Any]:
        indices = (builder.load(past(builder, rows, each)) for each in range(together))
        places = [builder.gep(codes, [builder.mul(index, row_bytes)]) for index in indices]
        if unpacker.integers:
            return unpacker.paired_shorts(builder, places[0], places[1], table)
        return unpacker.floats(builder, places[0], table, scales)

    def add_products(builder: Any, sums: list[Any], values: list[Any], factor: Any, scales: Any) -> None:
        if unpacker.integers:
            factor = isa.multiply_high(builder, cast(builder, factor, SHORT), cast(builder, scales, SHORT))
        for place, value in zip(sums, values, strict=True):
            if unpacker.integers:
                builder.store(
                    isa.add_pair_products(builder, builder.load(place), cast(builder, value, SHORT), factor), place
                )
            else:
                builder.store(multiply_add(builder, value, factor, builder.load(place)), place)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, row_bytes, rows, steps, codebook, panel, scales, stride = cgutils.unpack_tuple(builder, args[0])
        table, places = (
            unpacker.table(builder, codebook),
            [past(builder, args[2], each * lanes) for each in range(tokens * VECTORS)],
        )
        sums = [cgutils.alloca_once_value(builder, fetch(builder, place, element, lanes)) for place in places]
        with cgutils.for_range(builder, steps) as loop:
            own = fetch(
                builder, builder.gep(scales, [builder.mul(loop.index, stride)]), element, unpacker.strip // GROUP
            )
            own, kept = unpacker.spread(builder, own), past(builder, panel, loop.index, unpacker.strip)
            if mode == FROM_PANEL:
                values = [fetch(builder, past(builder, kept, each * lanes), element, lanes) for each in range(VECTORS)]
            else:
                values = weights(builder, codes, row_bytes, past(builder, rows, loop.index, together), table, own)
            for index, value in enumerate(values if mode == UNPACK else ()):
                put(builder, past(builder, kept, index * lanes), value)
            for token in range(tokens):
                factor = fetch(builder, past(builder, past(builder, args[1], loop.index), token * DEPTH), element)
                add_products(builder, sums[token * VECTORS :][:VECTORS], values, repeat(builder, factor, lanes), own)
        for place, total in zip(places, sums, strict=True):
            put(builder, place, builder.load(total))

    return intrinsic(lambda typing, strip, factors, sums: (types.void(strip, factors, sums), build))


def _widen_scales(unpacker: Unpacker) -> Any:
    """Return the code that stores a register of a step's scales: in fp32, or times a factor for each row in int16."""
    lanes = unpacker.isa.lanes

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first, second, first_factor, second_factor, group, target = args
        scales = unpacker.scales(builder, first, group, lanes)
        if unpacker.integers:
            words, rounder = ir.VectorType(INT, lanes), scales.type(float(ROUNDER))
            both = (scales, first_factor), (unpacker.scales(builder, second, group, lanes), second_factor)
            low, high = (
                cast(builder, multiply_add(builder, a, repeat(builder, b, lanes), rounder), INT) for a, b in both
            )
            scales = builder.or_(builder.and_(low, words(0xFFFF)), builder.shl(high, words(16)))
        put(builder, target, scales)

    return intrinsic(lambda typing, a, b, c, d, e, f: (types.void(a, b, c, d, types.intp, f), build))


@helper(inline="always")
def prefetch_rows(matrix: np.ndarray, rows: np.ndarray, cursor: Any, lines: int) -> Any:
    """Prefetch that many lines of the listed rows, one row after another, and return the next (index, byte).

    A core gets its share of the bandwidth only with many reads in flight, and it cannot guess where a row starts.
    """
    index, offset = cursor
    while lines > 0 and index < len(rows):
        start, stop = rows[index] * matrix.shape[1], min(offset + lines * LINE_BYTES, matrix.shape[1] + LINE_BYTES - 1)
        while offset < stop:
            prefetch(at(matrix, start + min(offset, matrix.shape[1] - 1)))
            offset, lines = offset + LINE_BYTES, lines - 1
        if offset >= matrix.shape[1] + LINE_BYTES - 1:
            index, offset = index + 1, 0
    return index, offset


@cache
def input_sparse(unpacker: Unpacker) -> Callable[..., int]:
    """Return the locator of the worker that leaves a thread's sums, as [strips, tokens, strip], in its scratch."""
    integers, packed, bits = unpacker.integers, unpacker.packed, unpacker.bits
    lanes, width, together = unpacker.isa.lanes, unpacker.strip, 1 + integers
    most = (unpacker.isa.registers - 8) // VECTORS  # the tokens whose sums the registers hold
    direct = min(2, most)
    one, two = _tile(unpacker, FROM_MEMORY, 1), _tile(unpacker, FROM_MEMORY, direct)
    unpack, widen_scales = _tile(unpacker, UNPACK, direct), _widen_scales(unpacker)
    later_one, later_two, later_most = (_tile(unpacker, FROM_PANEL, count) for count in (1, direct, most))

    def multiply(thread: int, matrix: MatrixArguments, scratch: Scratch, y: np.ndarray, mode: int) -> None:
        tokens, row_bytes, strips = len(y), matrix.rows.shape[1], len(matrix.strips)
        live = scratch.live[scratch.bounds[thread] : scratch.bounds[thread + 1]]
        own, sums = scratch.own[thread], scratch.sums[thread]
        for index in range(strips * tokens * width):
            sums[index] = 0
        depth = SHALLOW if tokens <= direct else MID if tokens <= 8 else 32 * together
        groups = (matrix.strips[-1] + width) // GROUP
        stride, calls = (
            groups + -groups % lanes,
            strips * (1 + (tokens - direct + most - 1) // most if tokens > 1 else 1),
        )
        lines = (depth * ((row_bytes + 2 * LINE_BYTES - 2) // LINE_BYTES) + calls - 1) // calls
        for first in range(0, len(live), depth):
            rows, following, cursor = live[first : first + depth], live[first + depth : first + 2 * depth], (0, 0)
            steps = (len(rows) + together - 1) // together
            for step in range(steps):
                a = rows[together * step]
                b = live[min(first + together * step + 1, len(live) - 1)] if integers else a
                for token in range(tokens):
                    factor = scratch.inputs[token, a]
                    if integers:  # An odd row out has the list's next for its partner, with no weight.
                        factor = factor & 0xFFFF | (0 if a == b else scratch.inputs[token, b] << 16)
                    own[_FACTORS + token * DEPTH + step] = factor
                if packed:
                    of_a = of_b = np.float32(1)
                    if integers:
                        of_a, of_b = LARGEST_SHORT / matrix.largest_scales[a], LARGEST_SHORT / matrix.largest_scales[b]
                    for group in range(0, groups, lanes):
                        target = at(own, _SCALES + step * stride + group)
                        widen_scales(
                            at(matrix.rows, a * row_bytes), at(matrix.rows, b * row_bytes), of_a, of_b, group, target
                        )
            for index in range(strips):
                column, start = matrix.strips[index], index * tokens * width
                codes, scales = at(matrix.rows, matrix.header + column * bits // 8), at(own, _SCALES + column // GROUP)
                strip = codes, row_bytes, at(rows, 0), steps, at(matrix.codebook, 0), at(own, 0), scales, stride
                cursor = prefetch_rows(matrix.rows, following, cursor, lines)
                if tokens == 1:
                    one(strip, at(own, _FACTORS), at(sums, start))
                elif tokens == direct:
                    two(strip, at(own, _FACTORS), at(sums, start))
                else:
                    unpack(strip, at(own, _FACTORS), at(sums, start))
                for token in range(direct, tokens, most):
                    cursor = prefetch_rows(matrix.rows, following, cursor, lines)
                    factors, totals = at(own, _FACTORS + token * DEPTH), at(sums, start + token * width)
                    if tokens - token >= most:
                        later_most(strip, factors, totals)
                    elif tokens - token == 1:
                        later_one(strip, factors, totals)
                    else:
                        later_two(strip, factors, totals)

    return locator(multiply, f"input_sparse_{unpacker.name}", f"the input-sparse {unpacker.format} product")
