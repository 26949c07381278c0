"""Scaling a token's inputs by their rows' scales, and choosing the depth of each."""

import triton
import triton.language as tl

from relufy.formats import bit_planes
from relufy.kernels.triton.inputs import load_inputs
from relufy.kernels.triton.operands import InputOperand
from relufy.kernels.triton.planes.operands import PlanesOperand

PLANES = tl.constexpr(bit_planes.PLANES)


@triton.jit
def load_scaled(
    inputs: InputOperand,
    matrix: PlanesOperand,
    token: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    AWAIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scaled inputs of those rows, and their depths. Both are zero for a row that is not read."""
    inside = rows < matrix.HEIGHT
    scales = tl.load(matrix.row_scales + expert * matrix.HEIGHT + rows, inside, 0.0)
    sensitivities: tl.tuple = ()
    for plane in tl.static_range(matrix.PLANES):
        sensitivities += (
            tl.load(matrix.sensitivities + (expert * matrix.PLANES + plane) * matrix.HEIGHT + rows, inside, 1.0),
        )
    values = load_inputs(inputs, token, rows, AWAIT)
    is_sparse = 1.0 if inputs.dense is None else tl.where(tl.load(inputs.dense + token) == 0, 1.0, 0.0)
    depths = tl.zeros(rows.shape, tl.int32)
    for plane in tl.static_range(matrix.PLANES):
        threshold = 1 / sensitivities[plane].to(tl.float32) * (matrix.cutoffs[plane] * is_sparse)
        depths += tl.where(tl.abs(values) <= threshold, 0, depths == plane)
    depths = tl.where(inside, depths, 0)
    return tl.where(depths > 0, values * scales, 0.0), depths


@triton.constexpr_function
def place_value(plane: int) -> int:
    return 4 ** (PLANES.value - 1 - plane)


@triton.jit
def prepare_plane_inputs(
    inputs: InputOperand,
    matrix: PlanesOperand,
    y: tl.tensor,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store a GEMM's inputs, [tokens, planes, PADDED]. Each is zero if the token skips that plane of its row."""
    token, rows = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    values, depths = load_scaled(inputs, matrix, token, 0, rows, OVERLAP)
    for plane in tl.static_range(matrix.PLANES):
        factors = tl.where(depths > plane, values * place_value(plane), 0.0)
        tl.store(y + (token * matrix.PLANES + plane) * PADDED + rows, factors, rows < PADDED)
