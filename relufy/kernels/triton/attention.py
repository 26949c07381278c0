"""Flash attention over the paged KV cache, for decoding and prefill.

A program takes the query heads that share a KV head, so it reads each key and value once for all of them.
Positions and block tables are read on the device, so one CUDA graph serves every step.
"""

import triton
import triton.language as tl

from relufy.kernels.triton.kv_cache import BLOCK_SIZE
from relufy.kernels.triton.operands import AttentionOperand
from relufy.kernels.triton.primitives import await_previous_kernel, trip_count
from relufy.kernels.triton.split_k import arrives_last, load_parts

NO_SCORE = tl.constexpr(-1e30)  # It is finite, so that a fully masked tile gives no NaN.
LOG2_E = tl.constexpr(1.4426950408889634)
PART_EXTRA = tl.constexpr(4)  # A partial result has its weighted values, its maximum, its sum, and padding to 16 bytes.


@triton.jit(do_not_specialize=["blocks", "table_width"])
def decode_attention(
    attention: AttentionOperand,
    blocks: tl.tensor,
    table_width: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Up to SPLITS programs share a token's positions, KEYS at a time."""
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # The previous kernel is `store_kv`, which writes neither of these.
    position = tl.load(attention.positions + token).to(tl.int32)
    table = attention.tables + tl.load(attention.sequences + token) * table_width
    await_previous_kernel(OVERLAP)
    rows, group, oldest = tl.arange(0, ROWS), token * attention.KV_HEADS + kv_head, _oldest(position, attention)
    heads, present = group * attention.GROUP + rows, rows < attention.GROUP
    steps = tl.cdiv(position + 1, KEYS) - oldest // KEYS
    if attention.chosen is not None:
        steps = tl.where(tl.load(attention.chosen + group) != 0, steps, 0)
    share = tl.maximum(tl.cdiv(steps, tl.num_programs(2)), 1)
    busy = tl.maximum(tl.cdiv(steps, share), 1)
    if split < busy:
        query, first = _load_queries(attention, heads, present), oldest // KEYS + split * share
        span = first, tl.minimum(share, steps - split * share), oldest, position
        state = _scan(_start(query), query, None, attention, table, kv_head.to(tl.int64) * blocks, *span, KEYS)
        if busy == 1:
            _store_outputs(attention, heads, present, state, steps > 0)
        else:
            CHANNELS: tl.constexpr = attention.CHANNELS
            part = parts + (heads * SPLITS + split) * (CHANNELS + PART_EXTRA)
            tl.store(part[:, None] + tl.arange(0, CHANNELS)[None, :], state[2], present[:, None])
            tl.store(part + CHANNELS, state[0], present)
            tl.store(part + CHANNELS + 1, state[1], present)
            if arrives_last(arrivals + group, busy):
                _merge(attention, parts, group, busy, SPLITS)


@triton.jit(do_not_specialize=["blocks", "table_width", "start", "stop"])
def prefill_attention(
    attention: AttentionOperand,
    blocks: tl.tensor,
    table_width: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend for the batch's tokens from `start` to `stop`. A tile of ROWS queries has a program for each sequence."""
    TOKENS: tl.constexpr = ROWS // attention.GROUP
    first, kv_head, rows = start + tl.program_id(0) * TOKENS, tl.program_id(1), tl.arange(0, ROWS)
    tokens, last = first + rows // attention.GROUP, tl.minimum(first + TOKENS, stop) - 1
    sequence = tl.load(attention.sequences + first) + tl.program_id(2)
    if sequence <= tl.load(attention.sequences + last):
        own = tl.load(attention.sequences + tokens, tokens <= last, -1) == sequence
        groups, first_block = tokens * attention.KV_HEADS + kv_head, kv_head.to(tl.int64) * blocks
        heads, table = groups * attention.GROUP + rows % attention.GROUP, attention.tables + sequence * table_width
        query, positions = (
            _load_queries(attention, heads, own),
            tl.load(attention.positions + tokens, own, 0).to(tl.int32),
        )
        earliest, newest = tl.min(tl.where(own, positions, 2**30)), tl.max(positions)
        state, oldest = _start(query), _oldest(earliest, attention)
        step = oldest // KEYS
        if attention.WINDOW == 0 and attention.allowed is None:  # The steps before the earliest token need no mask.
            step = earliest // KEYS
            state = _scan(state, query, None, attention, table, first_block, 0, step, None, None, KEYS)
        span = step, tl.cdiv(newest + 1, KEYS) - step, oldest, newest
        state = _scan(state, query, positions, attention, table, first_block, *span, KEYS)
        chosen = own if attention.chosen is None else tl.load(attention.chosen + groups, own, 0) != 0
        _store_outputs(attention, heads, own, state, chosen[:, None])


@triton.jit
def _oldest(position: tl.tensor, attention: AttentionOperand) -> tl.tensor:
    """Return the first position that a token attends to."""
    return tl.maximum(position + 1 - attention.WINDOW, 0) if attention.WINDOW > 0 else 0 * position


@triton.jit
def _load_queries(attention: AttentionOperand, heads: tl.tensor, present: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, attention.CHANNELS)[None, :]
    inside = present[:, None] & (channels < attention.SIZE)
    return tl.load(attention.queries + heads[:, None] * attention.SIZE + channels, inside, 0.0)


@triton.jit
def _store_outputs(
    attention: AttentionOperand, heads: tl.tensor, present: tl.tensor, state: tl.tuple, chosen: tl.tensor
) -> None:
    channels = tl.arange(0, attention.CHANNELS)[None, :]
    exp_sum = state[1]
    if attention.sinks is not None:
        sinks = tl.load(attention.sinks + heads % (attention.KV_HEADS * attention.GROUP), present, 0.0)
        exp_sum += tl.exp2(tl.minimum(sinks * LOG2_E - state[0], 100.0))
    outputs = tl.where(chosen, state[2] / tl.maximum(exp_sum, 1e-30)[:, None], 0.0)
    inside = present[:, None] & (channels < attention.SIZE)
    tl.store(attention.y + heads[:, None] * attention.SIZE + channels, outputs, inside)


@triton.jit
def _start(query: tl.tensor) -> tl.tuple:
    """Return the state of an online softmax in base 2: its maximum, its sum of exponentials and its weighted values."""
    ROWS: tl.constexpr = query.shape[0]
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros(query.shape, tl.float32)


@triton.jit
def _scan(
    state: tl.tuple,
    query: tl.tensor,
    positions: tl.tensor,
    attention: AttentionOperand,
    table: tl.tensor,
    first_block: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    oldest: tl.tensor,
    newest: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Attend to `steps` tiles of KEYS positions.

    If `oldest` and `newest` are given, they bound the positions. If the queries' `positions` are, it is causal.
    """
    SIZE: tl.constexpr = attention.SIZE
    max_score, exp_sum, mixed = state
    offsets, channels = tl.arange(0, KEYS), tl.arange(0, attention.CHANNELS)
    slots, inside = offsets % BLOCK_SIZE, channels < SIZE
    for step in tl.range(trip_count(steps)):
        at = (first_step + step) * KEYS + offsets
        entries = (first_step + step) * (KEYS // BLOCK_SIZE) + offsets // BLOCK_SIZE
        held = offsets < KEYS
        visible = held
        if newest is not None:
            # Keys load by whole blocks, which allows wide loads, and their scores are masked afterwards.
            held = (entries >= oldest // BLOCK_SIZE) & (entries <= newest // BLOCK_SIZE)
            visible = (at >= oldest) & (at <= newest)
        if attention.allowed is not None:
            visible &= tl.load(attention.allowed + at, visible, 0) != 0
        places = first_block + tl.load(table + entries, held, 0)
        starts = places * (SIZE * BLOCK_SIZE)
        keys = attention.key_cache + (starts + slots)[None, :] + channels[:, None] * BLOCK_SIZE
        keys = tl.load(keys, held[None, :] & inside[:, None], 0).to(query.dtype)
        values = attention.value_cache + (starts + slots * SIZE)[:, None] + channels[None, :]
        values = tl.load(values, visible[:, None] & inside[None, :], 0)
        scores = tl.dot(query, keys, input_precision="ieee")
        if attention.scales is not None:
            scales = attention.scales + 2 * places * BLOCK_SIZE + slots
            scores *= tl.load(scales, visible, 0.0)[None, :]
            values *= tl.load(scales + BLOCK_SIZE, visible, 0.0)[:, None]
        if attention.CAP > 0:  # tanh(u) is 2 sigmoid(2u) - 1
            scores = (2 * tl.sigmoid(scores * (2 * attention.SCALE / attention.CAP)) - 1) * (attention.CAP * LOG2_E)
        else:
            scores *= attention.SCALE * LOG2_E
        if newest is not None:
            seen = visible[None, :]
            if positions is not None:
                seen &= (at[None, :] <= positions[:, None]) & (at[None, :] >= _oldest(positions, attention)[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        max_score, exp_sum = new_max, exp_sum * rescale + tl.sum(probs, 1)
        mixed = tl.dot(probs.to(query.dtype), values.to(query.dtype), mixed * rescale[:, None], input_precision="ieee")
    return max_score, exp_sum, mixed


@triton.jit
def _merge(
    attention: AttentionOperand, parts: tl.tensor, group: tl.tensor, busy: tl.tensor, SPLITS: tl.constexpr
) -> None:
    """Merge the partial results of a group's heads, a few heads at a time."""
    CHANNELS: tl.constexpr = attention.CHANNELS
    HEADS: tl.constexpr = min(4, triton.next_power_of_2(attention.GROUP))
    splits, channels = tl.arange(0, SPLITS)[None, :], tl.arange(0, CHANNELS)[None, None, :]
    for first in tl.range(0, attention.GROUP, HEADS):
        within = first + tl.arange(0, HEADS)
        heads, present = group * attention.GROUP + within, within < attention.GROUP
        starts = parts + (heads[:, None] * SPLITS + splits) * (CHANNELS + PART_EXTRA)
        stored = present[:, None] & (splits < busy)
        mixed = load_parts(starts[:, :, None] + channels, stored[:, :, None], 0.0)
        max_scores = load_parts(starts + CHANNELS, stored, NO_SCORE)
        exp_sums = load_parts(starts + CHANNELS + 1, stored, 0.0)
        max_score = tl.max(max_scores, 1)
        rescales = tl.exp2(max_scores - max_score[:, None])
        state = max_score, tl.sum(exp_sums * rescales, 1), tl.sum(mixed * rescales[:, :, None], 1)
        _store_outputs(attention, heads, present, state, True)
