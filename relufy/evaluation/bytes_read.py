"""The bytes that decoding reads, and the rate at which this machine can read them."""

from collections.abc import Sequence
from time import perf_counter

import torch

from relufy.engine.decoder import Decoder
from relufy.formats.weights import Matrix, Weights
from relufy.kernels.cache import Cache
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.kernels.reference import ACTIVATIONS, ReferenceBackend, thresholded
from relufy.models.predictors import HEADS, NEURONS


def bytes_per_token(weights: Weights, cache: Cache, ids: Sequence[int], decoded: int, dense: bool) -> float:
    """Of the weights and the cache, averaged over the last `decoded` of `ids`. It overwrites the cache.

    The whole cache counts, though skipped heads leave some unread. Their KV backfill does not.
    """
    slot = 2 * cache.keys[:, :, 0].nbytes
    attended = slot * (len(ids) - (decoded - 1) / 2)
    if dense or not any(weights.manifest.history.plan.layers):
        return attended + sum(matrix.weight.nbytes for matrix in weights.matrices())
    spared = weights.manifest.history.plan.dense_sink
    counter = _Counter(weights, cache, len(ids) - decoded)
    Decoder(weights, cache, counter, ReferenceBackend(weights.without_thresholds(), cache) if spared else None).prefill(
        ids
    )
    return attended + weights.head.weight.nbytes + counter.bytes / decoded


class _Counter(ReferenceBackend):
    """Computes as the reference does, and counts the rows that kernels would read for the tokens from `start` on."""

    def __init__(self, weights: Weights, cache: Cache, start: int) -> None:
        super().__init__(weights, cache)
        self.bytes, self._live_neurons, self._start = 0.0, 0, start

    def attention(
        self,
        layer: int,
        x: torch.Tensor,
        out: torch.Tensor,
        positions: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> None:
        self._layer, self._counted = self.weights.layers[layer], positions >= self._start
        self._block_input, self._heads_chosen = x.clone(), 1.0
        if HEADS in self._layer.predictors and self._counted.any():
            self._heads_chosen = self.predict(layer, HEADS, x)[self._counted].float().mean().item()
        super().attention(layer, x, out, positions)

    def mlp(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: torch.Tensor | None = None
    ) -> None:
        self._chosen = x.new_ones(len(x), len(neurons), dtype=torch.bool)
        if predictor := self._layer.predictors.get(NEURONS):
            chosen = self.predict(layer, NEURONS, self._block_input if predictor.ahead else x)
            self._chosen[self._counted] = chosen[self._counted]
        super().mlp(layer, x, out, neurons, self._chosen)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def _project(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        y, layer = super()._project(x, matrix), self._layer
        is_gate = matrix.weight.is_set_to(layer.gate.weight)
        if matrix.in_out:
            rows = int(thresholded(x[self._counted], matrix).count_nonzero())
        elif layer.up and matrix.weight.is_set_to(layer.up.weight):
            rows = self._live_neurons
        else:
            rows = int(self._chosen[self._counted].sum()) if is_gate else int(self._counted.sum()) * len(matrix.weight)
        if is_gate:
            fired = ACTIVATIONS[self.weights.manifest.activation](y, layer.threshold) * self._chosen
            self._live_neurons = int(fired[self._counted].count_nonzero())
        self.bytes += (
            rows * matrix.weight[0].nbytes * (self._heads_chosen if matrix is layer.qkv or matrix is layer.o else 1)
        )
        return y


class Bandwidth:
    """Times sums over memory far larger than the caches."""

    def __init__(self, device: torch.device) -> None:
        self._block = torch.empty(1 << 28, device=device)
        if device.type == "cpu":
            prefer_huge_pages([self._block])
        self._block.uniform_()  # a host can merge pages that are alike
        self.gb_per_s()

    def gb_per_s(self) -> float:
        started = perf_counter()
        for _ in range(2):
            self._block.sum().item()
        return 2 * self._block.nbytes / (perf_counter() - started) / 1e9
