"""SIMD code for Numba, written as LLVM IR, which LLVM lowers to this CPU's vector registers.

Arrays are C-contiguous and indexed flat, without bounds checks. Numba has no 16-bit floats, so an array's element type
says how to read it: uint16 holds bf16, and int16 holds fp16.
"""

import platform
from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy._core._multiarray_umath import __cpu_features__

from relufy.numba_internals import (
    NO_C_WRAPPER,
    NO_PYTHON_WRAPPER,
    NO_REFCOUNTS,
    VOID_POINTER,
    array_data,
    cpu_features,
    declare_function,
)

X86 = platform.machine().lower() in ("x86_64", "amd64")
FEATURES = cpu_features()
if __cpu_features__.get("ASIMD"):  # LLVM detects few of an ARM CPU's features, and on some systems none.
    FEATURES += ",+neon" + ",+dotprod" * __cpu_features__["ASIMDDP"]
# On x86 without F16C, LLVM would convert fp16 by calling runtime functions that no loaded library provides.
CONVERTS_FP16 = "+f16c" in FEATURES or not X86
FLOAT, INT, SHORT, BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)
FORMATS = {types.uint16: "bf16", types.int16: "fp16", types.float32: "fp32", types.int8: "int8"}
LINE_BYTES = 64
L1, L2 = 3, 2  # The locality hints of a prefetch.

# Kernels allocate nothing, so they disable Numba's reference counting, which is atomic and slow.
kernel = partial(njit, nogil=True, error_model="numpy", **NO_REFCOUNTS, **NO_C_WRAPPER)
# Only kernels call helpers, so helpers need no Python wrapper, which is slow to compile.
helper = partial(kernel, **NO_PYTHON_WRAPPER)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(declare_function(builder.module, kind, name), args)


def ptr_add(builder: Any, place: Any, count: Any, times: int = 1) -> Any:
    """Return `place` advanced by `count * times` elements. `count` is a Python int or an IR value."""
    return builder.gep(place, [INT(count * times) if isinstance(count, int) else builder.mul(count, count.type(times))])


def load(builder: Any, place: Any, element: Any, count: int = 0) -> Any:
    """Load a vector of `count` elements, or a scalar if `count` is 0."""
    kind = ir.VectorType(element, count) if count else element
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1, typ=kind)


def store(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)


def shuffle(builder: Any, first: Any, order: Sequence[int], second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, ir.VectorType(INT, len(order))(list(order)))


def broadcast(builder: Any, value: Any, count: int) -> Any:
    return shuffle(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT(0)), count * [0])


def spread(builder: Any, vector: Any) -> Any:
    """Repeat each 32-bit element four times, so that it fills 128 bits."""
    return shuffle(builder, vector, [lane // 4 for lane in range(4 * vector.type.count)])


def cast(builder: Any, vector: Any, element: Any) -> Any:
    """Bitcast a vector to another element type."""
    bits = vector.type.count * getattr(vector.type.element, "width", 32)
    return builder.bitcast(vector, ir.VectorType(element, bits // getattr(element, "width", 32)))


def to_floats(builder: Any, vector: Any) -> Any:
    return builder.sitofp(vector, ir.VectorType(FLOAT, vector.type.count))


def multiply_add(builder: Any, a: Any, b: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, addend)


def add_lanes(builder: Any, vector: Any) -> Any:
    """Return the horizontal sum of a float vector. The order is fixed, so every caller gets the same rounding."""
    while half := vector.type.count // 2:
        vector = builder.fadd(shuffle(builder, vector, range(half)), shuffle(builder, vector, range(half, 2 * half)))
    return builder.extract_element(vector, INT(0))


def load_floats(builder: Any, place: Any, stored: str, count: int) -> Any:
    """Load values that are `stored` as int8, bf16, fp16 or fp32, as a vector of fp32."""
    if stored == "int8":
        return to_floats(builder, load(builder, place, BYTE, count))
    if stored == "fp32":
        return load(builder, place, FLOAT, count)
    bits, words = load(builder, place, SHORT, count), ir.VectorType(INT, count)
    if stored == "fp16":
        return _from_fp16(builder, bits)
    return cast(builder, builder.shl(builder.zext(bits, words), words(16)), FLOAT)


def _from_fp16(builder: Any, bits: Any) -> Any:
    words, floats, halves = (ir.VectorType(kind, bits.type.count) for kind in (INT, FLOAT, ir.HalfType()))
    if CONVERTS_FP16:
        return builder.fpext(builder.bitcast(bits, halves), floats)
    bits = builder.zext(bits, words)
    size, sign = builder.and_(bits, words(0x7FFF)), builder.shl(builder.and_(bits, words(0x8000)), words(16))
    # This multiplication rebiases the exponent and normalizes subnormal numbers.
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
    # Adding 0.5 rounds to a multiple of 2**-24, which is the spacing of fp16's subnormal numbers.
    summed = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), value.type(0.5)), words)
    subnormal = builder.sub(summed, words(126 << 23))
    for relation, edge, other in ("<", 113, subnormal), (">=", 143, words(0x7C00)), (">", 255, words(0x7E00)):
        result = builder.select(builder.icmp_unsigned(relation, size, words(edge << 23)), other, result)
    return builder.trunc(builder.or_(result, sign), shorts)


@intrinsic
def at(typing: Any, array: Any, index: Any) -> Any:
    """Return a pointer to an element of the flattened array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(array_data(context, builder, array, args[0]), [args[1]])

    return types.CPointer(array.dtype)(array, types.intp), build


@intrinsic
def fetch_add(typing: Any, place: Any, amount: Any) -> Any:
    """Atomically add to a counter with acquire-release ordering, and return its previous value."""
    return types.intp(place, types.intp), lambda context, builder, _, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def load_fp16(typing: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(load_floats(builder, args[0], "fp16", 1), INT(0))

    return types.float32(place), build


@intrinsic
def store_float(typing: Any, place: Any, value: Any) -> Any:
    """Store an fp32 in the pointer's format, rounding to nearest even."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value, words = broadcast(builder, args[1], 1), ir.VectorType(INT, 1)
        if FORMATS[place.dtype] == "bf16":
            bits = builder.bitcast(value, words)
            half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
            value = builder.trunc(builder.lshr(builder.add(bits, half), words(16)), ir.VectorType(SHORT, 1))
        elif FORMATS[place.dtype] == "fp16":
            value = _to_fp16(builder, value)
        elif FORMATS[place.dtype] == "int8":
            value = builder.trunc(
                cast(builder, builder.fadd(value, value.type(1.5 * 2**23)), INT), ir.VectorType(BYTE, 1)
            )
        store(builder, args[0], value)

    return types.void(place, types.float32), build


def prefetch_line(builder: Any, place: Any, cache: int = L1) -> None:
    read, locality, data = INT(0), INT(cache), INT(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(place, VOID_POINTER), read, locality, data)


@intrinsic
def prefetch(typing: Any, place: Any) -> Any:
    """Prefetch a cache line. The address need not be valid."""
    return types.void(place), lambda context, builder, signature, args: prefetch_line(builder, args[0])
