"""KV backfill: the keys and values that a group of heads went without while a predictor skipped it."""

import triton
import triton.language as tl

from relufy.kernels.triton.gemv import dot_rows, whole_input


@triton.jit
def backfill_kv(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    levels: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    groups: tl.tensor,
    known: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    INPUTS: tl.constexpr,
    FORM: tl.constexpr,
    RECENT: tl.constexpr,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
    RELU: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`x` is the ring of recent inputs. A program makes ROWS channels of one group, for each position that it lacks."""
    group, channels = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    inside, key_rows = channels < SIZE, (HEADS + group) * SIZE + channels
    position = tl.load(positions).to(tl.int32)
    earlier = tl.where(tl.load(groups + group) != 0, tl.load(known + group).to(tl.int32), position)
    while earlier < position:
        inputs = whole_input(x + earlier % RECENT * INPUTS, norm_weight, norm_bias, INPUTS, EPS, CENTRED, RELU)
        key = dot_rows(weight, levels, column_scales, bias, key_rows, inside, inputs, INPUTS, FORM)
        if key_norm is not None:  # its scale takes the whole key, so each program computes that too
            squares, first = tl.zeros([ROWS], tl.float32), 0
            while first < SIZE:
                some = first + tl.arange(0, ROWS)
                rows = (HEADS + group) * SIZE + some
                part = dot_rows(weight, levels, column_scales, bias, rows, some < SIZE, inputs, INPUTS, FORM)
                squares += tl.where(some < SIZE, part * part, 0.0)
                first += ROWS
            scale = tl.rsqrt(tl.sum(squares) / SIZE + EPS)
            key *= scale * tl.load(key_norm + channels, inside, 0.0)
        if PAIRS > 0:  # a channel's partner may be another program's, so it is computed here too
            turns, leading, angles = channels < 2 * PAIRS, channels < PAIRS, earlier * PAIRS + channels % PAIRS
            apart = tl.where(leading, PAIRS, -PAIRS)
            partners = dot_rows(weight, levels, column_scales, bias, key_rows + apart, turns, inputs, INPUTS, FORM)
            if key_norm is not None:
                partners *= scale * tl.load(key_norm + channels + apart, turns, 0.0)
            key *= tl.load(cos + angles, turns, 1.0)
            key += tl.where(leading, -partners, partners) * tl.load(sin + angles, turns, 0.0)
        value = dot_rows(weight, levels, column_scales, bias, key_rows + KV_HEADS * SIZE, inside, inputs, INPUTS, FORM)
        offsets = (group.to(tl.int64) * slots + earlier) * SIZE + channels
        tl.store(keys + offsets, key.to(keys.dtype.element_ty), inside)
        tl.store(values + offsets, value.to(values.dtype.element_ty), inside)
        earlier += 1
