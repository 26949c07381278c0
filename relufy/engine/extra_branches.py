"""What Gemma 4 adds to a layer: an input of its own for every token, or a dense MLP beside its experts."""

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


def with_side_mlp(backend: Backend, layer: Layer, x: torch.Tensor, experts_output: torch.Tensor) -> torch.Tensor:
    """Return the sum of both branches' normalized outputs."""
    assert layer.side_gate and layer.side_up and layer.side_down
    gate, up = (backend.linear(x, layer.side_norm, each) for each in (layer.side_gate, layer.side_up))
    dense_output = backend.linear(ACTIVATIONS["gelu_tanh"](gate, 0) * up, None, layer.side_down)
    return normed(dense_output, layer.after_side_norm) + normed(experts_output, layer.after_experts_norm)


def add_per_layer_input(backend: Backend, layer: Layer, x: torch.Tensor, inputs: torch.Tensor) -> None:
    assert layer.per_layer_gate and layer.per_layer_out
    gated = ACTIVATIONS["gelu_tanh"](backend.linear(x, None, layer.per_layer_gate), 0) * inputs
    x += normed(backend.linear(gated, None, layer.per_layer_out), layer.per_layer_norm)
