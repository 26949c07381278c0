"""The two halves of the block and the head, for one token. Each is compiled whole, and allocates no arrays."""

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from relufy.runtime.backends.cpu.rows import dot_rows, sum_rows
from relufy.runtime.backends.cpu.simd import store_one
from relufy.runtime.manifest import ACTIVATIONS

RELU, SILU, GELU, SHIFTED, FAT, DRELU = map(
    ACTIVATIONS.index, ("relu", "silu", "gelu", "shifted-relu", "fatrelu", "drelu")
)
REORDER = {"reassoc", "contract"}  # lets sums vectorise, while NaN and infinity keep their meaning


class Matrix(NamedTuple):
    weight: np.ndarray  # without rows where the model has no such matrix
    bias: np.ndarray  # empty where it has none
    in_out: bool
    threshold: np.float32


class Norm(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    eps: float
    centred: bool
    relu: bool


class LayerCache(NamedTuple):
    keys: np.ndarray  # [kv heads, slots, head size]
    values: np.ndarray
    filled: np.ndarray
    cos: np.ndarray
    sin: np.ndarray


class Scratch(NamedTuple):
    normed: np.ndarray
    first: np.ndarray  # qkv, or the gate
    second: np.ndarray  # the mixed values, or up
    shares: np.ndarray  # a row for each thread
    live: np.ndarray
    every: np.ndarray  # 0, 1, 2, ...
    dense: bool  # read the weights of zeros too, to show what skipping gains


def _cached(function: Any) -> Any:
    """Compile once per machine. Numba would notice changes to this file alone, so the others go into the name."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
    return njit(nogil=True, cache=True)(function)


@_cached
def attention(
    norm: Norm, qkv: Matrix, o: Matrix, cache: LayerCache, scratch: Scratch, x: np.ndarray, out: np.ndarray, slot: int
) -> None:
    kv_heads, _, size = cache.keys.shape
    outputs = qkv.weight.shape[1 if qkv.in_out else 0]
    heads = outputs // size - 2 * kv_heads
    _normalise(norm, x, scratch.normed)
    _project(qkv, scratch.every[:outputs], scratch.normed, scratch.first, scratch)
    _rotate(scratch.first, heads + kv_heads, size, cache.cos[slot], cache.sin[slot])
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
    _project(o, scratch.every[: len(x)], scratch.second, scratch.normed, scratch)
    _add(scratch.normed, out)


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
    _normalise(norm, x, scratch.normed)
    _project(gate, wanted, scratch.normed, hidden, scratch)
    _activate(activation, level, wanted, hidden)
    live = wanted if up.in_out else _nonzero(hidden, wanted, np.float32(0), scratch)
    if len(up.weight):
        _project(up, live, scratch.normed, scratch.second, scratch)
        for neuron in live:
            factor = scratch.second[neuron]
            hidden[neuron] *= max(factor, np.float32(0)) if activation == DRELU else factor
    live = _nonzero(hidden, live, down.threshold, scratch)
    _skip_inputs(down.weight, down.bias[: 0 if start else len(x)], live, hidden, scratch.normed, scratch.shares)
    _add(scratch.normed, out)


@_cached
def head(norm: Norm, matrix: Matrix, scratch: Scratch, x: np.ndarray, logits: np.ndarray) -> None:
    _normalise(norm, x, scratch.normed)
    _project(matrix, scratch.every[: len(logits)], scratch.normed, logits, scratch)


@njit
def _project(matrix: Matrix, outputs: np.ndarray, x: np.ndarray, y: np.ndarray, scratch: Scratch) -> None:
    """Compute at least the listed `outputs`, in the way that the matrix's layout allows."""
    if matrix.in_out:
        inputs = _nonzero(x, scratch.every[: len(matrix.weight)], matrix.threshold, scratch)
        _skip_inputs(matrix.weight, matrix.bias, inputs, x, y, scratch.shares)
    else:
        _pick_outputs(matrix.weight, matrix.bias, outputs, x, y, len(scratch.shares))


@njit(parallel=True)
def _pick_outputs(
    weight: np.ndarray, bias: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray, threads: int
) -> None:
    for thread in prange(threads):
        dot_rows(weight, _share(rows, thread, threads), x, y)
    if len(bias):
        for row in rows:
            y[row] += bias[row]


@njit(parallel=True)
def _skip_inputs(
    weight: np.ndarray, bias: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray, shares: np.ndarray
) -> None:
    threads, width = len(shares), weight.shape[1]
    for thread in prange(threads):
        sum_rows(weight, _share(rows, thread, threads), x, shares[thread])
    for column in range(width):
        y[column] = bias[column] if len(bias) else 0
    for thread in range(threads):
        _add(shares[thread, :width], y)


@njit(parallel=True)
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
            dot_rows(keys[head // group], slots, queries[head * size :], scores[thread])
            _softmax(scores[thread], slots, np.float32(size**-0.5))
            sum_rows(values[head // group], slots, scores[thread], mixed[head * size :])


@njit
def _share(rows: np.ndarray, thread: int, threads: int) -> np.ndarray:
    return rows[len(rows) * np.intp(thread) // threads : len(rows) * (np.intp(thread) + 1) // threads]


@njit
def _nonzero(x: np.ndarray, among: np.ndarray, threshold: np.float32, scratch: Scratch) -> np.ndarray:
    """Zero what is under the threshold, and list the rest. `among` may be the previous list."""
    # No branch on the value: it would be mispredicted half of the time.
    count = 0
    for index in among:
        value = np.float32(0) if abs(x[index]) < threshold else x[index]
        x[index], scratch.live[count] = value, index
        count += (value != 0) | scratch.dense
    return scratch.live[:count]


@njit
def _add(addend: np.ndarray, y: np.ndarray) -> None:
    for index in range(len(addend)):
        y[index] += addend[index]


@njit(fastmath=REORDER)
def _normalise(norm: Norm, x: np.ndarray, y: np.ndarray) -> None:
    mean = squares = np.float32(0)
    if norm.centred:
        for index in range(len(x)):
            mean += x[index]
        mean /= np.float32(len(x))
    for index in range(len(x)):
        squares += (x[index] - mean) * (x[index] - mean)
    scale = np.float32(1 / math.sqrt(squares / len(x) + norm.eps))
    for index in range(len(x)):
        y[index] = (x[index] - mean) * scale * norm.weight[index]
    _add(norm.bias, y)
    if norm.relu:
        for index in range(len(x)):
            y[index] = max(y[index], np.float32(0))


@njit
def _rotate(x: np.ndarray, heads: int, size: int, cos: np.ndarray, sin: np.ndarray) -> None:
    pairs = len(cos)
    for start in range(0, heads * size, size):
        first, second = x[start:], x[start + pairs :]
        for pair in range(pairs):
            a, b = first[pair], second[pair]
            first[pair], second[pair] = a * cos[pair] - b * sin[pair], b * cos[pair] + a * sin[pair]


@njit
def _softmax(scores: np.ndarray, slots: np.ndarray, scale: np.float32) -> None:
    largest, mass = scores[slots[0]], np.float32(0)
    for slot in slots:
        largest = max(largest, scores[slot])
    for slot in slots:
        scores[slot] = np.exp((scores[slot] - largest) * scale)
        mass += scores[slot]
    inverse = np.float32(1) / mass
    for slot in slots:
        scores[slot] *= inverse


@njit
def _activate(activation: int, level: np.float32, neurons: np.ndarray, x: np.ndarray) -> None:
    for neuron in neurons:
        value = x[neuron]
        if activation in (RELU, SHIFTED, DRELU):  # only the second has a level
            x[neuron] = max(value - level, np.float32(0))
        elif activation == FAT:
            x[neuron] = np.float32(0) if value < level else value
        elif activation == SILU:
            x[neuron] = value / (np.float32(1) + np.exp(-value))
        elif activation == GELU:
            x[neuron] = value / 2 * (1 + math.erf(value / math.sqrt(2)))
        else:
            x[neuron] = value / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3)))
