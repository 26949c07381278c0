"""The inner loops for several tokens: unpack a strip of rows into the cache once, and multiply tiles of tokens by it.

A code that is cut to a depth is the whole code with its low bits cleared. So tokens that read the rows to different
depths share the unpacked codes, and each applies its own masks.
"""

from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from relufy.formats.bit_planes import INPUT_GROUP, PLANES, STEP_ROWS, plane_shift
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import BYTE, INT, at, broadcast, cast, load, ptr_add, store
from relufy.kernels.cpu.planes.arguments import TILE_TOKENS, PlaneScratch
from relufy.kernels.cpu.planes.decoding import QUAD, VECTORS, add_scaled, decode_quad, strip_columns, zero_products
from relufy.kernels.cpu.planes.inputs import input_index
from relufy.kernels.cpu.planes.outputs import strip_start
from relufy.kernels.cpu.planes.prefetching import FRACTION_BITS, prefetch_step, rolled_loop
from relufy.numba_internals import alloca_with_value, unpack_tuple

MASKED_TOKENS = 4  # In a tile with masks, which take registers.


def _tile_vectors(isa: Generic) -> int:
    """Return a tile's accumulators for each token."""
    return 4 if isa.registers > 16 else 2


def _unpack(isa: Generic, depth: int) -> Any:
    """Return the intrinsic that unpacks a strip into [tiles across the strip, INPUT_GROUP / QUAD, vectors]."""
    vectors, size = _tile_vectors(isa), 4 * isa.lanes

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (strip, offsets, unpacked), rows, schedule = unpack_tuple(builder, args[0]), args[1], args[2]
        position = alloca_with_value(builder, args[3])
        with rolled_loop(builder, rows, QUAD) as first:
            prefetch_step(builder, schedule, position)
            own, target = (
                ptr_add(builder, offsets, first, PLANES),
                ptr_add(builder, unpacked, first, vectors * isa.lanes),
            )
            starts = [
                [builder.load(ptr_add(builder, own, row * PLANES + plane)) for row in range(QUAD)]
                for plane in range(depth)
            ]
            planes = [
                decode_quad(builder, isa, plane_shift(plane), [builder.gep(strip, [row]) for row in each])
                for plane, each in enumerate(starts)
            ]
            for index, bits in enumerate(zip(*planes, strict=True)):
                tile, vector = divmod(index, vectors)
                store(
                    builder,
                    ptr_add(builder, target, (tile * INPUT_GROUP // QUAD * vectors + vector) * size),
                    reduce(builder.or_, bits),
                )
        return builder.load(position)

    return intrinsic(
        lambda typing, a, rows, schedule, position: (types.intp(a, types.intp, schedule, types.intp), build)
    )


def _add_tile(isa: Generic, tokens: int, masked: bool) -> Any:
    """Return the inner loop, which adds the products of some rows of a group to a tile of the sums."""
    vectors, lanes = _tile_vectors(isa), isa.lanes
    tile = list(product(range(tokens), range(vectors)))

    def add_quad(builder: Any, totals: dict[Any, Any], codes: Any, inputs: Any, masks: Any, quad: int) -> None:
        def word(place: Any, token: int) -> Any:
            own = ptr_add(builder, place, token * INPUT_GROUP + quad * QUAD)
            return broadcast(builder, load(builder, own, INT), lanes)

        starts = range(quad * vectors * 4 * lanes, (quad + 1) * vectors * 4 * lanes, 4 * lanes)
        whole = [load(builder, ptr_add(builder, codes, start), BYTE, 4 * lanes) for start in starts]
        for token in range(tokens):
            factors, mask = word(inputs, token), cast(builder, word(masks, token), BYTE)
            for vector, own in enumerate(whole):
                read = builder.and_(own, mask) if masked else own
                added = isa.add_byte_products(builder, builder.load(totals[token, vector]), read, factors)
                builder.store(isa.opaque(builder, added, True), totals[token, vector])

    def flush(builder: Any, totals: dict[Any, Any], multipliers: Any, sums: Any, stride: Any) -> None:
        for token in range(tokens):
            multiplier, own = builder.load(ptr_add(builder, multipliers, token)), ptr_add(builder, sums, stride, token)
            for vector in range(vectors):
                total = builder.load(totals[token, vector])
                add_scaled(builder, isa, ptr_add(builder, own, vector * lanes), total, multiplier)
                builder.store(zero_products(isa), totals[token, vector])

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (codes, inputs, masks, multipliers, sums), (rows, stride) = (unpack_tuple(builder, each) for each in args[:2])
        position = alloca_with_value(builder, args[3])
        totals = {each: alloca_with_value(builder, zero_products(isa)) for each in tile}
        with rolled_loop(builder, rows, STEP_ROWS) as first:
            prefetch_step(builder, args[2], position)
            own = (
                ptr_add(builder, codes, first, vectors * lanes),
                builder.gep(inputs, [first]),
                builder.gep(masks, [first]),
            )
            for quad in range(STEP_ROWS // QUAD):
                add_quad(builder, totals, *own, quad)
            if isa.lane_bytes < QUAD:  # An int16 lane holds the products of only one step.
                flush(builder, totals, multipliers, sums, stride)
        if isa.lane_bytes == QUAD:
            flush(builder, totals, multipliers, sums, stride)
        return builder.load(position)

    return intrinsic(lambda typing, a, b, schedule, position: (types.intp(a, b, schedule, types.intp), build))


@cache
def panel_adder(isa: Generic) -> Any:
    vectors, width, lanes = _tile_vectors(isa), strip_columns(isa), isa.lanes
    unpack_1, unpack_2, unpack_3 = (_unpack(isa, depth) for depth in (1, 2, 3))
    add_plain = _add_tile(isa, TILE_TOKENS, False)
    add_masked, add_pair = _add_tile(isa, MASKED_TOKENS, True), _add_tile(isa, 2, True)

    def add_panel(
        thread: int, scratch: PlaneScratch, codes: np.ndarray, rows: Any, strips: Any, tokens: Any, lines: int
    ) -> None:
        """Add a panel of rows to a thread's sums, [tokens, strips, strip], and meanwhile prefetch its listed `lines`.

        `rows` is the panel's first row in its expert and its count, and the thread's `offsets` locate them. `strips` is
        a range. `tokens` is a range, then the end of those that need masks, and then the count in the whole matmul.
        """
        unpacked, sums, offsets = scratch.unpacked[thread], scratch.sums[thread], scratch.offsets[thread]
        (low, high), (first, stop, masked, count), padded = strips, tokens, rows[1] + -rows[1] % STEP_ROWS
        multipliers, start = scratch.multipliers[rows[0] // INPUT_GROUP], input_index(rows[0], 0, count)
        masked, stride = max(first, min(masked, stop)), (high - low) * width
        # This never counts too few, so prefetching stays within the list.
        tiles = (masked - first + MASKED_TOKENS - 1) // MASKED_TOKENS + (stop - masked + TILE_TOKENS - 1) // TILE_TOKENS
        steps = (high - low) * padded // STEP_ROWS * (STEP_ROWS // QUAD + VECTORS // vectors * tiles)
        schedule, position = (at(codes, 0), at(scratch.lines[thread], 0), (lines << FRACTION_BITS) // steps), 0
        for strip in range(low, high):
            sources = at(codes, strip_start(codes, strip, width)), at(offsets, 0), at(unpacked, 0)
            if len(codes) == 3:
                position = unpack_3(sources, padded, schedule, position)
            elif len(codes) == 2:
                position = unpack_2(sources, padded, schedule, position)
            else:
                position = unpack_1(sources, padded, schedule, position)
            for column in range(0, width, vectors * lanes):
                token = first
                while token < stop:
                    own, totals = start + token * INPUT_GROUP, (token - first) * stride + (strip - low) * width + column
                    inputs, masks = at(scratch.inputs, own), at(scratch.masks, own)
                    operands = (
                        at(unpacked, column * INPUT_GROUP),
                        inputs,
                        masks,
                        at(multipliers, token),
                        at(sums, totals),
                    )
                    if stop - token <= 2:
                        token, position = stop, add_pair(operands, (padded, stride), schedule, position)
                    elif token < masked or stop - token < TILE_TOKENS - 1:
                        token, position = (
                            token + MASKED_TOKENS,
                            add_masked(operands, (padded, stride), schedule, position),
                        )
                    else:
                        token, position = (
                            token + TILE_TOKENS,
                            add_plain(operands, (padded, stride), schedule, position),
                        )

    return helper_for(isa, add_panel)
