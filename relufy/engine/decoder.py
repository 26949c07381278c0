"""From token ids to the next token's logits."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from relufy.errors import NotFinite
from relufy.formats.weights import Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.cache import RECENT, Cache
from relufy.models.family import capped
from relufy.models.predictors import HEADS, NEURONS

PREFILL_TOKENS = 512


def finite(logits: torch.Tensor) -> torch.Tensor:
    if not logits.isfinite().all():
        raise NotFinite("A logit")
    return logits


class Decoder:
    """`first` computes a text's first token, if the plan spares that one.

    Predictors serve decoding alone: prefill reads every weight anyway, and a first token is unlike any that they know.
    """

    def __init__(self, weights: Weights, cache: Cache, backend: Backend, first: Backend | None = None) -> None:
        self.weights, self.cache, self.backend, self.first = weights, cache, backend, first
        self._config, self._device = weights.manifest.config, weights.device
        self._first_differs = bool(first) or weights.predicts
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def prefill(self, ids: Sequence[int], kept: int = 0) -> torch.Tensor:
        """Start a text whose first `kept` ids are in the cache. It goes in chunks, so that memory does not grow."""
        self.cache.clear(kept)
        tokens, positions = torch.tensor(ids, device=self._device), torch.arange(len(ids), device=self._device)
        if self.first and not kept:
            x, kept = self._through_layers(self.first, self._embedded(tokens[:1], positions[:1]), positions[:1]), 1
        for start in range(kept, len(ids), PREFILL_TOKENS):
            chunk = slice(start, start + PREFILL_TOKENS)
            x = self._through_layers(self.backend, self._embedded(tokens[chunk], positions[chunk]), positions[chunk])
        self.cache.known.fill_(len(ids))
        return self._logits_of(x)

    def reusable(self, tokens: int) -> int:
        """How many of the cache's first `tokens` every head has its keys and values for."""
        layers = [index for index, layer in enumerate(self.weights.layers) if HEADS in layer.predictors]
        return min(tokens, int(self.cache.known[layers].min())) if layers else tokens

    def decode(self, token: int, position: int) -> torch.Tensor:
        if self._first_differs and not position:
            return self.prefill([token])
        return self._step(token, position)

    def decode_greedily(self, token: int, position: int) -> int:
        logits = self.decode(token, position)[: self.weights.manifest.usable_ids]
        return self._checked(int(logits.cpu().numpy().argmax()), logits)  # ten times as fast as torch's on a CPU

    def share_computed(self) -> float:
        """Of the prompt's token-layers, so far."""
        return 1.0

    def _checked(self, likeliest: int, logits: torch.Tensor) -> int:
        """One logit tells of all, since a NaN counts as the highest."""
        if not math.isfinite(logits[likeliest]):
            raise NotFinite("A logit")
        return likeliest

    def _step(self, token: int, position: int) -> torch.Tensor:
        return self._decode(*torch.tensor([[token], [position]], device=self._device))

    def _decode(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = self._through_layers(self.backend, self._embedded(token, position), position, predicting=True)
        return self._logits_of(x)

    def _logits_of(self, x: torch.Tensor) -> torch.Tensor:
        return capped(self.backend.logits(x), self._config.logit_cap)

    def _embedded(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = self.weights.embedding.rows(tokens)
        if self._config.embedding_scale != 1:
            x *= self._config.embedding_scale
        return x if self.weights.positions is None else x.add_(self.weights.positions.rows(positions))

    def _through_layers(
        self,
        backend: Backend,
        x: torch.Tensor,
        positions: torch.Tensor,
        layers: range | None = None,
        predicting: bool = False,
    ) -> torch.Tensor:
        """By default, all. `x` may be overwritten."""
        config = self._config
        for layer in layers or range(config.layers):
            weights = self.weights.layers[layer]
            predictors = weights.predictors if predicting else {}
            attend = self._attend_with_some if HEADS in predictors else backend.attention
            ahead = NEURONS in predictors and predictors[NEURONS].ahead
            out, mask = self._target(x, spare=config.parallel_residual or ahead), None
            if ahead:
                with self._predicting_meanwhile(layer, x) as mask:
                    attend(layer, x, out, positions)
            else:
                attend(layer, x, out, positions)
            if not config.parallel_residual:
                x = self._stream_after(x, out, weights.after_attention_norm)
                out = self._target(x)
            if NEURONS in predictors and not ahead:
                mask = backend.predict(layer, NEURONS, x)
            backend.mlp(layer, x, out, range(config.intermediate_size), mask)
            x = self._stream_after(x, out, weights.after_mlp_norm)
        return x

    def _target(self, x: torch.Tensor, spare: bool = False) -> torch.Tensor:
        """Return what a sublayer adds its output to: the stream, unless that output is normed first."""
        return torch.zeros_like(x) if self._config.output_norms else x.clone() if spare else x

    def _stream_after(self, x: torch.Tensor, out: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        out = normed(out, norm, self._config)
        return out.add_(x) if self._config.output_norms else out

    def _attend_with_some(self, layer: int, x: torch.Tensor, out: torch.Tensor, position: torch.Tensor) -> None:
        known = self.cache.known[layer]
        groups = self.backend.predict(layer, HEADS, x)[0] | (known <= position - (RECENT - 1))
        self.cache.recent[layer].index_copy_(0, position % RECENT, x)
        self.backend.attention(layer, x, out, position, groups)
        torch.where(groups, position + 1, known, out=known)

    @contextmanager
    def _predicting_meanwhile(self, layer: int, x: torch.Tensor) -> Iterator[torch.Tensor]:
        """On a GPU, a second stream fills the mask while the work inside runs. That must leave `x` alone."""
        if self._stream is None:
            yield self.backend.predict(layer, NEURONS, x)
            return
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            mask = self.backend.predict(layer, NEURONS, x)
        yield mask
        main.wait_stream(self._stream)
