"""How many of each layer's neurons live on the GPU, for it to serve the most firings within a budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from relufy.engine.extras.partitions import bytes_in, partition_of
from relufy.errors import UserError
from relufy.formats.packing import GROUP, count_groups
from relufy.formats.weights import Layer, Matrix, Weights

MOST_STEPS = 64  # the sizes that a layer's share may have, which bounds the solver's time
# Splitting a layer adds launches and a sum to it. In their time, taken as 20 us, a CPU reads about this much. So a
# share that would spare the CPU less is not worth having. This has not been timed on a GPU.
SYNC_BYTES = 1e6


@dataclass(frozen=True)
class Placement:
    neurons: list[int]  # on the GPU, by layer; they come first
    layer_neurons: int
    firings_on_gpu: float  # the share of all
    gpu_bytes: int


@dataclass(frozen=True)
class Choices:
    """For one layer, what each number of neurons would take and serve. The first is none."""

    neurons: np.ndarray
    size: np.ndarray
    firings: np.ndarray


def place(weights: Weights, budget: int, besides: int) -> Placement:
    """`besides` is what the GPU needs other than weights. All weights but the MLPs' go there first."""
    fixed = besides + bytes_in(partition_of(weights, [range(0)] * len(weights.layers)))
    if budget < fixed:
        raise UserError(
            f"--gpu-budget is {budget / 1e6:,.1f} MB, too little for attention, the head, predictors and the cache. "
            f"The least that would do is {math.ceil(fixed / 1e6)}MB. A lower --max-context needs less."
        )
    layers = [_choices(layer, weights.manifest.config.intermediate_size) for layer in weights.layers]
    picks = list(zip(layers, solve(layers, budget - fixed), strict=True))
    served, every = sum(layer.firings[pick] for layer, pick in picks), sum(layer.firings[-1] for layer in layers)
    size = fixed + sum(int(layer.size[pick]) for layer, pick in picks)
    neurons = [int(layer.neurons[pick]) for layer, pick in picks]
    return Placement(neurons, weights.manifest.config.intermediate_size, float(served / every), size)


def solve(layers: Sequence[Choices], room: int) -> list[int]:
    """The best choice for each layer. It goes through them with every total that no smaller one matches."""
    sizes, firings, trail = np.zeros(1, np.int64), np.zeros(1), []
    for layer in layers:
        sizes, firings = np.add.outer(sizes, layer.size).ravel(), np.add.outer(firings, layer.firings).ravel()
        order = np.lexsort((-firings, sizes))[: np.count_nonzero(sizes <= room)]
        kept = order[np.diff(np.maximum.accumulate(firings[order]), prepend=-1) > 0]
        sizes, firings = sizes[kept], firings[kept]
        trail.append(kept)
    total, picks = len(sizes) - 1, []
    for layer, kept in zip(reversed(layers), reversed(trail), strict=True):
        total, pick = divmod(int(kept[total]), len(layer.size))
        picks.append(pick)
    return picks[::-1]


def _choices(layer: Layer, count: int) -> Choices:
    if layer.router:
        whole = bytes_in([each for each in layer.matrices().values() if each.experts > 1])
        fired = count if layer.firing is None else layer.firing.sum().item() + 1e-9
        return Choices(np.array([0, count]), np.array([0, whole]), np.array([0.0, fired]))
    matrices = [each for each in (layer.gate, layer.up, layer.down) if each]
    step = count_groups(math.ceil(count / MOST_STEPS)) * GROUP
    neurons = np.array([*range(0, count, step), count])
    # A neuron that the text never saw fire still counts for a little, so that spare room is used.
    rates = np.ones(count) if layer.firing is None else layer.firing.double().numpy() + 1e-9
    firings = np.append(0, rates.cumsum())[neurons]
    size = np.sum([_matrix_sizes(matrix, neurons, matrix is not layer.down) for matrix in matrices], axis=0)
    pays = firings * size[-1] / count >= SYNC_BYTES
    pays[[0, -1]] = True
    return Choices(neurons[pays], size[pays], firings[pays])


def _matrix_sizes(matrix: Matrix, neurons: np.ndarray, are_outputs: bool) -> np.ndarray:
    if not are_outputs:
        return neurons * matrix.weight[0].nbytes + (neurons > 0) * bytes_in(matrix.bias)
    biases = neurons * (0 if matrix.bias is None else matrix.bias.itemsize)
    if not matrix.in_out:
        return biases + neurons * matrix.weight[0].nbytes
    rows = [
        replace(matrix.packing, columns=each).row_bytes if matrix.packing else each * matrix.weight.itemsize
        for each in neurons
    ]
    return biases + len(matrix.weight) * np.array(rows) + neurons * (bytes_in(matrix.column_scales) // matrix.outputs)
