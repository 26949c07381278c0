"""The attention and MLP sublayers, the predictors and the head, for one token. Each is compiled whole."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from relufy.jit import keyed_by_sources
from relufy.kernels.cpu import gemm
from relufy.kernels.cpu.gemv import Matrix, Scratch, input_sparse_gemv, nonzero, project, share, unpack_slab
from relufy.kernels.cpu.gemv_float import dot_rows, sum_rows
from relufy.kernels.cpu.isa.generic import kernel, store_one
from relufy.kernels.cpu.vectors import DRELU, Norm, activate, add, normalise, rotate, soft_cap, softmax


class LayerCache(NamedTuple):
    keys: np.ndarray  # [kv heads, slots, head size]
    values: np.ndarray
    filled: np.ndarray
    cos: np.ndarray
    sin: np.ndarray
    recent: np.ndarray
    known: np.ndarray


class Heads(NamedTuple):
    query_norm: Norm
    key_norm: Norm
    window: int
    scale: np.float32
    cap: np.float32  # of the scores before they are scaled; 0 is none


def _cached(function: Any) -> Any:
    """Compile once per machine."""
    return kernel(cache=True)(keyed_by_sources(function))


@_cached
def attention(
    norm: Norm,
    qkv: Matrix,
    o: Matrix,
    how: Heads,
    cache: LayerCache,
    scratch: Scratch,
    x: np.ndarray,
    out: np.ndarray,
    slot: int,
    groups: np.ndarray,
) -> None:
    kv_heads, _, size = cache.keys.shape
    outputs = qkv.columns if qkv.in_out else len(qkv.weight)
    heads = outputs // size - 2 * kv_heads
    for group in range(len(groups)):
        for earlier in range(cache.known[group] if groups[group] else slot, slot):
            scratch.heads[0], scratch.heads[1] = heads + group, heads + kv_heads + group
            _make_heads(norm, qkv, how, cache, scratch, cache.recent[earlier % len(cache.recent)], earlier, heads, 2)
    listed = queries = 0
    for head in range(heads + 2 * kv_heads):  # of queries, keys and values
        if not len(groups) or groups[head * kv_heads // heads if head < heads else (head - heads) % kv_heads]:
            scratch.heads[listed] = head
            listed, queries = listed + 1, queries + (head < heads)
    _make_heads(norm, qkv, how, cache, scratch, x, slot, heads, listed)
    cache.filled[slot] = True
    count = 0
    for earlier in range(max(0, slot + 1 - how.window), slot + 1):
        scratch.live[count] = earlier
        count += cache.filled[earlier]
    scratch.second[: heads * size] = 0
    slots, wanted = scratch.live[:count], scratch.heads[:queries]
    _attend(
        scratch.first,
        wanted,
        heads // kv_heads,
        cache.keys,
        cache.values,
        slots,
        how.scale,
        how.cap,
        scratch.shares,
        scratch.second,
    )
    project(o, scratch.every[: len(x)], scratch.second, scratch.normed, scratch)
    add(scratch.normed[: len(x)], out)


@_cached
def mlp(
    norm: Norm,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    activation: int,
    level: np.float32,
    scratch: Scratch,
    x: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
    mask: np.ndarray,
) -> None:
    """Gate first: it tells which neurons live, and only their rows of `up` and `down` are read."""
    hidden, wanted = scratch.first, scratch.every[start:stop]
    if len(mask):
        count = 0
        for neuron in range(start, stop):
            scratch.live[len(x) + count] = neuron  # the lists of live inputs go in front
            count += mask[neuron]
        wanted = scratch.live[len(x) : len(x) + count]
    normalise(norm, x, scratch.normed)
    project(gate, wanted, scratch.normed, hidden, scratch)
    activate(activation, level, hidden[start:stop])
    live = wanted if up.in_out else nonzero(hidden, wanted, np.float32(0), scratch)
    if len(up.weight):
        project(up, live, scratch.normed, scratch.second, scratch)
        for neuron in live:
            factor = scratch.second[neuron]
            hidden[neuron] *= max(factor, np.float32(0)) if activation == DRELU else factor
    live = nonzero(hidden, live, down.threshold, scratch)
    input_sparse_gemv(down, down.bias[: 0 if start else len(x)], live, hidden, scratch.normed, scratch)
    add(scratch.normed[: len(x)], out)


@_cached
def predict(norm: Norm, first: Matrix, last: Matrix, scratch: Scratch, x: np.ndarray, chosen: np.ndarray) -> None:
    inputs = scratch.normed
    normalise(norm, x, inputs)
    if len(first.weight):
        project(first, scratch.every[: len(first.weight)], inputs, scratch.second, scratch)
        inputs = scratch.second
    project(last, scratch.every[: len(chosen)], inputs, scratch.first, scratch)
    for unit in range(len(chosen)):
        chosen[unit] = scratch.first[unit] > 0


@_cached
def norm_and_project(norm: Norm, matrix: Matrix, scratch: Scratch, x: np.ndarray, y: np.ndarray, outputs: int) -> None:
    """At least the first `outputs`. `y` must have room for all."""
    normalise(norm, x, scratch.normed)
    project(matrix, scratch.every[:outputs], scratch.normed, y, scratch)


@_cached
def unpack(matrix: Matrix, first_group: int, slab: np.ndarray, threads: int) -> None:
    unpack_slab(matrix.weight, matrix.columns, matrix.levels, first_group, slab, threads)


@_cached
def multiply(matrix: Matrix, x: np.ndarray, room: gemm.Room) -> None:
    gemm.round_tokens(x, room.x, room.x_scales)
    gemm.multiply(matrix.weight, matrix.columns, matrix.levels, matrix.in_out, *room[:])


@kernel()
def _make_heads(
    norm: Norm,
    qkv: Matrix,
    how: Heads,
    cache: LayerCache,
    scratch: Scratch,
    x: np.ndarray,
    slot: int,
    queries: int,
    listed: int,
) -> None:
    """Compute the first `listed` of `scratch.heads`, and put those that are keys or values in the cache."""
    kv_heads, _, size = cache.keys.shape
    some = listed < queries + 2 * kv_heads
    rows = (scratch.live if some else scratch.every)[: listed * size]
    for index in range(listed if some else 0):
        for channel in range(size):
            rows[index * size + channel] = scratch.heads[index] * size + channel
    normalise(norm, x, scratch.normed)
    project(qkv, rows, scratch.normed, scratch.first, scratch)
    for head in scratch.heads[:listed]:
        made, is_value = scratch.first[head * size :], head >= queries + kv_heads
        if not is_value:
            if len(how.key_norm.weight):
                normalise(how.query_norm if head < queries else how.key_norm, made[:size], made)
            rotate(made, cache.cos[slot], cache.sin[slot])
        if head >= queries:
            kept = (cache.values if is_value else cache.keys)[(head - queries) % kv_heads, slot]
            for channel in range(size):
                store_one(kept, channel, made[channel])


@kernel(parallel=True)
def _attend(
    queries: np.ndarray,
    heads: np.ndarray,
    group: int,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    scale: np.float32,
    cap: np.float32,
    scores: np.ndarray,
    mixed: np.ndarray,
) -> None:
    size = keys.shape[2]
    for thread in prange(len(scores)):
        for head in share(heads, thread, len(scores)):
            _attend_one(
                queries[head * size :],
                keys[head // group],
                values[head // group],
                slots,
                scale,
                cap,
                scores[thread],
                mixed[head * size :],
            )


@kernel()
def _attend_one(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    scale: np.float32,
    cap: np.float32,
    scores: np.ndarray,
    mixed: np.ndarray,
) -> None:
    for slot in range(slots[0], slots[-1]):  # the softmax is vectorised over every slot, filled or not
        scores[slot] = -np.inf
    dot_rows(keys, slots, query, scores)
    if cap:
        soft_cap(scores, slots, cap)
    softmax(scores[slots[0] : slots[-1] + 1], scale)
    sum_rows(values, slots, scores, mixed)
