"""Gemma 4's per-layer embeddings, which give each layer an input of its own for every token."""

import torch

from relufy.formats.weights import Layer, PerLayerEmbedding, normed
from relufy.kernels import Backend
from relufy.kernels.reference import ACTIVATIONS
from relufy.models.spec import ModelConfig


def per_layer_inputs(
    backend: Backend, config: ModelConfig, weights: PerLayerEmbedding, x: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Return [tokens, layers, size], from the tokens and from their ordinary embeddings `x`."""
    shape = len(x), config.layers, config.per_layer_size
    projected = backend.linear(x, None, weights.projection).view(shape) * config.hidden_size**-0.5
    looked_up = weights.table.rows(ids).reshape(shape) * config.per_layer_size**0.5
    return (normed(projected, weights.norm) + looked_up) * 0.5**0.5


def add_per_layer_input(backend: Backend, layer: Layer, x: torch.Tensor, inputs: torch.Tensor) -> None:
    assert layer.per_layer_gate and layer.per_layer_out
    gated = ACTIVATIONS["gelu_tanh"](backend.linear(x, None, layer.per_layer_gate), 0) * inputs
    x += normed(backend.linear(gated, None, layer.per_layer_out), layer.per_layer_norm)
