"""The block in plain torch, with dense products. It defines the right answer, and does every backend's prefill."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import torch
from torch.nn import functional

from relufy.formats.packing import GROUP, count_groups
from relufy.formats.weights import Matrix, Weights, normed
from relufy.hardware import multiplies_natively
from relufy.kernels.cache import Cache
from relufy.models.plan import DRELU, FAT, SHIFTED

# Of the gate's outputs and the layer's level.
ACTIVATIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "relu": lambda x, _: x.relu(),
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    SHIFTED: lambda x, level: (x - level).relu(),
    FAT: lambda x, level: x.masked_fill(x < level, 0),
    DRELU: lambda x, _: x.relu(),
}
# Weights stored in another format are widened this many at a time, so that no second copy of a matrix exists.
# A CPU's slab stays in its caches. On a GPU a slab costs three launches, whatever its size.
SLAB, GPU_SLAB = 1 << 21, 1 << 25
# Fills a slab, whose rows hold whole groups, with a packed matrix's columns from a first one on.
Unpack = Callable[[Matrix, int, torch.Tensor], None]


def thresholded(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Many times as fast as a mask. hardshrink zeroes a value at its level too, so it gets the float below."""
    below = float(np.nextafter(np.float32(matrix.threshold), np.float32(0)))
    return functional.hardshrink(x.float(), below) if matrix.threshold else x


def unpack_in_torch(matrix: Matrix, first: int, slab: torch.Tensor) -> None:
    """Fill the slab a few rows at a time, since torch's temporaries take many times the memory of their result."""
    assert matrix.packing
    step = max(1, SLAB // slab.shape[1])
    for rows, part in zip(matrix.weight.split(step), slab.split(step), strict=True):
        weights = matrix.packing.unpack(rows, slice(first, first + slab.shape[1]))
        part[:, : weights.shape[1]] = weights


class ReferenceBackend:
    def __init__(self, weights: Weights, cache: Cache, unpack: Unpack = unpack_in_torch) -> None:
        self._unpack = unpack
        self.weights, self.cache, self.config = weights, cache, weights.manifest.config
        native = multiplies_natively(cache.keys.device, cache.keys.dtype)
        self.dtype = cache.keys.dtype if native else torch.float32

    def attention(
        self,
        layer: int,
        x: torch.Tensor,
        out: torch.Tensor,
        positions: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> None:
        """Skipped heads get their keys and values at once, which comes to the same as later."""
        weights, config, cache = self.weights.layers[layer], self.config, self.cache
        heads = self._project(normed(x, weights.attention_norm, config), weights.qkv)
        heads = heads.unflatten(1, (-1, config.head_size)).transpose(0, 1)
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads])
        keys = cache.rotated(layer, normed(keys, weights.key_norm, config), positions)
        cache.keys[layer][:, positions] = keys.to(cache.keys.dtype)
        cache.values[layer][:, positions] = values.to(cache.keys.dtype)
        cache.filled[layer, positions] = True
        mixed = self._attend(
            layer, cache.rotated(layer, normed(queries, weights.query_norm, config), positions), positions
        )
        if groups is not None:
            mixed = mixed * groups.repeat_interleave(config.heads // config.kv_heads)[:, None, None]
        out += self._project(mixed.transpose(0, 1).flatten(1), weights.o)

    def mlp(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: torch.Tensor | None = None
    ) -> None:
        if not neurons:
            return
        weights, span = self.weights.layers[layer], slice(neurons.start, neurons.stop)
        inputs, activation = normed(x, weights.mlp_norm, self.config), self.weights.manifest.activation
        hidden = ACTIVATIONS[activation](self._project_some(inputs, weights.gate, span), weights.threshold)
        if weights.up is not None:
            up = self._project_some(inputs, weights.up, span)
            hidden *= up.relu_() if activation == DRELU else up
        if mask is not None:
            hidden *= mask[:, span]
        bias = weights.down.bias if 0 in neurons else None
        out += self._project(hidden, replace(weights.down, weight=weights.down.weight[span], bias=bias))

    def queries(self, layer: int, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        weights = self.weights.layers[layer]
        qkv = self._project(normed(x, weights.attention_norm, self.config), weights.qkv)[0]
        return self.queries_in(layer, qkv, position)

    def queries_in(self, layer: int, qkv: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        queries = qkv.view(-1, 1, self.config.head_size)[: self.config.heads]
        queries = normed(queries, self.weights.layers[layer].query_norm, self.config)
        return self.cache.rotated(layer, queries, position)[:, 0]

    def predict(self, layer: int, kind: str, x: torch.Tensor) -> torch.Tensor:
        predictor = self.weights.layers[layer].predictors[kind]
        return reduce(self._project, predictor.matrices(), normed(x, predictor.norm, self.config)) > 0

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._project(normed(x[-1:], self.weights.final_norm, self.config), self.weights.head)[0]

    def multiply(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        x = x.to(self.dtype)
        y = torch.empty(len(x), matrix.columns if matrix.in_out else len(matrix.weight), device=x.device)
        for first, slab in self._slabs(matrix):
            y[:, first : first + slab.shape[1]] = x @ slab
            del slab  # or it would still be held while the next is filled
        return y

    def _attend(self, layer: int, queries: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """From and to [heads, tokens, head size]."""
        config, cache = self.config, self.cache
        slots, window = cache.filled[layer].nonzero()[:, 0], config.window(layer) or cache.slots
        slots = slots[slots > positions[0] - window]
        seen = (slots <= positions[:, None]) & (slots > positions[:, None] - window)
        keys, values = (each[layer][:, slots].to(self.dtype) for each in (cache.keys, cache.values))
        if config.score_cap:
            scores = queries.unflatten(0, (config.kv_heads, -1)) @ keys[:, None].float().mT
            scores.mul_(config.score_scale / config.score_cap).tanh_().mul_(config.score_cap)
            scores = scores.masked_fill_(~seen, -torch.inf).softmax(-1)
            return (scores.to(self.dtype) @ values[:, None]).flatten(0, 1)
        attend = partial(functional.scaled_dot_product_attention, scale=config.score_scale)
        if not queries.is_cuda:
            return attend(queries[None].to(self.dtype), keys[None], values[None], seen, enable_gqa=True)[0]
        # CUDA's flash kernel takes no mask, and its memory-efficient one no grouped queries. Given both, torch holds
        # all the scores three times over. So the heads of a group go in as further tokens of one head.
        folded = queries.to(self.dtype).reshape(1, config.kv_heads, -1, config.head_size)
        mixed = attend(folded, keys[None], values[None], seen.repeat(config.heads // config.kv_heads, 1))
        return mixed.reshape(queries.shape)

    def _project_some(self, x: torch.Tensor, matrix: Matrix, outputs: slice) -> torch.Tensor:
        if matrix.in_out:
            return self._project(x, matrix)[:, outputs]
        bias = None if matrix.bias is None else matrix.bias[outputs]
        return self._project(x, replace(matrix, weight=matrix.weight[outputs], bias=bias))

    def _project(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        y = self.multiply(thresholded(x, matrix), matrix)
        return y if matrix.bias is None else y.add_(matrix.bias)

    def _slabs(self, matrix: Matrix) -> Iterator[tuple[int, torch.Tensor]]:
        """Runs of outputs: the first of each, and their [in, out] weights in the dtype of the products."""
        weight = matrix.weight if matrix.in_out else matrix.weight.T
        inputs, outputs = (len(weight), matrix.columns) if matrix.in_out else (matrix.columns, len(matrix.weight))
        size = GPU_SLAB if weight.is_cuda else SLAB
        step = outputs if weight.dtype == self.dtype else count_groups(max(1, size // inputs)) * GROUP
        for first in range(0, outputs, step):
            count = min(step, outputs - first)
            if not matrix.packing:
                yield first, weight[:, first : first + count].to(self.dtype)
            elif matrix.in_out:
                yield first, self._unpacked(matrix, first, count)
            else:
                yield first, self._unpacked(replace(matrix, weight=matrix.weight[first : first + count]), 0, inputs).T

    def _unpacked(self, matrix: Matrix, first: int, columns: int) -> torch.Tensor:
        slab = matrix.weight.new_empty(len(matrix.weight), count_groups(columns) * GROUP, dtype=self.dtype)
        self._unpack(matrix, first, slab)
        return slab[:, :columns]
