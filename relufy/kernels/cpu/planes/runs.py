"""The GEMV's inner loop, which adds a run of rows strip by strip, and prefetches a later run at the same rate."""

from functools import cache
from itertools import product
from typing import Any

from numba import types
from numba.extending import intrinsic

from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import BYTE, INT, LINE_BYTES, SHORT, broadcast, cast, load, prefetch_line, ptr_add, store
from relufy.kernels.cpu.planes.decoding import QUAD, add_scaled, decode_quad, zero_products, zip_lanes
from relufy.kernels.cpu.planes.row_lists import RUN_ROWS
from relufy.numba_internals import unpack_tuple


def prefetches_by_column(isa: Generic) -> bool:
    """Return whether a step prefetches one line of each row. Otherwise it takes the next lines in address order.

    The first is faster with AVX-512 on Zen 5, and the second with AVX2 on Zen 3.
    """
    return 4 * isa.lanes == LINE_BYTES


@cache
def run_adder(isa: Generic) -> Any:
    add_strip, size, by_column = _strip_adder(isa), 4 * isa.lanes, prefetches_by_column(isa)

    def add_run(codes: Any, row_bytes: int, run: Any, ahead: Any, sums: Any, pending: Any) -> None:
        """`ahead` has the listed rows of the run to prefetch, the byte to start at, and those of the run after it."""
        (rows, inputs, multiplier, is_end), (later_rows, offset, next_rows) = run, ahead
        places, span = _locate(codes, rows), row_bytes + -row_bytes % size
        for start in range(0, span, size):
            totals = _advance(sums, 4 * start), _advance(pending, 4 * start)
            add_strip(
                places,
                min(start, row_bytes - size),
                (inputs, multiplier, *totals, is_end),
                (_advance(codes, offset), later_rows),
            )
            offset += size if by_column else RUN_ROWS * size
            while offset >= span:
                offset, later_rows = offset - span, next_rows if by_column else _advance(later_rows, 1)

    return helper_for(isa, add_run)


@intrinsic
def _advance(typing: Any, place: Any, count: Any) -> Any:
    return place(place, types.intp), lambda context, builder, signature, args: ptr_add(builder, *args)


@intrinsic
def _locate(typing: Any, codes: Any, rows: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = [builder.gep(args[0], [builder.load(ptr_add(builder, args[1], row))]) for row in range(RUN_ROWS)]
        return context.make_tuple(builder, signature.return_type, places)

    return types.UniTuple(codes, RUN_ROWS)(codes, rows), build


def _strip_adder(isa: Generic) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands, (ahead, later_rows) = (unpack_tuple(builder, each) for each in args[2:])
        for line in range(RUN_ROWS * 4 * isa.lanes // LINE_BYTES):
            row, offset = (line, 0) if prefetches_by_column(isa) else (0, line * LINE_BYTES)
            start = builder.gep(ahead, [builder.load(ptr_add(builder, later_rows, row))])
            prefetch_line(builder, ptr_add(builder, start, offset))
        places = [ptr_add(builder, each, args[1]) for each in unpack_tuple(builder, args[0])]
        (_add_quads if isa.lane_bytes == QUAD else _add_pairs)(builder, isa, places, *operands)

    return intrinsic(
        lambda typing, rows, start, operands, later: (types.void(rows, types.intp, operands, later), build)
    )


def _add_quads(builder: Any, isa: Generic, places: list[Any], inputs: Any, multiplier: Any, sums: Any, *_: Any) -> None:
    firsts = range(0, RUN_ROWS, QUAD)
    quads = [decode_quad(builder, isa, 0, places[first : first + QUAD]) for first in firsts]
    factors = [broadcast(builder, load(builder, ptr_add(builder, inputs, first), INT), isa.lanes) for first in firsts]
    for index, codes in enumerate(zip(*quads, strict=True)):
        products = zero_products(isa)
        for pair in zip(codes, factors, strict=True):
            products = isa.add_byte_products(builder, products, *pair)
        add_scaled(builder, isa, ptr_add(builder, sums, index * isa.lanes), products, multiplier)


def _add_pairs(
    builder: Any, isa: Generic, places: list[Any], inputs: Any, multiplier: Any, sums: Any, pending: Any, is_end: Any
) -> None:
    """The sums stay in int16 until the plane's last run in the group. MAX_LANE_SUM makes them fit."""
    count, totals = 2 * isa.lanes, dict.fromkeys(product(range(2), range(4)), zero_products(isa))
    for first in range(0, RUN_ROWS, 2):
        factors = broadcast(builder, load(builder, ptr_add(builder, inputs, first), SHORT), count)
        rows = (load(builder, each, BYTE, 2 * count) for each in places[first : first + 2])
        for (half, both), quarter in product(enumerate(zip_lanes(builder, *rows)), range(4)):
            # An odd quarter's field is multiplied where it lies in its nibble, which saves a shift.
            nibbles = builder.lshr(shorts := cast(builder, both, SHORT), shorts.type(quarter // 2 * 4))
            codes = cast(builder, builder.and_(nibbles, shorts.type(0x0303 << quarter % 2 * 2)), BYTE)
            added = isa.add_byte_products(builder, totals[half, quarter], codes, factors)
            totals[half, quarter] = isa.opaque(builder, added, True)

    slots = {key: ptr_add(builder, pending, index * count) for index, key in enumerate(totals)}
    for (half, quarter), slot in slots.items():
        own = builder.ashr(totals[half, quarter], shorts.type(quarter % 2 * 2))
        store(builder, slot, builder.add(load(builder, slot, SHORT, count), own))
    with builder.if_then(is_end, likely=False):
        for (half, quarter), slot in slots.items():
            widened = zip_lanes(builder, load(builder, slot, SHORT, count), zero_products(isa))
            for word, own in enumerate(widened, 2 * half):
                add_scaled(builder, isa, ptr_add(builder, sums, (4 * word + quarter) * isa.lanes), own, multiplier)
            store(builder, slot, zero_products(isa))
