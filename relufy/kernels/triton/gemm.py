"""Sparse GEMM for a few tokens, in either layout. A row of weights is read once if any token of a tile needs it."""

import triton
import triton.language as tl

from relufy.kernels.triton.gemv import load_inputs, norm_statistics, store_outputs
from relufy.kernels.triton.loads import load_weights
from relufy.kernels.triton.split_k import arrives_last, load_parts


@triton.jit
def prepare_inputs(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    y: tl.tensor,
    threshold: tl.tensor,
    dense: tl.tensor,
    INPUTS: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    RELU: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply the norm and the threshold to COLUMNS of a token's inputs."""
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mean, scale = norm_statistics(x + token * INPUTS, norm_weight, INPUTS, EPS, CENTERED)
    inputs = load_inputs(x + token * INPUTS, columns, columns < INPUTS, norm_weight, norm_bias, mean, scale, RELU)
    if dense is not None:
        threshold = tl.where(tl.load(dense + token) != 0, 0.0, threshold)
    tl.store(y + token * INPUTS + columns, tl.where(tl.abs(inputs) < threshold, 0.0, inputs), columns < INPUTS)


@triton.jit(do_not_specialize=["tokens"])
def sparse_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    codebook: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    IN_OUT: tl.constexpr,
    ADD: tl.constexpr,
    DENSE: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """SPLITS programs share the inputs, DEPTH at a time, for each tile of TOKENS tokens and COLUMNS outputs."""
    strip, split = tl.program_id(1), tl.program_id(2)
    rows, outputs = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], strip * COLUMNS + tl.arange(0, COLUMNS)
    wanted = outputs < OUTPUTS
    inside = (rows < tokens) & wanted[None, :]
    if mask is not None:
        wanted = tl.max(tl.load(mask + rows * OUTPUTS + outputs[None, :], inside, 0).to(tl.int32), 0) != 0
    total, first = tl.zeros([TOKENS, COLUMNS], tl.float32), split * DEPTH
    while first < INPUTS:
        indices = first + tl.arange(0, DEPTH)
        inputs = tl.load(x + rows * INPUTS + indices[None, :], (rows < tokens) & (indices < INPUTS)[None, :], 0.0)
        if IN_OUT:
            active = indices < INPUTS if DENSE else tl.max((inputs != 0).to(tl.int32), 0) != 0
            tile = load_weights(
                weight, codebook, column_scales, indices, active, strip * COLUMNS, COLUMNS, OUTPUTS, FORMAT
            )
        else:
            tile = tl.trans(
                load_weights(weight, codebook, column_scales, outputs, wanted, first, DEPTH, INPUTS, FORMAT)
            )
        total = tl.dot(inputs, tile.to(tl.float32), total, input_precision=PRECISION)
        first += SPLITS * DEPTH
    index = strip * tl.num_programs(0) + tl.program_id(0)
    own = parts + (index * SPLITS * TOKENS + tl.arange(0, TOKENS)[:, None]) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(own + split * TOKENS * COLUMNS, total, inside)
    if arrives_last(arrivals + index, SPLITS):
        total = load_parts(own, inside, 0.0)
        for other in tl.static_range(1, SPLITS):
            total += load_parts(own + other * TOKENS * COLUMNS, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + outputs, outputs < OUTPUTS, 0.0)[None, :]
        store_outputs(y, rows * OUTPUTS + outputs[None, :], inside, total, ADD)
