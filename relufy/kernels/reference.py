"""The reference backend: plain torch with dense fp32 matmuls. Read it first, because the others must match it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

from relufy.formats.weights import Layer, Matrix, Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.batch import BLOCK_SIZE, Batch, LayerCache, Rotary
from relufy.kernels.planes import multiply_planes
from relufy.kernels.recurrence import recurrent_mixer
from relufy.models.bypass import bypass_scale
from relufy.models.experts import Routing, clamped_swish, clamped_up, route
from relufy.models.plan import DRELU, FAT, SHIFTED, SQUARED
from relufy.models.predictors import NEURONS
from relufy.models.spec import CLAMPED_SWISH, ModelConfig, soft_cap

# Each takes the gate's outputs and the layer's threshold.
ACTIVATIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "relu": lambda x, _: x.relu(),
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    SHIFTED: lambda x, threshold: (x - threshold).relu(),
    FAT: lambda x, threshold: x.masked_fill(x < threshold, 0),
    DRELU: lambda x, _: x.relu(),
    SQUARED: lambda x, _: x.relu().square(),
    CLAMPED_SWISH: clamped_swish,
}
SLAB = 1 << 21  # Weights are dequantized this many at a time, so that a matrix is never copied whole.
SCORES = 1 << 24  # Attention holds about this many scores at a time.
Linear = Callable[[torch.Tensor, Norm | None, Matrix, Batch, torch.Tensor | None], torch.Tensor]  # As in `Backend`.


class Attended(NamedTuple):
    sequence: int
    rows: slice
    positions: torch.Tensor  # The positions that any of the rows attends to.
    visible: torch.Tensor  # [rows, positions] in bool


def thresholded(x: torch.Tensor, matrix: Matrix, batch: Batch | None) -> torch.Tensor:
    """Zero the values of `x` that are below the matrix's threshold, as in TEAL (Liu et al., arXiv 2408.14690)."""
    if not matrix.threshold:
        return x
    small = x.abs() < matrix.threshold
    return x.masked_fill(small if batch is None else small & ~batch.dense[:, None], 0)


def rotated(heads: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    """Return queries or keys, [tokens, heads, head size], with RoPE applied."""
    cos, sin, pairs = rotary.cos[:, None], rotary.sin[:, None], rotary.cos.shape[1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def cached(cache: LayerCache, block_table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one sequence's keys and values at those positions, each [KV heads, positions, head size]."""
    blocks, offsets = block_table[positions // BLOCK_SIZE], positions % BLOCK_SIZE
    keys, values = cache.keys.mT[:, blocks, offsets], cache.values[:, blocks, offsets]
    if cache.scales is None:
        return keys, values
    scales = cache.scales.mT[:, blocks, offsets]
    return keys * scales[..., :1], values * scales[..., 1:]


def store(
    cache: LayerCache, blocks: torch.Tensor, offsets: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> None:
    """Write keys and values, each [tokens, KV heads, head size], to those cache slots."""
    both = torch.stack([keys, values], 2).transpose(0, 1)
    if cache.scales is not None:
        cache.scales.mT[:, blocks, offsets] = scales = both.abs().amax(3).clamp(min=1e-30) / 127
        both = (both / scales[..., None]).round()
    cache.keys.mT[:, blocks, offsets], cache.values[:, blocks, offsets] = both.to(cache.keys.dtype).unbind(2)


def attended(batch: Batch, config: ModelConfig, window: int) -> Iterator[Attended]:
    """Yield the rows of the batch's sequences, in chunks that bound the size of the score matrix."""
    positions, window = batch.positions.tolist(), window or config.context
    for sequence, (start, stop) in enumerate(pairwise(batch.starts)):
        step = max(1, SCORES // (config.heads * (positions[stop - 1] + 1)))
        for rows in (slice(row, min(row + step, stop)) for row in range(start, stop, step)):
            own, oldest = batch.positions[rows, None], max(0, positions[rows.start] + 1 - window)
            earlier = torch.arange(oldest, positions[rows.stop - 1] + 1, device=own.device)
            if batch.attention_mask is not None:
                earlier = earlier[batch.attention_mask[earlier]]
            yield Attended(sequence, rows, earlier, (earlier <= own) & (earlier > own - window))


def attend(
    config: ModelConfig,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Queries and the result are [KV heads, group, tokens, head size], and `visible` is [tokens, keys]."""
    scores = queries.flatten(1, 2) @ keys.float().mT * config.score_scale
    scores = soft_cap(scores, config.score_cap).unflatten(1, (-1, len(visible))).masked_fill_(~visible, -torch.inf)
    probabilities = scores.softmax(3)
    if sinks is not None:
        probabilities *= (scores.logsumexp(3, keepdim=True) - sinks.view(len(scores), -1, 1, 1)).sigmoid()
    return (probabilities.flatten(1, 2) @ values.float()).view(queries.shape)


def unfused_mlp(
    backend: Backend,
    model: Weights,
    layer: int,
    x: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    predicted: torch.Tensor | None,
    experts_linear: Callable[..., torch.Tensor] | None = None,
) -> None:
    """Compute an MLP with the backend's `linear`. For a mixture, `experts_linear` may replace `by_expert`."""
    weights, manifest, mlp = model.layers[layer], model.manifest, model.manifest.config.specs[layer].mlp
    if not weights.router:
        hidden = _hidden(backend.linear, weights, manifest.activation, x, batch, predicted)
        add_bypass(backend, weights, x, batch, out)
        backend.linear(hidden, None, weights.down, batch, out=out)
        return
    routing = route(
        backend.linear(x, weights.router_norm, weights.router), mlp, weights.correction_bias, weights.expert_scales
    )
    linear = partial(experts_linear or partial(by_expert, backend), routing)
    # From here on, a token has a row for each of its active experts.
    per_token, neurons = mlp.experts_per_token, None
    dense = batch.dense.repeat_interleave(per_token)
    batch = replace(batch, dense=dense, dense_from=batch.dense_from * per_token, decoding=batch.decoding * per_token)
    if predicted is not None:
        inputs = functional.pad(predicted, (0, 0, 0, len(x) - len(predicted))).repeat_interleave(per_token, 0)
        neurons = linear(inputs, (predictor := weights.predictors[NEURONS]).last_norm, predictor.last, batch, None) > 0
        neurons[batch.decoding :].fill_(True)
    hidden = _hidden(linear, weights, manifest.activation, x.repeat_interleave(per_token, 0), batch, neurons, mlp.limit)
    added = linear(hidden.mul_(routing.weights.view(-1, 1)), None, weights.down, batch, None)
    out += added.unflatten(0, (-1, per_token)).sum(1)
    if weights.expert_bias is not None:
        out += routing.mixed(weights.expert_bias)


def add_bypass(backend: Backend, weights: Layer, x: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
    """Add the output of the MLP's bypass, if it has one. This must precede `down`, since `out` may be `x`."""
    if weights.bypass:
        added = backend.linear(x, weights.bypass_norm, weights.bypass, batch)
        if weights.carrier is not None:
            added *= bypass_scale(weights.carrier, normed(x, weights.bypass_norm))
        out += added


def by_expert(
    backend: Backend,
    routing: Routing,
    x: torch.Tensor,
    norm: Norm | None,
    matrix: Matrix,
    batch: Batch,
    wanted: torch.Tensor | None,
) -> torch.Tensor:
    """Compute `linear` for rows that are each routed to one expert, with one matmul for each expert."""
    y = x.new_empty(len(x), matrix.outputs)
    for expert, rows in enumerate(routing.order.split(routing.counts)):
        if len(rows):
            theirs, asked = replace(batch, dense=batch.dense[rows]), None if wanted is None else wanted[rows]
            y[rows] = backend.linear(x[rows], norm, matrix.expert(expert), theirs, asked)
    return y


def _hidden(
    linear: Linear,
    weights: Layer,
    activation: str,
    x: torch.Tensor,
    batch: Batch,
    neurons: torch.Tensor | None,
    limit: float = 0.0,
) -> torch.Tensor:
    """Return the input of `down`. The gate runs first, because it determines which rows of `up` are needed."""
    hidden = ACTIVATIONS[activation](linear(x, weights.mlp_norm, weights.gate, batch, neurons), weights.threshold)
    if neurons is not None:
        hidden.masked_fill_(~neurons, 0)
    if weights.up is not None:
        up = linear(x, weights.mlp_norm, weights.up, batch, None if weights.up.in_out else hidden != 0)
        up = clamped_up(up, limit)
        hidden *= up.relu_() if activation == DRELU else up
    return hidden


class ReferenceBackend:
    step_tokens = 512

    def __init__(self, weights: Weights) -> None:
        self.weights, self.config = weights, weights.manifest.config

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x = thresholded(normed(x, norm), matrix, batch)
        y = multiply_planes(x, matrix, batch.dense if batch else None) if matrix.planes else self._multiply(x, matrix)
        y = y if matrix.bias is None else y.add_(matrix.bias)
        return y if out is None else out.add_(y)

    def attention(
        self,
        layer: int,
        qkv: torch.Tensor,
        batch: Batch,
        rotary: Rotary,
        cache: LayerCache,
        heads: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weights, config, window = self.weights.layers[layer], self.config.for_layer(layer), self.config.window(layer)
        by_head = qkv.unflatten(1, (-1, config.head_size))
        queries, keys, values, gates = by_head.tensor_split([config.heads + n * config.kv_heads for n in range(3)], 1)
        queries, keys = rotated(normed(queries, weights.query_norm), rotary), normed(keys, weights.key_norm)
        tables, offsets = batch.block_tables[window], batch.positions % BLOCK_SIZE
        blocks = tables[batch.sequences, batch.positions // BLOCK_SIZE]
        store(cache, blocks, offsets, rotated(keys, rotary), values)
        mixed = qkv.new_empty(len(qkv), config.kv_heads, config.heads // config.kv_heads, config.head_size)
        for sequence, rows, earlier, visible in attended(batch, config, window):
            grouped = queries[rows].unflatten(1, (config.kv_heads, -1)).permute(1, 2, 0, 3)
            outputs = attend(config, grouped, *cached(cache, tables[sequence], earlier), visible, weights.sinks)
            mixed[rows] = outputs.permute(2, 0, 1, 3)
        if gates.numel():
            mixed *= gates.sigmoid().view_as(mixed)
        return (mixed if heads is None else mixed.masked_fill_(~heads[:, :, None, None], 0)).flatten(1)

    def recurrence(
        self, layer: int, projected: torch.Tensor, table: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        spec, weights = self.config.recurrent, self.weights.layers[layer].recurrence
        assert spec and weights
        return recurrent_mixer(spec, weights, projected, table, states)

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        unfused_mlp(self, self.weights, layer, x, batch, out, predicted)

    def _multiply(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        y, step = x.new_zeros(len(x), matrix.outputs), max(1, SLAB // matrix.format.columns)
        for rows in (slice(first, first + step) for first in range(0, len(matrix.weight), step)):
            slab = matrix.format.unpack(matrix.weight[rows])
            if matrix.in_out:
                y += x[:, rows] @ slab
            else:
                y[:, rows] = x @ slab.T
        return y
