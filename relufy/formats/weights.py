"""A model's tensors in the runtime's layout."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import functional

from relufy.formats.manifest import Manifest
from relufy.formats.packing import Packing
from relufy.models.family import ModelConfig


@dataclass(frozen=True)
class Matrix:
    weight: torch.Tensor
    bias: torch.Tensor | None
    in_out: bool
    threshold: float = 0.0  # smaller inputs count as zero; only an [in, out] matrix has one
    packing: Packing | None = None  # with it, `weight` holds packed rows

    @property
    def columns(self) -> int:
        return self.packing.columns if self.packing else self.weight.shape[1]

    @property
    def codebook(self) -> torch.Tensor | None:
        return self.packing.codebook if self.packing else None

    @property
    def column_scales(self) -> torch.Tensor | None:
        return self.packing.column_scales if self.packing else None

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """In fp32."""
        rows = self.weight.index_select(0, indices)
        return self.packing.unpack(rows) if self.packing else rows.float()


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    bias: torch.Tensor | None
    relu: bool


def normed(x: torch.Tensor, norm: Norm | None, config: ModelConfig) -> torch.Tensor:
    if norm is None:
        return x
    if config.rms_norm:
        y = functional.rms_norm(x, norm.weight.shape, norm.weight, config.norm_eps)
    else:
        y = functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, config.norm_eps)
    return y.relu_() if norm.relu else y


@dataclass(frozen=True)
class Predictor:
    """Chooses the neurons, or the groups of heads, for which its matrices give a positive output."""

    norm: Norm | None
    first: Matrix | None  # down to a low rank
    last: Matrix
    ahead: bool  # it reads the block's input

    def matrices(self) -> list[Matrix]:
        return [self.first, self.last] if self.first else [self.last]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Matrix  # all queries, then all keys, then all values
    o: Matrix
    mlp_norm: Norm | None
    gate: Matrix
    up: Matrix | None
    down: Matrix
    threshold: float = 0.0  # of a shifted ReLU or a FATReLU
    predictors: dict[str, Predictor] = field(default_factory=dict)  # by kind
    firing: torch.Tensor | None = None  # the share of tokens on which each neuron fired, which descends
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    after_attention_norm: Norm | None = None
    after_mlp_norm: Norm | None = None


@dataclass(frozen=True)
class Weights:
    manifest: Manifest
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Matrix

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def matrices(self) -> list[Matrix]:
        parts = [part for layer in self.layers for part in vars(layer).values()]
        parts += [matrix for layer in self.layers for each in layer.predictors.values() for matrix in each.matrices()]
        return [self.head, *(part for part in parts if isinstance(part, Matrix))]

    @property
    def predicts(self) -> bool:
        return any(layer.predictors for layer in self.layers)

    def without_predictors(self) -> "Weights":
        return replace(self, layers=[replace(layer, predictors={}) for layer in self.layers])

    def without_thresholds(self) -> "Weights":
        """The same tensors, for a token that the plan spares."""

        def whole(layer: Layer) -> Layer:
            matrices = {name: part for name, part in vars(layer).items() if isinstance(part, Matrix)}
            changes: dict[str, Any] = {name: replace(matrix, threshold=0.0) for name, matrix in matrices.items()}
            return replace(layer, **changes)

        return replace(self, layers=[whole(layer) for layer in self.layers])
