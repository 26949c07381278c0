"""Writing a batch's keys and values to the paged KV cache."""

import triton
import triton.language as tl

from relufy.kernels import batch
from relufy.kernels.triton.primitives import await_previous_kernel

BLOCK_SIZE = tl.constexpr(batch.BLOCK_SIZE)


@triton.jit(do_not_specialize=["tokens", "blocks", "table_width"])
def store_kv(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Apply QK-norm and RoPE to one head of TOKENS tokens.

    Write queries to `queries`, and keys and values to the cache.
    """
    rows, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    channels, present = tl.arange(0, triton.next_power_of_2(SIZE))[None, :], rows < tokens
    source, inside = qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * SIZE, present & (channels < SIZE)
    await_previous_kernel(OVERLAP)
    if head < HEADS:
        query = _rotated(source, query_norm, cos, sin, rows, present, SIZE, PAIRS, EPS)
        tl.store(queries + (rows * HEADS + head) * SIZE + channels, query, inside)
    else:
        position, table = tl.load(positions + rows, present, 0), tl.load(sequences + rows, present, 0) * table_width
        block = tl.load(tables + table + position // BLOCK_SIZE, present, 0)
        place, slot = (head - HEADS).to(tl.int64) * blocks + block, position % BLOCK_SIZE
        start = place * (SIZE * BLOCK_SIZE)
        key = _rotated(source, key_norm, cos, sin, rows, present, SIZE, PAIRS, EPS)
        value = tl.load(source + KV_HEADS * SIZE + channels, inside, 0.0)
        if scales is not None:
            key = _quantized(key, scales + 2 * place * BLOCK_SIZE + slot, present)
            value = _quantized(value, scales + (2 * place + 1) * BLOCK_SIZE + slot, present)
        tl.store(keys + start + channels * BLOCK_SIZE + slot, key.to(keys.dtype.element_ty), inside)
        tl.store(values + start + slot * SIZE + channels, value.to(values.dtype.element_ty), inside)


@triton.jit
def _quantized(heads: tl.tensor, scales: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Store each row's scale, and return the rows quantized to integers. The sum propagates a NaN into the scale."""
    scale = tl.maximum(tl.max(tl.abs(heads), 1), 1e-30)[:, None] / 127
    tl.store(scales, scale + 0 * tl.sum(heads, 1)[:, None], present)
    return tl.floor(heads / scale + 0.5)


@triton.jit
def _rotated(
    head: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    channels = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    values = tl.load(head + channels, present & (channels < SIZE), 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + EPS)
        values *= scale * tl.load(norm + channels, channels < SIZE, 0.0)
    if PAIRS > 0:
        turns, leading = present & (channels < 2 * PAIRS), channels < PAIRS
        others = channels + tl.where(leading, PAIRS, -PAIRS)
        partners = tl.load(head + others, turns, 0.0)
        if norm is not None:
            partners *= scale * tl.load(norm + others, channels < 2 * PAIRS, 0.0)
        angles = rows * PAIRS + channels % PAIRS
        values *= tl.load(cos + angles, turns, 1.0)
        values += tl.where(leading, -partners, partners) * tl.load(sin + angles, turns, 0.0)
    return values
