"""Input-sparse GEMV and GEMM: tokens times the live rows of an [in, out] matrix, each of which is read once.

A thread takes a panel of rows at a time, and goes along it strip by strip. With few tokens the weights go from memory
straight to the products. With more, each strip is unpacked once into the L1 cache, and serves all of them.

In integers, an input times a group's scale is rounded to 16 bits, and two rows are multiplied in one instruction. The
sums are exact. In fp32 a thread adds its rows in order, and a zero adds nothing. So either way a token's result is the
same to the bit, whatever rows its neighbours need.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.arguments import DEPTH, MatrixArguments, Scratch
from relufy.kernels.cpu.llvm import (
    FLOAT,
    INT,
    L2,
    LINE_BYTES,
    SHORT,
    at,
    cast,
    fetch,
    helper,
    multiply_add,
    past,
    prefetch,
    prefetch_line,
    put,
    repeat,
)
from relufy.kernels.cpu.parallel import locator
from relufy.kernels.cpu.unpacking import VECTORS, Unpacker
from relufy.kernels.cpu.vectors import LARGEST_SHORT, ONE, ROUNDER

FROM_MEMORY, UNPACK, FROM_PANEL = range(3)
SHALLOW = 8  # The rows in a panel for one or two tokens. Memory serves about that many streams well.
AHEAD_BYTES = 192
BLOCK_SUMS = 1 << 16  # A block of columns has at most this many sums, so that they stay in the L2 cache.
_GROUP_BITS = GROUP.bit_length() - 1  # Python's division rounds down, which takes more than a shift.
_SCALES = DEPTH * 128  # In a thread's own memory, a panel's scales follow its unpacked strip.


def _tile(unpacker: Unpacker, mode: int, tokens: int) -> Any:
    """Return the inner loop, which adds a panel's strip to the sums of that many tokens, held in registers.

    A core cannot guess where a row starts. So this fetches the same strip of the next panel into L2, and what follows
    in its own rows from there into L1.
    """
    isa, lanes, together = unpacker.isa, unpacker.isa.lanes, 1 + unpacker.integers
    element, lines = INT if unpacker.integers else FLOAT, range(0, unpacker.strip * unpacker.bits // 8, LINE_BYTES)

    def weights(builder: Any, codes: Any, starts: Any, ahead: Any, table: Any, scales: Any) -> list[Any]:
        places, following = (
            [builder.gep(codes, [builder.load(past(builder, rows, each))]) for each in range(together)]
            for rows in (starts, ahead)
        )
        for place, line in product(following, lines):
            prefetch_line(builder, past(builder, place, line + LINE_BYTES - 1), L2)
        for place, line in product(places, lines):
            prefetch_line(builder, past(builder, place, line + AHEAD_BYTES))
        if unpacker.integers:
            return unpacker.paired_shorts(builder, places[0], places[1], table)
        return unpacker.floats(builder, places[0], table, scales)

    def add_product(builder: Any, total: Any, value: Any, factor: Any) -> Any:
        if unpacker.integers:
            return isa.add_pair_products(builder, total, cast(builder, value, SHORT), factor)
        return multiply_add(builder, value, factor, total)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, starts, steps, codebook, panel, scales, stride, token_stride = cgutils.unpack_tuple(builder, args[0])
        table = unpacker.table(builder, codebook)
        places = [past(builder, args[2], each * lanes) for each in range(tokens * VECTORS)]
        sums = [cgutils.alloca_once_value(builder, fetch(builder, place, element, lanes)) for place in places]

        def add_step(step: Any) -> None:
            own = fetch(builder, builder.gep(scales, [builder.mul(step, stride)]), element, unpacker.strip // GROUP)
            own, kept = unpacker.spread(builder, own), past(builder, panel, step, unpacker.strip)
            inputs = (past(builder, past(builder, args[1], step), token_stride, token) for token in range(tokens))
            factors = [repeat(builder, fetch(builder, each, element), lanes) for each in inputs]
            if unpacker.integers:
                scaled = partial(isa.multiply_high, builder, cast(builder, own, SHORT))
                factors = [scaled(cast(builder, each, SHORT)) for each in factors]
            if mode != FROM_PANEL:
                rows = past(builder, starts, step, together)
                values = weights(builder, codes, rows, past(builder, rows, steps, together), table, own)
            for index in range(VECTORS):  # One vector at a time, or the sums would not fit the registers.
                place = past(builder, kept, index * lanes)
                value = fetch(builder, place, element, lanes) if mode == FROM_PANEL else values[index]
                if mode == UNPACK:
                    put(builder, place, value)
                for total, factor in zip(sums[index::VECTORS], factors, strict=True):
                    builder.store(add_product(builder, builder.load(total), value, factor), total)

        if mode == FROM_MEMORY and tokens == 1:
            steps = steps.type(SHALLOW // together)
            for step in range(SHALLOW // together):
                add_step(steps.type(step))
        else:
            with cgutils.for_range(builder, steps) as loop:
                add_step(loop.index)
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


@cache
def input_sparse(unpacker: Unpacker) -> Callable[..., int]:
    """Return the locator of the worker that leaves a thread's sums, as [strips, tokens, strip], in its scratch."""
    integers, packed, grouped, bits = unpacker.integers, unpacker.packed, unpacker.grouped, unpacker.bits
    lanes, width, together = unpacker.isa.lanes, unpacker.strip, 1 + integers
    most = (unpacker.isa.registers - 8) // VECTORS  # the tokens whose sums the registers hold
    direct = min(2, most)
    one, two = _tile(unpacker, FROM_MEMORY, 1), _tile(unpacker, FROM_MEMORY, direct)
    unpack, widen_scales = _tile(unpacker, UNPACK, direct), _widen_scales(unpacker)
    later_one, later_two, later_most = (_tile(unpacker, FROM_PANEL, count) for count in (1, direct, most))

    def multiply(thread: int, matrix: MatrixArguments, scratch: Scratch, y: np.ndarray, mode: int) -> None:
        tokens, strips, live = len(y), matrix.strips, scratch.live[scratch.bounds[thread] : scratch.bounds[thread + 1]]
        own, sums, starts = scratch.own[thread], scratch.sums[thread], scratch.starts[thread]
        # A deep panel loads and stores the sums less often, and a shallow one is read from memory faster.
        depth = SHALLOW if tokens <= 2 else DEPTH // 2 if tokens <= 6 else DEPTH
        steps, factors = depth // together, scratch.factors[thread]
        _gather(matrix, scratch, thread, tokens, depth)
        stride, block = (strips[-1] + width) // GROUP + lanes, max(1, BLOCK_SUMS // (tokens * width))
        for low in range(0, len(strips), block):
            high = min(low + block, len(strips))
            for index in range(np.uint64(low * tokens * width), np.uint64(high * tokens * width)):
                sums[index] = 0
            for first in range(0, len(live), depth):
                for step in range(steps if packed else 0):
                    a = first + together * step
                    b, of_a, of_b = a + together - 1, ONE, ONE
                    if integers:
                        of_a = LARGEST_SHORT / matrix.largest_scales[live[min(a, len(live) - 1)]]
                        of_b = LARGEST_SHORT / matrix.largest_scales[live[min(b, len(live) - 1)]]
                    rows = at(matrix.rows, starts[a]), at(matrix.rows, starts[b])
                    prefetch(at(matrix.rows, starts[a + depth]))
                    prefetch(at(matrix.rows, starts[b + depth]))
                    for group in range(strips[low] >> _GROUP_BITS, strips[high - 1] + width >> _GROUP_BITS, lanes):
                        widen_scales(rows[0], rows[1], of_a, of_b, group, at(own, _SCALES + step * stride + group))
                inputs, spacing = first // together, factors.shape[1]
                for index in range(np.uint64(low), np.uint64(high)):
                    column, start = strips[index], np.intp(index) * tokens * width
                    codes, scales = (
                        at(matrix.rows, matrix.header + (column * bits >> 3)),
                        at(own, _SCALES + (column >> _GROUP_BITS)),
                    )
                    strip = codes, at(starts, first), steps, at(matrix.codebook, 0), at(own, 0), scales, stride, spacing
                    if grouped:  # A line of scales serves eight strips or more, so the next panel's rows take turns.
                        following = starts[first + depth + (np.intp(index) & depth - 1)]
                        prefetch(at(matrix.rows, following + (column >> _GROUP_BITS - 1)))
                    if tokens == 1:
                        one(strip, at(factors, inputs), at(sums, start))
                        continue
                    if tokens == direct:
                        two(strip, at(factors, inputs), at(sums, start))
                        continue
                    unpack(strip, at(factors, inputs), at(sums, start))
                    for token in range(direct, tokens, most):
                        theirs, totals = at(factors, inputs + token * spacing), at(sums, start + token * width)
                        if tokens - token >= most:
                            later_most(strip, theirs, totals)
                        elif tokens - token == 1:
                            later_one(strip, theirs, totals)
                        else:
                            later_two(strip, theirs, totals)

    return locator(multiply, f"input_sparse_{unpacker.name}", f"the input-sparse {unpacker.format} product")


@helper()
def _gather(matrix: MatrixArguments, scratch: Scratch, thread: int, tokens: int, depth: int) -> None:
    """List where the thread's rows start, and each token's inputs for them. The last row pads the list, with zeros."""
    live, starts = scratch.live[scratch.bounds[thread] : scratch.bounds[thread + 1]], scratch.starts[thread]
    for index in range(len(live)):
        starts[index] = live[index] * matrix.rows.shape[1]
    for index in range(len(live), len(live) + 2 * depth if len(live) else 0):
        starts[index] = starts[len(live) - 1]
    for token in range(tokens):
        inputs, words = scratch.inputs[token], scratch.factors[thread, token]
        if matrix.integers:
            shorts = words.view(np.int16)
            for index in range(len(live)):
                shorts[index] = inputs[np.uint64(live[index])]
            shorts[len(live) : len(live) + depth] = 0
        else:
            for index in range(len(live)):
                words[index] = inputs[np.uint64(live[index])]
            words[len(live) : len(live) + depth] = 0
