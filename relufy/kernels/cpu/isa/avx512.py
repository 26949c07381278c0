"""`dot_pair` of avx2.py for four groups at a time, where AVX-512 has dot products of bytes (VNNI).

On a Zen 4, at a 1.7B model's shapes, it is 1.1x to 1.3x as fast as fp32 from memory, and 2.2x from the cache.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from relufy.kernels.cpu.isa import generic
from relufy.kernels.cpu.isa.avx2 import ROUNDED
from relufy.kernels.cpu.isa.generic import BYTE, FLOAT, INT, call, fetch, shuffle

_BYTES, _WORDS, _FLOATS = ir.VectorType(BYTE, 64), ir.VectorType(INT, 16), ir.VectorType(FLOAT, 16)


@intrinsic
def dot_vnni(typing: Any, codes: Any, scales: Any, starts: Any, table: Any, rounded: Any, sums: Any) -> Any:
    """To each stream's vector of sums, add its weights times two pairs of rounded inputs."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        codes, scales, starts, table, rounded, old = args
        if not generic.VNNI:  # never called, but it must compile
            return old

        def part(index: int) -> Any:
            places = (builder.gep(rounded, [INT(pair + 8 * index)]) for pair in (0, ROUNDED))
            first, second = (fetch(builder, place, ir.VectorType(INT, 8)) for place in places)
            return shuffle(builder, first, range(16), second)

        *inputs, offset, scale = map(part, range(4))
        table, added = shuffle(builder, fetch(builder, table, ir.VectorType(BYTE, 16)), 4 * list(range(16))), []
        for start, sum_ in zip(cgutils.unpack_tuple(builder, starts), cgutils.unpack_tuple(builder, old), strict=True):
            words, total = fetch(builder, builder.gep(codes, [start]), _WORDS), offset
            for half, factors in zip((words, builder.lshr(words, _WORDS(4))), inputs, strict=True):
                nibbles = builder.and_(builder.bitcast(half, _BYTES), _BYTES(15))
                levels = builder.bitcast(call(builder, "llvm.x86.avx512.pshuf.b.512", _BYTES, table, nibbles), _WORDS)
                total = call(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, total, levels, factors)
            own = fetch(builder, builder.gep(scales, [start]), ir.VectorType(ir.HalfType(), 4))
            own = shuffle(builder, builder.fpext(own, ir.VectorType(FLOAT, 4)), [lane // 4 for lane in range(16)])
            both = builder.fmul(own, builder.bitcast(scale, _FLOATS))
            added.append(generic.multiply_add(builder, builder.sitofp(total, _FLOATS), both, sum_))
        return context.make_tuple(builder, sums, added)

    return sums(codes, scales, starts, table, rounded, sums), build
