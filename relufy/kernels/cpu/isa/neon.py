"""ARM NEON, and its int8 dot product extension, which Apple silicon and most other chips since 2018 have."""

from typing import Any

from llvmlite import binding, ir

from relufy.kernels.cpu.isa.generic import Generic
from relufy.kernels.cpu.llvm import BYTE, INT, SHORT, call, cast

YIELD = 1  # The operand of ARM's HINT instruction.


class Neon(Generic):
    name = "neon"
    features: tuple[str, ...] = ("+neon",)
    lanes, registers, integers = 4, 32, True

    def table(self, builder: Any, codebook: Any) -> Any:
        return codebook

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """Look up each entry into the high byte of its element, so that an arithmetic shift sign-extends it."""
        found, shorts = [], codes.type
        for code in range(4):
            indices = builder.shl(builder.and_(builder.lshr(codes, shorts(code * bits)), shorts(15)), shorts(8))
            entries = self.look_up_bytes(builder, table, cast(builder, indices, BYTE))
            found.append(builder.ashr(cast(builder, entries, SHORT), shorts(8)))
        return found

    def look_up_bytes(self, builder: Any, table: Any, indices: Any) -> Any:
        return call(builder, "llvm.aarch64.neon.tbl1.v16i8", table.type, table, indices)

    def pause(self, builder: Any) -> None:
        call(builder, "llvm.aarch64.hint", ir.VoidType(), INT(YIELD))

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        return call(builder, "llvm.aarch64.neon.sqrdmulh.v8i16", a.type, a, b)


class NeonDot(Neon):
    name = "neon-dot"
    features = "+neon", "+dotprod"
    dots, lane_bytes = True, 4

    def add_dot_products(self, builder: Any, sums: Any, a: Any, b: Any, lane: int | None = None) -> Any:
        """Use inline assembly, because LLVM aborts on the intrinsic if it has not detected the CPU feature."""
        binding.initialize_native_asmparser()
        text = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3." + ("16b" if lane is None else f"4b[{lane}]")
        kind = ir.FunctionType(sums.type, [sums.type, a.type, b.type])
        return builder.asm(kind, text, "=w,0,w,w", [sums, a, b], False)

    def add_byte_products(self, builder: Any, sums: Any, codes: Any, factors: Any) -> Any:
        return self.add_dot_products(builder, sums, codes, cast(builder, factors, BYTE))
