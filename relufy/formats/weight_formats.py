"""Weight formats. Each class owns its bit layout, its size, and the kind of arithmetic that its kernels use.

A matrix is a tensor of rows in one format. In this file's formats, every row is a contiguous run of bytes that includes
its scales, so a kernel that skips a row reads nothing of it. The other format is in bit_planes.py.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch.nn import functional

from relufy.errors import UserError

GROUP = 32  # Columns in a quantization group.
ALIGNMENT = 16  # Of the codes, in a row with a scale for each group.
ROW_SCALE_BYTES = 4  # Before the codes, in a row with one scale.
SLAB_WEIGHTS, GPU_SLAB_WEIGHTS = 1 << 18, 1 << 24
FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WEIGHT_BYTES = {"bf16": 2, "fp16": 2, "int8": 1 + 2 / GROUP, "int4": 0.5 + 2 / GROUP}  # By value of --weights.


def count_groups(columns: int) -> int:
    return -(-columns // GROUP)


def pad_to_groups(columns: int) -> int:
    return count_groups(columns) * GROUP


def in_groups(matrix: torch.Tensor) -> torch.Tensor:
    """Return the matrix as [rows, groups, GROUP], padded with zeros."""
    return functional.pad(matrix, (0, -matrix.shape[1] % GROUP)).contiguous().unflatten(1, (-1, GROUP))


class Encoding(NamedTuple):
    """The part of a format that a kernel is compiled for. It holds no sizes or tensors, so matrices share kernels."""

    name: str
    bits: int
    packed: bool = False
    grouped: bool = False
    integer: bool = False


@dataclass(frozen=True)
class Format(ABC):
    columns: int
    integer: ClassVar[bool]  # Whether CPU kernels multiply it in integers, where the instruction set allows.

    @property
    @abstractmethod
    def name(self) -> str:
        """The name that a manifest states, and that `parse_format` reads."""

    @property
    @abstractmethod
    def bits(self) -> int:
        """The bits of a weight, without scales."""

    @property
    @abstractmethod
    def storage(self) -> torch.dtype:
        """The dtype of the tensor of rows."""

    @property
    @abstractmethod
    def row_bytes(self) -> int: ...

    @property
    @abstractmethod
    def encoding(self) -> Encoding: ...

    @property
    def header_bytes(self) -> int:
        """The bytes of a row before its first weight."""
        return 0

    @property
    def stored_columns(self) -> int:
        """The weights in a row, including padding."""
        return self.columns

    @property
    def cut_step(self) -> int:
        """`cut` must start at a multiple of this."""
        return GROUP

    def cut_bytes(self, rows: int, columns: int) -> int:
        """Return the size of what `cut` returns for that many rows and columns, without any codebook or side list."""
        return rows * replace(self, columns=columns).row_bytes

    @abstractmethod
    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        """Return those columns of the weights in fp32. They must start at a group."""

    @abstractmethod
    def cut(self, rows: torch.Tensor, columns: range) -> tuple[torch.Tensor, Self]:
        """Return rows with only those columns, and their format."""

    def cut_rows(self, rows: torch.Tensor, span: range) -> tuple[torch.Tensor, Self]:
        return rows[span.start : span.stop], self

    def of_expert(self, index: int) -> Self:
        """Return the format of one expert's rows."""
        return self

    def to_stored(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a view of the rows with its axes in the order of a file."""
        return rows

    def from_stored(self, stored: torch.Tensor) -> torch.Tensor:
        return stored

    def fits(self, stored: torch.Tensor, rows: int, experts: int) -> bool:
        """Return whether a file's tensors make a matrix of that many rows. Kernels do not check bounds."""
        return stored.shape == (rows, self.row_bytes // self.storage.itemsize)

    def slabs(self, rows: torch.Tensor) -> list[slice]:
        """Split the rows into slabs whose temporaries stay in a CPU's cache, or that are worth a GPU's launches."""
        step = max(1, (GPU_SLAB_WEIGHTS if rows.is_cuda else SLAB_WEIGHTS) // max(1, self.columns))
        return [slice(start, start + step) for start in range(0, len(rows), step)]

    def extras(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are stored beside the rows, by the suffix of their names."""
        return {}


@dataclass(frozen=True)
class Floats(Format):
    dtype: torch.dtype
    integer = False

    @property
    def name(self) -> str:
        return next(name for name, dtype in FLOATS.items() if dtype == self.dtype)

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def storage(self) -> torch.dtype:
        return self.dtype

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.name, self.bits)

    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        return rows[:, columns].float()

    def cut(self, rows: torch.Tensor, columns: range) -> tuple[torch.Tensor, Self]:
        return rows[:, columns.start : columns.stop].contiguous(), replace(self, columns=len(columns))


@dataclass(frozen=True, kw_only=True)
class Packed(Format):
    """Integer codes with fp16 scales. A row holds its scales, then padding, then the codes of each group."""

    grouped: bool = True  # Each group has a scale. Otherwise the row has one.
    column_scales: torch.Tensor | None = None  # In fp32. They multiply the rows' scales.
    integer = True

    @property
    def name(self) -> str:
        return self.encoding.name + "-column" * (self.column_scales is not None)

    @property
    def encoding(self) -> Encoding:
        name = f"int{self.bits}-{'group' if self.grouped else 'row'}"
        return Encoding(name, self.bits, packed=True, grouped=self.grouped, integer=self.integer)

    @property
    def storage(self) -> torch.dtype:
        return torch.uint8

    @property
    def header_bytes(self) -> int:
        return -(-2 * count_groups(self.columns) // ALIGNMENT) * ALIGNMENT if self.grouped else ROW_SCALE_BYTES

    @property
    def row_bytes(self) -> int:
        return self.header_bytes + self.stored_columns * self.bits // 8

    @property
    def stored_columns(self) -> int:
        return pad_to_groups(self.columns)

    def cut_bytes(self, rows: int, columns: int) -> int:
        scales = 0 if self.column_scales is None else self.column_scales[:columns].nbytes
        return super().cut_bytes(rows, columns) + scales

    def pack(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Return the rows for int8 codes, [rows, groups, GROUP], and scales, [rows, groups or 1]."""
        if not scales.half().isfinite().all():
            raise UserError(
                "The scale of a quantized matrix is not finite in fp16. If it overflows, use --weights bf16."
            )
        rows = codes.new_empty(len(codes), self.row_bytes, dtype=torch.uint8)
        for slab in self.slabs(codes):
            rows[slab] = self._join(scales[slab].half().contiguous().view(torch.uint8), self._encode(codes[slab]))
        return rows

    def unpack(self, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
        start, stop, _ = columns.indices(self.columns)
        groups = slice(start // GROUP, count_groups(stop))
        values = self._decode(self._body(rows)[:, groups])
        weights = (values * self._scales(rows, groups)[..., None].float()).flatten(1)[:, : stop - start]
        return weights if self.column_scales is None else weights * self.column_scales[start:stop]

    def cut(self, rows: torch.Tensor, columns: range) -> tuple[torch.Tensor, Self]:
        groups = slice(columns.start // GROUP, count_groups(columns.stop) if columns else 0)
        scales = None if self.column_scales is None else self.column_scales[columns.start : columns.stop]
        part = self._join(self._scales(rows, groups).view(torch.uint8), self._body(rows)[:, groups])
        return part, replace(self, columns=len(columns), column_scales=scales)

    def extras(self) -> dict[str, torch.Tensor]:
        return {} if self.column_scales is None else {"column_scales": self.column_scales}

    @abstractmethod
    def _encode(self, codes: torch.Tensor) -> torch.Tensor:
        """Return the bytes of each group of codes."""

    @abstractmethod
    def _decode(self, body: torch.Tensor) -> torch.Tensor:
        """From [rows, groups, bytes], return the unscaled weights, [rows, groups, GROUP] in int8."""

    def _scales(self, rows: torch.Tensor, groups: slice) -> torch.Tensor:
        return rows.view(torch.float16)[:, groups if self.grouped else slice(1)]

    def _body(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a view of the codes, [rows, groups, bytes]."""
        return rows[:, self.header_bytes :].unflatten(1, (count_groups(self.columns), GROUP * self.bits // 8))

    def _join(self, header: torch.Tensor, body: torch.Tensor) -> torch.Tensor:
        padding = -header.shape[1] % (ALIGNMENT if self.grouped else ROW_SCALE_BYTES)
        return torch.cat([functional.pad(header, (0, padding)), body.flatten(1)], dim=1)


@dataclass(frozen=True)
class Int8(Packed):
    """A code is its own value."""

    @property
    def bits(self) -> int:
        return 8

    def _encode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.view(torch.uint8)

    def _decode(self, body: torch.Tensor) -> torch.Tensor:
        return body.view(torch.int8)


@dataclass(frozen=True)
class Codebook(Packed):
    """A code of 2, 3 or 4 bits indexes `levels`.

    A group is four little-endian words of eight codes each, and column c is code c // 4 of word c % 4.
    """

    levels: torch.Tensor  # 4, 8 or 16 entries, in int8.

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    def extras(self) -> dict[str, torch.Tensor]:
        return super().extras() | {"levels": self.levels}

    def _encode(self, codes: torch.Tensor) -> torch.Tensor:
        words = (codes.unflatten(2, (8, 4)).int() << self._shifts(codes.device)).sum(2, dtype=torch.int32)
        return words[..., None].view(torch.uint8)[..., : self.bits]

    def _decode(self, body: torch.Tensor) -> torch.Tensor:
        words = functional.pad(body.unflatten(2, (4, -1)), (0, 4 - self.bits)).view(torch.int32).mT
        return self.levels[(words >> self._shifts(body.device)).flatten(2) & len(self.levels) - 1]

    def _shifts(self, device: torch.device) -> torch.Tensor:
        return torch.arange(0, 8 * self.bits, self.bits, dtype=torch.int32, device=device)[:, None]
