"""A model's tensors in the runtime's layout."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from relufy.formats.manifest import Manifest
from relufy.formats.weight_formats import Floats, Format


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: torch.Tensor  # Rows in `format`.
    format: Format
    bias: torch.Tensor | None = None
    in_out: bool = False  # Whether it has a row for each input. Otherwise it has one for each output.
    threshold: float = 0.0  # Inputs of smaller magnitude count as zero. Only an [in, out] matrix has one.
    experts: int = 1  # The rows of this many experts are stacked, and so are their biases.
    cutoffs: tuple[float, ...] = ()  # For each bit plane, at the quality level that was loaded. See `BitPlanes`.

    @staticmethod
    def of_floats(weight: torch.Tensor) -> "Matrix":
        return Matrix(weight, Floats(weight.shape[1], weight.dtype))

    @property
    def planes(self) -> int:
        """The number of bit planes, or 0 in any other format."""
        return len(self.cutoffs)

    @property
    def height(self) -> int:
        """The rows of one expert."""
        return len(self.weight) // self.experts

    @property
    def inputs(self) -> int:
        return self.height if self.in_out else self.format.columns

    @property
    def outputs(self) -> int:
        return self.format.columns if self.in_out else self.height

    def dequantize(self) -> torch.Tensor:
        return self.format.unpack(self.weight)

    def expert(self, index: int) -> "Matrix":
        rows = self.weight[index * self.height : (index + 1) * self.height]
        bias = None if self.bias is None else self.bias.view(self.experts, -1)[index]
        return replace(self, weight=rows, format=self.format.of_expert(index), bias=bias, experts=1)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Return those rows in fp32."""
        return self.format.unpack(self.weight.index_select(0, indices))


class Norm(NamedTuple):
    """A LayerNorm if `centred` is set, and otherwise an RMSNorm. For the CPU kernels, its tensors are NumPy arrays."""

    weight: Any
    bias: Any
    eps: float
    centred: bool
    relu: bool = False


def normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.centred:
        y = functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
    else:
        y = functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
        y = y if norm.bias is None else y.add_(norm.bias)
    return y.relu_() if norm.relu else y


class Recurrence(NamedTuple):
    """The vectors of a recurrent mixer. In a short convolution, all but the first two are empty."""

    conv: Any  # [taps, channels], with the oldest input's tap first.
    conv_bias: Any
    step_bias: Any  # [heads], added before the softplus that gives the time step.
    decay_rates: Any  # [heads], negative.
    skip: Any  # [heads], the factor by which the values skip the memory.
    gains: Any  # Of the norm.


@dataclass(frozen=True)
class Predictor:
    """Selects the neurons, or the groups of heads, for which its matrices give a positive output."""

    norm: Norm | None
    first: Matrix | None  # The projection to a low rank.
    last: Matrix  # In a mixture, the neuron predictor has a part for each expert.
    ahead: bool  # Whether it reads the block's input, and so can run during attention.

    def matrices(self) -> list[Matrix]:
        return [self.first, self.last] if self.first else [self.last]

    @property
    def last_norm(self) -> Norm | None:
        return None if self.first else self.norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Matrix  # All queries, then all keys, then all values, then any gates.
    o: Matrix
    mlp_norm: Norm | None
    gate: Matrix  # The projection before the activation function, even in an MLP that is not gated.
    up: Matrix | None
    down: Matrix
    threshold: float = 0.0  # The threshold of a shifted ReLU or a FATReLU, or the limit of a clamped Swish.
    predictors: dict[str, Predictor] = field(default_factory=dict)  # By kind.
    firing: torch.Tensor | None = None  # Each neuron's activation frequency. It descends in a dense MLP.
    bypass: Matrix | None = None  # Its output is added to that of `down`.
    bypass_norm: Norm | None = None  # The MLP's norm without stage 2's ReLU.
    carrier: torch.Tensor | None = None  # The ReLU of its dot product with the bypass's input scales the bypass.
    rotation: Matrix | None = None  # Multiplies the residual stream after the layer.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    q_proj_norm: Norm | None = None
    k_proj_norm: Norm | None = None
    after_attention_norm: Norm | None = None
    after_mlp_norm: Norm | None = None
    router: Matrix | None = None
    router_norm: Norm | None = None  # The MLP's norm as it was before stage 2.
    correction_bias: torch.Tensor | None = None  # See `MlpSpec.sigmoid_routing`.
    expert_bias: torch.Tensor | None = None  # [experts, hidden size], added to each expert's output before its weight.
    expert_scales: torch.Tensor | None = None  # For this and the next six, see `MlpSpec.side_size`.
    side_norm: Norm | None = None
    side_gate: Matrix | None = None
    side_up: Matrix | None = None
    side_down: Matrix | None = None
    after_side_norm: Norm | None = None
    after_experts_norm: Norm | None = None
    sinks: torch.Tensor | None = None
    recurrence: Recurrence | None = None
    per_layer_gate: Matrix | None = None
    per_layer_out: Matrix | None = None
    per_layer_norm: Norm | None = None
    scale: torch.Tensor | None = None  # See `ModelConfig.layer_scales`.

    def matrices(self) -> dict[str, Matrix]:
        """Return the layer's matrices and those of its predictors, by name."""
        own = {name: part for name, part in vars(self).items() if isinstance(part, Matrix)}
        predictors = self.predictors.items()
        return own | {f"{kind}.{at}": matrix for kind, each in predictors for at, matrix in enumerate(each.matrices())}


@dataclass(frozen=True)
class PerLayerEmbedding:
    table: Matrix  # [vocab, layers x size]
    projection: Matrix  # From the ordinary embedding.
    norm: Norm


@dataclass(frozen=True)
class Weights:
    manifest: Manifest
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Matrix
    approximate_head: Matrix | None = None  # Picks the candidates for `head` to score. See `Screening`.
    per_layer: PerLayerEmbedding | None = None

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def matrices(self) -> list[Matrix]:
        heads = [self.head, self.approximate_head] if self.approximate_head else [self.head]
        heads += [self.per_layer.projection] if self.per_layer else []
        return [*heads, *(matrix for layer in self.layers for matrix in layer.matrices().values())]

    @property
    def predicts(self) -> bool:
        return any(layer.predictors for layer in self.layers)

    def without_predictors(self) -> "Weights":
        return replace(self, layers=[replace(layer, predictors={}) for layer in self.layers], approximate_head=None)
