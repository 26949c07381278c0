"""Loading weights of each format into registers, one strip of columns at a time.

A strip is as wide as eight fp32 registers. Its weights are loaded in the order that needs the fewest instructions, and
the kernels permute their inputs or outputs to match.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from relufy.formats.weight_formats import GROUP, Encoding
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.llvm import BYTE, FLOAT, INT, SHORT, cast, load, load_floats, ptr_add, shuffle, to_floats

VECTORS = 8  # The registers in a strip.


@dataclass(frozen=True)
class Unpacker:
    """A quantized strip has one group in each 128 bits of a register, so one register of scales covers the strip."""

    isa: Generic
    encoding: Encoding

    @property
    def name(self) -> str:
        return f"{self.isa.name}_{self.encoding.name}{'_integers' * self.integers}".replace("-", "_")

    @property
    def integers(self) -> bool:
        """Whether the weights are multiplied as integers. Otherwise they are converted to fp32."""
        return self.encoding.integer and self.isa.integers

    @property
    def dots(self) -> bool:
        return self.integers and self.isa.dots

    @property
    def packed(self) -> bool:
        return self.encoding.packed

    @property
    def grouped(self) -> bool:
        return self.encoding.grouped

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def strip(self) -> int:
        """The columns in a strip."""
        return VECTORS * self.isa.lanes

    def order(self, in_out: bool) -> np.ndarray:
        """Return the column, within its strip, of each weight that a kernel of that layout loads."""
        lanes = self.isa.lanes
        if not self.packed:
            by_parity = np.arange(self.strip).reshape(-1, lanes, 2).transpose(0, 2, 1)
            return by_parity.flatten() if self.encoding.name == "bf16" else np.arange(self.strip)
        if self.dots and self.bits >= 4:
            half, word, byte = np.ogrid[:2, :4, :4]
            return (8 * byte + 4 * half + word).flatten() if self.bits == 4 else np.arange(GROUP)
        vector, group, element = np.ogrid[:4, : self.strip // GROUP, :8]
        if self.bits == 8:
            columns = GROUP * group + 16 * (vector // 2) + vector % 2 + 2 * element
        else:
            columns = GROUP * group + 16 * (element % 2) + 4 * vector + element // 2
        if not self.integers:
            return columns.reshape(4, -1, 4, 2).transpose(0, 3, 1, 2).flatten()
        return (
            columns.reshape(4, -1, 2, 4).transpose(2, 0, 1, 3).flatten()
            if in_out and not self.dots
            else columns.flatten()
        )

    def table(self, builder: Any, codebook: Any) -> Any:
        return self.isa.table(builder, load(builder, codebook, BYTE, 16))

    def shorts(self, builder: Any, place: Any, table: Any) -> list[Any]:
        """Return a quantized strip's unscaled values, as four int16 vectors."""
        return self._values(builder, self._codes(builder, place), table)

    def paired_shorts(self, builder: Any, first: Any, second: Any, table: Any) -> list[Any]:
        """Return the unscaled values of two rows' strips, as eight int16 vectors with the rows interleaved."""
        count, rows = 2 * self.isa.lanes, (self._codes(builder, first), self._codes(builder, second))
        values = []
        for half in (0, 4):
            order = [
                row + start + half + each for start in range(0, count, 8) for each in range(4) for row in (0, count)
            ]
            values += self._values(builder, [shuffle(builder, a, order, b) for a, b in zip(*rows, strict=True)], table)
        return values

    def bytes(self, builder: Any, places: list[Any], table: Any) -> list[Any]:
        """Return the unscaled values of one group from each row, as vectors of 16 int8 with the rows interleaved."""
        if self.bits >= 4:
            rows = [
                [load(builder, ptr_add(builder, each, at), BYTE, 16) for at in range(0, 4 * self.bits, 16)]
                for each in places
            ]
        else:
            wide = ([cast(builder, half, BYTE) for half in self.shorts(builder, each, table)] for each in places)
            rows = [[shuffle(builder, row[at], range(0, 32, 2), row[at + 1]) for at in (0, 2)] for row in wide]
        vectors = [vector for parts in zip(*rows, strict=True) for vector in _interleaved(builder, list(parts))]
        if self.bits != 4:
            return vectors
        # Interleave before the codebook lookup, while each byte still holds two codes.
        low, high = (
            [split(each, each.type(by)) for each in vectors] for split, by in ((builder.and_, 15), (builder.lshr, 4))
        )
        return [self.isa.look_up_bytes(builder, table, each) for each in low + high]

    def floats(self, builder: Any, place: Any, table: Any, scales: Any) -> list[Any]:
        """Return a strip's weights as eight fp32 vectors. For quantized weights, `scales` comes from `spread`."""
        lanes, words = self.isa.lanes, ir.VectorType(INT, self.isa.lanes)
        if self.packed:
            pairs = [cast(builder, each, INT) for each in self.shorts(builder, place, table)]
            values = [builder.ashr(builder.shl(each, words(up)), words(16)) for each in pairs for up in (16, 0)]
            return [builder.fmul(to_floats(builder, each), scales) for each in values]
        if self.encoding.name == "bf16":
            pairs = [load(builder, ptr_add(builder, place, 4 * lanes * each), INT, lanes) for each in range(4)]
            halves = [
                half for each in pairs for half in (builder.shl(each, words(16)), builder.and_(each, words(-65536)))
            ]
            return [cast(builder, each, FLOAT) for each in halves]
        starts = (ptr_add(builder, place, each * lanes * self.bits // 8) for each in range(VECTORS))
        return [load_floats(builder, start, self.encoding.name, lanes) for start in starts]

    def scales(self, builder: Any, row: Any, group: Any, count: int) -> Any:
        """Return the fp32 scales of `count` groups of a quantized row, starting at `group`."""
        if self.grouped:
            return load_floats(builder, ptr_add(builder, row, group, 2), "fp16", count)
        return shuffle(builder, load_floats(builder, row, "fp16", 1), count * [0])

    def _codes(self, builder: Any, place: Any) -> list[Any]:
        """Return vectors of int16 whose elements hold four codes each, or two of 8 bits."""
        count, size = 2 * self.isa.lanes, self.strip * self.bits // 8
        if self.bits == 4:
            return [load(builder, place, SHORT, count)]
        if self.bits == 8:
            both = load(builder, place, SHORT, 2 * count)
            return [
                shuffle(builder, both, [each // 8 * 16 + half + each % 8 for each in range(count)]) for half in (0, 8)
            ]
        starts = [4 * self.bits * each for each in range(count)]
        order = [min(start // 8 + byte, size - 1) for start in starts for byte in (0, 1)]
        codes = cast(builder, shuffle(builder, load(builder, place, BYTE, size), order), SHORT)
        return [builder.lshr(codes, codes.type([start % 8 for start in starts]))]

    def _values(self, builder: Any, codes: list[Any], table: Any) -> list[Any]:
        if self.bits < 8:
            return self.isa.look_up(builder, table, codes[0], self.bits)
        return [builder.ashr(builder.shl(each, each.type(up)), each.type(8)) for each in codes for up in (8, 0)]


def _interleaved(builder: Any, rows: list[Any]) -> list[Any]:
    """Interleave the rows element by element, and return the same number of vectors."""
    half, count = len(rows) // 2, rows[0].type.count
    zips = [[start + each // 2 + each % 2 * count for each in range(count)] for start in (0, count // 2)]
    for _ in range(len(rows).bit_length() - 1):
        rows = [shuffle(builder, a, order, b) for a, b in zip(rows[:half], rows[half:], strict=True) for order in zips]
    return rows
