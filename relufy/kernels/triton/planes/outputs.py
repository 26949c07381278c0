"""From one token's sums of levels to its outputs, for a strip of COLUMNS.

The sums come in the order in which the kernels decode a plane. That permutes the bits of a column's index within its
block, which does not change the Hadamard matrix, so only the addresses need to know.
"""

import triton
import triton.language as tl

from relufy.formats import bit_planes
from relufy.kernels.triton.inputs import load_inputs
from relufy.kernels.triton.operands import InputOperand
from relufy.kernels.triton.planes.operands import PlanesOperand
from relufy.kernels.triton.primitives import INTERPRETED

BLOCK = tl.constexpr(bit_planes.HADAMARD)
STAGES = tl.constexpr(bit_planes.HADAMARD.bit_length() - 1)
# Outliers cluster: a block of SmolLM2-1.7B has over 800. The interpreter scans them one by one.
OUTLIER_STEP, EXACT_STEP = tl.constexpr(16 if INTERPRETED else 1024), tl.constexpr(8)


@triton.jit
def strip_columns(strip: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return the column of each sum. They are ordered by pair of bytes, by field in a byte, and by byte in the pair."""
    at = tl.arange(0, COLUMNS)
    return strip * COLUMNS + at // BLOCK * BLOCK + at // 2 % 4 * (BLOCK // 4) + at % BLOCK // 8 * 2 + at % 2


@triton.jit
def side_sums(
    inputs: InputOperand,
    matrix: PlanesOperand,
    token: tl.tensor,
    expert: tl.tensor,
    strip: tl.tensor,
    COLUMNS: tl.constexpr,
    AWAIT: tl.constexpr,
) -> tl.tensor:
    """Return all that an output has beside its planes: the bias, and the products with outliers and exact rows."""
    outliers, exact = tl.cast(matrix.outliers, tl.int32), tl.cast(matrix.exact, tl.int32)
    columns = strip_columns(strip, COLUMNS)
    inside, total = columns < matrix.WIDTH, tl.zeros([COLUMNS], tl.float32)
    if matrix.bias is not None:
        total += tl.load(matrix.bias + expert * matrix.WIDTH + columns, inside, 0.0)

    before = matrix.outliers_before + expert * (matrix.WIDTH + 1)
    starts, stops = tl.load(before + columns, inside, 0), tl.load(before + columns + 1, inside, 0)
    done, stop = tl.load(before + strip * COLUMNS), tl.load(before + tl.minimum((strip + 1) * COLUMNS, matrix.WIDTH))
    while done < stop:
        entries = done + tl.arange(0, OUTLIER_STEP)
        listed, places = entries < stop, expert * outliers + entries
        own, values = (
            tl.load(matrix.outlier_columns + places, listed, 0),
            tl.load(matrix.outlier_values + places, listed, 0.0),
        )
        products = values * load_inputs(
            inputs, token, tl.load(matrix.outlier_rows + places, listed, matrix.HEIGHT), AWAIT
        )
        # A segmented scan leaves each column's sum at its last outlier.
        _, scanned = tl.associative_scan((tl.where(listed, own, matrix.WIDTH), products), 0, _add_within_column)
        lasts = tl.minimum(stops - done, OUTLIER_STEP) - 1
        present = lasts >= tl.maximum(starts - done, 0)
        total += tl.where(present, tl.gather(scanned, tl.where(present, lasts, 0), 0), 0.0)
        done += OUTLIER_STEP

    done = 0
    while done < exact:
        first, slots = expert * exact + done, tl.arange(0, EXACT_STEP)
        weights: tl.tuple = ()
        for index in tl.static_range(EXACT_STEP):
            own_weights = matrix.exact_weights + (first + index) * matrix.WIDTH + columns
            weights += (tl.load(own_weights, columns < tl.where(done + index < exact, matrix.WIDTH, 0), 0.0),)
        rows = tl.load(matrix.exact_rows + first + slots, done + slots < exact, matrix.HEIGHT)
        factors = load_inputs(inputs, token, rows, AWAIT)
        for index in tl.static_range(EXACT_STEP):
            total += tl.sum(tl.where(slots == index, factors, 0.0)) * weights[index]
        done += EXACT_STEP
    return total


@triton.jit
def _add_within_column(
    earlier_column: tl.tensor, earlier: tl.tensor, column: tl.tensor, later: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return column, tl.where(earlier_column == column, earlier + later, later)


@triton.jit
def load_column_scales(matrix: PlanesOperand, expert: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.load(matrix.column_scales + expert * 4 * matrix.ROW_BYTES + columns, columns < matrix.WIDTH, 0.0)


@triton.jit
def hadamard(sums: tl.tensor) -> tl.tensor:
    COLUMNS: tl.constexpr = sums.shape[0]
    signs = 1.0 - 2 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(STAGES):  # Reducing an axis of two shuffles values, but changes no layout.
        pairs = tl.reshape(sums, [COLUMNS >> stage + 1, 2, 1 << stage])
        pairs = tl.where(signs > 0, tl.sum(pairs, 1, keep_dims=True), tl.sum(pairs * signs, 1, keep_dims=True))
        sums = tl.reshape(pairs, [COLUMNS])
    return sums
