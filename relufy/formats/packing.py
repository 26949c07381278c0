"""The packed format of low-bit matrices: a weight is its codebook entry times its scales.

A row is one run of bytes, so a skipped row takes its scales with it. It starts with an fp16 scale for each group of 32
columns, or with one for all, and goes on with the groups' codes. An 8-bit code is its own value. A shorter one indexes
a codebook. Its group is four words of eight codes, and column c is code c // 4 of word c % 4: one shift then lines a
register up in order.
"""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from relufy.errors import NotFinite

GROUP = 32
ALIGNMENT = 16  # of the codes after the groups' scales
LONE_HEADER = 4  # the bytes before the codes, in a row with one scale
WEIGHT_BYTES = {"bf16": 2, "fp16": 2, "int8": 1 + 2 / GROUP, "int4": 0.5 + 2 / GROUP}  # by --weights


def count_groups(columns: int) -> int:
    return -(-columns // GROUP)


def in_groups(matrix: torch.Tensor) -> torch.Tensor:
    """[rows, groups, GROUP], padded with zeros."""
    return functional.pad(matrix, (0, -matrix.shape[1] % GROUP)).contiguous().unflatten(1, (-1, GROUP))


@dataclass(frozen=True)
class Packing:
    """How to read a uint8 tensor of packed rows."""

    columns: int
    codebook: torch.Tensor | None = None  # 4, 8 or 16, in int8
    grouped: bool = True  # each group has a scale
    column_scales: torch.Tensor | None = None  # in fp32; they multiply the rows'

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
        """From int8 codes, [rows, groups, GROUP], and scales, [rows, groups or 1]."""
        if not scales.half().isfinite().all():
            raise NotFinite("The scale of a packed matrix")
        body = codes.view(torch.uint8)
        if self.codebook is not None:
            words = (codes.unflatten(2, (8, 4)).int() << self._shifts(codes.device)).sum(2, dtype=torch.int32)
            body = words[..., None].view(torch.uint8)[..., : self.bits]
        return self._joined(scales.half().contiguous().view(torch.uint8), body)

    def cut(self, rows: torch.Tensor, columns: range) -> tuple[torch.Tensor, "Packing"]:
        """Packed rows of those columns alone, and how to read them. They must start with a group."""
        groups = slice(columns.start // GROUP, count_groups(columns.stop) if columns else 0)
        scales = None if self.column_scales is None else self.column_scales[columns.start : columns.stop]
        part = self._joined(self._scales(rows, groups).view(torch.uint8), self._codes(rows)[:, groups])
        return part, replace(self, columns=len(columns), column_scales=scales)

    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        """Those columns of the weights, in fp32. They must start with a group."""
        start, stop, _ = columns.indices(self.columns)
        groups = slice(start // GROUP, count_groups(stop))
        body = self._codes(rows)[:, groups]
        if self.codebook is None:
            levels = body.view(torch.int8)
        else:
            words = functional.pad(body.unflatten(2, (4, -1)), (0, 4 - self.bits)).view(torch.int32).mT
            levels = self.codebook[(words >> self._shifts(rows.device)).flatten(2) & len(self.codebook) - 1]
        weights = (levels * self._scales(rows, groups)[..., None].float()).flatten(1)[:, : stop - start]
        return weights if self.column_scales is None else weights * self.column_scales[start:stop]

    def _shifts(self, device: torch.device) -> torch.Tensor:
        return torch.arange(0, 8 * self.bits, self.bits, dtype=torch.int32, device=device)[:, None]

    def _scales(self, rows: torch.Tensor, groups: slice) -> torch.Tensor:
        return rows.view(torch.float16)[:, groups if self.grouped else slice(1)]

    def _codes(self, rows: torch.Tensor) -> torch.Tensor:
        """[rows, groups, bytes]."""
        return rows[:, self.header_bytes :].unflatten(1, (count_groups(self.columns), GROUP * self.bits // 8))

    def _joined(self, header: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        padding = -header.shape[1] % (ALIGNMENT if self.grouped else LONE_HEADER)
        return torch.cat([functional.pad(header, (0, padding)), codes.flatten(1)], dim=1)
