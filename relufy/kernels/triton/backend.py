"""The attention and MLP sublayers, and the predictors, as Triton launches."""

from dataclasses import replace

import torch

from relufy.formats.weights import Weights
from relufy.kernels.cache import Cache
from relufy.kernels.reference import ReferenceBackend
from relufy.kernels.triton.launch import Launcher
from relufy.models.predictors import HEADS, NEURONS


class TritonBackend:
    """Several tokens share one read of the weights and have few zeros in common, so they go to dense products."""

    def __init__(self, weights: Weights, cache: Cache, dense: bool, autotune: bool) -> None:
        config, device = weights.manifest.config, cache.keys.device
        self._weights, self._cache, self._launcher = weights, cache, Launcher(weights.manifest, device, dense, autotune)
        self._prefill = ReferenceBackend(weights, cache, self._launcher.unpack)
        self._qkv = torch.zeros((config.heads + 2 * config.kv_heads) * config.head_size, device=device)
        self._mixed = torch.zeros(config.heads * config.head_size, device=device)
        self._gate_and_up = torch.zeros(2, config.intermediate_size, device=device)
        self._hidden = torch.zeros(config.intermediate_size, device=device)
        self._logits = torch.zeros(config.vocab, device=device)
        # Each kind has its own memory, since the two may run at the same time.
        self._predicted = {
            kind: (
                torch.zeros(config.hidden_size, device=device),
                torch.zeros(1, units, dtype=torch.bool, device=device),
            )
            for kind, units in ((NEURONS, config.intermediate_size), (HEADS, config.kv_heads))
        }
        groups = torch.arange(config.kv_heads, device=device)
        by_head = torch.cat([groups.repeat_interleave(config.heads // config.kv_heads), groups, groups])
        self._group_of_row = by_head.repeat_interleave(config.head_size)

    def attention(
        self,
        layer: int,
        x: torch.Tensor,
        out: torch.Tensor,
        positions: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> None:
        if len(x) > 1:
            return self._prefill.attention(layer, x, out, positions)
        weights = self._weights.layers[layer]
        if groups is not None:
            self._launcher.backfill_kv(weights, positions, self._cache, layer, groups)
        wanted = None if groups is None else groups.index_select(0, self._group_of_row)
        self._launcher.project(x[0], weights.attention_norm, weights.qkv, self._qkv, mask=wanted)
        self._launcher.attend(
            self._qkv, positions, self._cache, layer, self._mixed, groups, weights.query_norm, weights.key_norm
        )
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

    def queries(self, layer: int, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        weights = self._weights.layers[layer]
        self._launcher.project(x[0], weights.attention_norm, weights.qkv, self._qkv)
        return self._prefill.queries_in(layer, self._qkv, position)

    def predict(self, layer: int, kind: str, x: torch.Tensor) -> torch.Tensor:
        predictor, (reduced, chosen) = self._weights.layers[layer].predictors[kind], self._predicted[kind]
        if predictor.first:
            self._launcher.project(x[0], predictor.norm, predictor.first, reduced)
            self._launcher.project(reduced, None, predictor.last, chosen)
        else:
            self._launcher.project(x[0], predictor.norm, predictor.last, chosen)
        return chosen

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        self._launcher.project(x[-1], self._weights.final_norm, self._weights.head, self._logits)
        return self._logits
