"""The two halves of the block as Triton launches: five a layer at stage 1, six at stage 2, seven with thresholds."""

from dataclasses import replace

import torch

from relufy.runtime.backends.reference import ReferenceBackend
from relufy.runtime.backends.triton.launch import Launcher
from relufy.runtime.cache import Cache
from relufy.runtime.weights import Weights


class TritonBackend:
    """Several tokens share one read of the weights and have few zeros in common, so they go to dense products."""

    def __init__(self, weights: Weights, cache: Cache, dense: bool, autotune: bool) -> None:
        shape, device = weights.manifest.shape, cache.keys.device
        self._weights, self._cache, self._launcher = weights, cache, Launcher(weights.manifest, device, dense, autotune)
        self._prefill = ReferenceBackend(weights, cache, self._launcher.unpack)
        self._qkv = torch.zeros((shape.heads + 2 * shape.kv_heads) * shape.head_size, device=device)
        self._mixed = torch.zeros(shape.heads * shape.head_size, device=device)
        self._gate_and_up = torch.zeros(2, shape.neurons, device=device)
        self._hidden = torch.zeros(shape.neurons, device=device)
        self._logits = torch.zeros(shape.vocab, device=device)

    def attention(self, layer: int, x: torch.Tensor, out: torch.Tensor, positions: torch.Tensor) -> None:
        if len(x) > 1:
            return self._prefill.attention(layer, x, out, positions)
        weights = self._weights.layers[layer]
        self._launcher.project(x[0], weights.attention_norm, weights.qkv, self._qkv)
        self._launcher.attend(self._qkv, positions, self._cache, layer, self._mixed)
        self._launcher.project(self._mixed, None, weights.o, out[0], add=True)

    def mlp(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: torch.Tensor | None = None
    ) -> None:
        if len(x) > 1 or not neurons:
            return self._prefill.mlp(layer, x, out, neurons, mask)
        weights = self._weights.layers[layer]
        allowed = None if mask is None else mask[0]
        self._launcher.fire(x[0], weights, self._gate_and_up, self._hidden, neurons, allowed)
        down = weights.down if 0 in neurons else replace(weights.down, bias=None)
        self._launcher.project(self._hidden, None, down, out[0], add=True, rows=neurons)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        self._launcher.project(x[-1], self._weights.final_norm, self._weights.head, self._logits)
        return self._logits
