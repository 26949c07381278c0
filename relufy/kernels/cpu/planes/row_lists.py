"""The GEMV's lists of the rows that a token reads, and its inner loop, which adds up a *run* of them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.bit_planes import PLANES
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.llvm import BYTE, INT, SHORT, at, broadcast, call, helper, load, ptr_add, store
from relufy.kernels.cpu.planes.decoding import QUAD, VECTORS, decode_quad
from relufy.kernels.cpu.planes.inputs import MASKS
from relufy.kernels.cpu.planes.prefetching import prefetch_step
from relufy.kernels.cpu.workers import WORD
from relufy.numba_internals import alloca_with_value, for_range, unpack_tuple

_AT_ONCE = 16


@intrinsic
def _list_plane(typing: Any, token: Any, count: Any, least: Any, spacing: Any, lists: Any) -> Any:
    """List the offsets and inputs of those of `count` rows whose mask is above `least`, and return their number.

    `count` is rounded up to _AT_ONCE, for which the masks are padded with zeros. The list is followed by a quad of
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
        store(builder, builder.gep(entries, [total]), broadcast(builder, padding, QUAD))
        with for_range(builder, _vectors(builder, builder.add(total, WORD(QUAD - 1)))) as loop:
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


@helper(inline="always")
def list_quads(scratch: Any, thread: int, codes: Any, start: int, row: int, count: int, plane: int, end: int) -> int:
    """Append to a thread's list, at `end`, the rows that read a plane among `count` from `row` on. Return the quads.

    `start` is the index of the token's input for `row`.
    """
    token, row_bytes = (at(scratch.masks, start), at(scratch.inputs, start)), codes.shape[2]
    own, width = np.uint64(thread), scratch.listed_rows.shape[1]
    lists = (
        at(scratch.entries[own], 0),
        at(scratch.listed_rows, thread * width + end),
        at(scratch.listed_inputs, thread * width + end),
    )
    return (
        _list_plane(token, count, MASKS[plane], ((plane * codes.shape[1] + row) * row_bytes, row_bytes), lists)
        + QUAD
        - 1
    ) >> 2


def run_adder(isa: Generic) -> Any:
    """Return the intrinsic that adds a run to a token's sums of one strip, and returns the new prefetch position.

    A run is an entry of the scratch's `runs`, and its quads follow each other in the lists.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (strip, rows, inputs, run, sums), position = unpack_tuple(builder, args[0]), alloca_with_value(builder, args[2])
        totals = [alloca_with_value(builder, ir.VectorType(INT, isa.lanes)(None)) for _ in range(VECTORS)]
        for plane in range(PLANES):
            quads = builder.zext(builder.load(ptr_add(builder, run, plane)), WORD)
            with for_range(builder, quads) as loop:
                prefetch_step(builder, args[1], position)
                own_rows, own_inputs = (ptr_add(builder, each, loop.index, QUAD) for each in (rows, inputs))
                places = [builder.gep(strip, [builder.load(ptr_add(builder, own_rows, row))]) for row in range(QUAD)]
                factors = broadcast(builder, load(builder, own_inputs, INT), isa.lanes)
                for total, codes in zip(totals, decode_quad(builder, isa, plane, places), strict=True):
                    added = isa.add_byte_products(builder, builder.load(total), [(codes, factors)])
                    builder.store(isa.opaque(builder, added, True), total)
            rows, inputs = (ptr_add(builder, each, quads, QUAD) for each in (rows, inputs))
        multiplier = broadcast(builder, builder.load(ptr_add(builder, run, PLANES)), isa.lanes)
        for index, total in enumerate(totals):
            place, product = ptr_add(builder, sums, index * isa.lanes), builder.mul(builder.load(total), multiplier)
            store(builder, place, builder.add(load(builder, place, INT, isa.lanes), product))
        return builder.load(position)

    return intrinsic(lambda typing, operands, schedule, position: (types.intp(operands, schedule, types.intp), build))
