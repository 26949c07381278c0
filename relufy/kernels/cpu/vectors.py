"""Norms, RoPE, softmax and activation functions, as loops that the compiler can vectorize."""

import math
from typing import Any

import numpy as np

from relufy.formats.manifest import ACTIVATIONS
from relufy.formats.weights import Norm
from relufy.kernels.cpu.arguments import ADD, MULTIPLY, SET
from relufy.kernels.cpu.launch import cached, launch
from relufy.kernels.cpu.llvm import helper
from relufy.kernels.cpu.team import parallel_for
from relufy.kernels.cpu.workers import address_of
from relufy.models import plan, spec

SILU, GELU, GELU_TANH, FAT = map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "fatrelu"))
SQUARED, CLAMPED_SWISH = map(ACTIVATIONS.index, (plan.SQUARED, spec.CLAMPED_SWISH))
SWISH_BETA = np.float32(spec.SWISH_BETA)
REORDER = {"reassoc", "contract"}  # These flags let reductions vectorize, and preserve NaN and infinity.
ZERO, ONE = np.float32(0), np.float32(1)
LARGEST_SHORT = np.float32(127 * 256 + 127)  # ARM splits an int16 into two int8 digits, which hold no more.
ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the rounded integer in the low mantissa bits.
_EXPONENT = ROUNDER + np.float32(127)  # The same, plus the fp32 exponent bias.
_SERIES = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in reversed(range(7)))


@helper(inline="always")
def round_to_int16(value: np.float32) -> np.int16:
    return np.int16(np.float32(value + ROUNDER).view(np.int32))


@helper(inline="always")
def apply_mode(old: np.float32, new: np.float32, mode: int) -> np.float32:
    if mode == SET:
        return new
    return old + new if mode == ADD else old * (new if mode == MULTIPLY or not new < 0 else ZERO)


@helper(fastmath=REORDER)
def absmax_and_norm(values: np.ndarray) -> tuple[np.float32, np.float32]:
    """Return the largest magnitude, which is never exactly zero, and the L2 norm. A NaN propagates to both."""
    # Magnitudes order like their bit patterns, and the compiler vectorizes only an integer maximum.
    words, most, squares = values.view(np.int32), np.float32(1e-30).view(np.int32), ZERO
    for index in range(len(values)):
        most = max(most, np.int32(words[index] & 0x7FFFFFFF))
    largest = np.int32(most).view(np.float32)
    inverse = ONE / largest
    for index in range(len(values)):
        squares += (values[index] * inverse) * (values[index] * inverse)
    return largest, largest * np.sqrt(squares)


@helper(fastmath={"contract"}, forceinline=True)
def exp(x: np.float32) -> np.float32:
    """Return e**x clamped to [2**-80, 2**80], so that later products stay normal. libm's exp is not vectorized."""
    x = x * np.float32(math.log2(math.e))
    x = np.float32(-80) if x < np.float32(-80) else x
    x = np.float32(80) if x > np.float32(80) else x
    rounded = np.float32(x + _EXPONENT)
    fraction, series = x - (rounded - _EXPONENT), ZERO
    for coefficient in _SERIES:
        series = series * fraction + coefficient
    return series * np.int32(rounded.view(np.int32) << 23).view(np.float32)


@helper(fastmath=REORDER)
def normalize(norm: Norm, x: np.ndarray, y: np.ndarray) -> None:
    if not len(norm.weight):
        for index in range(len(x)):
            y[index] = x[index]
        return
    mean = squares = ZERO
    if norm.centred:
        for index in range(len(x)):
            mean += x[index]
        mean /= np.float32(len(x))
    for index in range(len(x)):
        squares += (x[index] - mean) * (x[index] - mean)
    scale = np.float32(1 / math.sqrt(squares / len(x) + norm.eps))
    for index in range(len(x)):
        y[index] = (x[index] - mean) * scale * norm.weight[index]
    for index in range(len(norm.bias)):
        y[index] += norm.bias[index]
    if norm.relu:
        for index in range(len(x)):
            y[index] = max(y[index], ZERO)


@helper()
def rotate(head: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    partners = head[len(cos) :]
    for pair in range(len(cos)):
        a, b = head[pair], partners[pair]
        head[pair], partners[pair] = a * cos[pair] - b * sin[pair], b * cos[pair] + a * sin[pair]


@helper()
def soft_cap(scores: np.ndarray, cap: np.float32) -> None:
    for slot in range(len(scores)):  # tanh(u) is 2 sigmoid(2u) - 1
        scores[slot] = cap * (np.float32(2) / (ONE + exp(np.float32(-2) * scores[slot] / cap)) - ONE)


@helper(fastmath=REORDER)
def softmax(scores: np.ndarray, scale: np.float32, sink: np.float32) -> None:
    """`sink` is a scaled score that counts only in the denominator, or -inf."""
    # Floats order like these integers, and the compiler vectorizes only an integer maximum.
    words, most = scores.view(np.int32), np.int32(-(2**31))
    for slot in range(len(scores)):
        most = max(most, np.int32(words[slot] ^ (words[slot] >> 31 & 0x7FFFFFFF)))
    largest, exp_sum = np.int32(most ^ (most >> 31 & 0x7FFFFFFF)).view(np.float32), ZERO
    for slot in range(len(scores)):
        scores[slot] = exp((scores[slot] - largest) * scale)
        exp_sum += scores[slot]
    inverse = ONE / (exp_sum + exp(sink - largest * scale))
    for slot in range(len(scores)):
        scores[slot] *= inverse


@helper()
def activate_token(token: int, activation: int, threshold: np.float32, gate: np.ndarray) -> None:
    x = gate[token]
    if activation == SILU:
        for neuron in range(len(x)):
            x[neuron] /= ONE + exp(-x[neuron])
    elif activation == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        for neuron in range(len(x)):
            value = x[neuron]
            x[neuron] /= ONE + exp(np.float32(-math.sqrt(8 / math.pi) * (value + 0.044715 * value * value * value)))
    elif activation == GELU:
        for neuron in range(len(x)):
            x[neuron] *= (1 + math.erf(x[neuron] / math.sqrt(2))) / 2
    elif activation == CLAMPED_SWISH:
        for neuron in range(len(x)):
            value = threshold if x[neuron] > threshold else x[neuron]
            x[neuron] = value / (ONE + exp(-SWISH_BETA * value))
    elif activation == SQUARED:
        for neuron in range(len(x)):
            x[neuron] = ZERO if x[neuron] < 0 else x[neuron] * x[neuron]
    elif activation == FAT:
        for neuron in range(len(x)):
            x[neuron] = ZERO if x[neuron] < threshold else x[neuron]
    else:  # Among the remaining ReLU variants, only the shifted one has a threshold.
        for neuron in range(len(x)):
            x[neuron] = max(x[neuron] - threshold, ZERO)


@cached("the bypass")
def add_carried(tape: np.ndarray, team: np.ndarray, *arguments: Any) -> None:
    launch(address_of(_add_carried, arguments), arguments, tape, team)


@helper(fastmath=REORDER)
def _add_carried(
    _: int, norm: Norm, carrier: np.ndarray, x: np.ndarray, bypassed: np.ndarray, normed: np.ndarray, out: np.ndarray
) -> None:
    """Add each token's `bypassed` to `out`, which may be `x`, scaled as in `bypass_scale`. `normed` is a buffer."""
    for token in range(len(x)):
        normalize(norm, x[token], normed)
        scale = ZERO
        for index in range(len(carrier)):
            scale += carrier[index] * normed[index]
        scale = ZERO if scale < 0 else scale
        for index in range(len(carrier)):
            out[token, index] += scale * bypassed[token, index]


@cached("the activations")
def activate(tape: np.ndarray, *arguments: Any) -> None:
    launch(address_of(_activate_all, arguments), arguments, tape, arguments[-1])


@helper()
def _activate_all(_: int, activation: int, threshold: np.float32, gate: np.ndarray, team: np.ndarray) -> None:
    """Apply the activation to [tokens, neurons], in place."""
    arguments = activation, threshold, gate
    parallel_for(address_of(activate_token, arguments), arguments, len(gate), team)
