"""Decoding with predictors that select the neurons and heads to compute, as in DejaVu (Liu et al., arXiv 2310.17157).

They apply only to decode tokens, because prefill reads every weight anyway.
"""

import torch
from torch.nn import functional

from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Sequence
from relufy.formats.weights import Predictor, Weights
from relufy.kernels import Backend
from relufy.kernels.batch import Batch, LayerCache, MixerCache, Rotary
from relufy.models.predictors import HEADS, NEURONS

MAX_IDLE_TOKENS = 16  # Each group of heads is computed at least once in this many tokens.


class PredictorRunner(ModelRunner):
    def __init__(self, weights: Weights, backend: Backend, max_sequences: int) -> None:
        super().__init__(weights, backend)
        config, device = self.config, self.device
        # For each running sequence, the latest position at which a predictor chose each group of heads.
        self._last_chosen = torch.zeros(config.layers, max_sequences, config.kv_heads, dtype=torch.int64, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def prepare(self, sequence: Sequence, known: int) -> None:
        super().prepare(sequence, known)
        sequence.exact = sequence.prompt_length
        sequence.truncatable = not any(HEADS in layer.predictors for layer in self.weights.layers)

    def _mixer(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch, rotary: Rotary, cache: MixerCache
    ) -> None:
        if (predictor := self.weights.layers[layer].predictors.get(NEURONS)) and predictor.ahead:
            self._look_ahead(layer, predictor, x, batch)
        super()._mixer(layer, x, out, batch, rotary, cache)

    def _attention(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch, rotary: Rotary, cache: LayerCache
    ) -> None:
        weights, backend, config = self.weights.layers[layer], self.backend, self.config
        if HEADS not in weights.predictors:
            return super()._attention(layer, x, out, batch, rotary, cache)
        heads = self._add_idle_heads(layer, self._predict(weights.predictors[HEADS], x, batch), batch)
        queries = heads[:, :, None].expand(-1, -1, config.heads // config.kv_heads * config.head_size).flatten(1)
        # Later tokens may choose a group that this one skips, so all keys and values are computed.
        wanted = functional.pad(queries, (0, 2 * config.kv_heads * config.head_size), value=True)
        qkv = self.qkv(layer, x, batch, wanted)
        backend.linear(backend.attention(layer, qkv, batch, rotary, cache, heads), None, weights.o, batch, out=out)

    def _mlp(self, layer: int, x: torch.Tensor, out: torch.Tensor, batch: Batch) -> None:
        if not (predictor := self.weights.layers[layer].predictors.get(NEURONS)):
            return super()._mlp(layer, x, out, batch)
        if predictor.ahead and self._stream:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        predicted = self._predicted if predictor.ahead else self._for_mlp(layer, predictor, x, batch)
        self.backend.mlp(layer, x, batch, out, predicted)

    def _look_ahead(self, layer: int, predictor: Predictor, x: torch.Tensor, batch: Batch) -> None:
        """On a GPU, predict on a second stream during attention.

        Attention modifies `x`, so the predictor reads a copy.
        """
        if self._stream is None:
            self._predicted = self._for_mlp(layer, predictor, x, batch)
            return
        self._block_input = x.clone()
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            self._predicted = self._for_mlp(layer, predictor, self._block_input, batch)

    def _for_mlp(self, layer: int, predictor: Predictor, x: torch.Tensor, batch: Batch) -> torch.Tensor | None:
        """Return what `Backend.mlp` takes as `predicted`."""
        if not self.config.specs[layer].mlp.experts:
            return self._predict(predictor, x, batch)
        if not len(x := x[: batch.decoding]):
            return None
        if predictor.first:
            return self.backend.linear(x, predictor.norm, predictor.first)
        return x.clone() if predictor.ahead else x  # Attention is about to modify `x`.

    def _predict(self, predictor: Predictor, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the units that each token computes, [tokens, units] in bool."""
        if not batch.decoding:
            return x.new_ones(len(x), predictor.last.outputs, dtype=torch.bool)
        scores, norm = x[: batch.decoding], predictor.norm
        for matrix in predictor.matrices():
            scores, norm = self.backend.linear(scores, norm, matrix), None
        return functional.pad(scores > 0, (0, 0, 0, len(x) - batch.decoding), value=True)

    def _add_idle_heads(self, layer: int, chosen: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Add the groups that have been idle for too long.

        Prefill selects all, which resets the sequence's counters.
        """
        positions, state = batch.positions[:, None], self._last_chosen[layer]
        last = positions.where(chosen, -1)
        if several := len(chosen) > len(batch.state_indices):
            offsets = batch.sequences[:, None] * (self.config.context + 1)  # These separate the sequences' maxima.
            last = (last + offsets).cummax(0).values - offsets
        last = last.where(last >= 0, state.index_select(0, batch.state_indices.index_select(0, batch.sequences)))
        state.index_copy_(0, batch.state_indices, last[[stop - 1 for stop in batch.starts[1:]]] if several else last)
        return (positions - last) % MAX_IDLE_TOKENS == 0
