"""GEMV for one token and an [out, in] matrix. A program loops over the live ones among its ROWS rows.

Each thread keeps the inputs of its chunks in registers. Each warp keeps its part of row i's sum in lane i, so the warps
do not meet until after the loop.

The grid's last axis is the token, and `experts` has each token's expert.
"""

import triton
import triton.language as tl

from relufy.kernels.triton import tiles
from relufy.kernels.triton.inputs import activate, gated, load_inputs
from relufy.kernels.triton.loads import (
    INPUT_GAIN,
    LEVEL_BIAS,
    OUTPUT_GAIN,
    column_scaled,
    floats_of,
    load_chunks,
    load_codebook,
    subnormal_levels,
)
from relufy.kernels.triton.operands import InputOperand, MatrixOperand
from relufy.kernels.triton.primitives import await_previous_kernel

WARP = tl.constexpr(tiles.WARP)


@triton.jit
def output_sparse_gemv(
    inputs: InputOperand,
    matrix: MatrixOperand,
    mask: tl.tensor,
    y: tl.tensor,
    experts: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store the outputs, or ADD them to `y`. Those outside `mask` count as zeros."""
    token, first = tl.program_id(1), tl.program_id(0) * ROWS
    slots = tl.arange(0, _power_of_2(ROWS, WARP))
    outputs, own = token * matrix.HEIGHT + first + slots, slots < tl.minimum(ROWS, matrix.HEIGHT - first)
    KNOWN: tl.constexpr = mask is None and experts is None  # Then the first weights load during the previous kernel.
    await_previous_kernel(OVERLAP and not KNOWN)
    wanted = own if mask is None else tl.load(mask + outputs, own, 0) != 0
    if experts is not None:
        first += tl.load(experts + token).to(tl.int32) * matrix.HEIGHT
    sums = _dot_rows(inputs, token, matrix, first, wanted, mask is not None, UNROLL, THREADS, OVERLAP and KNOWN)
    if ADD:
        sums += tl.load(y + outputs, own, 0.0)
    tl.store(y + outputs, sums, own)


@triton.jit
def fused_gate_up(
    inputs: InputOperand,
    gate: MatrixOperand,
    up: MatrixOperand,
    bypass: MatrixOperand,
    carrier: tl.tensor,
    computed: tl.tensor,
    threshold: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    NEURONS: tl.constexpr,
    BYPASSED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store the input of `down`, and then the BYPASSED outputs of the bypass, for which the last programs are.

    The gate runs first, so that `up` is read only for active neurons. If the gate and the bypass are [in, out], they
    have already run in `input_sparse_gemv`, and their outputs are `computed`.
    """
    token, first, slots = tl.program_id(1), tl.program_id(0) * ROWS, tl.arange(0, _power_of_2(ROWS, WARP))
    start = token * (NEURONS + BYPASSED)
    if BYPASSED == 0 or first < NEURONS:
        own, places = slots < tl.minimum(ROWS, NEURONS - first), start + first + slots
        await_previous_kernel(OVERLAP and (computed is not None or mask is not None))
        wanted = own if mask is None else tl.load(mask + token * NEURONS + first + slots, own, 0) != 0
        if computed is None:
            MASKED: tl.constexpr = mask is not None
            outputs = _dot_rows(inputs, token, gate, first, wanted, MASKED, UNROLL, THREADS, OVERLAP and not MASKED)
        else:
            outputs = tl.load(computed + places, wanted, 0.0)
        outputs = tl.where(wanted, activate(outputs, threshold, ACTIVATION), 0.0)
        if GATED:
            active = wanted if DENSE else outputs != 0
            outputs = gated(
                outputs, _dot_rows(inputs, token, up, first, active, True, UNROLL, THREADS, False), ACTIVATION
            )
        tl.store(y + places, outputs, own)
    else:
        first -= triton.cdiv(NEURONS, ROWS) * ROWS
        own, places = slots < tl.minimum(ROWS, BYPASSED - first), start + NEURONS + first + slots
        if computed is None:
            outputs = _dot_rows(inputs, token, bypass, first, own, False, UNROLL, THREADS, OVERLAP)
        else:
            await_previous_kernel(OVERLAP)
            outputs = tl.load(computed + places, own, 0.0)
        if carrier is not None:
            indices = tl.arange(0, triton.next_power_of_2(inputs.SIZE))
            along = tl.load(carrier + indices, indices < inputs.SIZE, 0.0) * load_inputs(inputs, token, indices)
            outputs *= activate(tl.sum(along), 0.0, "relu")
        tl.store(y + places, outputs, own)


@triton.constexpr_function
def _power_of_2(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


@triton.jit
def _dot_rows(
    inputs: InputOperand,
    token: tl.tensor,
    matrix: MatrixOperand,
    first: tl.tensor,
    wanted: tl.tensor,
    MASKED: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    AWAIT: tl.constexpr,
) -> tl.tensor:
    """Return the outputs of the `wanted` rows from `first` on, and zeros. Unless MASKED, they are the leading ones."""
    CHUNKS: tl.constexpr = _power_of_2(triton.cdiv(matrix.WIDTH, matrix.CHUNK), THREADS)
    LANES: tl.constexpr = min(WARP, THREADS)
    WARPS: tl.constexpr = THREADS // LANES
    SHAPE: tl.constexpr = UNROLL, CHUNKS // THREADS, WARPS, LANES
    slots, codebook, count = tl.arange(0, wanted.shape[0]), load_codebook(matrix), tl.sum(wanted.to(tl.int32))
    ranks = tl.cumsum(wanted.to(tl.int32), 0) - 1 if MASKED else slots
    step = _load_step(matrix, first, ranks, 0, count, MASKED, SHAPE)
    sums = tl.zeros([WARPS, wanted.shape[0]], tl.float32)
    if not MASKED or count > 0:
        indices = tl.arange(0, CHUNKS * matrix.CHUNK)
        x = column_scaled(load_inputs(inputs, token, indices, AWAIT), matrix, indices)
        x = tl.reshape(x, [1, CHUNKS, matrix.CHUNK])
        if matrix.BITS != 0:
            bias_part = tl.sum(x, 2) * (LEVEL_BIAS / OUTPUT_GAIN)
            x *= INPUT_GAIN
        done = 0
        while done < count:
            following = _load_step(matrix, first, ranks, done + UNROLL, count, MASKED, SHAPE)
            if matrix.BITS == 0:
                parts = tl.sum(tl.reshape(floats_of(step[0], matrix), [UNROLL, CHUNKS, matrix.CHUNK]) * x, 2)
            else:
                levels = tl.reshape(subnormal_levels(step[0], codebook, matrix.BITS), [UNROLL, CHUNKS, matrix.CHUNK])
                parts = (tl.sum(levels * x, 2) - bias_part) * tl.reshape(step[1], [UNROLL, CHUNKS]).to(tl.float32)
            by_warp = tl.sum(tl.sum(tl.reshape(parts, SHAPE), 1), 2)
            own = ranks[None, None, :] == done + tl.arange(0, UNROLL)[:, None, None]
            sums += tl.sum(tl.where(own, by_warp[:, :, None], 0.0), 0)
            step, done = following, done + UNROLL
    outputs = tl.sum(sums, 0) * (1.0 if matrix.BITS == 0 else OUTPUT_GAIN)
    if matrix.bias is not None:
        outputs += tl.load(matrix.bias + first + slots, wanted, 0.0)
    return tl.where(wanted, outputs, 0.0)


@triton.jit
def _load_step(
    matrix: MatrixOperand,
    first: tl.tensor,
    ranks: tl.tensor,
    done: tl.tensor,
    count: tl.tensor,
    MASKED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Load the chunks of the next live rows. SHAPE is the rows, a thread's chunks, the warps and their lanes."""
    CHUNKS: tl.constexpr = SHAPE[1] * SHAPE[2] * SHAPE[3]
    flat = tl.arange(0, SHAPE[0] * CHUNKS)
    rows = done + flat // CHUNKS
    if MASKED:  # A live row follows all the rows of a lower rank. Each warp counts those for itself.
        lower = ranks[None, None, :] < done + tl.arange(0, SHAPE[0])[:, None, None]
        found = tl.sum(tl.broadcast_to(lower, SHAPE[0], SHAPE[2], ranks.shape[0]).to(tl.int32), 2)
        rows = tl.reshape(tl.broadcast_to(found[:, None, :, None], SHAPE), flat.shape)
    return load_chunks(matrix, first, tl.where(done + flat // CHUNKS < count, rows, -1), flat % CHUNKS)
