"""Input-sparse GEMV and GEMM: tokens times the live rows of an [in, out] matrix, each of which is read once.

A thread takes a panel of rows at a time, and goes along it strip by strip. With few tokens the weights go from memory
straight to the products. With more, each strip is unpacked once into the L1 cache, and serves all of them.

In integers, an input times a group's scale is rounded to 16 bits, and two rows are multiplied in one instruction. The
sums are exact. In fp32 a thread adds its rows in order, and a zero adds nothing. So either way a token's result is the
same to the bit, whatever rows its neighbours need.
"""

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

    def add_product(builder: Any, place: Any, value: Any, factor: Any) -> None:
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
            inputs = (past(builder, past(builder, args[1], loop.index), token * DEPTH) for token in range(tokens))
            factors = [repeat(builder, fetch(builder, each, element), lanes) for each in inputs]
            if unpacker.integers:
                factors = [
                    isa.multiply_high(builder, cast(builder, each, SHORT), cast(builder, own, SHORT))
                    for each in factors
                ]
            if mode != FROM_PANEL:
                values = weights(builder, codes, row_bytes, past(builder, rows, loop.index, together), table, own)
            for index in range(VECTORS):  # One vector at a time, or the sums would not fit the registers.
                place = past(builder, kept, index * lanes)
                value = fetch(builder, place, element, lanes) if mode == FROM_PANEL else values[index]
                if mode == UNPACK:
                    put(builder, place, value)
                for token, factor in enumerate(factors):
                    add_product(builder, sums[token * VECTORS + index], value, factor)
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
        start = rows[index] * matrix.shape[1]
        before = (np.intp(matrix.ctypes.data) + start) % LINE_BYTES
        count = min(lines, (before + matrix.shape[1] - offset + LINE_BYTES - 1) // LINE_BYTES)
        for line in range(count):
            prefetch(at(matrix, start - before + offset + line * LINE_BYTES))
        offset, lines = offset + count * LINE_BYTES, lines - count
        if offset >= before + matrix.shape[1]:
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
        # A deep panel loads and stores the sums less often, and a shallow one is still in L1 when it is read.
        depth = DEPTH // 4 if tokens <= 2 else DEPTH // 2 if tokens <= 6 else DEPTH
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
