"""The primitives that an instruction set may speed up, in a form that any CPU runs. Each emits LLVM's IR."""

from typing import Any

from llvmlite import ir

from relufy.kernels.cpu.llvm import FEATURES, INT, SHORT, call, fetch, shuffle


class Generic:
    name = "generic"
    features: tuple[str, ...] = ()  # as LLVM names them
    lanes = 8  # the floats in a vector register
    registers = 16
    integers = False  # Whether it has the last three primitives. Without them, packed weights are multiplied in fp32.

    def table(self, builder: Any, codebook: Any) -> Any:
        """Return a vector of 16 int8 entries in the form that `look_up` takes."""
        return builder.sext(codebook, ir.VectorType(SHORT, 16))

    def look_up(self, builder: Any, table: Any, codes: Any, bits: int) -> list[Any]:
        """Return four vectors of int16: the entries for each element's first code, for its second, and so on.

        A shorter codebook repeats to fill the table, so the bits above a code do no harm.
        """
        found = []
        for code in range(4):
            indices, entries = builder.and_(builder.lshr(codes, codes.type(code * bits)), codes.type(15)), codes
            for lane in map(INT, range(codes.type.count)):
                entry = builder.extract_element(table, builder.extract_element(indices, lane))
                entries = builder.insert_element(entries, entry, lane)
            found.append(entries)
        return found

    def spread(self, builder: Any, place: Any) -> Any:
        """Return a vector of int32 that has each of the words at `place` four times over, and so in 128 bits."""
        return shuffle(builder, fetch(builder, place, INT, self.lanes // 4), [lane // 4 for lane in range(self.lanes)])

    def pause(self, builder: Any) -> None:
        """Tell the core that this thread is spinning, so that it leaves more to its sibling."""
        if "+sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    def opaque(self, builder: Any, vector: Any, in_order: bool = False) -> Any:
        """Return the vector, of which LLVM then knows nothing. It would regroup sums until they spill the registers."""
        return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], in_order)

    def add_pair_products(self, builder: Any, sums: Any, a: Any, b: Any) -> Any:
        """Return each int32 of `sums` plus the two products of the int16 of `a` and `b` that lie in its place."""
        raise NotImplementedError

    def multiply_high(self, builder: Any, a: Any, b: Any) -> Any:
        """Return the products of int16, over 2**15 and rounded."""
        raise NotImplementedError
