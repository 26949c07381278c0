"""The steps between the products, on one thread, in loops that the compiler can vectorise."""

import math
from typing import NamedTuple

import numpy as np

from relufy.formats.manifest import ACTIVATIONS
from relufy.kernels.cpu.isa.generic import kernel

SILU, GELU, GELU_TANH, FAT, DRELU = map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "fatrelu", "drelu"))
REORDER = {"reassoc", "contract"}  # lets sums vectorise, while NaN and infinity keep their meaning
ZERO, ONE = np.float32(0), np.float32(1)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # a sum with it holds a whole number in its low bits, biased as an exponent
_SERIES = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in reversed(range(7)))


class Norm(NamedTuple):
    weight: np.ndarray  # empty where there is no norm
    bias: np.ndarray
    eps: float
    centred: bool
    relu: bool


@kernel(fastmath={"contract"}, forceinline=True)
def exp(x: np.float32) -> np.float32:
    """Held between 2**-80 and 2**80, so that later products stay normal numbers. The C library's is not vectorised."""
    x = x * np.float32(math.log2(math.e))
    x = np.float32(-80) if x < np.float32(-80) else x
    x = np.float32(80) if x > np.float32(80) else x
    rounded = np.float32(x + _ROUNDER)
    fraction, series = x - (rounded - _ROUNDER), ZERO
    for coefficient in _SERIES:
        series = series * fraction + coefficient
    return series * np.int32(rounded.view(np.int32) << 23).view(np.float32)


@kernel()
def add(addend: np.ndarray, y: np.ndarray) -> None:
    for index in range(len(addend)):
        y[index] += addend[index]


@kernel(fastmath=REORDER)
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
    add(norm.bias, y)
    if norm.relu:
        for index in range(len(x)):
            y[index] = max(y[index], ZERO)


@kernel()
def rotate(head: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    partners = head[len(cos) :]
    for pair in range(len(cos)):
        a, b = head[pair], partners[pair]
        head[pair], partners[pair] = a * cos[pair] - b * sin[pair], b * cos[pair] + a * sin[pair]


@kernel()
def soft_cap(scores: np.ndarray, slots: np.ndarray, cap: np.float32) -> None:
    for slot in slots:  # tanh(u) is 2 sigmoid(2u) - 1
        scores[slot] = cap * (np.float32(2) / (ONE + exp(np.float32(-2) * scores[slot] / cap)) - ONE)


@kernel(fastmath=REORDER)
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


@kernel()
def activate(activation: int, level: np.float32, x: np.ndarray) -> None:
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
            x[neuron] = ZERO if x[neuron] < level else x[neuron]
    else:  # of the ReLUs, only the shifted one has a level
        for neuron in range(len(x)):
            x[neuron] = max(x[neuron] - level, ZERO)
