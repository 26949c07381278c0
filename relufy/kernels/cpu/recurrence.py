"""A recurrent mixer's convolution, scan and gated norm. Tokens are taken in order, so any chunking gives the same bits.

A head's memory is stored as strips of `STATE_STRIP` value channels, each [key size, STATE_STRIP]. A strip depends on no
other, and stays in the L1 cache for all of a prompt's tokens.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from relufy.formats.weights import Recurrence
from relufy.kernels.batch import NO_SNAPSHOT, SLOT, SNAPSHOT
from relufy.kernels.cpu.launch import cached, launch
from relufy.kernels.cpu.llvm import FLOAT, at, broadcast, helper, load, multiply_add, ptr_add, store
from relufy.kernels.cpu.team import parallel_for
from relufy.kernels.cpu.vectors import ONE, REORDER, ZERO, exp
from relufy.kernels.cpu.workers import address_of
from relufy.models.spec import GATED_DELTA_NET, L2_NORM_EPS, STATE_STRIP, RecurrentSpec
from relufy.numba_internals import alloca_with_value, for_range

CONV_CHANNELS = 256  # The channels that a thread convolves at a time.


class RecurrentArguments(NamedTuple):
    weights: Recurrence
    delta_rule: bool
    heads: int
    groups: int  # 0 in a short convolution, which has no scan.
    key_size: int
    value_size: int
    norm_size: int
    norm_eps: np.float32
    memory_offset: int
    team: np.ndarray


class Buffers(NamedTuple):
    """Each has a row for each token."""

    projected: np.ndarray
    convolved: np.ndarray  # The last strip may read past the values, so a row is padded.
    factors: np.ndarray  # [tokens, heads, 2], the decay and the strength of the update.
    scanned: np.ndarray  # [tokens, heads, value size padded to whole strips]
    mixed: np.ndarray


def recurrent_arguments(spec: RecurrentSpec, weights: Recurrence, team: np.ndarray) -> RecurrentArguments:
    arrays = Recurrence(*(each.numpy() for each in weights))
    sizes = spec.heads, spec.groups, spec.key_size, spec.value_size, spec.norm_size
    delta_rule = spec.kind == GATED_DELTA_NET
    return RecurrentArguments(arrays, delta_rule, *sizes, np.float32(spec.norm_eps), spec.memory_offset, team)


def make_buffers(spec: RecurrentSpec, projected: np.ndarray) -> Buffers:
    shapes = [spec.conv_channels + STATE_STRIP], [spec.heads, 2], [spec.heads, spec.padded_value_size], [spec.width]
    return Buffers(projected, *(np.empty([len(projected), *shape], np.float32) for shape in shapes))


def _strip_update(delta_rule: bool) -> Any:
    """Return one token's update of a strip, which also stores what the query then reads from it."""

    def typed(
        typing: Any, strip: Any, query: Any, key: Any, value: Any, out: Any, rows: Any, decay: Any, strength: Any
    ) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            strip, query, key, value, out, rows = args[:6]
            decay, strength = (broadcast(builder, each, STATE_STRIP) for each in args[6:])

            def accumulate(total: Any, vector: Any, index: Any, row: Any) -> None:
                builder.store(multiply_add(builder, element(vector, index), row, builder.load(total)), total)

            def element(vector: Any, index: Any) -> Any:
                return broadcast(builder, load(builder, ptr_add(builder, vector, index), FLOAT), STATE_STRIP)

            update = load(builder, value, FLOAT, STATE_STRIP)
            if delta_rule:
                recalled = alloca_with_value(builder, decay.type(0))
                with for_range(builder, rows) as loop:
                    row = load(builder, ptr_add(builder, strip, loop.index, STATE_STRIP), FLOAT, STATE_STRIP)
                    accumulate(recalled, key, loop.index, row)
                update = builder.fsub(update, builder.fmul(decay, builder.load(recalled)))
            update, total = builder.fmul(update, strength), alloca_with_value(builder, decay.type(0))
            with for_range(builder, rows) as loop:
                place = ptr_add(builder, strip, loop.index, STATE_STRIP)
                decayed = builder.fmul(decay, load(builder, place, FLOAT, STATE_STRIP))
                store(builder, place, row := multiply_add(builder, element(key, loop.index), update, decayed))
                accumulate(total, query, loop.index, row)
            store(builder, out, builder.load(total))

        return types.void(strip, query, key, value, out, types.intp, types.float32, types.float32), build

    return intrinsic(typed)


_additive_update, _delta_update = _strip_update(False), _strip_update(True)


@cached("the recurrent layers")
def recurrence(tape: np.ndarray, *arguments: Any) -> None:
    launch(address_of(_recurrence, arguments), arguments, tape, arguments[0].team)


@helper()
def _recurrence(_: int, layer: RecurrentArguments, table: np.ndarray, states: np.ndarray, buffers: Buffers) -> None:
    stateful, by_token = (layer, table, states, buffers), (layer, buffers)
    blocks = -(-layer.weights.conv.shape[1] // CONV_CHANNELS)
    parallel_for(address_of(_convolve, stateful), stateful, blocks, layer.team)
    if layer.groups:
        strips = buffers.scanned[0].size // STATE_STRIP
        parallel_for(address_of(_prepare, by_token), by_token, len(table), layer.team)
        parallel_for(address_of(_scan, stateful), stateful, strips, layer.team)
        parallel_for(address_of(_gated_norm, by_token), by_token, len(table), layer.team)


@helper(inline="always")
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@helper(inline="always")
def _multiply(values: np.ndarray, factors: np.ndarray, products: np.ndarray) -> None:
    for index in range(len(values)):
        products[index] = values[index] * factors[index]


@helper(fastmath={"contract"})
def _convolve(block: int, layer: RecurrentArguments, table: np.ndarray, states: np.ndarray, buffers: Buffers) -> None:
    """Convolve a block of channels for all tokens. A state starts with the latest inputs, the oldest first."""
    taps, channels = layer.weights.conv.shape
    low, high = block * CONV_CHANNELS, min(channels, (block + 1) * CONV_CHANNELS)
    for row in range(len(table)):
        state, projected = states[table[row, SLOT]], buffers.projected[row]
        inputs, out = projected[low:high], buffers.convolved[row][low:high]
        if not layer.groups:
            _multiply(inputs, projected[2 * channels + low :], inputs)
        _copy(layer.weights.conv_bias[low:high], out)
        for tap in range(taps):
            source = state[tap * channels + low : tap * channels + high] if tap < taps - 1 else inputs
            weights = layer.weights.conv[tap][low:high]
            for channel in range(len(out)):
                out[channel] += weights[channel] * source[channel]
            if tap:
                _copy(source, state[(tap - 1) * channels + low :])
                if table[row, SNAPSHOT] != NO_SNAPSHOT:
                    _copy(source, states[table[row, SNAPSHOT]][(tap - 1) * channels + low :])
        if layer.groups:
            for channel in range(len(out)):
                out[channel] /= ONE + exp(-out[channel])
        else:
            _multiply(out, projected[channels + low :], buffers.mixed[row][low:])


@helper(fastmath=REORDER)
def _sum_of_squares(values: np.ndarray) -> np.float32:
    total = ZERO
    for index in range(len(values)):
        total += values[index] * values[index]
    return total


@helper()
def _prepare(row: int, layer: RecurrentArguments, buffers: Buffers) -> None:
    """Compute a token's factors for each head, and normalize its queries and keys for the delta rule."""
    channels, convolved = layer.weights.conv.shape[1], buffers.convolved[row]
    rest = buffers.projected[row][channels + buffers.mixed.shape[1] :]
    convolved[channels:] = 0
    for head in range(layer.heads):
        logit = rest[head] + layer.weights.step_bias[head]
        step = max(logit, ZERO) + math.log1p(exp(-abs(logit)))
        buffers.factors[row, head, 0] = exp(np.float32(step * layer.weights.decay_rates[head]))
        buffers.factors[row, head, 1] = ONE / (ONE + exp(-rest[layer.heads + head])) if layer.delta_rule else step
    for index in range(2 * layer.groups if layer.delta_rule else 0):
        vector = convolved[index * layer.key_size : (index + 1) * layer.key_size]
        squares = (_sum_of_squares(vector) + L2_NORM_EPS) * (layer.key_size if index < layer.groups else 1)
        scale = np.float32(1 / math.sqrt(squares))
        for channel in range(len(vector)):
            vector[channel] *= scale


@helper()
def _scan(index: int, layer: RecurrentArguments, table: np.ndarray, states: np.ndarray, buffers: Buffers) -> None:
    """Update one strip of each sequence's memory with all of its tokens."""
    head, channel = divmod(index * STATE_STRIP, buffers.scanned.shape[2])
    key_width, size = layer.groups * layer.key_size, layer.key_size * STATE_STRIP
    query = head // (layer.heads // layer.groups) * layer.key_size
    value, start = 2 * key_width + head * layer.value_size + channel, layer.memory_offset + index * size
    for row in range(len(table)):
        strip, inputs = states[table[row, SLOT]][start : start + size], buffers.convolved[row]
        vectors = at(strip, 0), at(inputs, query), at(inputs, key_width + query), at(inputs, value)
        out, factors = at(buffers.scanned[row, head], channel), buffers.factors[row, head]
        if layer.delta_rule:
            _delta_update(vectors[0], vectors[1], vectors[2], vectors[3], out, layer.key_size, factors[0], factors[1])
        else:
            _additive_update(
                vectors[0], vectors[1], vectors[2], vectors[3], out, layer.key_size, factors[0], factors[1]
            )
        if table[row, SNAPSHOT] != NO_SNAPSHOT:
            _copy(strip, states[table[row, SNAPSHOT]][start:])


@helper()
def _gated_norm(row: int, layer: RecurrentArguments, buffers: Buffers) -> None:
    mixed, channels, size = buffers.mixed[row], layer.weights.conv.shape[1], layer.value_size
    gate = buffers.projected[row][channels : channels + len(mixed)]
    for channel in range(len(gate)):
        gate[channel] /= ONE + exp(-gate[channel])
    for head in range(layer.heads):
        scanned, out, skip = buffers.scanned[row, head], mixed[head * size :], layer.weights.skip[head]
        values = buffers.convolved[row][channels - len(mixed) + head * size :]
        for channel in range(size):
            out[channel] = scanned[channel] + skip * values[channel]
    if not layer.delta_rule:
        _multiply(mixed, gate, mixed)
    for first in range(0, len(mixed), layer.norm_size):
        group, gains = mixed[first : first + layer.norm_size], layer.weights.gains[first:]
        scale = np.float32(1 / math.sqrt(_sum_of_squares(group) / len(group) + layer.norm_eps))
        for channel in range(len(group)):
            group[channel] *= scale * gains[channel]
    if layer.delta_rule:
        _multiply(mixed, gate, mixed)
