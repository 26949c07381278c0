"""Paged attention. Queries that share a KV head form tiles, and the summation order does not depend on tile size."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from relufy.formats.weights import Norm
from relufy.kernels.batch import BLOCK_SIZE, LayerCache, Rotary
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.launch import cached, launch
from relufy.kernels.cpu.llvm import (
    FLOAT,
    FORMATS,
    at,
    broadcast,
    fetch_add,
    helper,
    load,
    load_floats,
    multiply_add,
    prefetch_line,
    ptr_add,
    store,
    store_float,
)
from relufy.kernels.cpu.team import parallel_for
from relufy.kernels.cpu.vectors import ONE, absmax_and_norm, exp, normalize, rotate, soft_cap, softmax
from relufy.kernels.cpu.workers import address_of
from relufy.numba_internals import (
    alloca_with_value,
    for_range,
    unpack_tuple,
)

QUERIES = 4  # The queries in a tile.
# The number of blocks whose scores stay in registers, for a single query and for a full tile. Values use as many
# registers.
BLOCKS = 4
TILE_BLOCKS = BLOCKS if isa.available()[0].registers * isa.available()[0].lanes >= 512 else 1
CHANNELS = BLOCKS * BLOCK_SIZE


class AttentionArguments(NamedTuple):
    query_norm: Norm
    key_norm: Norm
    sinks: np.ndarray  # [heads], or empty.
    window: int
    scale: np.float32
    cap: np.float32  # The soft cap on the unscaled scores, or 0 for none.
    scores: np.ndarray  # Scratch memory, [threads, QUERIES, context + BLOCKS x BLOCK_SIZE].
    sums: np.ndarray  # Scratch memory, [threads, 2 x QUERIES, head size padded to a multiple of CHANNELS].
    claimed: np.ndarray  # [1], the number of tiles that threads have claimed.
    team: np.ndarray


class Tokens(NamedTuple):
    """A batch's arrays. The last two are masks, which are empty if nothing is masked."""

    positions: np.ndarray
    sequences: np.ndarray
    block_tables: np.ndarray
    attention_mask: np.ndarray
    heads: np.ndarray


def _accumulate(queries: int, vectors: int) -> Any:
    """Return the inner loop of both attention matmuls.

    Each step multiplies some vectors of the KV cache by each query's factor, and adds them to that query's
    accumulators. It also prefetches the same offset at the `ahead` addresses.
    """

    def typed(typing: Any, sources: Any, ahead: Any, step: Any, steps: Any, factors: Any, sums: Any) -> Any:
        stored = sources.dtype.dtype

        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            starts, following = (unpack_tuple(builder, each)[:vectors] for each in args[:2])
            (factors, factor_stride), (sums, stride) = (unpack_tuple(builder, each) for each in args[4:])
            tile = list(product(range(queries), range(vectors)))
            places = [
                ptr_add(builder, ptr_add(builder, sums, stride, query), vector * BLOCK_SIZE) for query, vector in tile
            ]
            totals = [alloca_with_value(builder, load(builder, place, FLOAT, BLOCK_SIZE)) for place in places]
            with for_range(builder, args[3]) as loop:
                offset, own = builder.mul(loop.index, args[2]), ptr_add(builder, factors, loop.index)
                values = [
                    load_floats(builder, ptr_add(builder, each, offset), FORMATS[stored], BLOCK_SIZE) for each in starts
                ]
                for place in following if queries == 1 or vectors == BLOCKS else ():
                    prefetch_line(builder, ptr_add(builder, place, offset))
                for (query, vector), total in zip(tile, totals, strict=True):
                    factor = broadcast(
                        builder, load(builder, ptr_add(builder, own, factor_stride, query), FLOAT), BLOCK_SIZE
                    )
                    builder.store(multiply_add(builder, values[vector], factor, builder.load(total)), total)
            for place, total in zip(places, totals, strict=True):
                store(builder, place, builder.load(total))

        return types.void(sources, ahead, types.intp, types.intp, factors, sums), build

    return intrinsic(typed)


_for_one, _for_tile = _accumulate(1, BLOCKS), _accumulate(QUERIES, TILE_BLOCKS)


@cached("attention")
def attention(tape: np.ndarray, *arguments: Any) -> None:
    launch(address_of(_attention, arguments), arguments, tape, arguments[0].team)


@helper()
def _attention(
    _: int,
    layer: AttentionArguments,
    tokens: Tokens,
    rotary: Rotary,
    cache: LayerCache,
    qkv: np.ndarray,
    mixed: np.ndarray,
) -> None:
    """`qkv` is [tokens, heads + 2 x KV heads + any gates, head size], and `mixed` is [tokens, heads, head size]."""
    before, after = (layer, tokens, rotary, cache, qkv, mixed.shape[1]), (layer, tokens, cache, qkv, mixed)
    parallel_for(address_of(_store, before), before, len(qkv), layer.team)
    layer.claimed[0] = 0
    parallel_for(address_of(_attend, after), after, len(layer.scores), layer.team)


@helper()
def _store(
    row: int,
    layer: AttentionArguments,
    tokens: Tokens,
    rotary: Rotary,
    cache: LayerCache,
    qkv: np.ndarray,
    queries: int,
) -> None:
    """Apply QK-norm and RoPE to a token's queries and keys, and write its keys and values to the cache."""
    kv_heads, blocks, size, _ = cache.keys.shape
    position = tokens.positions[row]
    for head in range(queries + kv_heads):
        if len(layer.key_norm.weight):
            normalize(layer.query_norm if head < queries else layer.key_norm, qkv[row, head], qkv[row, head])
        rotate(qkv[row, head], rotary.cos[row], rotary.sin[row])
    block, slot = tokens.block_tables[tokens.sequences[row], position // BLOCK_SIZE], position % BLOCK_SIZE
    for head in range(kv_heads):
        start, key, value = (
            (head * blocks + block) * size * BLOCK_SIZE,
            qkv[row, queries + head],
            qkv[row, queries + kv_heads + head],
        )
        for kind in range(2 if len(cache.scales) else 0):
            channels = value if kind else key
            largest, length = absmax_and_norm(channels)
            scale = largest / np.float32(127)
            cache.scales[head, block, kind, slot] = scale if length == length else length  # Propagate NaN.
            for channel in range(size):
                channels[channel] /= scale
        for channel in range(size):
            store_float(at(cache.keys, start + channel * BLOCK_SIZE + slot), key[channel])
        for channel in range(size):
            store_float(at(cache.values, start + slot * size + channel), value[channel])


@helper()
def _attend(
    thread: int, layer: AttentionArguments, tokens: Tokens, cache: LayerCache, qkv: np.ndarray, mixed: np.ndarray
) -> None:
    """Each thread claims the next tile when it is free, which balances the load."""
    kv_heads, turn, start, own = len(cache.keys), 0, 0, fetch_add(at(layer.claimed, 0), 1)
    group = mixed.shape[1] // kv_heads
    for stop in range(1, len(qkv) + 1):
        if stop < len(qkv) and tokens.sequences[stop] == tokens.sequences[start]:
            continue
        for head in range(kv_heads):
            for first in range(start * group, stop * group, QUERIES):
                if turn == own:
                    count = min(QUERIES, stop * group - first)
                    _attend_tile(layer, tokens, cache, qkv, mixed, head, first, count, thread)
                    own = fetch_add(at(layer.claimed, 0), 1)
                turn += 1
        start = stop


@helper(inline="always")
def _attend_tile(
    layer: AttentionArguments,
    tokens: Tokens,
    cache: LayerCache,
    qkv: np.ndarray,
    mixed: np.ndarray,
    head: int,
    first: int,
    count: int,
    thread: int,
) -> None:
    """Compute attention for `count` queries of a KV head from `first` on, numbered by token and then by query head."""
    size, group, mask = mixed.shape[2], mixed.shape[1] // len(cache.keys), tokens.attention_mask
    scores, queries, sums = layer.scores[thread], layer.sums[thread, :QUERIES], layer.sums[thread, QUERIES:]
    table, chosen = tokens.block_tables[tokens.sequences[first // group]], not len(tokens.heads)
    oldest = max(0, tokens.positions[first // group] + 1 - layer.window)
    stop = tokens.positions[(first + count - 1) // group] + 1
    for query in range(QUERIES if count > 1 else 1):  # Pad the tile with its last query.
        row, member = divmod(first + min(query, count - 1), group)
        chosen = chosen or tokens.heads[row, head]
        for channel in range(size):
            queries[query, channel], sums[query, channel] = qkv[row, head * group + member, channel], 0
        scores[query, oldest - oldest % BLOCK_SIZE : stop + CHANNELS] = 0
    if chosen:
        _score(cache.keys[head], table, oldest, stop, queries, count, scores)
        for query in range(count):
            end = tokens.positions[(first + query) // group] + 1
            start = max(0, end - layer.window)
            _rescale(cache.scales, head, 0, table, start, end, scores[query])
            if layer.cap:
                soft_cap(scores[query, start:end], layer.cap)
            for position in range(start, end if len(mask) else 0):
                scores[query, position] = scores[query, position] if mask[position] else -np.inf
            sink = layer.sinks[head * group + (first + query) % group] if len(layer.sinks) else np.float32(-np.inf)
            softmax(scores[query, start:end], layer.scale, sink)
            _rescale(cache.scales, head, 1, table, start, end, scores[query])
            scores[query, oldest:start] = scores[query, end:stop] = 0
        _mix(cache.values[head], table, oldest, stop, mask, scores, count, sums)
    for query in range(count):
        row, member = divmod(first + query, group)
        kept = not len(tokens.heads) or tokens.heads[row, head]
        for channel in range(size):
            mixed[row, head * group + member, channel] = sums[query, channel] if kept else 0
        gate = mixed.shape[1] + 2 * len(cache.keys) + head * group + member
        for channel in range(size if gate < qkv.shape[1] else 0):
            mixed[row, head * group + member, channel] /= ONE + exp(-qkv[row, gate, channel])


@helper()
def _rescale(
    scales: np.ndarray, head: int, kind: int, table: np.ndarray, start: int, stop: int, scores: np.ndarray
) -> None:
    """Multiply whole blocks of scores by an int8 cache's scales. `kind` is 0 for the keys and 1 for the values."""
    for block in range(start // BLOCK_SIZE, (stop - 1) // BLOCK_SIZE + 1 if len(scales) else 0):
        factors, own = scales[head, table[block], kind], scores[block * BLOCK_SIZE :]
        for slot in range(BLOCK_SIZE):
            own[slot] *= factors[slot]


@helper(inline="always")
def _blocks(keys: np.ndarray, table: np.ndarray, first: int, last: int) -> Any:
    size = keys.shape[1] * BLOCK_SIZE
    a, b, c, d = (
        table[min(first, last)],
        table[min(first + 1, last)],
        table[min(first + 2, last)],
        table[min(first + 3, last)],
    )
    return at(keys, a * size), at(keys, b * size), at(keys, c * size), at(keys, d * size)


@helper()
def _score(
    keys: np.ndarray, table: np.ndarray, oldest: int, stop: int, queries: np.ndarray, count: int, scores: np.ndarray
) -> None:
    """Accumulate the queries' dot products with whole blocks of keys. The scores of unused slots are ignored."""
    last, factors = (stop - 1) // BLOCK_SIZE, (at(queries, 0), queries.shape[1])
    for block in range(oldest // BLOCK_SIZE, last + 1, BLOCKS if count == 1 else TILE_BLOCKS):
        sources, ahead = _blocks(keys, table, block, last), _blocks(keys, table, block + BLOCKS, last)
        sums = at(scores, block * BLOCK_SIZE), scores.shape[1]
        if count == 1:
            _for_one(sources, ahead, BLOCK_SIZE, keys.shape[1], factors, sums)
        else:
            _for_tile(sources, ahead, BLOCK_SIZE, keys.shape[1], factors, sums)


@helper(inline="always")
def _channels(values: np.ndarray, start: int) -> Any:
    return (
        at(values, start),
        at(values, start + BLOCK_SIZE),
        at(values, start + 2 * BLOCK_SIZE),
        at(values, start + 3 * BLOCK_SIZE),
    )


@helper()
def _mix(
    values: np.ndarray,
    table: np.ndarray,
    start: int,
    stop: int,
    mask: np.ndarray,
    scores: np.ndarray,
    count: int,
    sums: np.ndarray,
) -> None:
    """Accumulate the weighted values of the used slots. Loads may overrun a head, so keys follow values in memory."""
    size, last = values.shape[2], (stop - 1) // BLOCK_SIZE
    while start < stop:
        block, slot = divmod(start, BLOCK_SIZE)
        steps = min(BLOCK_SIZE - slot, stop - start)
        for step in range(steps if len(mask) else 0):
            if not mask[start + step]:
                steps = step
                break
        offset, later = (table[block] * BLOCK_SIZE + slot) * size, table[min(block + 2, last)] * BLOCK_SIZE * size
        for channel in range(0, size if steps else 0, CHANNELS if count == 1 else TILE_BLOCKS * BLOCK_SIZE):
            sources, ahead = _channels(values, offset + channel), _channels(values, later + channel)
            factors, totals = (at(scores, start), scores.shape[1]), (at(sums, channel), sums.shape[1])
            if count == 1:
                _for_one(sources, ahead, size, steps, factors, totals)
            else:
                _for_tile(sources, ahead, size, steps, factors, totals)
        start += max(1, steps)
