"""Choosing each input's depth, and quantizing a token's inputs to int8."""

import triton
import triton.language as tl

from relufy.formats import bit_planes
from relufy.kernels.triton.inputs import load_inputs
from relufy.kernels.triton.operands import InputOperand
from relufy.kernels.triton.planes.operands import PlanesOperand, QuantizedInputs

GROUP, BUDGET = tl.constexpr(bit_planes.INPUT_GROUP), tl.constexpr(bit_planes.MULTIPLIER_BUDGET)
ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer, with ties to even, in the low bits.


@triton.jit
def quantize_inputs(
    inputs: InputOperand,
    matrix: PlanesOperand,
    dense: tl.tensor,
    experts: tl.tensor,
    quantized: QuantizedInputs,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a whole token, because each group's step depends on all the groups."""
    GROUPS: tl.constexpr = triton.cdiv(matrix.HEIGHT, GROUP)
    token, groups = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GROUPS))
    rows = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside, values = rows < matrix.HEIGHT, load_inputs(inputs, token, rows, OVERLAP)
    expert = 0 if experts is None else tl.load(experts + token).to(tl.int32)
    is_sparse = 1.0 if dense is None else tl.where(tl.load(dense + token) == 0, 1.0, 0.0)
    depths = tl.zeros(rows.shape, tl.int32)
    for plane in tl.static_range(matrix.PLANES):
        sensitivities = tl.load(
            matrix.sensitivities + (expert * matrix.PLANES + plane) * matrix.HEIGHT + rows, inside, 1.0
        )
        threshold = 1 / sensitivities.to(tl.float32) * (matrix.cutoffs[plane] * is_sparse)
        depths += tl.where(tl.abs(values) <= threshold, 0, depths == plane)
    scaled = tl.where(depths > 0, values * tl.load(matrix.row_scales + expert * matrix.HEIGHT + rows, inside, 0.0), 0.0)
    steps = tl.max(tl.abs(scaled), 1) / 127
    # The maximum ignores a NaN, so a sum of zeros passes it on.
    unit = tl.maximum(tl.sum(steps), 1e-30) / (BUDGET - 2 * GROUPS) + tl.sum(scaled * 0)
    steps = tl.floor(steps / unit + 1.25) * unit
    integers = (scaled * (1 / steps)[:, None] + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    places = token * matrix.HEIGHT + rows
    tl.store(quantized.floats + places, values, inside)
    tl.store(quantized.integers + places, integers, inside)
    tl.store(quantized.depths + places, depths, inside)
    tl.store(quantized.steps + token * GROUPS + groups, steps, groups < GROUPS)
