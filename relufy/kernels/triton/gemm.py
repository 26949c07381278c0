"""Sparse GEMM on tensor cores for a few tokens, in either layout. A row is read once if any token needs it."""

import triton
import triton.language as tl

from relufy.kernels.triton.inputs import load_inputs
from relufy.kernels.triton.loads import column_scaled, decode_tile, load_codebook, load_tile, tile_rows
from relufy.kernels.triton.operands import InputOperand, MatrixOperand
from relufy.kernels.triton.primitives import await_previous_kernel
from relufy.kernels.triton.row_lists import compact
from relufy.kernels.triton.split_k import arrives_last, split_inputs, sum_parts

LISTED_AT_ONCE, LISTING_THREADS = tl.constexpr(512), tl.constexpr(128)


@triton.jit(do_not_specialize=["tokens"])
def sparse_gemm(
    x: tl.tensor,
    matrix: MatrixOperand,
    mask: InputOperand,
    y: tl.tensor,
    lists: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    IN_OUT: tl.constexpr,
    MASKED: tl.constexpr,
    ADD: tl.constexpr,
    DENSE: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """SPLITS programs share the inputs, DEPTH at a time, for each strip of COLUMNS outputs.

    `x` is [inputs, TOKENS], from `prepare_inputs`. Its padding is arbitrary, and reaches only sums that are not stored.
    Outputs whose `mask` is zero for every token get only their bias.
    """
    strip, split = tl.program_id(0), tl.program_id(1)
    OUTPUTS: tl.constexpr = matrix.WIDTH if IN_OUT else matrix.HEIGHT
    outputs, token = strip * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, TOKENS)[:, None]
    inside, places = (outputs < OUTPUTS) & (token < tokens), token * OUTPUTS + outputs
    await_previous_kernel(OVERLAP)
    if IN_OUT:
        own = lists + (strip * SPLITS + split) * SHARE
        total = _by_inputs(x, tokens, matrix, own, DENSE, TOKENS, DEPTH, COLUMNS, SPLITS, SHARE)
        total = column_scaled(total, matrix, outputs)
    else:
        rows = tile_rows(matrix, COLUMNS, DEPTH)
        wanted = strip * COLUMNS + rows < OUTPUTS
        if MASKED:  # The flags pass through memory, which hands each to the threads that load its row.
            own = lists + (strip * SPLITS + split) * COLUMNS
            by_token = load_inputs(mask, tl.minimum(token, tokens - 1), outputs) != 0
            tl.store(own + tl.arange(0, COLUMNS), tl.max(by_token.to(tl.int32), 0))
            tl.debug_barrier()
            wanted = tl.load(own + rows) != 0
        total = _by_outputs(x, matrix, tl.where(wanted, strip * COLUMNS + rows, -1), TOKENS, DEPTH, COLUMNS, SPLITS)
    last = True
    if SPLITS > 1:
        parts += (strip * SPLITS * TOKENS + token) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(parts + split * TOKENS * COLUMNS, total, inside)
        last = arrives_last(arrivals + strip, SPLITS)
    if last:
        if SPLITS > 1:
            total = sum_parts(parts, inside, TOKENS * COLUMNS, SPLITS)
        if matrix.bias is not None:
            total += tl.load(matrix.bias + outputs, outputs < OUTPUTS, 0.0)
        if ADD:
            total += tl.load(y + places, inside, 0.0)
        tl.store(y + places, total, inside)


@triton.jit
def _by_inputs(
    x: tl.tensor,
    tokens: tl.tensor,
    matrix: MatrixOperand,
    listed: tl.tensor,
    DENSE: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
) -> tl.tensor:
    """List the program's inputs that are nonzero for any token, and return their sums, [TOKENS, COLUMNS]."""
    BLOCK: tl.constexpr = min(SHARE, LISTED_AT_ONCE)
    indices, token = split_inputs(tl.program_id(1), SPLITS, BLOCK, LISTING_THREADS), tl.arange(0, TOKENS)[None, None, :]
    count, codebook = 0, load_codebook(matrix)
    for start in tl.range(0, matrix.HEIGHT, SPLITS * BLOCK):
        live = start + indices < matrix.HEIGHT
        if not DENSE:
            values = tl.load(x + (start + indices)[:, :, None] * TOKENS + token, live[:, :, None], 0.0)
            live = tl.max(((values != 0) & (token < tokens)).to(tl.int32), 2) != 0
        count += compact(listed + count, start + indices, live)
    total, first, done = tl.zeros([TOKENS, COLUMNS], tl.float32), tl.program_id(0) * COLUMNS, 0
    slots, by_chunk = tl.arange(0, DEPTH), tile_rows(matrix, DEPTH, COLUMNS)
    # A step's rows load two steps ahead of its arithmetic, and its operands one.
    inputs = _load_rows(x, _listed(listed, slots, count), TOKENS)
    loaded = load_tile(matrix, _listed(listed, by_chunk, count), first, COLUMNS)
    rows, chunk_rows = _listed(listed, slots + DEPTH, count), _listed(listed, by_chunk + DEPTH, count)
    while done < count:
        left, right = tl.trans(inputs), decode_tile(matrix, codebook, loaded, COLUMNS).to(inputs.dtype)
        inputs, loaded, done = _load_rows(x, rows, TOKENS), load_tile(matrix, chunk_rows, first, COLUMNS), done + DEPTH
        rows, chunk_rows = _listed(listed, slots + done + DEPTH, count), _listed(listed, by_chunk + done + DEPTH, count)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _by_outputs(
    x: tl.tensor,
    matrix: MatrixOperand,
    rows: tl.tensor,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Return the sums of those rows over the program's inputs, [TOKENS, COLUMNS]."""
    SHARE: tl.constexpr = triton.cdiv(matrix.WIDTH, DEPTH * SPLITS) * DEPTH
    total, codebook = tl.zeros([TOKENS, COLUMNS], tl.float32), load_codebook(matrix)
    first, slots = tl.program_id(1) * SHARE, tl.arange(0, DEPTH)
    stop = tl.minimum(first + SHARE, matrix.WIDTH)
    inputs = _load_rows(x, tl.where(first + slots < stop, first + slots, -1), TOKENS)
    loaded = load_tile(matrix, rows, first, DEPTH)
    while first < stop:
        tile = column_scaled(decode_tile(matrix, codebook, loaded, DEPTH), matrix, first + slots[None, :])
        left, right, first = tl.trans(inputs), tl.trans(tile.to(inputs.dtype)), first + DEPTH
        inputs = _load_rows(x, tl.where(first + slots < stop, first + slots, -1), TOKENS)
        loaded = load_tile(matrix, tl.where(first < stop, rows, -1), first, DEPTH)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _listed(listed: tl.tensor, slots: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(listed + slots, slots < count, -1)


@triton.jit
def _load_rows(x: tl.tensor, rows: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Return every token's inputs at those indices, and zeros for -1."""
    return tl.load(x + rows[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :], rows[:, None] >= 0, 0.0)
