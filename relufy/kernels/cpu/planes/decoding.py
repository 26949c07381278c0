"""Decoding planes in registers, for four rows (a *quad*) and one register of each plane (a *strip*) at a time.

The rows are interleaved, so that each 32-bit lane holds four rows of one column, as an int8 dot product takes them.
Those instructions multiply unsigned by signed bytes, so the kernels add up codes, and convert the sums to levels.
"""

from collections.abc import Iterator
from typing import Any

from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.llvm import BYTE, SHORT, cast, load, shuffle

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


def _interleave(builder: Any, rows: list[Any]) -> list[Any]:
    """Interleave four rows byte by byte. Nothing crosses a 128-bit lane, so each step is one instruction."""
    upper, lower = _zip(builder, *rows[:2]), _zip(builder, *rows[2:])
    pairs = ([cast(builder, each, SHORT) for each in pair] for pair in zip(upper, lower, strict=True))
    return [cast(builder, each, BYTE) for pair in pairs for each in _zip(builder, *pair)]


def _zip(builder: Any, first: Any, second: Any) -> list[Any]:
    count, lane = first.type.count, 128 // first.type.element.width
    lower = [start + at + row for start in range(0, count, lane) for at in range(lane // 2) for row in (0, count)]
    return [shuffle(builder, first, [each + half for each in lower], second) for half in (0, lane // 2)]
