"""Vector instructions that turn a group of packed codes into weights, in registers.

The levels go through a register's own lookup: one instruction for 16 weights with AVX-512. That leaves the products in
fp32, and the inputs unrounded.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.isa import generic
from relufy.kernels.cpu.isa.generic import BYTE, BYTES, INT, LANES, VECTOR, look_up, shuffle, vector

_WORDS = ir.VectorType(INT, LANES)
_PARTS = range(GROUP // LANES)
# Without AVX-512, a table's level lands in the top byte of its word. Its scale makes up for that, which saves a shift.
NIBBLE_UNIT = 1.0 if generic.WIDE else 2.0**-24


def _levels(builder: Any, address: Any, table: Any, bits: int) -> list[Any]:
    """A group's levels, as fp32 vectors in the order of its columns."""
    if bits == 8:
        stored = ir.VectorType(BYTE, LANES)
        parts = [generic.fetch(builder, builder.gep(address, [INT(part * LANES)]), stored) for part in _PARTS]
        return [builder.sitofp(part, VECTOR) for part in parts]
    # A word of fewer than four bytes repeats its last. The bits above a code only pick among the table's copies.
    stored = generic.fetch(builder, address, ir.VectorType(BYTE, 4 * bits))
    places = [lane % 4 * bits + min(byte, bits - 1) for lane in range(LANES) for byte in range(4)]
    words = builder.bitcast(shuffle(builder, stored, places), _WORDS)
    shifts = [[(part * LANES + lane) // 4 * bits for lane in range(LANES)] for part in _PARTS]
    parts = [builder.lshr(words, _WORDS(each)) for each in shifts]
    if generic.WIDE:  # the lookup ignores all but an index's lowest four bits
        return [generic.call(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR, table, part) for part in parts]

    def looked_up(part: Any) -> Any:
        return look_up(builder, builder.bitcast(table, BYTES), builder.and_(builder.bitcast(part, BYTES), BYTES(15)))

    def on_top(levels: Any, byte: int) -> Any:
        order = [place for lane in range(LANES) for place in (*3 * [BYTES.count], 4 * lane + byte)]
        return builder.sitofp(builder.bitcast(shuffle(builder, levels, order, BYTES(None)), _WORDS), VECTOR)

    if bits == 4:  # each byte of the first part starts with another part's code, so one lookup serves all
        levels = looked_up(parts[0])
        return [on_top(levels, part) for part in _PARTS]
    return [on_top(looked_up(part), 0) for part in parts]


def _group_of(context: Any, builder: Any, array: Any, value: Any, group: Any) -> list[Any]:
    """The addresses of a group's vectors in a flat array."""
    data = context.make_array(array)(context, builder, value).data
    first = builder.gep(data, [builder.mul(group, group.type(GROUP))])
    return [builder.gep(first, [INT(part * LANES)]) for part in _PARTS]


def _streams(context: Any, builder: Any, signature: Any, args: Any, bits: int) -> Any:
    """Each stream's levels and repeated factor, from (matrix, starts, offset, table, factors, group, ...)."""
    factors = context.make_array(signature.args[4])(context, builder, args[4])
    length = builder.extract_value(factors.shape, 1)
    for stream, address in enumerate(generic.addresses(context, builder, signature, args)):
        place = builder.gep(factors.data, [builder.add(args[5], builder.mul(length, length.type(stream)))])
        yield _levels(builder, address, args[3], bits), generic.repeat(builder, builder.load(place, typ=generic.FLOAT))


@intrinsic
def load_table(typing: Any, levels: Any) -> Any:
    """The int8 levels, repeated up to 16, in the form that this CPU's lookup takes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, table = context.make_array(levels)(context, builder, args[0]), ir.VectorType(BYTE, 16)(None)
        last = builder.sub(array.nitems, array.nitems.type(1))
        for place in range(16):
            level = builder.load(builder.gep(array.data, [builder.and_(last, last.type(place))]), typ=BYTE)
            table = builder.insert_element(table, level, INT(place))
        if generic.WIDE:
            return builder.sitofp(table, VECTOR)
        return builder.bitcast(shuffle(builder, table, 2 * list(range(16))), VECTOR)

    return vector(levels), build


@intrinsic
def load_scale(typing: Any, matrix: Any, offset: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scale = generic.fetch_fp16(builder, generic.address(context, builder, signature, args), 1)
        return builder.extract_element(scale, generic.INT(0))

    return types.float32(matrix, types.intp), build


@intrinsic
def load_scales(typing: Any, matrix: Any, offset: Any, factor: Any) -> Any:
    """The fp16 scales at a byte of the matrix, times `factor`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scales = generic.fetch_fp16(builder, generic.address(context, builder, signature, args), LANES)
        return builder.fmul(scales, generic.repeat(builder, args[2]))

    return vector(matrix, types.intp, types.float32), build


@intrinsic
def repeat_scale(typing: Any, matrix: Any, offset: Any, factor: Any) -> Any:
    """One scale in every lane, times `factor`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scale = generic.fetch_fp16(builder, generic.address(context, builder, signature, args), 1)
        return generic.repeat(builder, builder.fmul(builder.extract_element(scale, generic.INT(0)), args[2]))

    return vector(matrix, types.intp, types.float32), build


@intrinsic(prefer_literal=True)
def dot_group(
    typing: Any,
    matrix: Any,
    starts: Any,
    offset: Any,
    table: Any,
    factors: Any,
    group: Any,
    x: Any,
    sums: Any,
    bits: Any,
) -> Any:
    """To each stream's sum, add its group's weights times that group of `x`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        inputs = [generic.fetch(builder, each, VECTOR) for each in _group_of(context, builder, x, args[6], args[5])]
        added = cgutils.unpack_tuple(builder, args[7])
        for stream, (levels, scale) in enumerate(_streams(context, builder, signature, args, bits.literal_value)):
            product = builder.fmul(levels[0], inputs[0])
            for part in _PARTS[1:]:
                product = generic.multiply_add(builder, levels[part], inputs[part], product)
            added[stream] = generic.multiply_add(builder, product, scale, added[stream])
        return context.make_tuple(builder, sums, added)

    return sums(matrix, starts, types.intp, vector, factors, types.intp, x, sums, bits), build


@intrinsic(prefer_literal=True)
def sum_group(
    typing: Any, matrix: Any, starts: Any, offset: Any, table: Any, factors: Any, group: Any, y: Any, bits: Any
) -> Any:
    """To a group of `y`, add each stream's levels times its factor."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        places = _group_of(context, builder, y, args[6], args[5])
        sums = [generic.fetch(builder, place, VECTOR) for place in places]
        for levels, factor in _streams(context, builder, signature, args, bits.literal_value):
            sums = [generic.multiply_add(builder, levels[part], factor, sums[part]) for part in _PARTS]
        for place, value in zip(places, sums, strict=True):
            generic.write(builder, y, place, value)

    return types.void(matrix, starts, types.intp, vector, factors, types.intp, y, bits), build


@intrinsic(prefer_literal=True)
def unpack_group(typing: Any, matrix: Any, offset: Any, table: Any, scale: Any, y: Any, group: Any, bits: Any) -> Any:
    """Write a group's weights to a group of `y`, which may be of any stored type."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        levels = _levels(builder, generic.address(context, builder, signature, args), args[2], bits.literal_value)
        for place, part in zip(_group_of(context, builder, y, args[4], args[5]), levels, strict=True):
            generic.write(builder, y, place, builder.fmul(part, generic.repeat(builder, args[3])))

    return types.void(matrix, types.intp, vector, types.float32, y, types.intp, bits), build
