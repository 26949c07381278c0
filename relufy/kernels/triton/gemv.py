"""Sparse GEMV for one token. A masked load fetches nothing, so an inactive row costs no bandwidth.

Vectors and accumulators are fp32 for every weight format. A pointer that is None removes its step at compile time: with
`norm_weight`, a kernel normalizes `x` as it loads it, and with ADD it adds to `y`, which is then the residual stream.
Loops use `while`, because the interpreter of Triton 3.6 cannot take a `range` of runtime values under NumPy 2.4.

With `experts`, `x` and `y` have a row for each of its entries, indexed by the grid's last axis. A program reads its
row's entry and uses that expert's slice of `weight`, which is EXPERT_SIZE elements long.
"""

import triton
import triton.language as tl

from relufy.kernels.triton.loads import load_weights, span
from relufy.kernels.triton.split_k import arrives_last, load_parts


@triton.jit
def output_sparse_gemv(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    codebook: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    experts: tl.tensor,
    EXPERT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    RELU: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """`weight` is [out, in]. A program holds the whole input in registers, and takes ROWS rows at a time."""
    if experts is not None:
        row = tl.program_id(1)
        expert = tl.load(experts + row)
        x, y, weight = x + row * INPUTS, y + row * OUTPUTS, weight + expert * EXPERT_SIZE
        if bias is not None:
            bias += expert * OUTPUTS
        if mask is not None:
            mask += row * OUTPUTS
    inputs = whole_input(x, norm_weight, norm_bias, INPUTS, EPS, CENTERED, RELU)
    first = tl.program_id(0) * ROWS
    while first < OUTPUTS:
        rows = first + tl.arange(0, ROWS)
        wanted = rows < OUTPUTS
        if mask is not None:
            wanted &= tl.load(mask + rows, wanted, 0) != 0
        store_outputs(
            y, rows, wanted, dot_rows(weight, codebook, column_scales, bias, rows, wanted, inputs, INPUTS, FORMAT), ADD
        )
        first += PROGRAMS * ROWS


@triton.jit
def fused_gate_up(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    gate: tl.tensor,
    gate_codebook: tl.tensor,
    gate_scales: tl.tensor,
    gate_bias: tl.tensor,
    gate_outputs: tl.tensor,
    up: tl.tensor,
    up_codebook: tl.tensor,
    up_scales: tl.tensor,
    up_bias: tl.tensor,
    up_outputs: tl.tensor,
    threshold: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    neurons: tl.tensor,
    INPUTS: tl.constexpr,
    GATE_FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    RELU: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """Compute the input of `down`. The gate runs first, so that `up` is read only for active neurons.

    `gate` and `up` are [out, in], and have no input threshold. An [in, out] matrix has already run in
    `input_sparse_gemv` with its threshold, and its result is passed as `gate_outputs` or `up_outputs`.
    """
    inputs = whole_input(x, norm_weight, norm_bias, INPUTS, EPS, CENTERED, RELU)
    first = tl.program_id(0) * ROWS
    while first < neurons:
        rows = first + tl.arange(0, ROWS)
        wanted = rows < neurons
        if mask is not None:
            wanted &= tl.load(mask + rows, wanted, 0) != 0
        if gate is not None:
            hidden = dot_rows(gate, gate_codebook, gate_scales, gate_bias, rows, wanted, inputs, INPUTS, GATE_FORMAT)
        else:
            hidden = tl.load(gate_outputs + rows, wanted, 0.0)
        hidden = tl.where(wanted, _activate(hidden, threshold, ACTIVATION), 0.0)
        if up is not None:
            factors = dot_rows(
                up, up_codebook, up_scales, up_bias, rows, wanted if DENSE else hidden != 0, inputs, INPUTS, UP_FORMAT
            )
            hidden *= _activate(factors, 0.0, "relu") if ACTIVATION == "drelu" else factors
        if up_outputs is not None:
            hidden *= tl.load(up_outputs + rows, wanted, 0.0)
        tl.store(y + rows, hidden, rows < neurons)
        first += PROGRAMS * ROWS


@triton.jit
def input_sparse_gemv(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    codebook: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    threshold: tl.tensor,
    dense: tl.tensor,
    experts: tl.tensor,
    EXPERT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    RELU: tl.constexpr,
    ADD: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """`weight` is [in, out]. SPLITS programs share the inputs, for each strip of COLUMNS."""
    if experts is not None:
        row = tl.program_id(2)
        expert = tl.load(experts + row)
        x, y, weight = x + row * INPUTS, y + row * OUTPUTS, weight + expert * EXPERT_SIZE
        parts, arrivals = parts + row * SPLITS * OUTPUTS, arrivals + row * tl.num_programs(0)
        if bias is not None:
            bias += expert * OUTPUTS
        if dense is not None:
            dense += row
    strip, split = tl.program_id(0), tl.program_id(1)
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < OUTPUTS
    mean, scale = norm_statistics(x, norm_weight, INPUTS, EPS, CENTERED)
    if dense is not None:
        threshold = tl.where(tl.load(dense) != 0, 0.0, threshold)
    first = split * ROWS
    rows = first + tl.arange(0, ROWS)
    inputs = load_inputs(x, rows, rows < INPUTS, norm_weight, norm_bias, mean, scale, RELU)
    total = tl.zeros([COLUMNS], tl.float32)
    while first < INPUTS:
        rows = first + tl.arange(0, ROWS)
        inputs = tl.where(tl.abs(inputs) < threshold, 0.0, inputs)
        # If the norm gives NaN, so do the inputs past the end, and their rows must not be read.
        active = rows < INPUTS if DENSE else (inputs != 0) & (rows < INPUTS)
        tile = load_weights(weight, codebook, column_scales, rows, active, strip * COLUMNS, COLUMNS, OUTPUTS, FORMAT)
        # The next inputs determine the next weight loads, so they are loaded together with this tile.
        first, rows = first + SPLITS * ROWS, rows + SPLITS * ROWS
        following = load_inputs(x, rows, rows < INPUTS, norm_weight, norm_bias, mean, scale, RELU)
        total += tl.sum(tile.to(tl.float32) * inputs[:, None], 0)
        inputs = following
    tl.store(parts + split * OUTPUTS + columns, total, inside)
    if arrives_last(arrivals + strip, SPLITS):
        splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
        total = tl.sum(load_parts(parts + splits * OUTPUTS + columns, (splits < SPLITS) & inside[None, :], 0.0), 0)
        if bias is not None:
            total += tl.load(bias + columns, inside, 0.0)
        store_outputs(y, columns, inside, total, ADD)


@triton.jit
def whole_input(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    INPUTS: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, span(INPUTS))
    mean, scale = norm_statistics(x, norm_weight, INPUTS, EPS, CENTERED)
    return load_inputs(x, columns, columns < INPUTS, norm_weight, norm_bias, mean, scale, RELU)


@triton.jit
def norm_statistics(
    x: tl.tensor, norm_weight: tl.tensor, INPUTS: tl.constexpr, EPS: tl.constexpr, CENTERED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the norm's mean and scale. Every program recomputes them, which is cheaper than another launch."""
    mean, scale = 0.0, 1.0
    if norm_weight is not None:
        columns = tl.arange(0, triton.next_power_of_2(INPUTS))
        values = tl.load(x + columns, columns < INPUTS, 0.0)
        if CENTERED:
            mean = tl.sum(values) / INPUTS
            values = tl.where(columns < INPUTS, values - mean, 0.0)
        scale = tl.rsqrt(tl.sum(values * values) / INPUTS + EPS)
    return mean, scale


@triton.jit
def load_inputs(
    x: tl.tensor,
    indices: tl.tensor,
    inside: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    RELU: tl.constexpr,
) -> tl.tensor:
    """Return `x` after the norm and any ReLU, with zeros where `inside` is false."""
    values = tl.load(x + indices, inside, 0.0)
    if norm_weight is not None:
        values = (values - mean) * scale * tl.load(norm_weight + indices, inside, 0.0)
    if norm_bias is not None:
        values += tl.load(norm_bias + indices, inside, 0.0)
    if RELU:
        values = _activate(values, 0.0, "relu")
    return values


@triton.jit
def dot_rows(
    weight: tl.tensor,
    codebook: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    active: tl.tensor,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    tile = load_weights(weight, codebook, column_scales, rows, active, 0, span(INPUTS), INPUTS, FORMAT)
    outputs = tl.sum(tile.to(tl.float32) * inputs[None, :], 1)
    if bias is not None:
        outputs += tl.load(bias + rows, active, 0.0)
    return outputs


@triton.jit
def _activate(x: tl.tensor, threshold: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu" or ACTIVATION == "drelu":
        y = tl.where(x < 0, 0.0, x)  # tl.maximum would not propagate NaN.
    elif ACTIVATION == "shifted-relu":
        y = tl.where(x < threshold, 0.0, x - threshold)
    elif ACTIVATION == "fatrelu":
        y = tl.where(x < threshold, 0.0, x)
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = x / 2 * (1 + tl.erf(x * 0.5**0.5))
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return y


@triton.jit
def store_outputs(y: tl.tensor, indices: tl.tensor, inside: tl.tensor, values: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        values += tl.load(y + indices, inside, 0.0)
    tl.store(y + indices, values, inside)
