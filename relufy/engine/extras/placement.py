"""Choosing how many of each layer's neurons go on the GPU, to cover the most activations within a memory budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relufy.engine.extras.partitions import bytes_in, partition_of
from relufy.errors import UserError
from relufy.formats.weights import Layer, Matrix, Weights

MAX_STEPS = 64  # The number of candidate sizes for a layer's GPU partition, which bounds the solver's time.
# Splitting a layer adds kernel launches and a sum. In that time, assumed to be 20 us, a CPU reads about this many
# bytes, so a GPU partition must save the CPU at least that much. This has not been timed on a GPU.
SYNC_BYTES = 1e6


@dataclass(frozen=True)
class Placement:
    neurons: list[int]  # For each layer, how many of its leading neurons are on the GPU.
    layer_neurons: int  # The neurons of the widest layer. A mixture counts those of one token's experts.
    firings_on_gpu: float  # The share of all neuron activations.
    gpu_bytes: int


@dataclass(frozen=True)
class Choices:
    """The candidate sizes of one layer's GPU partition, with their bytes and activations. The first is empty."""

    neurons: np.ndarray
    size: np.ndarray
    firings: np.ndarray


def place(weights: Weights, budget: int, reserved: int) -> Placement:
    """`reserved` is the GPU memory for everything except weights. All weights outside the MLPs are placed first."""
    fixed = reserved + bytes_in(partition_of(weights, [range(0)] * len(weights.layers)))
    if budget < fixed:
        raise UserError(
            f"--gpu-budget is {budget / 1e6:,.1f} MB, too little for attention, the LM head, predictors and the cache. "
            f"The least that would do is {math.ceil(fixed / 1e6)}MB. A lower --max-context needs less."
        )
    widths = [mlp.intermediate_size for mlp in weights.manifest.config.mlps]
    layers = [_choices(layer, width) for layer, width in zip(weights.layers, widths, strict=True)]
    picks = list(zip(layers, solve(layers, budget - fixed), strict=True))
    served, every = sum(layer.firings[pick] for layer, pick in picks), sum(layer.firings[-1] for layer in layers)
    size = fixed + sum(int(layer.size[pick]) for layer, pick in picks)
    neurons = [int(layer.neurons[pick]) for layer, pick in picks]
    return Placement(neurons, max(widths), float(served / every), size)


def solve(layers: Sequence[Choices], capacity: int) -> list[int]:
    """Solve the multiple-choice knapsack by dynamic programming over the Pareto front, and return each layer's pick."""
    sizes, firings, backpointers = np.zeros(1, np.int64), np.zeros(1), []
    for layer in layers:
        sizes, firings = np.add.outer(sizes, layer.size).ravel(), np.add.outer(firings, layer.firings).ravel()
        order = np.lexsort((-firings, sizes))[: np.count_nonzero(sizes <= capacity)]
        kept = order[np.diff(np.maximum.accumulate(firings[order]), prepend=-1) > 0]
        sizes, firings = sizes[kept], firings[kept]
        backpointers.append(kept)
    total, picks = len(sizes) - 1, []
    for layer, kept in zip(reversed(layers), reversed(backpointers), strict=True):
        total, pick = divmod(int(kept[total]), len(layer.size))
        picks.append(pick)
    return picks[::-1]


def _choices(layer: Layer, count: int) -> Choices:
    if not count:
        return Choices(np.array([0]), np.array([0]), np.array([0.0]))
    if layer.router:
        whole = bytes_in([each for each in layer.matrices().values() if each.experts > 1])
        fired = count if layer.firing is None else layer.firing.sum().item() + 1e-9
        return Choices(np.array([0, count]), np.array([0, whole]), np.array([0.0, fired]))
    matrices = [each for each in (layer.gate, layer.up, layer.down) if each]
    unit = max(each.format.cut_step for each in matrices)
    step = unit * math.ceil(count / (MAX_STEPS * unit))
    neurons = np.array([*range(0, count, step), count])
    # A neuron that was never active in calibration still gets a small weight, so that spare memory is used.
    rates = np.ones(count) if layer.firing is None else layer.firing.double().numpy() + 1e-9
    firings = np.append(0, rates.cumsum())[neurons]
    size = np.sum([_matrix_sizes(matrix, neurons, matrix is not layer.down) for matrix in matrices], axis=0)
    neuron_bytes, bypass_bytes = size[-1] / count, (neurons > 0) * bytes_in([layer.bypass, layer.carrier])
    size, firings = size + bypass_bytes, firings + bypass_bytes / neuron_bytes  # Every token reads the bypass.
    worthwhile = firings * neuron_bytes >= SYNC_BYTES
    worthwhile[[0, -1]] = True
    return Choices(neurons[worthwhile], size[worthwhile], firings[worthwhile])


def _matrix_sizes(matrix: Matrix, neurons: np.ndarray, are_outputs: bool) -> np.ndarray:
    # The scales and outliers of bit planes are counted whole, which is an upper bound.
    side = (neurons > 0) * bytes_in(matrix.format) * bool(matrix.planes)
    if not are_outputs:
        return side + neurons * matrix.weight[0].nbytes + (neurons > 0) * bytes_in(matrix.bias)
    biases = neurons * (0 if matrix.bias is None else matrix.bias.itemsize)
    if not matrix.in_out:
        return biases + neurons * matrix.weight[0].nbytes
    return side + biases + np.array([matrix.format.cut_bytes(len(matrix.weight), int(each)) for each in neurons])
