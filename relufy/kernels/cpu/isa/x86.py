"""What AVX2 and AVX-512 have in common: the same instructions, at two widths."""

from typing import Any

from relufy.kernels.cpu.isa.generic import Generic
from relufy.kernels.cpu.llvm import BYTE, INT, call, cast


class X86(Generic):
    integers = True
    pmaddubsw: str  # The names of LLVM's intrinsics.
    pmaddwd: str
    pmulhrsw: str

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return builder.add(sums, call(builder, self.pmaddwd, sums.type, a, b))

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        return call(builder, self.pmulhrsw, a.type, a, b)

    def add_byte_products(self, builder: Any, sums: Any, codes: Any, factors: Any) -> Any:
        return builder.add(sums, call(builder, self.pmaddubsw, sums.type, codes, cast(builder, factors, BYTE)))


class Vnni(X86):
    """It adds fused integer multiply-accumulates."""

    lane_bytes = 4

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", sums.type, sums, a, b)

    def add_byte_products(self, builder: Any, sums: Any, codes: Any, factors: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(builder, name, sums.type, sums, cast(builder, codes, INT), factors)
