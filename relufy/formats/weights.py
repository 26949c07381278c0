"""A model's tensors in the runtime's layout."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from relufy.formats.manifest import Manifest
from relufy.formats.packing import Floats, Packing


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: torch.Tensor
    bias: torch.Tensor | None
    in_out: bool  # Whether it has a row for each input. Otherwise it has one for each output.
    threshold: float = 0.0  # Smaller inputs count as zero. Only an [in, out] matrix has one.
    packing: Packing | None = None  # With it, `weight` holds packed rows.
    experts: int = 1  # The rows of this many follow one another, and so do their biases.

    @property
    def height(self) -> int:
        """The rows of one expert."""
        return len(self.weight) // self.experts

    @property
    def format(self) -> Floats | Packing:
        return self.packing or Floats(self.weight.shape[1], self.weight.dtype)

    @property
    def inputs(self) -> int:
        return self.height if self.in_out else self.format.columns

    @property
    def outputs(self) -> int:
        return self.format.columns if self.in_out else self.height

    @property
    def codebook(self) -> torch.Tensor | None:
        return self.packing.codebook if self.packing else None

    @property
    def column_scales(self) -> torch.Tensor | None:
        return self.packing.column_scales if self.packing else None

    def expert(self, index: int) -> "Matrix":
        rows = self.weight[index * self.height : (index + 1) * self.height]
        bias = None if self.bias is None else self.bias.view(self.experts, -1)[index]
        return replace(self, weight=rows, bias=bias, experts=1)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Return those rows in fp32."""
        return self.format.unpack(self.weight.index_select(0, indices))


class Norm(NamedTuple):
    """A LayerNorm if it is `centred`, and otherwise an RMSNorm. The cpu kernels take it with arrays for its tensors."""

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


@dataclass(frozen=True)
class Predictor:
    """Chooses the neurons, or the groups of heads, for which its matrices give a positive output."""

    norm: Norm | None
    first: Matrix | None  # down to a low rank
    last: Matrix  # In a mixture, that of the neurons has a part for each expert.
    ahead: bool  # it reads the block's input

    def matrices(self) -> list[Matrix]:
        return [self.first, self.last] if self.first else [self.last]

    @property
    def last_norm(self) -> Norm | None:
        return None if self.first else self.norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Matrix  # all queries, then all keys, then all values
    o: Matrix
    mlp_norm: Norm | None
    gate: Matrix  # whatever feeds the activation
    up: Matrix | None
    down: Matrix
    threshold: float = 0.0  # of a shifted ReLU or a FATReLU
    predictors: dict[str, Predictor] = field(default_factory=dict)  # by kind
    firing: torch.Tensor | None = None  # the share of tokens on which each neuron fired. In a dense MLP it descends
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    q_proj_norm: Norm | None = None
    k_proj_norm: Norm | None = None
    after_attention_norm: Norm | None = None
    after_mlp_norm: Norm | None = None
    router: Matrix | None = None
    router_norm: Norm | None = None  # the MLP's norm as it was before stage 2

    def matrices(self) -> dict[str, Matrix]:
        """Return its own and its predictors', by name."""
        own = {name: part for name, part in vars(self).items() if isinstance(part, Matrix)}
        predictors = self.predictors.items()
        return own | {f"{kind}.{at}": matrix for kind, each in predictors for at, matrix in enumerate(each.matrices())}


@dataclass(frozen=True)
class Weights:
    manifest: Manifest
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Matrix
    screen: Matrix | None = None  # It predicts the ids that the head must score. See `Screening`.

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def matrices(self) -> list[Matrix]:
        heads = [self.head, self.screen] if self.screen else [self.head]
        return [*heads, *(matrix for layer in self.layers for matrix in layer.matrices().values())]

    @property
    def predicts(self) -> bool:
        return any(layer.predictors for layer in self.layers)

    def without_predictors(self) -> "Weights":
        return replace(self, layers=[replace(layer, predictors={}) for layer in self.layers], screen=None)
