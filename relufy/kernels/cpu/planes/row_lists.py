"""The GEMV's lists of the rows that a token reads. They are cut into *runs*, each within one plane and one group."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.bit_planes import INPUT_GROUP, PLANES
from relufy.kernels.cpu.llvm import (
    BYTE,
    INT,
    SHORT,
    at,
    broadcast,
    call,
    helper,
    load,
    ptr_add,
    store,
)
from relufy.kernels.cpu.planes.arguments import PlaneScratch
from relufy.kernels.cpu.planes.decoding import QUAD
from relufy.kernels.cpu.planes.inputs import MASKS, input_index
from relufy.kernels.cpu.workers import WORD
from relufy.numba_internals import alloca_with_value, for_range, unpack_tuple

RUN_ROWS = 2 * QUAD  # The rows of a plane that are streamed at once. More would collide in the L1 cache.
_AT_ONCE = 16


@intrinsic
def _list_plane(typing: Any, token: Any, count: Any, least: Any, spacing: Any, lists: Any) -> Any:
    """List the offsets and inputs of those of `count` rows whose mask is above `least`, and return their number.

    `count` is rounded up to _AT_ONCE, for which the masks are padded with zeros. The list is followed by a run of
    rows with zero inputs, which repeat its last row so that they are in the cache.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (masks, inputs), (start, stride) = unpack_tuple(builder, args[0]), unpack_tuple(builder, args[3])
        entries, rows, factors = unpack_tuple(builder, args[4])
        words, wide = ir.VectorType(INT, _AT_ONCE), ir.VectorType(WORD, _AT_ONCE)
        listed, least = alloca_with_value(builder, WORD(0)), broadcast(builder, builder.trunc(args[2], BYTE), _AT_ONCE)
        builder.store(INT(0), entries)
        with for_range(builder, _vectors(builder, args[1])) as loop:
            first = builder.mul(loop.index, WORD(_AT_ONCE))
            own_masks, own_inputs = (
                load(builder, builder.gep(each, [first]), BYTE, _AT_ONCE) for each in (masks, inputs)
            )
            indices = builder.add(broadcast(builder, builder.trunc(first, INT), _AT_ONCE), words(list(range(_AT_ONCE))))
            packed = builder.or_(builder.shl(indices, words(8)), builder.zext(own_inputs, words))
            read = builder.icmp_unsigned(">", own_masks, least)
            kept = call(
                builder, f"llvm.experimental.vector.compress.v{_AT_ONCE}i32", words, packed, read, words(ir.Undefined)
            )
            store(builder, builder.gep(entries, [before := builder.load(listed)]), kept)
            added = call(builder, "llvm.ctpop.i16", SHORT, builder.bitcast(read, SHORT))
            builder.store(builder.add(before, builder.zext(added, WORD)), listed)
        total = builder.load(listed)
        last = builder.select(builder.icmp_signed(">", total, WORD(0)), builder.sub(total, WORD(1)), WORD(0))
        padding = builder.and_(builder.load(builder.gep(entries, [last])), INT(0xFF00))
        store(builder, builder.gep(entries, [total]), broadcast(builder, padding, RUN_ROWS))
        with for_range(builder, _vectors(builder, builder.add(total, WORD(RUN_ROWS - 1)))) as loop:
            own = load(builder, ptr_add(builder, entries, loop.index, _AT_ONCE), INT, _AT_ONCE)
            offsets = builder.mul(builder.lshr(own, words(8)), broadcast(builder, builder.trunc(stride, INT), _AT_ONCE))
            offsets = builder.add(builder.zext(offsets, wide), broadcast(builder, start, _AT_ONCE))
            store(builder, ptr_add(builder, rows, loop.index, _AT_ONCE), offsets)
            store(
                builder,
                ptr_add(builder, factors, loop.index, _AT_ONCE),
                builder.trunc(own, ir.VectorType(BYTE, _AT_ONCE)),
            )
        return total

    return types.intp(token, types.intp, types.intp, spacing, lists), build


def _vectors(builder: Any, count: Any) -> Any:
    return builder.udiv(builder.add(count, WORD(_AT_ONCE - 1)), WORD(_AT_ONCE))


@helper()
def list_runs(
    scratch: PlaneScratch, thread: int, codes: np.ndarray, top: int, span: tuple[int, int], count: int
) -> int:
    """Append the rows in `span` that the token reads to a thread's `count` runs, and return the new count.

    `top` is the first row of the token's expert.
    """
    (planes, height, row_bytes), row = codes.shape, span[0]
    rows, inputs = scratch.listed_rows[thread], scratch.listed_inputs[thread]
    multipliers, ends = scratch.run_multipliers[thread], scratch.run_ends[thread]
    while row < span[1]:
        group, start = row // INPUT_GROUP, input_index(row, 0, 1)
        size, token = (
            min(span[1], (group + 1) * INPUT_GROUP) - row,
            (at(scratch.masks, start), at(scratch.inputs, start)),
        )
        for plane in range(planes):
            lists = at(scratch.entries[thread], 0), at(rows, count * RUN_ROWS), at(inputs, count * RUN_ROWS)
            listed = _list_plane(
                token, size, MASKS[plane], ((plane * height + top + row) * row_bytes, row_bytes), lists
            )
            for first in range(0, listed, RUN_ROWS):
                multipliers[np.uint64(count)] = scratch.multipliers[group, 0] << 2 * (PLANES - 1 - plane)
                ends[np.uint64(count)], count = first + RUN_ROWS >= listed, count + 1
        row += size
    return count
