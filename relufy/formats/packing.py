"""The formats of a matrix: floats, or packed, where a weight is its codebook entry times its scales.

A packed row is one run of bytes, so a skipped row takes its scales with it. It starts with an fp16 scale for each group
of 32 columns, or with one for all, and goes on with the groups' codes. An 8-bit code is its own value. A shorter one
indexes a codebook. Its group is four words of eight codes, and column c is code c // 4 of word c % 4.
"""

import re
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from relufy.errors import NotFinite

GROUP = 32
ALIGNMENT = 16  # of the codes after the groups' scales
LONE_HEADER = 4  # the bytes before the codes, in a row with one scale
FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PACKED_NAME = re.compile(r"int(?P<bits>[2348])-(?P<scales>group|row)(?P<column>-column)?")
WEIGHT_BYTES = {"bf16": 2, "fp16": 2, "int8": 1 + 2 / GROUP, "int4": 0.5 + 2 / GROUP}  # by --weights


def count_groups(columns: int) -> int:
    return -(-columns // GROUP)


def in_groups(matrix: torch.Tensor) -> torch.Tensor:
    """Return the matrix as [rows, groups, GROUP], padded with zeros."""
    return functional.pad(matrix, (0, -matrix.shape[1] % GROUP)).contiguous().unflatten(1, (-1, GROUP))


@dataclass(frozen=True)
class Floats:
    """The format of a matrix that is not packed."""

    columns: int
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return next(name for name, dtype in FLOATS.items() if dtype == self.dtype)

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        """Return those columns of the weights in fp32."""
        return rows[:, columns].float()


@dataclass(frozen=True)
class Packing:
    """The format of a uint8 tensor of packed rows."""

    columns: int
    codebook: torch.Tensor | None = None  # 4, 8 or 16 entries, in int8
    grouped: bool = True  # Each group has a scale. Otherwise the row has one.
    column_scales: torch.Tensor | None = None  # In fp32. They multiply the rows' scales.

    @property
    def name(self) -> str:
        """The bits, and what has a scale. A manifest states it, and `PACKED_NAME` reads it."""
        return f"int{self.bits}-{'group' if self.grouped else 'row'}" + "-column" * (self.column_scales is not None)

    @property
    def bits(self) -> int:
        return 8 if self.codebook is None else len(self.codebook).bit_length() - 1

    @property
    def header_bytes(self) -> int:
        return -(-2 * count_groups(self.columns) // ALIGNMENT) * ALIGNMENT if self.grouped else LONE_HEADER

    @property
    def row_bytes(self) -> int:
        return self.header_bytes + count_groups(self.columns) * GROUP * self.bits // 8

    def pack(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Return the rows for int8 codes, [rows, groups, GROUP], and scales, [rows, groups or 1]."""
        if not scales.half().isfinite().all():
            raise NotFinite("The scale of a packed matrix")
        body = codes.view(torch.uint8)
        if self.codebook is not None:
            words = (codes.unflatten(2, (8, 4)).int() << self._shifts(codes.device)).sum(2, dtype=torch.int32)
            body = words[..., None].view(torch.uint8)[..., : self.bits]
        return self._joined(scales.half().contiguous().view(torch.uint8), body)

    def cut(self, rows: torch.Tensor, columns: range) -> tuple[torch.Tensor, "Packing"]:
        """Return the rows of those columns alone, and their format. They must start with a group."""
        groups = slice(columns.start // GROUP, count_groups(columns.stop) if columns else 0)
        scales = None if self.column_scales is None else self.column_scales[columns.start : columns.stop]
        part = self._joined(self._scales(rows, groups).view(torch.uint8), self._codes(rows)[:, groups])
        return part, replace(self, columns=len(columns), column_scales=scales)

    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        """Return those columns of the weights in fp32. They must start with a group."""
        start, stop, _ = columns.indices(self.columns)
        groups = slice(start // GROUP, count_groups(stop))
        body = self._codes(rows)[:, groups]
        if self.codebook is None:
            values = body.view(torch.int8)
        else:
            words = functional.pad(body.unflatten(2, (4, -1)), (0, 4 - self.bits)).view(torch.int32).mT
            values = self.codebook[(words >> self._shifts(rows.device)).flatten(2) & len(self.codebook) - 1]
        weights = (values * self._scales(rows, groups)[..., None].float()).flatten(1)[:, : stop - start]
        return weights if self.column_scales is None else weights * self.column_scales[start:stop]

    def _shifts(self, device: torch.device) -> torch.Tensor:
        return torch.arange(0, 8 * self.bits, self.bits, dtype=torch.int32, device=device)[:, None]

    def _scales(self, rows: torch.Tensor, groups: slice) -> torch.Tensor:
        return rows.view(torch.float16)[:, groups if self.grouped else slice(1)]

    def _codes(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a view of the codes, [rows, groups, bytes]."""
        return rows[:, self.header_bytes :].unflatten(1, (count_groups(self.columns), GROUP * self.bits // 8))

    def _joined(self, header: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        padding = -header.shape[1] % (ALIGNMENT if self.grouped else LONE_HEADER)
        return torch.cat([functional.pad(header, (0, padding)), codes.flatten(1)], dim=1)
