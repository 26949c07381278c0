"""The inner loops for an instruction set that multiplies bytes, four to a sum, as ARM's does.

Inputs keep their 16 bits: each is two digits of int8, and the high digits' sum is shifted before the low ones join it.
So the sums are as exact as those of int16.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.llvm import BYTE, INT, LINE_BYTES, SHORT, cast, fetch, past, prefetch_line, put, shuffle
from relufy.kernels.cpu.unpacking import VECTORS, Unpacker

WORDS = ir.VectorType(INT, 4)
ROWS = 8  # The registers hold a group of each, while all the tokens pass.


def digits(builder: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Return the high and the low digits of two vectors of int16. The low one has a sign, so the high one rounds."""
    raised = [cast(builder, builder.add(each, each.type(128)), BYTE) for each in (first, second)]
    low = shuffle(builder, cast(builder, first, BYTE), range(0, 32, 2), cast(builder, second, BYTE))
    return shuffle(builder, raised[0], range(1, 32, 2), raised[1]), low


def dot(unpacker: Unpacker, builder: Any, weights: list[Any], high: list[Any], low: list[Any]) -> Any:
    """Return the sums of the weights' products with those digits. Each is a vector, and any lane that is meant."""
    total = WORDS(None)
    for place, each in enumerate((high, low)):
        total = builder.shl(total, WORDS(8)) if place else total
        for vector, digit in zip(weights, each, strict=True):
            total = unpacker.isa.add_dot_products(builder, total, vector, *digit)
    return total


def group_products(unpacker: Unpacker, builder: Any, weights: list[Any], inputs: Any) -> Any:
    """For the output-sparse kernel: return four sums that add up to a row's group times the int16 at `inputs`."""
    shorts = [fetch(builder, past(builder, inputs, 4 * each), SHORT, 8) for each in range(4)]
    high, low = zip(digits(builder, *shorts[:2]), digits(builder, *shorts[2:]), strict=True)
    return dot(unpacker, builder, weights, [(each,) for each in high], [(each,) for each in low])


def strip_products(unpacker: Unpacker) -> Any:
    """For the input-sparse kernel: return the loop that adds a panel's strip to the sums of any number of tokens."""
    isa, line_strips = unpacker.isa, 2 if unpacker.bits == 8 else LINE_BYTES // (GROUP // 2)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not unpacker.dots:
            return
        codes, starts, steps, codebook, _, scales, stride, token_stride = cgutils.unpack_tuple(builder, args[0])
        (factors, sums, tokens, index), table = args[1:], unpacker.table(builder, codebook)
        with cgutils.for_range(builder, builder.udiv(steps, steps.type(ROWS // 2))) as part:
            rows, step = past(builder, starts, part.index, ROWS), builder.mul(part.index, steps.type(ROWS // 2))
            places = [builder.gep(codes, [builder.load(past(builder, rows, each))]) for each in range(ROWS)]
            # A line lasts several strips, so the next panel's rows take turns to be fetched.
            turn = builder.and_(index, index.type(line_strips - 1))
            ahead = past(builder, past(builder, rows, steps, 2), turn, ROWS // line_strips)
            for each in range(ROWS // line_strips):
                row = builder.gep(codes, [builder.load(past(builder, ahead, each))])
                prefetch_line(builder, past(builder, row, LINE_BYTES - 1))
            halves = unpacker.bytes(builder, places[:4], table), unpacker.bytes(builder, places[4:], table)
            own, first = WORDS(None), builder.gep(scales, [builder.mul(step, stride)])
            for pair in range(ROWS // 2):
                own = builder.insert_element(own, fetch(builder, past(builder, first, stride, pair), INT), INT(pair))
            with cgutils.for_range(builder, tokens) as token:
                inputs = builder.gep(factors, [builder.add(step, builder.mul(token.index, token_stride))])
                scaled = isa.multiply_high(builder, cast(builder, own, SHORT), fetch(builder, inputs, SHORT, ROWS))
                high, low = ([(each, 0), (each, 1)] for each in digits(builder, scaled, scaled))
                for vector in range(VECTORS):
                    place = past(builder, past(builder, sums, token.index, GROUP), 4 * vector)
                    added = dot(unpacker, builder, [half[vector] for half in halves], high, low)
                    put(builder, place, builder.add(fetch(builder, place, INT, 4), added))

    return intrinsic(lambda typing, a, b, c, d, e: (types.void(a, b, c, types.intp, types.intp), build))
