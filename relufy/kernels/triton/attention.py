"""One token's attention in one launch: norm, rotate, fill the cache, and attend."""

import triton
import triton.language as tl

from relufy.kernels.triton.split_k import arrives_last, load_parts

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a block without a filled slot gives no NaN


@triton.jit
def attend(
    qkv: tl.tensor,
    positions: tl.tensor,
    groups: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    filled: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Up to SPLITS programs share a head's slots, ROWS at a time.

    The position is read on the device. So one graph serves every step, and the work still ends at the last token.
    """
    head, split = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions).to(tl.int32)
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    busy = tl.minimum((position - oldest) // ROWS + 1, SPLITS)
    kv_head, channels = head // (HEADS // KV_HEADS), tl.arange(0, triton.next_power_of_2(SIZE))
    inside = channels < SIZE
    tl.store(filled + position, True, (head == 0) & (split == 0))
    if groups is not None:
        skipped = tl.load(groups + kv_head) == 0
        if skipped:
            tl.store(y + head * SIZE + channels, 0.0, inside)
        busy = tl.where(skipped, 0, busy)
    if split < busy:
        query = _rotated(qkv + head * SIZE, query_norm, cos, sin, position, SIZE, PAIRS, EPS) * SCALE
        key = _rotated(qkv + (HEADS + kv_head) * SIZE, key_norm, cos, sin, position, SIZE, PAIRS, EPS)
        key = key.to(keys.dtype.element_ty)
        value = tl.load(qkv + (HEADS + KV_HEADS + kv_head) * SIZE + channels, inside, 0.0).to(values.dtype.element_ty)
        slot_zero = kv_head.to(tl.int64) * slots * SIZE + channels
        if (split == 0) & (head % (HEADS // KV_HEADS) == 0):
            tl.store(keys + slot_zero + position * SIZE, key, inside)
            tl.store(values + slot_zero + position * SIZE, value, inside)

        peak, mass, mixed = tl.full([], NO_SCORE, tl.float32), tl.zeros([], tl.float32), tl.zeros_like(query)
        first = oldest + split * ROWS
        while first <= position:
            rows = first + tl.arange(0, ROWS)
            # The token's own slot is being written by another program, so each uses its own copy.
            offsets, earlier = slot_zero[None, :] + rows[:, None] * SIZE, (rows < position)[:, None] & inside[None, :]
            old_keys, old_values = tl.load(keys + offsets, earlier, 0.0), tl.load(values + offsets, earlier, 0.0)
            old = tl.load(filled + rows, rows < position, 0) != 0
            seen = old | (rows == position)
            scores = tl.sum(tl.where(old[:, None], old_keys, key[None, :]).to(tl.float32) * query[None, :], 1)
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 / CAP * scores) - 1)  # tanh(u) is 2 sigmoid(2u) - 1
            scores = tl.where(seen, scores, NO_SCORE)
            higher = tl.maximum(peak, tl.max(scores))
            shares, fade = tl.where(seen, tl.exp(scores - higher), 0.0), tl.exp(peak - higher)
            mixing = tl.where(old[:, None], old_values, value[None, :]).to(tl.float32)
            peak, mass, mixed = higher, mass * fade + tl.sum(shares), mixed * fade + tl.sum(mixing * shares[:, None], 0)
            first += SPLITS * ROWS

        part = parts + (head * SPLITS + split) * (SIZE + 2)
        tl.store(part + channels, mixed, inside)
        tl.store(part + SIZE, peak)
        tl.store(part + SIZE + 1, mass)
        if arrives_last(arrivals + head, busy):
            tl.store(
                y + head * SIZE + channels, _merged(parts + head * SPLITS * (SIZE + 2), busy, SIZE, SPLITS), inside
            )


@triton.jit
def _rotated(
    head: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    channels = tl.arange(0, triton.next_power_of_2(SIZE))
    values = tl.load(head + channels, channels < SIZE, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(values * values) / SIZE + EPS)
        values *= scale * tl.load(norm + channels, channels < SIZE, 0.0)
    if PAIRS > 0:
        turns, leading = channels < 2 * PAIRS, channels < PAIRS
        others = channels + tl.where(leading, PAIRS, -PAIRS)
        partners = tl.load(head + others, turns, 0.0)
        if norm is not None:
            partners *= scale * tl.load(norm + others, turns, 0.0)
        angles = position * PAIRS + channels % PAIRS
        values *= tl.load(cos + angles, turns, 1.0)
        values += tl.where(leading, -partners, partners) * tl.load(sin + angles, turns, 0.0)
    return values


@triton.jit
def _merged(parts: tl.tensor, busy: tl.tensor, SIZE: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """A part is its mixed values, its highest score, and the mass of its softmax relative to that score."""
    splits, channels = tl.arange(0, SPLITS), tl.arange(0, triton.next_power_of_2(SIZE))
    starts, present = parts + splits * (SIZE + 2), splits < busy
    mixed = load_parts(starts[:, None] + channels[None, :], present[:, None] & (channels < SIZE)[None, :], 0.0)
    peaks, masses = load_parts(starts + SIZE, present, NO_SCORE), load_parts(starts + SIZE + 1, present, 0.0)
    fades = tl.exp(peaks - tl.max(peaks))
    return tl.sum(mixed * fades[:, None], 0) / tl.sum(masses * fades)
