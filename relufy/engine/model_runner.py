"""`ModelRunner`: the forward pass from a batch's token ids to its logits. Nothing else runs the model."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.extra_branches import add_per_layer_input, per_layer_inputs, with_side_mlp
from relufy.engine.sequence import Chunk, Sequence
from relufy.formats.weights import Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.batch import NO_SNAPSHOT, Batch, LayerCache, MixerCache, Rotary
from relufy.models.spec import soft_cap


class Runner(Protocol):
    """A `ModelRunner`, or a wrapper around one."""

    def prepare(self, sequence: Sequence, known: int) -> None:
        """Set up a new sequence. An earlier turn of its conversation has computed its first `known` tokens."""

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        """Compute the chunks, and return their requested logits in order, as [tokens, vocab]."""


class ModelRunner:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        manifest = weights.manifest
        self.weights, self.backend, self.config, self.device = weights, backend, manifest.config, weights.device
        self._dense_sink, self._dense_prompt = manifest.history.plan.dense_sink, manifest.dense_prompt
        # Only logits need the last MLP, so most of a prompt can skip it. Predictors are computed for every row.
        self.prunes_last_mlp = not weights.predicts
        # RoPE frequencies and a scale. A second pair, if any, is for the layers with a sliding window.
        self._ropes = [(torch.tensor(manifest.rope_frequencies, device=self.device), manifest.rope_scale)]
        if frequencies := manifest.window_rope_frequencies:
            self._ropes.append((torch.tensor(frequencies, device=self.device), manifest.window_rope_scale))
        self._shared_kv: dict[int, torch.Tensor] = {}  # By layer, of the current step.
        self._long_frequencies = torch.tensor(manifest.long_rope_frequencies, device=self.device)

    def prepare(self, sequence: Sequence, known: int) -> None:
        """Mark the tokens of a dense prefill. Earlier replies keep their thresholds, so their KV cache stays valid."""
        if self._dense_prompt:
            dense = bytearray(b"\1" * sequence.prompt_length)
            for reply in sequence.replies:
                dense[reply.start : reply.stop] = bytes(len(reply))
            sequence.dense = bytes(dense)

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        return self.forward(self.batch_of(chunks).to(self.device), cache)

    def forward(self, batch: Batch, cache: KVCache) -> torch.Tensor:
        pruned = self.prunes_last_mlp and len(batch.logit_rows) < len(batch.ids)
        x = self.through_layers(self.embed(batch), batch, cache, range(self.config.layers), logit_rows_only=pruned)
        return self.logits(x if pruned else x.index_select(0, batch.logit_rows), batch.use_approximate_head)

    def batch_of(self, chunks: list[Chunk], table_step: int = 1) -> Batch:
        """Return the chunks as tensors on the CPU. Block tables are padded to a multiple of `table_step`."""
        rows: list[int] = []
        wanted: list[int] = []
        use_approximate_head: list[bool] = []
        starts, decoding = [0], 0
        for index, chunk in enumerate(chunks):
            sequence, logit_count = chunk.sequence, chunk.logit_count
            for token, at in zip(chunk.ids, chunk.positions, strict=True):
                rows += token, at, index, at < self._dense_sink or sequence.dense[at : at + 1] == b"\1"
            starts.append(stop := starts[-1] + len(chunk.positions))
            decoding += len(chunk.positions) if chunk.decoded else 0
            wanted += range(stop - logit_count, stop)
            if self.weights.approximate_head:
                use_approximate_head += logit_count * [sequence.use_approximate_head]
        ids, positions, sequences, dense = np.array(rows, np.int64).reshape(-1, 4).T.copy()
        long_rope = [each.sequence.long_rope for each in chunks] if self.config.short_context else None
        return Batch(
            ids=torch.from_numpy(ids),
            positions=torch.from_numpy(positions),
            sequences=torch.from_numpy(sequences),
            dense=torch.from_numpy(dense.astype(bool)),
            dense_from=len(np.trim_zeros(1 - dense, "b")),
            starts=starts,
            decoding=decoding,
            logit_rows=torch.from_numpy(np.array(wanted, np.int64)),
            state_indices=torch.from_numpy(np.array([each.sequence.state_index for each in chunks], np.int64)),
            block_tables={
                window: _block_tables(chunks, window, table_step) for window in chunks[0].sequence.block_tables
            },
            long_rope=torch.from_numpy(np.array(long_rope)[sequences]) if long_rope else None,
            use_approximate_head=torch.from_numpy(np.array(use_approximate_head))
            if any(use_approximate_head)
            else None,
            state_table=_state_table(chunks) if self.config.recurrent else None,
        )

    def embed(self, batch: Batch) -> torch.Tensor:
        x = self.weights.embedding.rows(batch.ids)
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        return (
            x if self.weights.positions is None else x.add_(self.weights.positions.rows(batch.positions))
        ).contiguous()

    def rotaries(self, positions: torch.Tensor, long_rope: torch.Tensor | None = None) -> list[Rotary]:
        """Return each layer's RoPE tables. Angles are rounded as in transformers, and the rest is batch-invariant."""
        config, ropes = self.config, self._ropes
        if long_rope is not None:
            ropes = [(self._long_frequencies.where(long_rope[:, None], short), scale) for short, scale in ropes]
        angles = [((positions[:, None] * frequencies).double(), scale) for frequencies, scale in ropes]
        found = [Rotary((each.cos() * scale).float(), (each.sin() * scale).float()) for each, scale in angles]
        by_layer = [found[-1 if config.window(layer) else 0] for layer in range(config.layers)]
        if not (unrotated := {layer for layer, mixer in config.attentions.items() if not mixer.rope}):
            return by_layer
        nothing = Rotary(*found[0].cos.new_empty(2, len(positions), 0))
        return [nothing if layer in unrotated else each for layer, each in enumerate(by_layer)]

    def through_layers(
        self,
        x: torch.Tensor,
        batch: Batch,
        cache: KVCache,
        layers: range,
        rotaries: list[Rotary] | None = None,
        logit_rows_only: bool = False,
    ) -> torch.Tensor:
        """Run those layers on the residual stream, [tokens, hidden size]. `x` may be overwritten."""
        parallel, rotaries = self.config.parallel_residual, rotaries or self.rotaries(batch.positions, batch.long_rope)
        own_inputs = None
        if self.weights.per_layer:
            own_inputs = per_layer_inputs(self.backend, self.config, self.weights.per_layer, x, batch.ids)
        for layer in layers:
            weights, out = self.weights.layers[layer], self._target(x, keep=parallel)
            if (spec := self.config.specs[layer]).mixer:
                self._mixer(layer, x, out, batch, rotaries[layer], cache.layer(layer))
            if not parallel:
                x = self._residual_after(x, out, weights.after_attention_norm)
                out = self._target(x)
            if logit_rows_only and layer == layers[-1]:
                x, out, dense = (each.index_select(0, batch.logit_rows) for each in (x, out, batch.dense))
                if not len(x):
                    break
                batch = replace(batch, dense=dense)
                own_inputs = None if own_inputs is None else own_inputs.index_select(0, batch.logit_rows)
            if spec.mlp.intermediate_size:
                self._mlp(layer, x, out, batch)
            if weights.side_down:
                out = with_side_mlp(self.backend, weights, x, out)
            x = self._residual_after(x, out, weights.after_mlp_norm)
            if own_inputs is not None:
                add_per_layer_input(self.backend, weights, x, own_inputs[:, layer])
            if weights.scale is not None:
                x *= weights.scale
            if weights.rotation:
                x = self.backend.linear(x, None, weights.rotation, batch)
        return x

    def qkv(self, layer: int, x: torch.Tensor, batch: Batch, wanted: torch.Tensor | None = None) -> torch.Tensor:
        """Return the queries, keys and values in the layout that attention takes."""
        weights, config = self.weights.layers[layer], self.config.for_layer(layer)
        wanted = None if config.projection_norms else wanted
        qkv = self.backend.linear(x, weights.attention_norm, weights.qkv, batch, wanted)
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        if (mixer := config.attentions[layer]).kv_source is not None:
            # Attention stores these again in the source's cache, with the same result.
            return torch.cat([qkv, self._shared_kv[mixer.kv_source]], 1)
        if mixer.values_from_keys:
            qkv = torch.cat([qkv, qkv[:, queries:]], 1)
        if config.value_norms:
            values = qkv[:, -keys:].unflatten(1, (config.kv_heads, -1))
            values.copy_(functional.rms_norm(values, [config.head_size], eps=config.norm_eps))
        if layer in config.kv_sources:
            self._shared_kv[layer] = qkv[:, queries:].clone()
        if config.projection_norms:
            for part, norm in (qkv[:, :queries], weights.q_proj_norm), (qkv[:, queries:-keys], weights.k_proj_norm):
                part.copy_(normed(part, norm))
        if config.query_beta:
            qkv[:, :queries] *= 1 + config.query_beta * (batch.positions[:, None] // config.query_span).log1p()
        return qkv

    def logits(self, x: torch.Tensor, use_approximate_head: torch.Tensor | None) -> torch.Tensor:
        """Return the logits, which always come from the full LM head.

        A `use_approximate_head` row has logits only for the approximate LM head's candidates, and -inf elsewhere.
        """
        if not len(x):
            return x.new_empty(0, self.config.vocab)
        weights, manifest, cap = self.weights, self.weights.manifest, self.config.logit_cap
        if use_approximate_head is None or not (weights.approximate_head and manifest.screening):
            return soft_cap(self.backend.linear(x, weights.final_norm, weights.head), cap)
        approximate = soft_cap(self.backend.linear(x, weights.final_norm, weights.approximate_head), cap)
        wanted = candidates(approximate, manifest.usable_ids, manifest.screening.margin)
        if approximate.is_cuda:
            wanted |= ~use_approximate_head[:, None]
        else:
            wanted.numpy()[~use_approximate_head.numpy()] = True
        exact = soft_cap(self.backend.linear(x, weights.final_norm, weights.head, None, wanted), cap)
        if approximate.is_cuda:
            return exact.where(wanted, -torch.inf)
        return torch.from_numpy(np.where(wanted.numpy(), exact.numpy(), np.float32(-np.inf)))

    def _mixer(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch, rotary: Rotary, cache: MixerCache
    ) -> None:
        if isinstance(cache, LayerCache):
            return self._attention(layer, x, out, batch, rotary, cache)
        assert batch.state_table is not None
        weights, backend = self.weights.layers[layer], self.backend
        projected = backend.linear(x, weights.attention_norm, weights.qkv, batch)
        backend.linear(backend.recurrence(layer, projected, batch.state_table, cache), None, weights.o, batch, out=out)

    def _attention(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch, rotary: Rotary, cache: LayerCache
    ) -> None:
        weights, backend, qkv = self.weights.layers[layer], self.backend, self.qkv(layer, x, batch)
        backend.linear(backend.attention(layer, qkv, batch, rotary, cache), None, weights.o, batch, out=out)

    def _mlp(self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch) -> None:
        self.backend.mlp(layer, x, batch, out)

    def _target(self, x: torch.Tensor, keep: bool = False) -> torch.Tensor:
        """Return what a sublayer adds its output to: the residual stream, unless an output norm comes first."""
        return torch.zeros_like(x) if self.config.output_norms else x.clone() if keep else x

    def _residual_after(self, x: torch.Tensor, out: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        out = normed(out, norm)
        return out.add_(x) if self.config.output_norms else out


def candidates(approximate: torch.Tensor, usable_ids: int, margin: float) -> torch.Tensor:
    """Return a [tokens, vocab] mask of the ids within `margin` of the approximate LM head's top logit."""
    if approximate.is_cuda:
        return approximate >= approximate[:, :usable_ids].amax(1, keepdim=True) - margin
    rows = approximate.numpy()  # torch is several times slower than NumPy on masks.
    return torch.from_numpy(rows >= rows[:, :usable_ids].max(1, keepdims=True) - margin)


def _state_table(chunks: list[Chunk]) -> torch.Tensor:
    rows: list[tuple[int, ...]] = []
    for sequence, positions, _ in chunks:
        for position in positions:
            length = len(positions) if position == positions[0] else 0
            rows.append((sequence.state_index, sequence.snapshots.get(position + 1, NO_SNAPSHOT), length, len(rows)))
    return torch.from_numpy(np.array(rows, np.int32))


def _block_tables(chunks: list[Chunk], window: int, step: int) -> torch.Tensor:
    tables = [each.sequence.block_tables[window] for each in chunks]
    padded = np.zeros((len(tables), -(-max(map(len, tables)) // step) * step), np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return torch.from_numpy(padded)
