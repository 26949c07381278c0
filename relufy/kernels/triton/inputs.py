"""Loading a matmul's inputs through the activation function, the norm and the threshold."""

import triton
import triton.language as tl

from relufy.kernels.triton.operands import InputOperand
from relufy.kernels.triton.primitives import await_previous_kernel


@triton.jit
def load_inputs(inputs: InputOperand, token: tl.tensor, indices: tl.tensor, AWAIT: tl.constexpr = False) -> tl.tensor:
    """Return a token's inputs in fp32, with zeros for indices past the end. With AWAIT, await the previous kernel."""
    x, inside = inputs.x + token * inputs.STRIDE, indices < inputs.SIZE
    if inputs.norm_weight is not None:  # These are in no cache, so they load before the wait.
        gains = tl.load(inputs.norm_weight + indices, inside, 0.0)
    if inputs.norm_bias is not None:
        shifts = tl.load(inputs.norm_bias + indices, inside, 0.0)
    await_previous_kernel(AWAIT)
    values = tl.load(x + indices, inside, 0.0).to(tl.float32)
    if inputs.ACTIVATION != "":
        values = activate(values, inputs.activation_threshold, inputs.ACTIVATION)
    if inputs.up is not None:
        factors = tl.load(inputs.up + token * inputs.STRIDE + indices, inside, 0.0)
        values = gated(values, factors.to(tl.float32), inputs.ACTIVATION)
    if inputs.norm_weight is not None:
        mean, scale = _norm_statistics(x, inputs)
        values = (values - mean) * scale * gains
    if inputs.norm_bias is not None:
        values += shifts
    if inputs.RELU:
        values = activate(values, 0.0, "relu")
    if inputs.threshold is not None:
        small = tl.abs(values) < inputs.threshold
        if inputs.dense is not None:
            small = tl.where(tl.load(inputs.dense + token) == 0, small, False)
        values = tl.where(small, 0.0, values)
    return tl.where(inside, values, 0.0)  # A norm that gives NaN would spread it past the end.


@triton.jit
def prepare_inputs(
    inputs: InputOperand,
    y: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Store COLUMNS of a token's inputs in the dtype of `y`."""
    token, indices = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = load_inputs(inputs, token, indices, OVERLAP)
    tl.store(y + token * TOKEN_STRIDE + indices * INPUT_STRIDE, values, indices < inputs.SIZE)


@triton.jit
def activate(x: tl.tensor, threshold: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu" or ACTIVATION == "drelu":
        y = tl.where(x < 0, 0.0, x)  # tl.maximum would not propagate NaN.
    elif ACTIVATION == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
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
def gated(activated: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return activated * (activate(up, 0.0, "relu") if ACTIVATION == "drelu" else up)


@triton.jit
def _norm_statistics(x: tl.tensor, inputs: InputOperand) -> tuple[tl.tensor, tl.tensor]:
    """Return the norm's mean and scale. Every program recomputes them, which is cheaper than another launch."""
    indices = tl.arange(0, triton.next_power_of_2(inputs.SIZE))
    values, mean = tl.load(x + indices, indices < inputs.SIZE, 0.0), 0.0
    if inputs.CENTERED:
        mean = tl.sum(values) / inputs.SIZE
        values = tl.where(indices < inputs.SIZE, values - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(values * values) / inputs.SIZE + inputs.EPS)
