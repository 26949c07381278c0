"""Paged attention: one launch caches a batch's keys and values, and another computes attention for decode tokens."""

import triton
import triton.language as tl

from relufy.kernels import batch
from relufy.kernels.triton.split_k import arrives_last, load_parts

BLOCK_SIZE = tl.constexpr(batch.BLOCK_SIZE)
NO_SCORE = tl.constexpr(-1e30)  # It is finite, so that a fully masked block gives no NaN.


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
) -> None:
    """Apply QK-norm and RoPE to one head of TOKENS tokens.

    Write queries to `queries`, and keys and values to the cache.
    """
    rows, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    channels, present = tl.arange(0, triton.next_power_of_2(SIZE))[None, :], rows < tokens
    source, inside = qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * SIZE, present & (channels < SIZE)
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


@triton.jit(do_not_specialize=["blocks", "table_width"])
def attend(
    queries: tl.tensor,
    chosen: tl.tensor,
    allowed: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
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
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Up to SPLITS programs share the positions that a token's head attends to, ROWS at a time.

    Positions and block tables are read on the device, so one CUDA graph serves every step, and the work stops at the
    last token.
    """
    head, split, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, table = tl.load(positions + token).to(tl.int32), tables + tl.load(sequences + token) * table_width
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    busy = tl.minimum(position // ROWS - oldest // ROWS + 1, tl.num_programs(1))
    kv_head, channels = head // (HEADS // KV_HEADS), tl.arange(0, triton.next_power_of_2(SIZE))
    index, inside = token * HEADS + head, channels < SIZE
    if chosen is not None:
        skipped = tl.load(chosen + token * KV_HEADS + kv_head) == 0
        if skipped:
            tl.store(y + index * SIZE + channels, 0.0, inside)
        busy = tl.where(skipped, 0, busy)
    if split < busy:
        query = tl.load(queries + index * SIZE + channels, inside, 0.0) * SCALE
        max_score, exp_sum, mixed = tl.full([], NO_SCORE, tl.float32), tl.zeros([], tl.float32), tl.zeros_like(query)
        first = (oldest // ROWS + split) * ROWS
        while first <= position:
            rows = first + tl.arange(0, ROWS)
            visible = (rows >= oldest) & (rows <= position)
            if allowed is not None:
                visible &= tl.load(allowed + rows, visible, 0) != 0
            places = kv_head.to(tl.int64) * blocks + tl.load(table + rows // BLOCK_SIZE, visible, 0)
            starts = places * (SIZE * BLOCK_SIZE)
            slots, used = rows % BLOCK_SIZE, visible[:, None] & inside[None, :]
            old_keys = tl.load(keys + (starts + slots)[:, None] + channels[None, :] * BLOCK_SIZE, used, 0)
            old_values = tl.load(values + (starts + slots * SIZE)[:, None] + channels[None, :], used, 0)
            scores = tl.sum(old_keys.to(tl.float32) * query[None, :], 1)
            if scales is not None:
                scores *= tl.load(scales + 2 * places * BLOCK_SIZE + slots, visible, 0.0)
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 / CAP * scores) - 1)  # tanh(u) is 2 sigmoid(2u) - 1
            scores = tl.where(visible, scores, NO_SCORE)
            new_max = tl.maximum(max_score, tl.max(scores))
            probs, rescale = tl.where(visible, tl.exp(scores - new_max), 0.0), tl.exp(max_score - new_max)
            max_score, exp_sum, first = new_max, exp_sum * rescale + tl.sum(probs), first + busy * ROWS
            if scales is not None:
                probs *= tl.load(scales + (2 * places + 1) * BLOCK_SIZE + slots, visible, 0.0)
            mixed = mixed * rescale + tl.sum(old_values.to(tl.float32) * probs[:, None], 0)

        part = parts + (index * SPLITS + split) * (SIZE + 2)
        tl.store(part + channels, mixed, inside)
        tl.store(part + SIZE, max_score)
        tl.store(part + SIZE + 1, exp_sum)
        if arrives_last(arrivals + index, busy):
            tl.store(
                y + index * SIZE + channels, _merged(parts + index * SPLITS * (SIZE + 2), busy, SIZE, SPLITS), inside
            )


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


@triton.jit
def _merged(parts: tl.tensor, busy: tl.tensor, SIZE: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """Merge the partial results. Each has its weighted values, its maximum score, and its sum of exponentials."""
    splits, channels = tl.arange(0, SPLITS), tl.arange(0, triton.next_power_of_2(SIZE))
    starts, present = parts + splits * (SIZE + 2), splits < busy
    mixed = load_parts(starts[:, None] + channels[None, :], present[:, None] & (channels < SIZE)[None, :], 0.0)
    max_scores, exp_sums = load_parts(starts + SIZE, present, NO_SCORE), load_parts(starts + SIZE + 1, present, 0.0)
    rescales = tl.exp(max_scores - tl.max(max_scores))
    return tl.sum(mixed * rescales[:, None], 0) / tl.sum(exp_sums * rescales)
