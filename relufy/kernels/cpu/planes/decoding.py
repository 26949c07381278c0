"""Decoding planes in registers, for a few rows and one register of each (a *strip*) at a time, and adding the products.

The rows are interleaved, so that each lane holds a pair or a *quad* of rows of one column, as a dot product takes them.
Those instructions multiply unsigned by signed bytes, so the kernels add up codes, and convert the sums to levels.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.llvm import BYTE, INT, SHORT, broadcast, cast, load, shuffle, store

QUAD = 4
VECTORS = 16  # The accumulators of a strip. Each 128 bits of them cover one Hadamard block.


def strip_columns(isa: Generic) -> int:
    return VECTORS * isa.lanes


def decode_quad(builder: Any, isa: Generic, shift: int, rows: list[Any]) -> Iterator[Any]:
    """Yield a plane's bits, at that `shift`, as VECTORS byte vectors, given the address of its strip in each row.

    Within a block, lane `e` of vector `4 * word + quarter` is column `16 * quarter + 4 * word + e`.
    """
    for word in _interleave(builder, [load(builder, each, BYTE, 4 * isa.lanes) for each in rows]):
        shorts = cast(builder, word, SHORT)  # x86 cannot shift bytes.
        for quarter in range(4):
            distance = shift - 2 * quarter
            moved = (builder.shl if distance > 0 else builder.lshr)(shorts, shorts.type(abs(distance)))
            yield cast(builder, builder.and_(moved, shorts.type(0x0303 << shift)), BYTE)


def zero_products(isa: Generic) -> Any:
    """Return an empty accumulator for `add_byte_products`."""
    return ir.VectorType(ir.IntType(8 * isa.lane_bytes), 4 * isa.lanes // isa.lane_bytes)(None)


def add_scaled(builder: Any, isa: Generic, sums: Any, products: Any, multiplier: Any) -> None:
    """Add an accumulator times a multiplier to the int32 `sums` in memory. Two int16 lanes go to the same sum."""
    factors = broadcast(builder, builder.trunc(multiplier, products.type.element), products.type.count)
    before = load(builder, sums, INT, isa.lanes)
    if products.type.element == SHORT:
        store(builder, sums, isa.add_pair_products(builder, before, products, factors))
    else:
        store(builder, sums, builder.add(before, builder.mul(products, factors)))


def _interleave(builder: Any, rows: list[Any]) -> list[Any]:
    """Interleave four rows byte by byte. Nothing crosses a 128-bit lane, so each step is one instruction."""
    upper, lower = zip_lanes(builder, *rows[:2]), zip_lanes(builder, *rows[2:])
    pairs = ([cast(builder, each, SHORT) for each in pair] for pair in zip(upper, lower, strict=True))
    return [cast(builder, each, BYTE) for pair in pairs for each in zip_lanes(builder, *pair)]


def zip_lanes(builder: Any, first: Any, second: Any) -> list[Any]:
    count, lane = first.type.count, 128 // first.type.element.width
    lower = [start + at + row for start in range(0, count, lane) for at in range(lane // 2) for row in (0, count)]
    return [shuffle(builder, first, [each + half for each in lower], second) for half in (0, lane // 2)]
