"""Quantizing an [in, out] matrix to bit planes. There is no error feedback, since the depth varies by token."""

from typing import NamedTuple

import torch
from torch.nn import functional

from relufy.formats.bit_planes import (
    HADAMARD,
    MAX_LEVEL,
    MAX_SIDE_ENTRIES,
    PLANES,
    hadamard,
    level_offset,
    pack_planes,
    plane_shift,
)
from relufy.formats.weight_formats import Floats

# Half of the grid's step, in standard deviations. The best for Gaussian weights is 0.042 at 4 bits and 0.052 at 6.
LEVEL_UNIT = 0.048
OUTLIER_RATIO = 9  # Of a weight to its row's mean magnitude. A few such weights would set the whole row's scale.
WEIGHTS_PER_OUTLIER, MIN_OUTLIERS, MAX_OUTLIERS = 1 << 13, 64, MAX_SIDE_ENTRIES // 2
TINY = 1e-20


class Quantized(NamedTuple):
    """One expert's matrix. The fields are as in `BitPlanes`."""

    codes: torch.Tensor  # [PLANES, rows, bytes]
    row_scales: torch.Tensor
    column_scales: torch.Tensor
    outlier_rows: torch.Tensor
    outlier_columns: torch.Tensor
    outlier_values: torch.Tensor
    errors: torch.Tensor  # [PLANES + 1, rows]: each row's squared error at each depth, under the diagonal Fisher.


def quantize_planes(weights: torch.Tensor, fisher: torch.Tensor) -> Quantized:
    """`fisher` is the mean squared gradient of each output. The outliers are set to zero in `weights`."""
    slabs, padding = Floats(weights.shape[1], weights.dtype).slabs(weights), (0, -weights.shape[1] % HADAMARD)
    outliers = _take_outliers(weights, _column_scales(weights, fisher, slabs), slabs)
    columns = _column_scales(weights, fisher, slabs)

    rotated = weights.new_empty(len(weights), weights.shape[1] + padding[1])
    energy = weights.new_zeros(rotated.shape[1])
    for rows in slabs:
        rotated[rows] = own = hadamard(functional.pad(weights[rows] / columns, padding))
        energy += (squares := own.square_()).T @ (squares.mean(1) + TINY).reciprocal()
    blocks = _by_block(energy / len(weights)).sqrt().clamp(min=1e-4)
    column_scales = functional.pad(columns, padding) * blocks / HADAMARD
    importance = HADAMARD * _by_block(functional.pad(fisher, padding) * column_scales.square())

    codes = weights.new_empty(PLANES, len(weights), rotated.shape[1] // 4, dtype=torch.uint8)
    row_scales, errors = weights.new_empty(len(weights)), weights.new_empty(PLANES + 1, len(weights))
    for rows in slabs:
        values = rotated[rows] / blocks
        row_scales[rows] = scales = _row_scales(values, importance / (importance.sum() + TINY))
        values /= scales[:, None] + TINY
        own = ((values + MAX_LEVEL) / 2).round_().clamp_(0, MAX_LEVEL).to(torch.uint8)
        codes[:, rows] = pack_planes(own)
        for depth in range(PLANES + 1):
            read = own & MAX_LEVEL - ((1 << plane_shift(depth - 1)) - 1)
            error = torch.add(values, read, alpha=-2).add_(level_offset(depth))
            errors[depth, rows] = error.square_() @ importance * scales.square()
    return Quantized(codes, row_scales, column_scales, *outliers, errors)


def _column_scales(weights: torch.Tensor, fisher: torch.Tensor, slabs: list[slice]) -> torch.Tensor:
    """The rotation spreads the error evenly over a block, and dividing by these first minimizes its cost."""
    scales = (torch.stack([weights[rows].square().sum(0) for rows in slabs]).sum(0) / fisher) ** 0.25
    return (scales / (scales.mean() + TINY)).clamp(min=1e-4)


def _take_outliers(
    weights: torch.Tensor, columns: torch.Tensor, slabs: list[slice]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the rows, columns and values of the largest outliers, sorted by column."""
    found, ratios = [], []
    for slab in slabs:
        magnitudes = (weights[slab] / columns).abs_()
        magnitudes /= magnitudes.mean(1, keepdim=True) + TINY
        rows = (magnitudes.amax(1) > OUTLIER_RATIO).nonzero()[:, 0]  # Searching only these is much faster.
        listed, places = (magnitudes[rows] > OUTLIER_RATIO).nonzero(as_tuple=True)
        found.append(torch.stack([rows[listed] + slab.start, places]))
        ratios.append(magnitudes[rows[listed], places])
    most = min(max(weights.numel() // WEIGHTS_PER_OUTLIER, MIN_OUTLIERS), MAX_OUTLIERS)
    kept = torch.cat(found, 1)[:, torch.cat(ratios).argsort(descending=True, stable=True)[:most]]
    rows, places = kept[:, kept[1].argsort(stable=True)]
    values = weights[rows, places]
    weights[rows, places] = 0
    return rows.int(), places.int(), values


def _row_scales(values: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Return each row's unit. A row with heavier tails than a Gaussian gets a wider grid, to clip less."""
    squares = values.square()
    variance = squares @ shares
    kurtosis = (squares / (variance[:, None] + TINY)).square_() @ shares
    return LEVEL_UNIT * variance.sqrt() * (kurtosis / 3).sqrt()


def _by_block(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1, HADAMARD).mean(1).repeat_interleave(HADAMARD)
