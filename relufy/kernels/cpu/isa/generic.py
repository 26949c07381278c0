"""Portable versions of the primitives that an instruction set may override. Each emits LLVM IR."""

from typing import Any

from llvmlite import ir

from relufy.kernels.cpu.llvm import BYTE, FEATURES, INT, SHORT, X86, call, cast, load, shuffle, spread


class Generic:
    name = "generic"
    features: tuple[str, ...] = ()  # LLVM's feature names.
    lanes = 8  # The fp32 lanes of a vector register.
    registers = 16
    integers = False  # Whether integer matmuls are faster. Otherwise quantized weights are multiplied in fp32.
    dots = False  # Whether they use four-way int8 dot products instead of two-way int16. This needs four lanes.
    lane_bytes = 2  # The size of a lane of `add_byte_products`, which is also the number of products that it gets.

    def table(self, builder: Any, codebook: Any) -> Any:
        """Return a vector of 16 int8 entries in the form that `look_up` takes."""
        return builder.sext(codebook, ir.VectorType(SHORT, 16))

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """Return four int16 vectors: the codebook entries for each element's first code, second code, and so on.

        A shorter codebook is repeated to fill the table, so the bits above a code do not matter.
        """
        indices = (builder.and_(builder.lshr(codes, codes.type(code * bits)), codes.type(15)) for code in range(4))
        return [_entries(builder, table, each) for each in indices]

    def load_spread(self, builder: Any, place: Any) -> Any:
        """Load int32 words from `place`, and `spread` them over a register."""
        return spread(builder, load(builder, place, INT, self.lanes // 4))

    def pause(self, builder: Any) -> None:
        """Emit a spin-wait hint, which frees execution resources for the sibling hyperthread."""
        if "+sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    def opaque(self, builder: Any, vector: Any, in_order: bool = False) -> Any:
        """Return the vector through an optimization barrier. LLVM would otherwise reassociate sums until they spill."""
        return builder.asm(
            ir.FunctionType(vector.type, [vector.type]), "", "=v,0" if X86 else "=w,0", [vector], in_order
        )

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        """Add to each int32 lane of `sums` the two products of the int16 pairs of `a` and `b` in that lane."""
        return _add_products(builder, sums, a, b)

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        """Return the products of int16 values, divided by 2**15 and rounded."""
        products = _products(builder, a, b)
        return builder.trunc(builder.ashr(builder.add(products, products.type(1 << 14)), products.type(15)), a.type)

    def look_up_bytes(self, builder: Any, table: Any, indices: Any) -> Any:
        """Return the int8 codebook entries for a vector of byte indices below 16."""
        return builder.trunc(_entries(builder, table, builder.zext(indices, table.type)), indices.type)

    def add_dot_products(self, builder: Any, sums: Any, a: Any, b: Any, lane: int | None = None) -> Any:
        """Like `add_pair_products`, with four int8 values per lane. With `lane`, that lane of `b` is broadcast."""
        if lane is not None:
            b = cast(builder, shuffle(builder, cast(builder, b, INT), sums.type.count * [lane]), BYTE)
        return _add_products(builder, sums, a, b)

    def add_byte_products(self, builder: Any, sums: Any, codes: Any, factors: Any) -> Any:
        """Add to each lane of `sums` the products of its bytes: `codes` up to 64, and `factors` in int8."""
        wide = ir.VectorType(sums.type.element, codes.type.count)
        products = builder.mul(builder.zext(codes, wide), builder.sext(cast(builder, factors, BYTE), wide))
        for first in range(self.lane_bytes):
            sums = builder.add(sums, shuffle(builder, products, range(first, wide.count, self.lane_bytes)))
        return sums


def _entries(builder: Any, table: Any, indices: Any) -> Any:
    entries = indices
    for lane in map(INT, range(indices.type.count)):
        entry = builder.extract_element(table, builder.extract_element(indices, lane))
        entries = builder.insert_element(entries, entry, lane)
    return entries


def _products(builder: Any, a: Any, b: Any) -> Any:
    return builder.mul(*(builder.sext(each, ir.VectorType(INT, a.type.count)) for each in (a, b)))


def _add_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    products, together = _products(builder, a, b), a.type.count // sums.type.count
    for first in range(together):
        sums = builder.add(sums, shuffle(builder, products, range(first, a.type.count, together)))
    return sums
