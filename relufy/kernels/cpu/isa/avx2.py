"""AVX2 and AVX-VNNI."""

from typing import Any

from llvmlite import ir

from relufy.kernels.cpu.isa.x86 import X86, Vnni
from relufy.kernels.cpu.llvm import BYTE, INT, SHORT, broadcast, call, cast, load, shuffle


class Avx2(X86):
    name = "avx2"
    features: tuple[str, ...] = ("+avx2",)
    pmaddubsw = "llvm.x86.avx2.pmadd.ub.sw"
    pmaddwd, pmulhrsw = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmul.hr.sw"

    def table(self, builder: Any, codebook: Any) -> Any:
        return shuffle(builder, codebook, 2 * list(range(16)))

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """AVX2 shuffles bytes, so each lookup handles two of an element's codes."""
        shorts, low, high = codes.type, [], []
        for code in range(2):
            both = builder.lshr(codes, shorts(code * bits))
            if bits < 4:
                both = builder.or_(
                    builder.and_(both, shorts(15)), builder.shl(builder.lshr(both, shorts(2 * bits)), shorts(8))
                )
            indices = cast(builder, builder.and_(both, shorts(0x0F0F)), BYTE)
            entries = cast(builder, call(builder, "llvm.x86.avx2.pshuf.b", table.type, table, indices), SHORT)
            # Multiplying by (1, 0) sign-extends the low bytes in one instruction, where shifts need two.
            first = cast(builder, shorts(1), BYTE), cast(builder, entries, BYTE)
            low.append(call(builder, self.pmaddubsw, shorts, *first))
            high.append(builder.ashr(entries, shorts(8)))
        return low + high

    def load_spread(self, builder: Any, place: Any) -> Any:
        """Use a broadcast load and one shuffle. The order is hidden from LLVM, which would emit two shuffles."""
        both = cast(builder, broadcast(builder, load(builder, place, ir.IntType(64)), 4), BYTE)
        order = self.opaque(builder, both.type([byte // 16 * 4 + byte % 4 for byte in range(32)]))
        return cast(builder, call(builder, "llvm.x86.avx2.pshuf.b", both.type, both, order), INT)


class AvxVnni(Vnni, Avx2):
    name = "avx-vnni"
    features = "+avx2", "+avxvnni"
