"""AVX-512, and AVX-512 VNNI, which adds a fused integer multiply-accumulate."""

from typing import Any

from relufy.kernels.cpu.isa.generic import Generic
from relufy.kernels.cpu.llvm import call, shuffle


class Avx512(Generic):
    name = "avx512"
    features: tuple[str, ...] = "+avx512f", "+avx512bw"
    lanes, registers, integers = 16, 32, True

    def table(self, builder: Any, codebook: Any) -> Any:
        return shuffle(builder, super().table(builder, codebook), 2 * list(range(16)))

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """The permute uses only an index's lowest five bits, so no mask is needed."""
        indices = (builder.lshr(codes, codes.type(code * bits)) for code in range(4))
        return [call(builder, "llvm.x86.avx512.permvar.hi.512", table.type, table, each) for each in indices]

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return builder.add(sums, call(builder, "llvm.x86.avx512.pmaddw.d.512", sums.type, a, b))

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        return call(builder, "llvm.x86.avx512.pmul.hr.sw.512", a.type, a, b)


class Avx512Vnni(Avx512):
    name = "avx512-vnni"
    features = *Avx512.features, "+avx512vnni"

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, a, b)
