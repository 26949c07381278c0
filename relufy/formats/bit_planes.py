"""The bit-plane format: each row of an [in, out] matrix is stored as nested planes of 2 bits per weight.

A token reads a row to a *depth* of 0 to 3 planes, by the size of that row's input. The rows are rotated by a block
Hadamard matrix, which makes them Gaussian, so one uniform grid serves all and the inner loops need no scales:

    weights = hadamard(row_scales * levels) * column_scales + outliers

The rows of massive activations are also stored in fp32, and are multiplied in place of their planes.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import product
from typing import Self

import torch

from relufy.formats.weight_formats import Encoding, Format

PLANES = 3
HADAMARD = 64  # The columns in a block of the rotation. They take 16 bytes of a plane.
BLOCK_BYTES = HADAMARD // 4
# A weight is a uniform 6-bit code, and its level is the odd number `2 * code - 63`. The first plane has the top bits.
# Lloyd's levels have a fifth less error, but tie the planes together, and the scattered reads that follow cost more.
MAX_LEVEL = 4**PLANES - 1
INPUT_GROUP = 256  # Inputs are quantized to int8 in groups of this many, each with an integer multiplier.
# No int32 sum can overflow if a token's multipliers add up to at most this.
MULTIPLIER_BUDGET = 2**31 // (INPUT_GROUP * 127 * MAX_LEVEL)
MAX_INPUTS = MULTIPLIER_BUDGET // 4 * INPUT_GROUP
# AVX2 adds products in int16, and each lane gets every other pair of a step's rows. No lane can overflow if its inputs
# of either sign add up to at most MAX_LANE_SUM before they are rounded.
STEP_ROWS = 32
MAX_LANE_SUM = 2**15 // MAX_LEVEL - STEP_ROWS // 4
MAX_SIDE_ENTRIES = 1 << 14  # Of outliers and exact rows together, for each expert.


@dataclass(frozen=True, eq=False)
class BitPlanes(Format):
    """The weight tensor is [rows, planes, bytes], as a view of a plane-major tensor, so that neighboring rows are
    read in one stream. Every other tensor has an entry for each expert, and its row indices count from that expert's.
    """

    planes: int
    row_scales: torch.Tensor  # [experts, rows]
    # [experts, planes, rows] in bf16. A plane is read if the input's magnitude times this exceeds the plane's cutoff.
    sensitivities: torch.Tensor = field(metadata={"dtype": torch.bfloat16})
    column_scales: torch.Tensor  # [experts, stored columns]
    outlier_rows: torch.Tensor = field(metadata={"dtype": torch.int32})  # [experts, outliers], sorted by column.
    outlier_columns: torch.Tensor = field(metadata={"dtype": torch.int32})
    outlier_values: torch.Tensor
    exact_rows: torch.Tensor = field(metadata={"dtype": torch.int32})  # [experts, exact rows]. Their row scales are 0.
    exact_weights: torch.Tensor  # [experts, exact rows, columns], without the outliers.
    integer = True

    @classmethod
    def extra_dtypes(cls) -> dict[str, torch.dtype]:
        return {each.name: each.metadata.get("dtype", torch.float32) for each in fields(cls)[2:]}

    @property
    def name(self) -> str:
        return f"planes{self.planes}"

    @property
    def bits(self) -> int:
        return 2 * self.planes

    @property
    def storage(self) -> torch.dtype:
        return torch.uint8

    @property
    def stored_columns(self) -> int:
        return self.columns + -self.columns % HADAMARD

    @property
    def row_bytes(self) -> int:
        return self.planes * self.stored_columns // 4

    @property
    def encoding(self) -> Encoding:
        return Encoding("planes", 2 * PLANES, packed=True, integer=True)

    @property
    def cut_step(self) -> int:
        return HADAMARD

    @cached_property
    def outliers_before(self) -> torch.Tensor:
        """The number of outliers before each column, and then of all, [experts, columns + 1] in int32."""
        columns = torch.arange(self.columns + 1, dtype=torch.int32, device=self.outlier_columns.device)
        return torch.searchsorted(
            self.outlier_columns.contiguous(), columns.repeat(len(self.row_scales), 1), out_int32=True
        )

    def extras(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self.extra_dtypes()}

    def to_stored(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.transpose(0, 1)

    def from_stored(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.transpose(0, 1)

    def fits(self, stored: torch.Tensor, rows: int, experts: int) -> bool:
        height, outliers, exact = rows // experts, self.outlier_rows.shape[-1:], self.exact_rows.shape[-1:]
        shapes = {"row_scales": (height,), "sensitivities": (self.planes, height), "exact_rows": exact}
        shapes |= {"column_scales": (self.stored_columns,), "exact_weights": (*exact, self.columns)}
        indices = (self.outlier_rows, height), (self.outlier_columns, self.columns), (self.exact_rows, height)
        return (
            stored.shape == (self.planes, rows, self.stored_columns // 4)
            and all(each.shape == (experts, *shapes.get(name, outliers)) for name, each in self.extras().items())
            and height <= MAX_INPUTS
            and sum(outliers + exact) <= MAX_SIDE_ENTRIES
            and all(((each >= 0) & (each < limit)).all() for each, limit in indices)
            and bool((self.outlier_columns.diff() >= 0).all())
        )

    def thresholds(self, cutoffs: tuple[float, ...]) -> torch.Tensor:
        """Return the magnitude that an input must exceed to read each plane, [experts, planes, rows]."""
        sensitivities = self.sensitivities.float()
        by_plane = [sensitivities[:, plane].reciprocal() * cutoff for plane, cutoff in enumerate(cutoffs)]
        return torch.stack(by_plane, 1).nan_to_num(0, torch.inf).cummax(1).values

    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        """Return the weights at full depth. The scales are not in the rows, so `rows` must be the whole matrix."""
        experts = torch.arange(len(self.row_scales), device=rows.device)[:, None]
        levels = decode_levels(rows, self.planes).unflatten(0, self.row_scales.shape) * self.row_scales[..., None]
        weights = (hadamard(levels) * self.column_scales[:, None])[..., : self.columns]
        weights.index_put_((experts, self.exact_rows), self.exact_weights, accumulate=True)
        weights.index_put_((experts, self.outlier_rows, self.outlier_columns), self.outlier_values, accumulate=True)
        return weights.flatten(0, 1)[:, columns]

    def of_expert(self, index: int) -> Self:
        return replace(self, **{name: each[index : index + 1] for name, each in self.extras().items()})  # type: ignore[arg-type]

    def cut(self, rows: torch.Tensor, columns: range) -> tuple[torch.Tensor, Self]:
        first = columns.start if columns else 0
        span = slice(first, first + len(columns) + -len(columns) % HADAMARD)
        kept = self._with_outliers(
            (self.outlier_columns[0] >= first) & (self.outlier_columns[0] < first + len(columns))
        )
        part = rows[..., span.start // 4 : span.stop // 4].transpose(0, 1).contiguous().transpose(0, 1)
        return part, replace(
            kept,
            columns=len(columns),
            column_scales=self.column_scales[:, span],
            outlier_columns=kept.outlier_columns - first,
            exact_weights=self.exact_weights[..., first : first + len(columns)].contiguous(),
        )

    def cut_rows(self, rows: torch.Tensor, span: range) -> tuple[torch.Tensor, Self]:
        outliers, exact = ((each >= span.start) & (each < span.stop) for each in (self.outlier_rows, self.exact_rows))
        kept, part = self._with_outliers(outliers[0]), slice(span.start, span.stop)
        return rows[part].transpose(0, 1).contiguous().transpose(0, 1), replace(
            kept,
            row_scales=self.row_scales[:, part],
            sensitivities=self.sensitivities[..., part].contiguous(),
            outlier_rows=kept.outlier_rows - span.start,
            exact_rows=self.exact_rows[:, exact[0]] - span.start,
            exact_weights=self.exact_weights[:, exact[0]],
        )

    def _with_outliers(self, kept: torch.Tensor) -> Self:
        names = "outlier_rows", "outlier_columns", "outlier_values"
        return replace(self, **{name: getattr(self, name)[:, kept] for name in names})


def hadamard(values: torch.Tensor) -> torch.Tensor:
    """Multiply each block of the last axis by Sylvester's Hadamard matrix. Applied twice, it scales by HADAMARD."""
    return (values.unflatten(-1, (-1, HADAMARD)) @ _hadamard_matrix(values.device)).flatten(-2)


@cache
def _hadamard_matrix(device: torch.device) -> torch.Tensor:
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(HADAMARD)] for row in range(HADAMARD)]
    with torch.inference_mode(False):
        return torch.tensor(signs, device=device)


def plane_shift(plane: int) -> int:
    """Return the position of a plane's two bits in a code."""
    return 2 * (PLANES - 1 - plane)


def level_offset(depth: int) -> int:
    """Return what to subtract from twice a code, of which that many planes were read, for the middle of its cell."""
    return sum(3 << plane_shift(plane) for plane in range(depth))


def pack_planes(codes: torch.Tensor) -> torch.Tensor:
    """From 6-bit codes, [rows, stored columns] in uint8 with the first plane highest, return [planes, rows, bytes]."""
    quarters = codes.unflatten(1, (-1, 4, BLOCK_BYTES)).unbind(2)
    packed = codes.new_zeros(PLANES, *quarters[0].shape)
    for plane, target in enumerate(packed):
        for quarter, own in enumerate(quarters):
            target |= (own >> plane_shift(plane) & 3) << 2 * quarter
    return packed.flatten(2)


def decode_levels(rows: torch.Tensor, depth: int) -> torch.Tensor:
    """Return the levels of rows at a depth of 1 or more, [rows, stored columns] in int8."""
    blocks = rows.unflatten(2, (-1, BLOCK_BYTES))
    codes = rows.new_zeros(len(rows), blocks.shape[2], 4, BLOCK_BYTES)
    for plane, quarter in product(range(depth), range(4)):
        codes[:, :, quarter] |= (blocks[:, plane] >> 2 * quarter & 3) << plane_shift(plane)
    return 2 * codes.flatten(1).view(torch.int8) - level_offset(depth)
