"""From token ids to the next token's logits."""

from collections.abc import Sequence

import torch

from relufy.runtime.backends import Backend
from relufy.runtime.cache import Cache
from relufy.runtime.weights import Weights

PREFILL_TOKENS = 512


class Decoder:
    """`first` computes a text's first token, if the plan spares that one."""

    def __init__(self, weights: Weights, cache: Cache, backend: Backend, first: Backend | None = None) -> None:
        self.weights, self.cache, self.backend, self._first = weights, cache, backend, first
        self._device = weights.device

    def prefill(self, ids: Sequence[int]) -> torch.Tensor:
        """Start a new text. It goes in chunks, so that memory does not grow with its length."""
        self.cache.clear()
        tokens, positions = torch.tensor(ids, device=self._device), torch.arange(len(ids), device=self._device)
        if self._first:
            x = self._through_layers(self._first, tokens[:1], positions[:1])
        for start in range(1 if self._first else 0, len(ids), PREFILL_TOKENS):
            chunk = slice(start, start + PREFILL_TOKENS)
            x = self._through_layers(self.backend, tokens[chunk], positions[chunk])
        return self.backend.logits(x)

    def decode(self, token: int, position: int) -> torch.Tensor:
        backend = self._first if self._first and not position else self.backend
        return backend.logits(self._through_layers(backend, *torch.tensor([[token], [position]], device=self._device)))

    def decode_greedily(self, token: int, position: int) -> int:
        logits = self.decode(token, position)[: self.weights.manifest.usable_ids]
        return int(logits.cpu().numpy().argmax())  # ten times as fast as torch's on a CPU

    def _through_layers(self, backend: Backend, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        weights, shape = self.weights, self.weights.manifest.shape
        x = weights.embedding.rows(tokens)
        if weights.positions is not None:
            x += weights.positions.rows(positions)
        for layer in range(shape.layers):
            out = x.clone() if shape.parallel_residual else x
            backend.attention(layer, x, out, positions)
            backend.mlp(layer, x, out, range(shape.neurons))
            x = out
        return x
