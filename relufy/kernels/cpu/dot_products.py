"""The inner loops for instruction sets with a four-way int8 dot product, such as ARM's SDOT.

Inputs keep 16 bits of precision: each is split into two int8 digits, and the sum for the high digits is shifted before
the low digits are added. The sums are therefore as exact as with int16.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.weight_formats import GROUP
from relufy.kernels.cpu.llvm import BYTE, INT, LINE_BYTES, SHORT, cast, load, prefetch_line, ptr_add, shuffle, store
from relufy.kernels.cpu.unpacking import VECTORS, Unpacker
from relufy.numba_internals import (
    for_range,
    unpack_tuple,
)

WORDS = ir.VectorType(INT, 4)
ROWS = 8  # One group of each of these rows stays in registers during the loop over tokens.


def digits(builder: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Split two int16 vectors into high and low int8 digits. The low digit is signed, so the high one is rounded."""
    raised = [cast(builder, builder.add(each, each.type(128)), BYTE) for each in (first, second)]
    low = shuffle(builder, cast(builder, first, BYTE), range(0, 32, 2), cast(builder, second, BYTE))
    return shuffle(builder, raised[0], range(1, 32, 2), raised[1]), low


def dot(unpacker: Unpacker, builder: Any, weights: list[Any], high: list[Any], low: list[Any]) -> Any:
    """Return the dot products of the weights and the digits. Each digit is a tuple of a vector and an optional lane."""
    total = WORDS(None)
    for place, each in enumerate((high, low)):
        total = builder.shl(total, WORDS(8)) if place else total
        for vector, digit in zip(weights, each, strict=True):
            total = unpacker.isa.add_dot_products(builder, total, vector, *digit)
    return total


def group_products(unpacker: Unpacker, builder: Any, weights: list[Any], inputs: Any) -> Any:
    """For the output-sparse kernel, return four partial sums of a row's group times the int16 values at `inputs`."""
    shorts = [load(builder, ptr_add(builder, inputs, 4 * each), SHORT, 8) for each in range(4)]
    high, low = zip(digits(builder, *shorts[:2]), digits(builder, *shorts[2:]), strict=True)
    return dot(unpacker, builder, weights, [(each,) for each in high], [(each,) for each in low])


def strip_products(unpacker: Unpacker) -> Any:
    """For the input-sparse kernel, return the loop that accumulates one strip of a panel for any number of tokens."""
    isa, line_strips = unpacker.isa, 2 if unpacker.bits == 8 else LINE_BYTES // (GROUP // 2)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not unpacker.dots:
            return
        codes, starts, steps, codebook, _, scales, stride, token_stride = unpack_tuple(builder, args[0])
        (factors, sums, tokens, index), table = args[1:], unpacker.table(builder, codebook)
        with for_range(builder, builder.udiv(steps, steps.type(ROWS // 2))) as part:
            rows, step = ptr_add(builder, starts, part.index, ROWS), builder.mul(part.index, steps.type(ROWS // 2))
            places = [builder.gep(codes, [builder.load(ptr_add(builder, rows, each))]) for each in range(ROWS)]
            # A cache line covers several strips, so the next panel's rows are prefetched in rotation.
            turn = builder.and_(index, index.type(line_strips - 1))
            ahead = ptr_add(builder, ptr_add(builder, rows, steps, 2), turn, ROWS // line_strips)
            for each in range(ROWS // line_strips):
                row = builder.gep(codes, [builder.load(ptr_add(builder, ahead, each))])
                prefetch_line(builder, ptr_add(builder, row, LINE_BYTES - 1))
            halves = unpacker.bytes(builder, places[:4], table), unpacker.bytes(builder, places[4:], table)
            own, first = WORDS(None), builder.gep(scales, [builder.mul(step, stride)])
            for pair in range(ROWS // 2):
                own = builder.insert_element(own, load(builder, ptr_add(builder, first, stride, pair), INT), INT(pair))
            with for_range(builder, tokens) as token:
                inputs = builder.gep(factors, [builder.add(step, builder.mul(token.index, token_stride))])
                scaled = isa.multiply_high(builder, cast(builder, own, SHORT), load(builder, inputs, SHORT, ROWS))
                high, low = ([(each, 0), (each, 1)] for each in digits(builder, scaled, scaled))
                for vector in range(VECTORS):
                    place = ptr_add(builder, ptr_add(builder, sums, token.index, GROUP), 4 * vector)
                    added = dot(unpacker, builder, [half[vector] for half in halves], high, low)
                    store(builder, place, builder.add(load(builder, place, INT, 4), added))

    return intrinsic(lambda typing, a, b, c, d, e: (types.void(a, b, c, types.intp, types.intp), build))
