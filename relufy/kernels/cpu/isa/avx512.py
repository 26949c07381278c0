"""AVX-512 and AVX-512 VNNI."""

from typing import Any

from relufy.kernels.cpu.isa.x86 import X86, Vnni
from relufy.kernels.cpu.llvm import call, shuffle


class Avx512(X86):
    name = "avx512"
    features: tuple[str, ...] = "+avx512f", "+avx512bw"
    lanes, registers = 16, 32
    pmaddubsw = "llvm.x86.avx512.pmaddubs.w.512"
    pmaddwd, pmulhrsw = "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmul.hr.sw.512"

    def table(self, builder: Any, codebook: Any) -> Any:
        return shuffle(builder, super().table(builder, codebook), 2 * list(range(16)))

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """The permute uses only an index's lowest five bits, so no mask is needed."""
        indices = (builder.lshr(codes, codes.type(code * bits)) for code in range(4))
        return [call(builder, "llvm.x86.avx512.permvar.hi.512", table.type, table, each) for each in indices]


class Avx512Vnni(Vnni, Avx512):
    name = "avx512-vnni"
    features = *Avx512.features, "+avx512vnni"
