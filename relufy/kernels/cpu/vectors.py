"""The steps between the products, in loops that the compiler can vectorise."""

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

SILU, GELU, GELU_TANH, FAT = map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "fatrelu"))
REORDER = {"reassoc", "contract"}  # These let sums vectorise, while NaN and infinity keep their meaning.
ZERO, ONE = np.float32(0), np.float32(1)
LARGEST_SHORT = np.float32(127 * 256 + 127)  # ARM multiplies an int16 as two digits of int8, which hold no more.
ROUNDER = np.float32(1.5 * 2**23)  # A sum with it holds a whole number in its low bits.
_EXPONENT = ROUNDER + np.float32(127)  # Likewise, with the bias of an exponent.
_SERIES = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in reversed(range(7)))


@helper(inline="always")
def rounded(value: np.float32) -> np.int16:
    return np.int16(np.float32(value + ROUNDER).view(np.int32))


@helper(inline="always")
def combined(old: np.float32, new: np.float32, mode: int) -> np.float32:
    if mode == SET:
        return new
    return old + new if mode == ADD else old * (new if mode == MULTIPLY or not new < 0 else ZERO)


@helper(fastmath=REORDER)
def size_of(values: np.ndarray) -> tuple[np.float32, np.float32]:
    """Return the largest size, which is never quite zero, and the length. A NaN among the values is in both."""
    # Sizes compare as their bits do, and the compiler vectorises only the integers' maximum.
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
    """Return e**x within 2**-80 and 2**80, so that later products stay normal. The C library's is not vectorised."""
    x = x * np.float32(math.log2(math.e))
    x = np.float32(-80) if x < np.float32(-80) else x
    x = np.float32(80) if x > np.float32(80) else x
    rounded = np.float32(x + _EXPONENT)
    fraction, series = x - (rounded - _EXPONENT), ZERO
    for coefficient in _SERIES:
        series = series * fraction + coefficient
    return series * np.int32(rounded.view(np.int32) << 23).view(np.float32)


@helper(fastmath=REORDER)
def normalise(norm: Norm, x: np.ndarray, y: np.ndarray) -> None:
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
def softmax(scores: np.ndarray, scale: np.float32) -> None:
    # Floats compare as these integers do, and the compiler vectorises only the integers' maximum.
    words, most = scores.view(np.int32), np.int32(-(2**31))
    for slot in range(len(scores)):
        most = max(most, np.int32(words[slot] ^ (words[slot] >> 31 & 0x7FFFFFFF)))
    largest, mass = np.int32(most ^ (most >> 31 & 0x7FFFFFFF)).view(np.float32), ZERO
    for slot in range(len(scores)):
        scores[slot] = exp((scores[slot] - largest) * scale)
        mass += scores[slot]
    inverse = ONE / mass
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
    elif activation == FAT:
        for neuron in range(len(x)):
            x[neuron] = ZERO if x[neuron] < threshold else x[neuron]
    else:  # of the ReLUs, only the shifted one has a threshold
        for neuron in range(len(x)):
            x[neuron] = max(x[neuron] - threshold, ZERO)


@cached("the activations")
def activate(tape: np.ndarray, *arguments: Any) -> None:
    launch(address_of(_activate_all, arguments), arguments, tape, arguments[-1])


@helper()
def _activate_all(_: int, activation: int, threshold: np.float32, gate: np.ndarray, team: np.ndarray) -> None:
    """Apply the activation to [tokens, neurons], in place."""
    arguments = activation, threshold, gate
    parallel_for(address_of(activate_token, arguments), arguments, len(gate), team)
