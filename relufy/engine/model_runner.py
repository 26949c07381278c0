"""`ModelRunner`: from a batch's token ids to its logits. It is the only way into the model."""

from itertools import accumulate
from typing import Protocol

import numpy as np
import torch

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.sequence import Chunk, Sequence
from relufy.formats.weights import Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.batch import Batch, LayerCache, Rotary
from relufy.models.families.family import capped


class Runner(Protocol):
    """A `ModelRunner`, or what wraps one."""

    def prepare(self, sequence: Sequence, known: int) -> None:
        """Look at a new sequence. An earlier turn of its conversation has computed its first `known` ids."""

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        """Compute the chunks, and return the logits that they want, [tokens, vocab], in their order."""


class ModelRunner:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        manifest = weights.manifest
        self.weights, self.backend, self.config, self.device = weights, backend, manifest.config, weights.device
        self._dense_sink, self._dense_prompt = manifest.history.plan.dense_sink, manifest.dense_prompt
        # Frequencies and a scale. The second pair, if there is one, is for the layers with a sliding window.
        self._ropes = [(torch.tensor(manifest.rope_frequencies, device=self.device), manifest.rope_scale)]
        if frequencies := manifest.window_rope_frequencies:
            self._ropes.append((torch.tensor(frequencies, device=self.device), manifest.window_rope_scale))
        self._long_frequencies = torch.tensor(manifest.long_rope_frequencies, device=self.device)

    def prepare(self, sequence: Sequence, known: int) -> None:
        """Earlier replies keep their thresholds, so what was cached as they were decoded is just what is needed."""
        if self._dense_prompt:
            dense = bytearray(b"\1" * sequence.prompt_length)
            for reply in sequence.replies:
                dense[reply.start : reply.stop] = bytes(len(reply))
            sequence.dense = bytes(dense)

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        return self.forward(self.batch_of(chunks).to(self.device), cache)

    def forward(self, batch: Batch, cache: KVCache) -> torch.Tensor:
        x = self.through_layers(self.embed(batch), batch, cache, range(self.config.layers))
        return self.logits(x.index_select(0, batch.logit_rows), batch.screened)

    def batch_of(self, chunks: list[Chunk], table_step: int = 1) -> Batch:
        """Return the chunks as tensors on the CPU. Block tables are padded to a multiple of `table_step`."""
        rows = [
            (token, at, index, at < self._dense_sink or each.sequence.dense[at : at + 1] == b"\1")
            for index, each in enumerate(chunks)
            for token, at in zip(each.ids, each.positions, strict=True)
        ]
        ids, positions, sequences, dense = np.array(rows, np.int64).T.copy()
        starts = [0, *accumulate(len(each.positions) for each in chunks)]
        wanted = [
            row for each, stop in zip(chunks, starts[1:], strict=True) for row in range(stop - each.logit_count, stop)
        ]
        long_rope = [each.sequence.long_rope for each in chunks] if self.config.short_context else None
        screened = [each.sequence.screened for each in chunks for _ in range(each.logit_count)]
        return Batch(
            ids=torch.from_numpy(ids),
            positions=torch.from_numpy(positions),
            sequences=torch.from_numpy(sequences),
            dense=torch.from_numpy(dense.astype(bool)),
            starts=starts,
            decoding=sum(len(each.positions) for each in chunks if each.decoded),
            logit_rows=torch.from_numpy(np.array(wanted, np.int64)),
            state_indices=torch.from_numpy(np.array([each.sequence.state_index for each in chunks], np.int64)),
            block_tables={
                window: _block_tables(chunks, window, table_step) for window in chunks[0].sequence.block_tables
            },
            long_rope=torch.from_numpy(np.array(long_rope)[sequences]) if long_rope else None,
            screened=torch.from_numpy(np.array(screened)) if self.weights.screen and any(screened) else None,
        )

    def embed(self, batch: Batch) -> torch.Tensor:
        x = self.weights.embedding.rows(batch.ids)
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        return (
            x if self.weights.positions is None else x.add_(self.weights.positions.rows(batch.positions))
        ).contiguous()

    def rotaries(self, positions: torch.Tensor, long_rope: torch.Tensor | None = None) -> list[Rotary]:
        """Return each layer's. The angles are rounded as in transformers, and the rest is the same in any batch."""
        config, ropes = self.config, self._ropes
        if long_rope is not None:
            ropes = [(self._long_frequencies.where(long_rope[:, None], short), scale) for short, scale in ropes]
        angles = [((positions[:, None] * frequencies).double(), scale) for frequencies, scale in ropes]
        found = [Rotary((each.cos() * scale).float(), (each.sin() * scale).float()) for each, scale in angles]
        by_layer = [found[-1 if config.window(layer) else 0] for layer in range(config.layers)]
        if not config.nope_layers:
            return by_layer
        nothing = Rotary(*found[0].cos.new_empty(2, len(positions), 0))
        return [nothing if layer in config.nope_layers else each for layer, each in enumerate(by_layer)]

    def through_layers(
        self, x: torch.Tensor, batch: Batch, cache: KVCache, layers: range, rotaries: list[Rotary] | None = None
    ) -> torch.Tensor:
        """Take the residual stream, [tokens, hidden size], through those layers. `x` may be overwritten."""
        parallel, rotaries = self.config.parallel_residual, rotaries or self.rotaries(batch.positions, batch.long_rope)
        for layer in layers:
            weights, out = self.weights.layers[layer], self._target(x, keep=parallel)
            self._attention(layer, x, out, batch, rotaries[layer], cache.layer(layer))
            if not parallel:
                x = self._stream_after(x, out, weights.after_attention_norm)
                out = self._target(x)
            self._mlp(layer, x, out, batch)
            x = self._stream_after(x, out, weights.after_mlp_norm)
        return x

    def qkv(self, layer: int, x: torch.Tensor, batch: Batch, wanted: torch.Tensor | None = None) -> torch.Tensor:
        """Return the queries, keys and values, as attention takes them."""
        weights, config = self.weights.layers[layer], self.config
        wanted = None if config.projection_norms else wanted
        qkv = self.backend.linear(x, weights.attention_norm, weights.qkv, batch, wanted)
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        if config.projection_norms:
            for part, norm in (qkv[:, :queries], weights.q_proj_norm), (qkv[:, queries:-keys], weights.k_proj_norm):
                part.copy_(normed(part, norm))
        if config.query_beta:
            qkv[:, :queries] *= 1 + config.query_beta * (batch.positions[:, None] // config.query_span).log1p()
        return qkv

    def logits(self, x: torch.Tensor, screened: torch.Tensor | None) -> torch.Tensor:
        """A `screened` row has logits for the screen's candidates alone, and -inf elsewhere. All come from the head."""
        if not len(x):
            return x.new_empty(0, self.config.vocab)
        weights, manifest, cap = self.weights, self.weights.manifest, self.config.logit_cap
        if screened is None or not (weights.screen and manifest.screening):
            return capped(self.backend.linear(x, weights.final_norm, weights.head), cap)
        rough = capped(self.backend.linear(x, weights.final_norm, weights.screen), cap)
        wanted = candidates(rough, manifest.usable_ids, manifest.screening.margin)
        if rough.is_cuda:
            wanted |= ~screened[:, None]
        else:
            wanted.numpy()[~screened.numpy()] = True
        exact = capped(self.backend.linear(x, weights.final_norm, weights.head, None, wanted), cap)
        if rough.is_cuda:
            return exact.where(wanted, -torch.inf)
        return torch.from_numpy(np.where(wanted.numpy(), exact.numpy(), np.float32(-np.inf)))

    def _attention(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch, rotary: Rotary, cache: LayerCache
    ) -> None:
        weights, backend, qkv = self.weights.layers[layer], self.backend, self.qkv(layer, x, batch)
        backend.linear(backend.attention(layer, qkv, batch, rotary, cache), None, weights.o, batch, out=out)

    def _mlp(self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch) -> None:
        self.backend.mlp(layer, x, batch, out)

    def _target(self, x: torch.Tensor, keep: bool = False) -> torch.Tensor:
        """Return what a sublayer adds its output to: the stream, unless that output is normed first."""
        return torch.zeros_like(x) if self.config.output_norms else x.clone() if keep else x

    def _stream_after(self, x: torch.Tensor, out: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        out = normed(out, norm)
        return out.add_(x) if self.config.output_norms else out


def candidates(rough: torch.Tensor, usable_ids: int, margin: float) -> torch.Tensor:
    """Return the ids that the head scores, [tokens, vocab] in bool: those near the screen's best."""
    if rough.is_cuda:
        return rough >= rough[:, :usable_ids].amax(1, keepdim=True) - margin
    rows = rough.numpy()  # torch is several times as slow as NumPy with masks.
    return torch.from_numpy(rows >= rows[:, :usable_ids].max(1, keepdims=True) - margin)


def _block_tables(chunks: list[Chunk], window: int, step: int) -> torch.Tensor:
    tables = [each.sequence.block_tables[window] for each in chunks]
    padded = np.zeros((len(tables), -(-max(map(len, tables)) // step) * step), np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return torch.from_numpy(padded)
