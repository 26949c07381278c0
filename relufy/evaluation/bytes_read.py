"""The bytes that decoding reads, and the rate at which this machine can read them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from time import perf_counter
from typing import Any

import torch

from relufy.engine.cache.memory import cache_dtype
from relufy.engine.core import EngineCore
from relufy.engine.loading import LoadedModel
from relufy.engine.model_runner import ModelRunner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sequence import Scoring
from relufy.formats.weights import Matrix, Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.batch import Batch
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.kernels.reference import by_expert, thresholded, unfused_mlp
from relufy.models.cost import bytes_read, cache_bytes
from relufy.models.experts import Routing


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
    engine = EngineCore(model, replace(options, lazy=False))
    engine.runner = runner = getattr(engine.runner, "eager", engine.runner)  # A graph would replay no counting.
    assert isinstance(runner, ModelRunner)
    runner.backend = counter = _Counter(runner.backend, runner.weights, skips)
    for ids in texts:
        engine.wait([engine.add(_GreedyReplay(ids, len(ids) - decoded))])
        for reads in counter.reads.values():
            reads.step = 0
    return {
        matrix: sum(int(rows.count_nonzero()) for rows in reads.rows.values()) / (reads.steps * len(matrix.weight))
        for matrix, reads in counter.reads.items()
    }


class _GreedyReplay(Scoring):
    """Given ids, which read the head as greedy decoding does: through its screen, if it has one."""

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        super().__init__(ids, prompt_length, prompt_length - 1)

    @property
    def screened(self) -> bool:
        return True

    def take(self, logits: torch.Tensor, likeliest: list[int], draft: tuple[int, ...]) -> None:
        super().take(logits[:, :0], likeliest, draft)


class _Reads:
    """The rows of one matrix that any text needs, by step and expert. A dense matrix is one expert."""

    def __init__(self) -> None:
        self.rows, self.step, self.steps = dict[tuple[int, int], torch.Tensor](), 0, 0

    def add(self, experts: torch.Tensor, needed: torch.Tensor) -> None:
        """Note a text's next tokens. `experts` is [tokens, experts passed], and `needed` has a row for each entry."""
        for place, (expert, rows) in enumerate(zip(experts.flatten().tolist(), needed.cpu(), strict=True)):
            key = self.step + place // experts.shape[1], expert
            self.rows[key] = rows | self.rows.get(key, False)
        self.step += len(experts)
        self.steps = max(self.steps, self.step)


class _Counter:
    """A backend that notes the rows of each matrix that each decoded token needs, and lets another do the work."""

    def __init__(self, backend: Backend, weights: Weights, skips: bool) -> None:
        self._backend, self._weights, self._skips = backend, weights, skips
        self.step_tokens, self.attention = backend.step_tokens, backend.attention
        self.reads = defaultdict[Matrix, _Reads](_Reads)

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        self._note(torch.zeros(len(x), 1, dtype=torch.int64), x, norm, matrix, batch, wanted)
        return self._backend.linear(x, norm, matrix, batch, wanted, out)

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        unfused_mlp(self, self._weights, layer, x, batch, out, predicted, self._by_expert)

    def _by_expert(self, routing: Routing, *arguments: Any) -> torch.Tensor:
        self._note(routing.chosen, *arguments)
        return by_expert(self._backend, routing, *arguments)

    def _note(
        self,
        experts: torch.Tensor,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None,
        wanted: torch.Tensor | None,
    ) -> None:
        needed = thresholded(normed(x, norm), matrix, batch) != 0 if matrix.in_out else wanted
        if needed is None or not self._skips:
            if matrix.experts == 1:
                return
            needed = torch.ones(len(x), matrix.height, dtype=torch.bool)
        # The head and its screen are given only the rows that want logits, and no batch.
        rows = batch.decoding if batch else len(x)
        self.reads[matrix].add(experts[: rows // experts.shape[1]], needed[:rows])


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
