"""The bit-plane GEMM, on tensor cores. The planes count as more rows, and a token's inputs mask those that it skips.

Together, a few tokens need nearly every row, so all are read.
"""

import triton
import triton.language as tl

from relufy.kernels.triton.loads import load_once, side_by_side
from relufy.kernels.triton.operands import InputOperand
from relufy.kernels.triton.planes.operands import PlanesOperand
from relufy.kernels.triton.planes.outputs import hadamard, load_column_scales, side_sums, strip_columns
from relufy.kernels.triton.primitives import await_previous_kernel, centered_field, trip_count
from relufy.kernels.triton.split_k import sum_parts


@triton.jit(do_not_specialize=["tokens"])
def planes_gemm(
    x: tl.tensor,
    matrix: PlanesOperand,
    parts: tl.tensor,
    tokens: tl.tensor,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store partial sums, [tokens, SPLITS, stored columns], for the inputs from `prepare_plane_inputs`.

    The codes move between threads while they are packed in 16-bit words. Each of a word's fields then has its own dot.
    """
    WORDS: tl.constexpr = COLUMNS // 8
    STEPS: tl.constexpr = matrix.PLANES * PADDED // DEPTH
    split, token = tl.program_id(1), tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    words, slots = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.arange(0, DEPTH)
    codes = matrix.codes.to(tl.pointer_type(tl.uint16)) + slots[None, :] * (matrix.ROW_BYTES // 2) + words[:, None]
    x += token[None, :] * (STEPS * DEPTH) + slots[:, None]
    sums, exists = (tl.zeros([WORDS, TOKENS], tl.float32),) * 8, words[:, None] < matrix.ROW_BYTES // 2
    await_previous_kernel(OVERLAP)
    for step in tl.range(trip_count(split * STEPS // SPLITS), trip_count((split + 1) * STEPS // SPLITS)):
        plane, top = step // (PADDED // DEPTH), step % (PADDED // DEPTH) * DEPTH
        start = (plane * matrix.plane_rows + top).to(tl.int64) * (matrix.ROW_BYTES // 2)
        packed = load_once(codes + start, (top + slots[None, :] < matrix.HEIGHT) & exists)
        factors = tl.load(x + step * DEPTH, token[None, :] < tokens, 0.0)
        added: tl.tuple = ()
        for field in tl.static_range(8):
            added += (
                tl.dot(centered_field(packed, field, factors.dtype), factors, sums[field], input_precision="ieee"),
            )
        sums = added
    parts += (token[None, :] * SPLITS + split) * (4 * matrix.ROW_BYTES) + 8 * words[:, None]
    for field in tl.static_range(0, 4, 2):
        four = side_by_side(sums[field], sums[field + 4], sums[field + 1], sums[field + 5])
        places = parts[:, :, None] + 2 * field + tl.arange(0, 4)[None, None, :]
        tl.store(places, tl.reshape(four, [WORDS, TOKENS, 4]), (exists & (token[None, :] < tokens))[:, :, None])


@triton.jit
def finish_planes_gemm(
    inputs: InputOperand,
    matrix: PlanesOperand,
    parts: tl.tensor,
    y: tl.tensor,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store a strip of one token's outputs, or ADD it to `y`."""
    STORED: tl.constexpr = 4 * matrix.ROW_BYTES
    token, strip = tl.program_id(0), tl.program_id(1)
    columns, places = strip_columns(strip, COLUMNS), strip * COLUMNS + tl.arange(0, COLUMNS)
    inside, scales = columns < matrix.WIDTH, load_column_scales(matrix, 0, columns)
    # The GEMM has awaited everything that came before it, so the inputs are complete.
    total = side_sums(inputs, matrix, token, 0, strip, COLUMNS, False)
    await_previous_kernel(OVERLAP)
    if ADD:
        total += tl.load(y + token * matrix.WIDTH + columns, inside, 0.0)
    total += hadamard(sum_parts(parts + token * SPLITS * STORED + places, places < STORED, STORED, SPLITS)) * scales
    tl.store(y + token * matrix.WIDTH + columns, total, inside)
