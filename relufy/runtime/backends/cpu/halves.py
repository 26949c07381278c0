"""The two halves of the block and the head, for one token. Each is compiled whole, and allocates no arrays."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from relufy.runtime.backends.cpu import batch
from relufy.runtime.backends.cpu.products import Matrix, Scratch, nonzero, project, skip_inputs, unpack_slab
from relufy.runtime.backends.cpu.rows import dot_rows, sum_rows
from relufy.runtime.backends.cpu.simd import kernel, store_one
from relufy.runtime.backends.cpu.vectors import DRELU, Norm, activate, add, normalise, rotate, softmax


class LayerCache(NamedTuple):
    keys: np.ndarray  # [kv heads, slots, head size]
    values: np.ndarray
    filled: np.ndarray
    cos: np.ndarray
    sin: np.ndarray


def _cached(function: Any) -> Any:
    """Compile once per machine. Numba would notice changes to this file alone, so the others go into the name."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
    return kernel(cache=True)(function)


@_cached
def attention(
    norm: Norm, qkv: Matrix, o: Matrix, cache: LayerCache, scratch: Scratch, x: np.ndarray, out: np.ndarray, slot: int
) -> None:
    kv_heads, _, size = cache.keys.shape
    outputs = qkv.columns if qkv.in_out else len(qkv.weight)
    heads = outputs // size - 2 * kv_heads
    normalise(norm, x, scratch.normed)
    project(qkv, scratch.every[:outputs], scratch.normed, scratch.first, scratch)
    rotate(scratch.first, heads + kv_heads, size, cache.cos[slot], cache.sin[slot])
    for head in range(kv_heads):
        for channel in range(size):
            store_one(cache.keys[head, slot], channel, scratch.first[(heads + head) * size + channel])
            store_one(cache.values[head, slot], channel, scratch.first[(heads + kv_heads + head) * size + channel])
    cache.filled[slot] = True
    count = 0
    for earlier in range(slot + 1):
        scratch.live[count] = earlier
        count += cache.filled[earlier]
    _attend(scratch.first, heads, cache.keys, cache.values, scratch.live[:count], scratch.shares, scratch.second)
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
    skip_inputs(down, down.bias[: 0 if start else len(x)], live, hidden, scratch.normed, scratch)
    add(scratch.normed[: len(x)], out)


@_cached
def head(norm: Norm, matrix: Matrix, scratch: Scratch, x: np.ndarray, logits: np.ndarray) -> None:
    normalise(norm, x, scratch.normed)
    project(matrix, scratch.every[: len(logits)], scratch.normed, logits, scratch)


@_cached
def unpack(matrix: Matrix, first_group: int, slab: np.ndarray, threads: int) -> None:
    unpack_slab(matrix.weight, matrix.columns, matrix.levels, first_group, slab, threads)


@_cached
def multiply(matrix: Matrix, x: np.ndarray, room: batch.Room) -> None:
    batch.round_tokens(x, room.x, room.x_scales)
    batch.multiply(matrix.weight, matrix.columns, matrix.levels, matrix.in_out, *room[:])


@kernel(parallel=True)
def _attend(
    queries: np.ndarray,
    heads: int,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    scores: np.ndarray,
    mixed: np.ndarray,
) -> None:
    threads, size, group = len(scores), keys.shape[2], heads // len(keys)
    for thread in prange(threads):
        for head in range(heads * np.intp(thread) // threads, heads * (np.intp(thread) + 1) // threads):
            _attend_one(
                queries[head * size :],
                keys[head // group],
                values[head // group],
                slots,
                scores[thread],
                mixed[head * size :],
            )


@kernel()
def _attend_one(
    query: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray, scores: np.ndarray, mixed: np.ndarray
) -> None:
    for slot in range(slots[-1]):  # the softmax is vectorised over every slot, filled or not
        scores[slot] = -np.inf
    dot_rows(keys, slots, query, scores)
    softmax(scores[: slots[-1] + 1], np.float32(keys.shape[1] ** -0.5))
    sum_rows(values, slots, scores, mixed)
