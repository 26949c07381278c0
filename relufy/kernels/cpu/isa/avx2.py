"""AVX2's integer instructions for 4-bit codes. In fp32 they take half as long again, and a core falls behind memory.

A register holds a pair of groups. Its codes are looked up as bytes, and multiplied by inputs that are rounded to bytes
too, eight to a scale. That adds about a fiftieth of the squared error that the 4-bit weights have already.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.isa import generic
from relufy.kernels.cpu.isa.generic import BYTE, BYTES, FLOAT, INT, fetch, look_up, put, shuffle

PAIR = 2 * GROUP
SPAN = 8  # groups whose scales fill a register; a row's scales are padded to whole spans
ROUNDED = 32  # floats of scratch memory for what `_round` gives
_WORDS, _FLOATS = ir.VectorType(INT, 8), ir.VectorType(FLOAT, 8)
_FIRST_COLUMNS = 0, 8, 16, 24, 4, 12, 20, 28  # of word 0: the low nibbles of its bytes, then the high ones
_ROUNDER = 1.5 * 2**23  # a sum with it holds a whole number in its low bits


def _dot_bytes(builder: Any, unsigned: Sequence[Any], signed: Sequence[Any]) -> Any:
    """Each word's eight products, from two registers of each kind. Four of them at a time must fit in 16 bits."""
    operands = ([builder.bitcast(each, BYTES) for each in both] for both in zip(unsigned, signed, strict=True))
    first, second = (generic.call(builder, "llvm.x86.avx2.pmadd.ub.sw", generic.SHORTS, *both) for both in operands)
    return generic.dot_shorts(builder, builder.add(first, second), generic.SHORTS(1))


def _round(builder: Any, values: Sequence[Any]) -> Any:
    """Eight vectors as two of bytes, then what undoes the levels' offset of 128, then the scale of each lane.

    The sizes of four bytes that `_dot_bytes` adds in 16 bits come to 128 at most.
    """
    sizes = [generic.call(builder, "llvm.fabs.v8f32", _FLOATS, each) for each in values]
    twos = [builder.fadd(*sizes[first : first + 2]) for first in range(0, 8, 2)]
    largest = builder.bitcast(_FLOATS(1e-30), _WORDS)
    for four in map(builder.fadd, twos[:2], twos[2:]):  # compared as integers, so that a NaN wins and shows
        largest = generic.call(builder, "llvm.smax.v8i32", _WORDS, largest, builder.bitcast(four, _WORDS))
    largest = builder.bitcast(largest, _FLOATS)
    inverse, packed = builder.fdiv(_FLOATS(126), largest), [_WORDS(0), _WORDS(0)]
    for index, value in enumerate(values):
        bits = builder.bitcast(generic.multiply_add(builder, value, inverse, _FLOATS(_ROUNDER)), _WORDS)
        byte = builder.shl(builder.and_(bits, _WORDS(255)), _WORDS(index % 4 * 8))
        packed[index // 4] = builder.or_(packed[index // 4], byte)
    offset = builder.neg(_dot_bytes(builder, 2 * [BYTES(128)], packed))
    scale = builder.bitcast(builder.fmul(largest, _FLOATS(1 / 126)), _WORDS)
    first, second = shuffle(builder, packed[0], range(16), packed[1]), shuffle(builder, offset, range(16), scale)
    return shuffle(builder, first, range(ROUNDED), second)


def _levels(builder: Any, table: Any, codes: Any) -> list[Any]:
    """Of the low nibbles and of the high ones, plus 128."""
    table = fetch(builder, table, BYTES)
    halves = codes, builder.lshr(builder.bitcast(codes, _WORDS), _WORDS(4))
    return [look_up(builder, table, builder.and_(builder.bitcast(half, BYTES), BYTES(15))) for half in halves]


def _twice(builder: Any, place: Any) -> Any:
    return shuffle(builder, fetch(builder, place, ir.VectorType(BYTE, 16)), 2 * list(range(16)))


def _codes(builder: Any, place: Any, starts: Any, lone: bool) -> list[Any]:
    """Each stream's pair of groups. A row's `lone` last group stands in for its partner, which is not there to read."""
    rows = [builder.gep(place, [start]) for start in cgutils.unpack_tuple(builder, starts)]
    return [_twice(builder, row) if lone else fetch(builder, row, BYTES) for row in rows]


def _interleave(builder: Any, first: Any, second: Any, size: int, half: int) -> Any:
    """Runs of `size` bytes from each in turn, out of one half of each group."""
    runs = [start for group in (0, 16) for start in range(group + 8 * half, group + 8 * half + 8, size)]
    order = [source + run + byte for run in runs for source in (0, 32) for byte in range(size)]
    return shuffle(builder, first, order, second)


@intrinsic
def make_table(typing: Any, levels: Any, table: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        put(builder, args[1], builder.xor(_twice(builder, args[0]), BYTES(128)))

    return types.void(levels, table), build


@intrinsic
def round_inputs(typing: Any, x: Any, rounded: Any) -> Any:
    """A pair of groups of `x`, in the order in which `_levels` gives their weights."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        inputs = fetch(builder, args[0], ir.VectorType(FLOAT, PAIR))
        columns = [[lane // 4 * GROUP + lane % 4 + first for lane in range(8)] for first in _FIRST_COLUMNS]
        put(builder, args[1], _round(builder, [shuffle(builder, inputs, each) for each in columns]))

    return types.void(x, rounded), build


@intrinsic(prefer_literal=True)
def dot_pair(typing: Any, codes: Any, scales: Any, starts: Any, table: Any, rounded: Any, sums: Any, lone: Any) -> Any:
    """To each stream's eight sums, add its weights times the rounded inputs."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, scales, starts, table, rounded, sums, _ = args
        low, high, offset, scale = (fetch(builder, builder.gep(rounded, [INT(8 * part)]), _WORDS) for part in range(4))
        for stream, each in enumerate(_codes(builder, codes, starts, lone.literal_value)):
            total = builder.add(_dot_bytes(builder, _levels(builder, table, each), (low, high)), offset)
            own = generic.fetch_fp16(builder, builder.gep(scales, [builder.extract_value(starts, stream)]), 2)
            own = shuffle(builder, own, 4 * [0] + 4 * [1])
            both = builder.fmul(own, builder.bitcast(scale, _FLOATS))
            generic.add_scaled(builder, builder.gep(sums, [INT(8 * stream)]), total, both)

    return types.void(codes, scales, starts, table, rounded, sums, lone), build


@intrinsic
def take_total(typing: Any, sums: Any) -> Any:
    """Of a stream's eight sums, which go back to zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = generic.add_lanes(builder, fetch(builder, args[0], _FLOATS))
        put(builder, args[0], _FLOATS(None))
        return total

    return types.float32(sums), build


@intrinsic
def round_factors(typing: Any, scales: Any, starts: Any, inputs: Any, rounded: Any) -> Any:
    """Each stream's input times its scales, for a span of groups."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        factors = []
        for start, value in zip(*(cgutils.unpack_tuple(builder, each) for each in args[1:3]), strict=True):
            scales = generic.fetch_fp16(builder, builder.gep(args[0], [start]), SPAN)
            factors.append(builder.fmul(scales, generic.repeat(builder, value, SPAN)))
        by_group = np.arange(ROUNDED).reshape(4, SPAN).T.flatten().tolist()
        put(builder, args[3], shuffle(builder, _round(builder, factors), by_group))

    return types.void(scales, starts, inputs, rounded), build


@intrinsic(prefer_literal=True)
def sum_pair(typing: Any, codes: Any, starts: Any, table: Any, rounded: Any, y: Any, lone: Any) -> Any:
    """To a pair of groups of `y`, add each stream's levels times its rounded factor, for `straighten` to order."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, starts, table, rounded, y, _ = args
        both = fetch(builder, rounded, _WORDS)
        *factors, offset, scale = (shuffle(builder, both, 4 * [part] + 4 * [4 + part]) for part in range(4))
        for half in range(2):
            rows = _codes(builder, codes, starts, lone.literal_value)
            twos = [_interleave(builder, rows[first], rows[first + 1], 1, half) for first in range(0, 8, 2)]
            for word in range(2):  # each lane gets one byte of this word from each of four streams
                fours = [_interleave(builder, twos[first], twos[first + 1], 2, word) for first in (0, 2)]
                for nibble, both in enumerate(zip(*(_levels(builder, table, each) for each in fours), strict=True)):
                    place = builder.gep(y, [INT(8 * (4 * half + 2 * word + nibble))])
                    total = builder.add(_dot_bytes(builder, both, factors), offset)
                    generic.add_scaled(builder, place, total, builder.bitcast(scale, _FLOATS))

    return types.void(codes, starts, table, rounded, y, lone), build


@intrinsic
def straighten(typing: Any, y: Any) -> Any:
    """From the order of `sum_pair`, which is [word, nibble, group, byte], to that of the columns."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        order = np.arange(PAIR).reshape(4, 2, 2, 4).transpose(2, 3, 1, 0).flatten().tolist()
        put(builder, args[0], shuffle(builder, fetch(builder, args[0], ir.VectorType(FLOAT, PAIR)), order))

    return types.void(y), build
