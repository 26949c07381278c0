"""Vector instructions for Numba, as LLVM: it maps them to whatever registers this CPU has.

Arrays are C-contiguous and indexed flat, without bounds checks. Numba has no 16-bit floats, so the element type says
how to read them: uint16 holds bf16, and int16 holds fp16.
"""

import platform
from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, register_model

FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
AVX2, WIDE = "+avx2" in FEATURES, "+avx512f" in FEATURES
AMD = "+sse4a" in FEATURES  # which no other maker has
VNNI = "+avx512vnni" in FEATURES and "+avx512bw" in FEATURES
# For x86 without F16C, LLVM would convert fp16 by calling functions that no library in the process has.
CONVERTS_FP16 = "+f16c" in FEATURES or platform.machine().lower() not in ("x86_64", "amd64")
LANES = 16 if WIDE else 8  # one register; on a Skylake server, 16 read about a quarter more GB/s than 8
STREAMS = 8  # rows read side by side; a vector of sums for each takes half of AVX2's registers
FLOAT, INT, BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(8)
VECTOR, BYTES, SHORTS = ir.VectorType(FLOAT, LANES), ir.VectorType(BYTE, 32), ir.VectorType(ir.IntType(16), 16)

# Kernels allocate nothing, so they go without Numba's reference counts. Those are atomic, and cost more than unpacking.
kernel = partial(njit, nogil=True, _nrt=False, error_model="numpy")


class _VectorType(types.Type):
    pass


vector = _VectorType("float32xLANES")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of `array[index]`, the first two arguments."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


def addresses(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Of `matrix[start + column]` for each of the starts, from the first three arguments."""
    column = address(context, builder, signature, (args[0], args[2]))
    return [builder.gep(column, [start]) for start in cgutils.unpack_tuple(builder, args[1])]


def call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


def fetch(builder: Any, place: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1, typ=kind)


def put(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)


def shuffle(builder: Any, first: Any, order: Sequence[int], second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, ir.VectorType(INT, len(order))(list(order)))


def look_up(builder: Any, table: Any, codes: Any) -> Any:
    """32 bytes from a table that holds the same 16 twice."""
    if AVX2:
        return call(builder, "llvm.x86.avx2.pshuf.b", BYTES, table, codes)
    found = BYTES(None)
    for place in map(INT, range(BYTES.count)):
        level = builder.extract_element(table, builder.extract_element(codes, place))
        found = builder.insert_element(found, level, place)
    return found


def repeat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def write(builder: Any, array: Any, place: Any, value: Any) -> None:
    """A vector of fp32 to an array of any stored type, rounding to nearest even."""
    words, halves = (ir.VectorType(kind, value.type.count) for kind in (INT, ir.IntType(16)))
    if array.dtype == types.uint16:
        bits = builder.bitcast(value, words)
        half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
        value = builder.trunc(builder.lshr(builder.add(bits, half), words(16)), halves)
    elif array.dtype == types.int16:
        value = _to_fp16(builder, value)
    put(builder, place, value)


def _read(builder: Any, array: Any, place: Any, lanes: int = LANES) -> Any:
    """Floats of any stored type, as a vector of fp32."""

    def vector_of(scalar: Any) -> Any:
        return ir.VectorType(scalar, lanes)

    stored = vector_of(FLOAT if array.dtype == types.float32 else ir.IntType(16))
    raw = fetch(builder, place, stored)
    if array.dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(raw, vector_of(INT)), vector_of(INT)(16)), vector_of(FLOAT))
    if array.dtype == types.int16:
        return _from_fp16(builder, raw)
    return raw


def fetch_fp16(builder: Any, place: Any, lanes: int) -> Any:
    """Return the fp16 values at `place` as a vector of fp32."""
    return _from_fp16(builder, fetch(builder, place, ir.VectorType(ir.IntType(16), lanes)))


def _from_fp16(builder: Any, bits: Any) -> Any:
    words, floats, halves = (ir.VectorType(kind, bits.type.count) for kind in (INT, FLOAT, ir.HalfType()))
    if CONVERTS_FP16:
        return builder.fpext(builder.bitcast(bits, halves), floats)
    bits = builder.zext(bits, words)
    size, sign = builder.and_(bits, words(0x7FFF)), builder.shl(builder.and_(bits, words(0x8000)), words(16))
    # The product moves the exponent from one bias to the other, and makes subnormal numbers normal.
    scaled = builder.fmul(builder.bitcast(builder.shl(size, words(13)), floats), floats(2.0**112))
    not_finite = builder.select(builder.icmp_unsigned(">=", size, words(0x7C00)), words(0x7F800000), words(0))
    return builder.bitcast(builder.or_(builder.or_(builder.bitcast(scaled, words), not_finite), sign), floats)


def _to_fp16(builder: Any, value: Any) -> Any:
    words, shorts, halves = (ir.VectorType(kind, value.type.count) for kind in (INT, ir.IntType(16), ir.HalfType()))
    if CONVERTS_FP16:
        return builder.fptrunc(value, halves)
    bits = builder.bitcast(value, words)
    size, sign = builder.and_(bits, words(0x7FFFFFFF)), builder.and_(builder.lshr(bits, words(16)), words(0x8000))
    rounding = builder.add(builder.and_(builder.lshr(size, words(13)), words(1)), words(0xFFF - (112 << 23)))
    result = builder.lshr(builder.add(size, rounding), words(13))
    # A sum with one half is rounded to multiples of 2**-24, which is the step of fp16's subnormal numbers.
    summed = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), value.type(0.5)), words)
    subnormal = builder.sub(summed, words(126 << 23))
    for relation, edge, other in ("<", 113, subnormal), (">=", 143, words(0x7C00)), (">", 255, words(0x7E00)):
        result = builder.select(builder.icmp_unsigned(relation, size, words(edge << 23)), other, result)
    return builder.trunc(builder.or_(result, sign), shorts)


def multiply_add(builder: Any, a: Any, b: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, addend)


def dot_shorts(builder: Any, a: Any, b: Any) -> Any:
    """Each word's two products, summed. AVX2 alone."""
    both = builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS)
    return call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(INT, 8), *both)


def add_scaled(builder: Any, place: Any, sums: Any, scales: Any) -> None:
    """To the floats at `place`, add integer sums times their scales."""
    old = fetch(builder, place, scales.type)
    put(builder, place, multiply_add(builder, builder.sitofp(sums, scales.type), scales, old))


def add_lanes(builder: Any, value: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{value.type.count}f32"
    return call(builder, name, FLOAT, FLOAT(-0.0), value, fastmath=("reassoc",))


def per_stream(function: Any, streams: int) -> Any:
    """Turn `function(stream, *args)` into a compiled function of `args` that gives a tuple, with an item a stream."""
    f = kernel(forceinline=True)(function)
    return kernel(forceinline=True)(
        lambda *a: (f(0, *a), f(1, *a), f(2, *a), f(3, *a), f(4, *a), f(5, *a), f(6, *a), f(7, *a))[:streams]
    )


@intrinsic
def at(typing: Any, array: Any, index: Any) -> Any:
    return types.CPointer(array.dtype)(array, types.intp), address


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _read(builder, array, address(context, builder, signature, args))

    return vector(array, types.intp), build


@intrinsic
def load_one(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(_read(builder, array, address(context, builder, signature, args), 1), INT(0))

    return types.float32(array, types.intp), build


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        write(builder, array, address(context, builder, signature, args), args[2])

    return types.void(array, types.intp, vector), build


@intrinsic
def store_one(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        write(builder, array, address(context, builder, signature, args), repeat(builder, args[2], 1))

    return types.void(array, types.intp, types.float32), build


@intrinsic
def prefetch(typing: Any, matrix: Any, starts: Any, column: Any) -> Any:
    """Start fetching a cache line of each stream."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, keep_close, data = INT(0), INT(3), INT(1)
        for place in addresses(context, builder, signature, args):
            line = builder.bitcast(place, cgutils.voidptr_t)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, keep_close, data)

    return types.void(matrix, starts, types.intp), build


@intrinsic
def dot_step(typing: Any, matrix: Any, starts: Any, column: Any, inputs: Any, sums: Any) -> Any:
    """To each stream's sum, add its weights at `column` times `inputs`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        streams = zip(addresses(context, builder, signature, args), cgutils.unpack_tuple(builder, args[4]), strict=True)
        added = [multiply_add(builder, _read(builder, matrix, place), args[3], old) for place, old in streams]
        return context.make_tuple(builder, sums, added)

    return sums(matrix, starts, types.intp, vector, sums), build


@intrinsic
def sum_step(typing: Any, matrix: Any, starts: Any, column: Any, factors: Any, sums: Any) -> Any:
    """To one vector of sums, add each stream's weights at `column` times its factor."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, places = args[4], addresses(context, builder, signature, args)
        for place, factor in zip(places, cgutils.unpack_tuple(builder, args[3]), strict=True):
            result = multiply_add(builder, _read(builder, matrix, place), repeat(builder, factor), result)
        return result

    return vector(matrix, starts, types.intp, factors, vector), build


@intrinsic
def zero(typing: Any) -> Any:
    return vector(), lambda *_: VECTOR(None)


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return add_lanes(builder, args[0])

    return types.float32(vector), build


@intrinsic
def item_bytes(typing: Any, array: Any) -> Any:
    """`array.itemsize`, as a constant that the compiler can fold."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, array.dtype.bitwidth // 8)
