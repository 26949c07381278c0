"""What AVX2 and AVX-512 have in common: the same instructions, at two widths."""

from functools import reduce
from typing import Any

from llvmlite import ir

from relufy.kernels.cpu.isa.generic import Generic
from relufy.kernels.cpu.llvm import BYTE, INT, SHORT, broadcast, call, cast


class X86(Generic):
    integers, byte_products = True, 2
    pmaddubsw: str  # The names of LLVM's intrinsics.
    pmaddwd: str
    pmulhrsw: str

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return builder.add(sums, call(builder, self.pmaddwd, sums.type, a, b))

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        return call(builder, self.pmulhrsw, a.type, a, b)

    def add_byte_products(self, builder: Any, sums: Any, pairs: list[tuple[Any, Any]]) -> Any:
        return self.add_scaled_byte_products(builder, sums, pairs, INT(1))

    def add_scaled_byte_products(self, builder: Any, sums: Any, pairs: list[tuple[Any, Any]], multiplier: Any) -> Any:
        """The products of two pairs fit in 16 bits, and the instruction that widens them also multiplies."""
        shorts = ir.VectorType(SHORT, 2 * self.lanes)
        products = (call(builder, self.pmaddubsw, shorts, a, cast(builder, b, BYTE)) for a, b in pairs)
        factors = broadcast(builder, builder.trunc(multiplier, SHORT), shorts.count)
        return self.add_pair_products(builder, sums, reduce(builder.add, products), factors)


class Vnni(X86):
    """It adds fused integer multiply-accumulates."""

    byte_products = 1

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", sums.type, sums, a, b)

    def add_byte_products(self, builder: Any, sums: Any, pairs: list[tuple[Any, Any]]) -> Any:
        for a, b in pairs:
            sums = call(
                builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", sums.type, sums, cast(builder, a, INT), b
            )
        return sums
