"""GEMV for one token and an [in, out] matrix. SPLITS programs share the inputs, for each strip of COLUMNS outputs.

A program first lists the nonzero ones among its inputs, and then loops over their rows alone. Each thread sums one
chunk of several rows, so the threads do not meet until after the loop.
"""

import triton
import triton.language as tl

from relufy.kernels.triton.inputs import load_inputs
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
from relufy.kernels.triton.row_lists import compact, entries_of, load_entries, sum_over_rows
from relufy.kernels.triton.split_k import arrives_last, split_inputs, sum_parts


@triton.jit
def input_sparse_gemv(
    inputs: InputOperand,
    matrix: MatrixOperand,
    second: MatrixOperand,
    y: tl.tensor,
    lists: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    experts: tl.tensor,
    ADD: tl.constexpr,
    PAIRED: tl.constexpr,
    DENSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store the outputs, or ADD them to `y`. Those of a `second` matrix with the same inputs follow the first's.

    The grid's last axis is the token, and `experts` has each token's expert.
    """
    strip, split, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    STRIPS: tl.constexpr = triton.cdiv(matrix.WIDTH, COLUMNS)
    tile = token * tl.num_programs(0) + strip
    lists += (tile * SPLITS + split) * SHARE
    codebook, rows = load_codebook(matrix), split_inputs(split, SPLITS, SHARE, THREADS)
    if PAIRED:
        second_codebook = load_codebook(second)
    values = load_inputs(inputs, token, rows, OVERLAP)
    expert = 0 if experts is None else tl.load(experts + token).to(tl.int32)
    entries = entries_of(values, expert * matrix.HEIGHT + rows)
    count = compact(lists, entries, rows < matrix.HEIGHT if DENSE else values != 0)
    addend = None if inputs.addend is None else inputs.addend + token * inputs.STRIDE
    shared = lists, count, parts + tile * SPLITS * COLUMNS, arrivals + tile, expert
    y += token * (matrix.WIDTH + (second.WIDTH if PAIRED else 0))
    if not PAIRED or strip < STRIPS:
        _strip(matrix, codebook, y, addend, strip, *shared, ADD, COLUMNS, SPLITS, UNROLL, THREADS)
    else:
        y, strip = y + matrix.WIDTH, strip - STRIPS
        _strip(second, second_codebook, y, None, strip, *shared, ADD, COLUMNS, SPLITS, UNROLL, THREADS)


@triton.jit
def _strip(
    matrix: MatrixOperand,
    codebook: tl.tuple,
    y: tl.tensor,
    addend: tl.tensor,
    strip: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    expert: tl.tensor,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    offsets = tl.arange(0, COLUMNS)
    columns = strip * COLUMNS + offsets
    inside = columns < matrix.WIDTH
    # These load now, so that the last program does not wait for them.
    base = tl.zeros([COLUMNS], tl.float32)
    if matrix.bias is not None:
        base += tl.load(matrix.bias + expert * matrix.WIDTH + columns, inside, 0.0)
    if addend is not None:
        base += tl.load(addend + columns, inside, 0.0)
    if ADD:
        base += tl.load(y + columns, inside, 0.0)
    total = column_scaled(_sum_rows(matrix, codebook, strip, entries, count, COLUMNS, UNROLL, THREADS), matrix, columns)
    if SPLITS == 1:
        tl.store(y + columns, base + total, inside)
    else:
        tl.store(parts + tl.program_id(1) * COLUMNS + offsets, total)
        if arrives_last(arrivals, SPLITS):
            tl.store(y + columns, base + sum_parts(parts + offsets, inside, COLUMNS, SPLITS), inside)


@triton.jit
def _sum_rows(
    matrix: MatrixOperand,
    codebook: tl.tuple,
    strip: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """Return the strip's sums over the listed rows, of which the threads take ROWS at a time."""
    PER_ROW: tl.constexpr = COLUMNS // matrix.CHUNK
    ROWS: tl.constexpr = THREADS // PER_ROW
    STEP: tl.constexpr = ROWS * UNROLL
    threads = tl.arange(0, THREADS)
    slots, chunks = threads // PER_ROW, strip * PER_ROW + threads % PER_ROW
    sums, factor_sums = tl.zeros([THREADS, matrix.CHUNK], tl.float32), tl.zeros([THREADS], tl.float32)
    # A step's entries load two steps ahead of its arithmetic, and its weights one.
    listed = load_entries(entries, slots, count, ROWS, UNROLL)
    step = _load_step(matrix, listed, chunks)
    listed, done = load_entries(entries, slots + STEP, count, ROWS, UNROLL), 0
    while done < count:
        following = _load_step(matrix, listed, chunks)
        listed = load_entries(entries, slots + done + 2 * STEP, count, ROWS, UNROLL)
        for index in tl.static_range(UNROLL):
            x, loaded = step[index]
            if matrix.BITS == 0:
                sums += floats_of(loaded[0], matrix) * x[:, None]
            elif index == 0 or done + index * ROWS < count:
                factors = x * INPUT_GAIN * loaded[1].to(tl.float32)
                sums += subnormal_levels(loaded[0], codebook, matrix.BITS) * factors[:, None]
                factor_sums += factors
        step, done = following, done + STEP
    if matrix.BITS != 0:
        sums = sums * OUTPUT_GAIN - (factor_sums * (LEVEL_BIAS / INPUT_GAIN))[:, None]
    return sum_over_rows(sums, COLUMNS)


@triton.jit
def _load_step(matrix: MatrixOperand, listed: tl.tuple, chunks: tl.tensor) -> tl.tuple:
    step: tl.tuple = ()
    for index in tl.static_range(len(listed)):
        rows, x = listed[index].to(tl.int32), (listed[index] >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        step += ((x, load_chunks(matrix, 0, rows, chunks)),)
    return step
