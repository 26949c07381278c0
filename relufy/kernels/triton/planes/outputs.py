"""Finishing a tile of outputs, [tokens, columns], from its sums of levels.

The sums come in the order of a plane's bits. That permutes the bits of a column's index within its block, which does
not change the Hadamard matrix, so only the final addresses need to know.
"""

import triton
import triton.language as tl

from relufy.formats import bit_planes
from relufy.kernels.triton.planes.operands import PlanesOperand
from relufy.kernels.triton.split_k import arrives_last, sum_parts

BLOCK = tl.constexpr(bit_planes.HADAMARD)
STAGES = tl.constexpr(bit_planes.HADAMARD.bit_length() - 1)
SIDE_STEP, SEARCH_STEP = tl.constexpr(16), tl.constexpr(1024)  # The outliers that are added, or searched, at once.


@triton.jit
def finish(
    sums: tl.tensor,
    matrix: PlanesOperand,
    expert: tl.tensor,
    x: tl.tensor,
    token: tl.tensor,
    present: tl.tensor,
    y: tl.tensor,
    addend: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    ADD: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """`token` and `present` are columns. The grid's axes are the strip, the split and the tile of tokens."""
    TOKENS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    left, offsets = tl.program_id(0) * COLUMNS, tl.arange(0, COLUMNS)[None, :]
    columns = left + offsets // BLOCK * BLOCK + offsets % 4 * (BLOCK // 4) + offsets % BLOCK // 4
    exists = columns < matrix.WIDTH
    total = _hadamard(sums) * tl.load(matrix.column_scales + expert * 4 * matrix.ROW_BYTES + columns, exists, 0.0)
    if matrix.exact_rows is not None:
        total = _add_exact_rows(total, matrix, expert, x + token * matrix.HEIGHT, present, columns, SPLITS)
    if matrix.outlier_rows is not None:
        total = _add_outliers(total, matrix, expert, x + token * matrix.HEIGHT, present, columns, SPLITS)
    inside, last = present & exists, True
    if SPLITS > 1:
        tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
        parts += (tile * SPLITS * TOKENS + tl.arange(0, TOKENS)[:, None]) * COLUMNS + offsets
        tl.store(parts + tl.program_id(1) * TOKENS * COLUMNS, total, inside)
        last = arrives_last(arrivals + tile, SPLITS)
    if last:
        if SPLITS > 1:
            total = sum_parts(parts, inside, TOKENS * COLUMNS, SPLITS)
        if matrix.bias is not None:
            total += tl.load(matrix.bias + expert * matrix.WIDTH + columns, exists, 0.0)
        if addend is not None:
            total += tl.load(addend + columns, inside, 0.0)
        if ADD:
            total += tl.load(y + token * matrix.WIDTH + columns, inside, 0.0)
        tl.store(y + token * matrix.WIDTH + columns, total, inside)


@triton.jit
def _hadamard(sums: tl.tensor) -> tl.tensor:
    BLOCKS: tl.constexpr = sums.numel // BLOCK
    values = tl.reshape(sums, [BLOCKS, BLOCK])
    for _ in tl.static_range(STAGES):  # Each stage combines neighbors, and moves that bit of the index to the top.
        even, odd = tl.split(tl.reshape(values, [BLOCKS, BLOCK // 2, 2]))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), [BLOCKS, BLOCK])
    return tl.reshape(values, sums.shape)


@triton.jit
def _add_exact_rows(
    total: tl.tensor,
    matrix: PlanesOperand,
    expert: tl.tensor,
    x: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Add this split's share of the products with the exact rows."""
    done, slots = tl.program_id(1) * SIDE_STEP, tl.arange(0, SIDE_STEP)
    while done < matrix.exact:
        entries, listed = expert * matrix.exact + done + slots, done + slots < matrix.exact
        factors = tl.load(x + tl.load(matrix.exact_rows + entries, listed, 0)[None, :], present & listed[None, :], 0.0)
        places = entries[:, None] * matrix.WIDTH + columns
        total += _matmul(
            factors, tl.load(matrix.exact_weights + places, listed[:, None] & (columns < matrix.WIDTH), 0.0)
        )
        done += SPLITS * SIDE_STEP
    return total


@triton.jit
def _add_outliers(
    total: tl.tensor,
    matrix: PlanesOperand,
    expert: tl.tensor,
    x: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Add this split's share of the products with the strip's outliers."""
    left, slots = tl.program_id(0) * columns.shape[1], tl.arange(0, SIDE_STEP)
    done, first, stop = 0, 0, 0
    while done < matrix.outliers:
        searched = done + tl.arange(0, SEARCH_STEP)
        own = tl.load(matrix.outlier_columns + expert * matrix.outliers + searched, searched < matrix.outliers, 2**30)
        first, stop = (
            first + tl.sum((own < left).to(tl.int32)),
            stop + tl.sum((own < left + columns.shape[1]).to(tl.int32)),
        )
        done += SEARCH_STEP
    done = first + tl.program_id(1) * SIDE_STEP
    while done < stop:
        entries, listed = expert * matrix.outliers + done + slots, done + slots < stop
        factors = tl.load(
            x + tl.load(matrix.outlier_rows + entries, listed, 0)[None, :], present & listed[None, :], 0.0
        )
        matches = tl.load(matrix.outlier_columns + entries, listed, -1)[:, None] == columns
        total += _matmul(
            factors, tl.where(matches, tl.load(matrix.outlier_values + entries, listed, 0.0)[:, None], 0.0)
        )
        done += SPLITS * SIDE_STEP
    return total


@triton.jit
def _matmul(factors: tl.tensor, weights: tl.tensor) -> tl.tensor:
    if factors.shape[0] == 1:
        product = tl.sum(tl.trans(factors) * weights, 0, keep_dims=True)
    else:
        product = tl.dot(factors, weights, input_precision="ieee")
    return product
