"""The bytes that decoding reads, and the rate at which this machine can read them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from time import perf_counter

import torch

from relufy.engine.core import EngineCore
from relufy.engine.loading import LoadedModel
from relufy.engine.memory import cache_dtype
from relufy.engine.model_runner import ModelRunner
from relufy.engine.options import RuntimeOptions
from relufy.formats.weights import Matrix, Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.batch import Batch
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.kernels.reference import thresholded, unfused_mixture, unfused_mlp
from relufy.models.cost import bytes_read, cache_bytes


def bytes_per_token(model: LoadedModel, options: RuntimeOptions, texts: Sequence[list[int]], decoded: int) -> float:
    """Return the mean bytes, of weights and the cache, for the last `decoded` ids of texts that go in one batch.

    The whole cache counts, though skipped heads leave some of it unread.
    """
    weights = model.weights if options.predicts else model.weights.without_predictors()
    skips = not options.dense and model.backend != "reference" and any(weights.manifest.history.plan.layers)
    counted = skips or weights.manifest.config.experts
    of_a_step = weight_bytes(weights, shares_read(model, options, texts, decoded, skips) if counted else {})
    lengths, dtype = (len(ids) - back for ids in texts for back in range(decoded)), cache_dtype(options, model.dtype)
    return of_a_step / len(texts) + mean(cache_bytes(weights.manifest.config, dtype, each, True) for each in lengths)


def weight_bytes(weights: Weights, shares: dict[Matrix, float]) -> float:
    """Return the bytes of weights that a step reads. Matrices that have no share are read whole."""
    layers = [layer.matrices() for layer in weights.layers]
    return bytes_read(
        [{name: matrix.weight.nbytes for name, matrix in each.items()} for each in layers],
        [{name: shares.get(matrix, 1.0) for name, matrix in each.items()} for each in layers],
        sum(each.weight.nbytes * shares.get(each, 1.0) for each in (weights.head, weights.screen) if each),
    )


def shares_read(
    model: LoadedModel, options: RuntimeOptions, texts: Sequence[list[int]], decoded: int, skips: bool = True
) -> dict[Matrix, float]:
    """Return the share of each matrix's rows that a step reads, which are those that any of its tokens needs.

    Unless the backend `skips` zeros, a token needs all but the experts that it does not pass.
    """
    engine, needed = EngineCore(model, replace(options, lazy=False)), dict[Matrix, torch.Tensor]()
    engine.runner = runner = getattr(engine.runner, "eager", engine.runner)  # A graph would replay no counting.
    assert isinstance(runner, ModelRunner)
    runner.backend = counter = _Counter(runner.backend, runner.weights, skips)
    for ids in texts:
        engine.wait([engine.add_scoring(ids, len(ids) - decoded - 1, prompt=True)])
        for matrix, rows in counter.rows.items():
            needed[matrix] = torch.cat(rows) | needed.get(matrix, False)
        counter.rows.clear()
    return {matrix: int(rows.count_nonzero()) / rows.numel() for matrix, rows in needed.items()}


class _Counter:
    """A backend that notes the rows of each matrix that each decoded token needs, and lets another do the work."""

    def __init__(self, backend: Backend, weights: Weights, skips: bool) -> None:
        self._backend, self._weights, self._skips = backend, weights, skips
        self._of_experts: dict[tuple[Matrix, int], torch.Tensor] = {}
        self.step_tokens, self.attention = backend.step_tokens, backend.attention
        self.rows = defaultdict[Matrix, list[torch.Tensor]](list)

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        needed = thresholded(normed(x, norm), matrix, batch) != 0 if matrix.in_out else wanted
        if needed is not None and self._skips:
            # The head and its screen are given only the rows that want logits, and no batch.
            needed = needed[: batch.decoding if batch else None].cpu()
            if matrix.source:
                self._of_experts[matrix.source] = needed
            else:
                self.rows[matrix].append(needed)
        return self._backend.linear(x, norm, matrix, batch, wanted, out)

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, neurons: torch.Tensor | None = None
    ) -> None:
        if not (weights := self._weights.layers[layer]).router:
            return unfused_mlp(self, self._weights, layer, x, batch, out, neurons)
        self._of_experts.clear()
        chosen = unfused_mixture(self, self._weights, layer, x, batch, out)[: batch.decoding].cpu()
        for matrix in filter(None, (weights.gate, weights.up, weights.down)):
            needed = torch.zeros(len(chosen), matrix.experts, matrix.height, dtype=torch.bool)
            for expert in chosen.unique().tolist():
                needed[(chosen == expert).any(1), expert] = self._of_experts.get((matrix, expert), True)
            self.rows[matrix].append(needed.flatten(1))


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
