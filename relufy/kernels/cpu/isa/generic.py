"""The primitives that an instruction set may speed up, in a form that any CPU runs. Each emits LLVM's IR."""

from typing import Any

from llvmlite import ir

from relufy.kernels.cpu.llvm import BYTE, FEATURES, INT, SHORT, X86, call, cast, fetch, shuffle


class Generic:
    name = "generic"
    features: tuple[str, ...] = ()  # as LLVM names them
    lanes = 8  # the floats in a vector register
    registers = 16
    integers = False  # Whether its products of integers pay. Otherwise packed weights are multiplied in fp32.
    dots = False  # Whether those are of bytes, four to a sum, and not of int16, two to a sum. It needs four lanes.

    def table(self, builder: Any, codebook: Any) -> Any:
        """Return a vector of 16 int8 entries in the form that `look_up` takes."""
        return builder.sext(codebook, ir.VectorType(SHORT, 16))

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """Return four vectors of int16: the entries for each element's first code, for its second, and so on.

        A shorter codebook repeats to fill the table, so the bits above a code do no harm.
        """
        indices = (builder.and_(builder.lshr(codes, codes.type(code * bits)), codes.type(15)) for code in range(4))
        return [_entries(builder, table, each) for each in indices]

    def spread(self, builder: Any, place: Any) -> Any:
        """Return a vector of int32 that has each of the words at `place` four times over, and so in 128 bits."""
        return shuffle(builder, fetch(builder, place, INT, self.lanes // 4), [lane // 4 for lane in range(self.lanes)])

    def pause(self, builder: Any) -> None:
        """Tell the core that this thread is spinning, so that it leaves more to its sibling."""
        if "+sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    def opaque(self, builder: Any, vector: Any, in_order: bool = False) -> Any:
        """Return the vector, of which LLVM then knows nothing. It would regroup sums until they spill the registers."""
        return builder.asm(
            ir.FunctionType(vector.type, [vector.type]), "", "=v,0" if X86 else "=w,0", [vector], in_order
        )

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        """Return each int32 of `sums` plus the two products of the int16 of `a` and `b` that lie in its place."""
        return _add_products(builder, sums, a, b)

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        """Return the products of int16, over 2**15 and rounded."""
        products = _products(builder, a, b)
        return builder.trunc(builder.ashr(builder.add(products, products.type(1 << 14)), products.type(15)), a.type)

    def look_up_bytes(self, builder: Any, table: Any, indices: Any) -> Any:
        """Return the int8 entries for a vector of bytes, which are all under 16."""
        return builder.trunc(_entries(builder, table, builder.zext(indices, table.type)), indices.type)

    def add_dot_products(self, builder: Any, sums: Any, a: Any, b: Any, lane: int | None = None) -> Any:
        """Do as `add_pair_products` does, with four int8 to a sum. With a `lane`, that one of `b` serves all sums."""
        if lane is not None:
            b = cast(builder, shuffle(builder, cast(builder, b, INT), sums.type.count * [lane]), BYTE)
        return _add_products(builder, sums, a, b)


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
