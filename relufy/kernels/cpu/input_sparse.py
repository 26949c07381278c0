"""Input-sparse GEMV and GEMM: multiply tokens by the active rows of an [in, out] matrix, reading each row once.

A thread processes a panel of rows at a time, one strip of columns after another. With few tokens, weights are
multiplied directly from memory. With more, each strip is unpacked once into the L1 cache and reused for all tokens.

In integer mode, an input times a group's scale is rounded to 16 bits, one instruction multiplies two rows, and the sums
are exact. In fp32, a thread adds its rows in order, and a zero adds nothing. In both cases a token's result is bitwise
independent of the rows that other tokens need.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.weight_formats import GROUP
from relufy.kernels.cpu.arguments import DEPTH, MatrixArguments, Scratch
from relufy.kernels.cpu.dot_products import strip_products
from relufy.kernels.cpu.launch import locator
from relufy.kernels.cpu.llvm import (
    FLOAT,
    INT,
    L2,
    LINE_BYTES,
    SHORT,
    at,
    broadcast,
    cast,
    load,
    multiply_add,
    prefetch,
    prefetch_line,
    ptr_add,
    store,
)
from relufy.kernels.cpu.rows import claim_rows
from relufy.kernels.cpu.unpacking import VECTORS, Unpacker
from relufy.kernels.cpu.vectors import ROUNDER
from relufy.numba_internals import (
    alloca_with_value,
    for_range,
    unpack_tuple,
)

FROM_MEMORY, UNPACK, FROM_PANEL = range(3)
SHALLOW = 8  # The rows in a panel that is not unpacked. The memory system handles about that many streams well.
AHEAD_BYTES = 192
BLOCK_SUMS = 1 << 16  # A block of columns has at most this many accumulators, so that they stay in the L2 cache.
_GROUP_BITS = GROUP.bit_length() - 1  # Python's floor division compiles to more than a shift.
_SCALES = DEPTH * 128  # In the thread-local buffer, a panel's scales follow its unpacked strip.


def _prefetch(builder: Any, unpacker: Unpacker, places: list[Any], following: list[Any]) -> None:
    """Prefetch the same strip of the next panel into L2, because the hardware cannot predict where a row starts.

    Also prefetch the next bytes of the current panel's rows from L2 into L1.
    """
    lines = range(0, unpacker.strip * unpacker.bits // 8, LINE_BYTES)
    for place, line in product(following, lines):
        prefetch_line(builder, ptr_add(builder, place, line + LINE_BYTES - 1), L2)
    for place, line in product(places, lines):
        prefetch_line(builder, ptr_add(builder, place, line + AHEAD_BYTES))


def _tile(unpacker: Unpacker, mode: int, tokens: int) -> Any:
    """Return the inner loop, which accumulates one strip of a panel for that many tokens in registers."""
    isa, lanes, together = unpacker.isa, unpacker.isa.lanes, 1 + unpacker.integers
    element = INT if unpacker.integers else FLOAT

    def weights(builder: Any, codes: Any, starts: Any, ahead: Any, table: Any, scales: Any) -> list[Any]:
        places, following = (
            [builder.gep(codes, [builder.load(ptr_add(builder, rows, each))]) for each in range(together)]
            for rows in (starts, ahead)
        )
        _prefetch(builder, unpacker, places, following)
        if unpacker.integers:
            return unpacker.paired_shorts(builder, places[0], places[1], table)
        return unpacker.floats(builder, places[0], table, scales)

    def add_product(builder: Any, total: Any, value: Any, factor: Any) -> Any:
        if unpacker.integers:
            return isa.opaque(builder, isa.add_pair_products(builder, total, cast(builder, value, SHORT), factor), True)
        return multiply_add(builder, value, factor, total)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, starts, steps, codebook, panel, scales, stride, token_stride = unpack_tuple(builder, args[0])
        table = unpacker.table(builder, codebook)
        places = [ptr_add(builder, args[2], each * lanes) for each in range(tokens * VECTORS)]
        sums = [alloca_with_value(builder, load(builder, place, element, lanes)) for place in places]

        def add_step(step: Any) -> None:
            kept = ptr_add(builder, panel, step, unpacker.strip + lanes * unpacker.integers)
            after = ptr_add(builder, kept, unpacker.strip)  # In integer mode, the scales follow a step's weights.
            if mode == FROM_PANEL and unpacker.integers:
                own = load(builder, after, INT, lanes)
            else:
                own = cast(builder, isa.load_spread(builder, builder.gep(scales, [builder.mul(step, stride)])), element)
            if mode == UNPACK and unpacker.integers:
                store(builder, after, own)
            inputs = (ptr_add(builder, ptr_add(builder, args[1], step), token_stride, token) for token in range(tokens))
            factors = [broadcast(builder, load(builder, each, element), lanes) for each in inputs]
            if unpacker.integers:
                scaled = partial(isa.multiply_high, builder, cast(builder, own, SHORT))
                factors = [scaled(cast(builder, each, SHORT)) for each in factors]
            if mode != FROM_PANEL:
                rows = ptr_add(builder, starts, step, together)
                values = weights(builder, codes, rows, ptr_add(builder, rows, steps, together), table, own)
            for index in range(VECTORS):  # One vector at a time, or the accumulators would spill.
                place = ptr_add(builder, kept, index * lanes)
                value = load(builder, place, element, lanes) if mode == FROM_PANEL else values[index]
                if mode == UNPACK:
                    store(builder, place, value)
                for total, factor in zip(sums[index::VECTORS], factors, strict=True):
                    builder.store(add_product(builder, builder.load(total), value, factor), total)

        unrolled = SHALLOW // 2 if mode == FROM_PANEL and unpacker.integers else 1
        with for_range(builder, builder.udiv(steps, steps.type(unrolled))) as loop:
            for each in range(unrolled):
                add_step(builder.add(builder.mul(loop.index, steps.type(unrolled)), steps.type(each)))
        for place, total in zip(places, sums, strict=True):
            store(builder, place, builder.load(total))

    return intrinsic(lambda typing, strip, factors, sums: (types.void(strip, factors, sums), build))


def _integer_gemv(unpacker: Unpacker) -> Any:
    """Return the loop over a whole panel for one token, whose inputs are already folded into the scales.

    Decode spends most of its time here, and is limited by compute as much as by memory bandwidth.
    """
    isa, half = unpacker.isa, SHALLOW // 2

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not unpacker.integers:  # Numba compiles this call even though it never runs.
            return
        (codes, starts, codebook, scales, stride), (strips, count, sums) = (
            unpack_tuple(builder, args[0]),
            args[1:],
        )
        table = unpacker.table(builder, codebook)
        rows = [builder.load(ptr_add(builder, starts, row)) for row in range(SHALLOW)]
        with for_range(builder, count) as loop:
            column = builder.load(ptr_add(builder, strips, loop.index))
            strip = ptr_add(builder, codes, builder.lshr(column, column.type(3)), unpacker.bits)
            own = ptr_add(builder, scales, builder.lshr(column, column.type(_GROUP_BITS)))
            places, ahead = [builder.gep(strip, [row]) for row in rows], ptr_add(builder, starts, SHALLOW)
            if unpacker.strip * unpacker.bits <= 4 * LINE_BYTES:  # A cache line covers two strips, so rows alternate.
                turn = ptr_add(builder, ahead, builder.and_(loop.index, column.type(1)), half)
                for row in (builder.load(ptr_add(builder, turn, each)) for each in range(half)):
                    prefetch_line(builder, ptr_add(builder, builder.gep(strip, [row]), LINE_BYTES - 1))
            else:
                following = [
                    builder.gep(strip, [builder.load(ptr_add(builder, ahead, each))]) for each in range(SHALLOW)
                ]
                _prefetch(builder, unpacker, places, following)
            first = ptr_add(builder, sums, loop.index, unpacker.strip)
            targets = [ptr_add(builder, first, each * isa.lanes) for each in range(VECTORS)]
            totals = [load(builder, each, INT, isa.lanes) for each in targets]
            for step in range(half):
                factor = cast(builder, isa.load_spread(builder, ptr_add(builder, own, stride, step)), SHORT)
                values = unpacker.paired_shorts(builder, places[2 * step], places[2 * step + 1], table)
                pairs = zip(totals, values, strict=True)
                totals = [isa.opaque(builder, isa.add_pair_products(builder, *pair, factor), True) for pair in pairs]
            for target, total in zip(targets, totals, strict=True):
                store(builder, target, total)

    return intrinsic(lambda typing, a, b, c, d: (types.void(a, b, types.intp, d), build))


def _widen_scales(unpacker: Unpacker, of_one_token: bool) -> Any:
    """Return an intrinsic that stores one register of a step's scales, in fp32 or times a per-row factor in int16.

    With `of_one_token`, the scales are also multiplied by that token's pair of inputs.
    """
    isa, lanes = unpacker.isa, unpacker.isa.lanes

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first, second, first_factor, second_factor, inputs, group, target = args
        scales = unpacker.scales(builder, first, group, lanes)
        if unpacker.integers:
            words, rounder = ir.VectorType(INT, lanes), scales.type(float(ROUNDER))
            both = (scales, first_factor), (unpacker.scales(builder, second, group, lanes), second_factor)
            low, high = (
                cast(builder, multiply_add(builder, a, broadcast(builder, b, lanes), rounder), INT) for a, b in both
            )
            scales = builder.or_(builder.and_(low, words(0xFFFF)), builder.shl(high, words(16)))
            if of_one_token:
                scales = isa.multiply_high(
                    builder, *(cast(builder, x, SHORT) for x in (scales, broadcast(builder, inputs, lanes)))
                )
        store(builder, target, scales)

    return intrinsic(lambda typing, a, b, c, d, e, f, g: (types.void(a, b, c, d, e, types.intp, g), build))


@cache
def input_sparse(unpacker: Unpacker) -> Callable[..., int]:
    """Return the locator of the worker that writes a thread's partial sums to scratch, as [strips, tokens, strip]."""
    integers, packed, grouped, bits = unpacker.integers, unpacker.packed, unpacker.grouped, unpacker.bits
    lanes, width, together = unpacker.isa.lanes, unpacker.strip, 1 + integers
    most = (unpacker.isa.registers - 8) // VECTORS  # The tokens whose accumulators fit in registers.
    direct = min(2, most)
    one, two, unpack = (
        _tile(unpacker, FROM_MEMORY, 1),
        _tile(unpacker, FROM_MEMORY, direct),
        _tile(unpacker, UNPACK, direct),
    )
    widen_scales, widen_for_one = _widen_scales(unpacker, False), _widen_scales(unpacker, True)
    gemv, dots, by_dots = _integer_gemv(unpacker), unpacker.dots, strip_products(unpacker)
    later_one, later_two, later_most = (_tile(unpacker, FROM_PANEL, count) for count in (1, direct, most))

    def multiply(thread: int, matrix: MatrixArguments, scratch: Scratch, y: np.ndarray, mode: int) -> None:
        tokens, strips, codebook = len(y), matrix.strips, at(matrix.codebook, 0)
        own, sums, starts, factors = (
            scratch.local[thread],
            scratch.sums[thread],
            scratch.starts[thread],
            scratch.factors[thread],
        )
        # A deep panel loads and stores the accumulators less often, and a shallow one streams from memory faster.
        depth = SHALLOW if tokens <= direct else DEPTH // 2 if tokens <= 6 else DEPTH
        steps, spacing, inverses = depth // together, factors.shape[1], scratch.inverse_scales[thread]
        stride, block = (strips[-1] + width) // GROUP + lanes, max(1, BLOCK_SUMS // (tokens * width))
        count, unclaimed = claim_rows(matrix, scratch, thread, tokens, depth, 0, scratch.bounds[-1])
        for low in range(0, len(strips), block):
            high, first = min(low + block, len(strips)), -depth
            for index in range(np.uint64(low * tokens * width), np.uint64(high * tokens * width)):
                sums[index] = 0
            while (first := first + depth) < count:
                if unclaimed and first + depth >= count:  # Claim the next panel early, to prefetch it.
                    count, unclaimed = claim_rows(matrix, scratch, thread, tokens, depth, count, unclaimed)
                inputs = first // together
                for step in range(steps if packed else 0):
                    a, b = first + together * step, first + together * step + together - 1
                    row_a, row_b, pair = (
                        at(matrix.rows, starts[a]),
                        at(matrix.rows, starts[b]),
                        factors[0, inputs + step],
                    )
                    next_a, next_b, of_a, of_b = starts[a + depth], starts[b + depth], inverses[a], inverses[b]
                    for start in next_a, next_b:
                        prefetch(at(matrix.rows, start))
                        prefetch(at(matrix.rows, start + matrix.header + LINE_BYTES // 2 - 1))
                    for group in range(strips[low] >> _GROUP_BITS, strips[high - 1] + width >> _GROUP_BITS, lanes):
                        target = at(own, _SCALES + step * stride + group)
                        if tokens == 1 and not dots:
                            widen_for_one(row_a, row_b, of_a, of_b, pair, group, target)
                        else:
                            widen_scales(row_a, row_b, of_a, of_b, pair, group, target)
                        if grouped:
                            prefetch(at(matrix.rows, next_a + 2 * (group + lanes)))
                            prefetch(at(matrix.rows, next_b + 2 * (group + lanes)))
                if integers and tokens == 1 and not dots:
                    panel = at(matrix.rows, matrix.header), at(starts, first), codebook, at(own, _SCALES), stride
                    gemv(panel, at(strips, low), high - low, at(sums, low * width))
                    continue
                for index in range(np.uint64(low), np.uint64(high)):
                    column, start = strips[index], np.intp(index) * tokens * width
                    codes = at(matrix.rows, matrix.header + (column * bits >> 3))
                    scales = at(own, _SCALES + (column >> _GROUP_BITS))
                    strip = codes, at(starts, first), steps, codebook, at(own, 0), scales, stride, spacing
                    if dots:
                        by_dots(strip, at(factors, inputs), at(sums, start), tokens, index)
                        continue
                    if tokens == 1 and not integers:
                        one(strip, at(factors, inputs), at(sums, start))
                        continue
                    if direct > 1 and tokens == direct:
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

    return locator(multiply, f"input_sparse_{unpacker.name}", f"the input-sparse {unpacker.encoding.name} matmul")
