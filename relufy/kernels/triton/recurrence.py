"""A recurrent mixer's convolution, scan and gated norm.

The first two have a program for each row, and that of a sequence's first row loops over its tokens with the state in
registers. The grid therefore does not depend on the sequences' lengths, so that one CUDA graph serves them all.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from relufy.formats.weights import Recurrence
from relufy.kernels import batch
from relufy.models import spec

SLOT, SNAPSHOT, LENGTH, ROW = map(tl.constexpr, (batch.SLOT, batch.SNAPSHOT, batch.LENGTH, batch.ROW))
COLUMNS, NO_SNAPSHOT = tl.constexpr(batch.STATE_COLUMNS), tl.constexpr(batch.NO_SNAPSHOT)
STRIP, L2_NORM_EPS = tl.constexpr(spec.STATE_STRIP), tl.constexpr(spec.L2_NORM_EPS)


class RecurrentShape(NamedTuple):
    """The attributes of a `RecurrentSpec` that the kernels need, as constants."""

    conv_size: Any
    conv_channels: Any
    projected_width: Any
    width: Any
    heads: Any
    groups: Any
    key_size: Any
    value_size: Any
    padded_value_size: Any
    norm_size: Any
    norm_eps: Any
    memory_offset: Any
    state_size: Any

    @staticmethod
    def of(mixer: spec.RecurrentSpec) -> "RecurrentShape":
        return RecurrentShape(*(tl.constexpr(getattr(mixer, name)) for name in RecurrentShape._fields))


@triton.jit
def _chunk(table: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Return the slot of the row's sequence, and the number of its tokens if this is their first row."""
    entry = table + row * COLUMNS
    return tl.load(entry + SLOT).to(tl.int64), tl.where(tl.load(entry + ROW) == row, tl.load(entry + LENGTH), 0)


@triton.jit
def _snapshot(table: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(table + row * COLUMNS + SNAPSHOT).to(tl.int64)


@triton.jit
def causal_conv(
    projected: tl.tensor,
    weights: Recurrence,
    table: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    shape: RecurrentShape,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """`window` is a ring buffer of the latest inputs: the tap of its entry j is (j - step) modulo the taps."""
    first = tl.program_id(0)
    slot, length = _chunk(table, first)
    if length > 0:
        channels, entries = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, TAPS)[:, None]
        inside = channels < shape.conv_channels
        history = states + channels[None, :]
        own = history + slot * shape.state_size
        window = tl.load(own + entries * shape.conv_channels, (entries < shape.conv_size - 1) & inside, 0.0)
        tl.debug_barrier()  # Other threads overwrite these entries.
        bias = tl.load(weights.conv_bias + channels, inside, 0.0)
        for step in range(length):
            row = (first + step).to(tl.int64)
            inputs = projected + row * shape.projected_width + channels
            x = tl.load(inputs, inside, 0.0)
            if shape.groups == 0:
                x *= tl.load(inputs + 2 * shape.width, inside, 0.0)
            taps = (entries + (shape.conv_size - 1) * step) % shape.conv_size
            used = (entries < shape.conv_size) & inside
            window = tl.where(taps == shape.conv_size - 1, x[None, :], window)
            out = bias + tl.sum(window * tl.load(weights.conv + taps * shape.conv_channels + channels, used, 0.0), 0)
            out *= tl.load(inputs + shape.width, inside, 0.0) if shape.groups == 0 else tl.sigmoid(out)
            tl.store(y + row * shape.conv_channels + channels, out, inside)
            snapshot, kept, places = _snapshot(table, row), used & (taps > 0), (taps - 1) * shape.conv_channels
            if snapshot != NO_SNAPSHOT:
                tl.store(history + snapshot * shape.state_size + places, window, kept)
            if length == step + 1:
                tl.store(own + places, window, kept)


@triton.jit
def recurrent_scan(
    projected: tl.tensor,
    convolved: tl.tensor,
    weights: Recurrence,
    table: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    shape: RecurrentShape,
    DELTA_RULE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program updates a strip of one head's value channels."""
    first, head = tl.program_id(0), tl.program_id(1)
    slot, length = _chunk(table, first)
    if length > 0:
        keys, channels = tl.arange(0, KEYS), tl.program_id(2) * STRIP + tl.arange(0, STRIP)
        has_key, has_value = keys < shape.key_size, channels < shape.value_size
        places = (head * shape.key_size + keys[:, None]) * shape.padded_value_size + channels[None, :]
        strip, inside = states + shape.memory_offset + places, has_key[:, None] & has_value[None, :]
        memory = tl.load(strip + slot * shape.state_size, inside, 0.0)
        key_width, group = shape.groups * shape.key_size, head // (shape.heads // shape.groups)
        step_bias, decay_rate = tl.load(weights.step_bias + head), tl.load(weights.decay_rates + head)
        skip, outputs = tl.load(weights.skip + head), head * shape.value_size + channels
        for step in range(length):
            row = (first + step).to(tl.int64)
            inputs = convolved + row * shape.conv_channels
            query = tl.load(inputs + group * shape.key_size + keys, has_key, 0.0)
            key = tl.load(inputs + key_width + group * shape.key_size + keys, has_key, 0.0)
            value = tl.load(inputs + 2 * key_width + outputs, has_value, 0.0)
            rest = projected + row * shape.projected_width + shape.conv_channels + shape.width + head
            time_step = _softplus(tl.load(rest) + step_bias)
            memory *= tl.exp(time_step * decay_rate)
            if DELTA_RULE:
                query *= tl.rsqrt((tl.sum(query * query) + L2_NORM_EPS) * shape.key_size)
                key *= tl.rsqrt(tl.sum(key * key) + L2_NORM_EPS)
                update = tl.sigmoid(tl.load(rest + shape.heads)) * (value - tl.sum(key[:, None] * memory, 0))
            else:
                update = time_step * value
            memory += key[:, None] * update[None, :]
            tl.store(y + row * shape.width + outputs, tl.sum(query[:, None] * memory, 0) + skip * value, has_value)
            snapshot = _snapshot(table, row)
            if snapshot != NO_SNAPSHOT:
                tl.store(strip + snapshot * shape.state_size, memory, inside)
        tl.store(strip + slot * shape.state_size, memory, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # 1 + small would round away most of a tiny value.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def gated_norm(
    projected: tl.tensor,
    scanned: tl.tensor,
    weights: Recurrence,
    table: tl.tensor,
    y: tl.tensor,
    shape: RecurrentShape,
    DELTA_RULE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Also give each row that pads a CUDA graph the output of the row that it repeats."""
    target = tl.program_id(0).to(tl.int64)
    row, inside = tl.load(table + target * COLUMNS + ROW).to(tl.int64), tl.arange(0, CHANNELS) < shape.norm_size
    channels = tl.program_id(1) * shape.norm_size + tl.arange(0, CHANNELS)
    x = tl.load(scanned + row * shape.width + channels, inside, 0.0)
    if shape.groups != 0:
        gate = tl.load(projected + row * shape.projected_width + shape.conv_channels + channels, inside, 0.0)
        gate *= tl.sigmoid(gate)
        if not DELTA_RULE:
            x *= gate
        x *= tl.rsqrt(tl.sum(x * x) / shape.norm_size + shape.norm_eps) * tl.load(weights.gains + channels, inside, 0.0)
        if DELTA_RULE:
            x *= gate
    tl.store(y + target * shape.width + channels, x, inside)
