"""The bytes that decoding reads, and this machine's memory bandwidth."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import mean
from time import perf_counter

import torch

from relufy.engine.cache.memory import cache_dtype
from relufy.engine.core import EngineCore
from relufy.engine.loading import LoadedModel
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.batched import Pick
from relufy.engine.sequence import Scoring
from relufy.evaluation.tracing import Matmul, traced_engine
from relufy.formats.weights import Matrix, Weights
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.models.cost import block_weights, cache_bytes, state_bytes


def bytes_per_token(model: LoadedModel, options: RuntimeOptions, texts: Sequence[list[int]], decoded: int) -> float:
    """Return the mean bytes of weights and KV cache per token, when the texts decode their last ids as one batch.

    The whole KV cache counts, although skipped heads leave some of it unread.
    """
    weights = model.weights if options.predicts else model.weights.without_predictors()
    config = weights.manifest.config
    skips = not options.dense and model.backend != "reference" and any(weights.manifest.history.plan.layers)
    shares = shares_read(model, options, texts, decoded, skips) if skips or config.has_experts else {}
    lengths, dtype = (len(ids) - back for ids in texts for back in range(decoded)), cache_dtype(options, model.dtype)
    cached = mean(cache_bytes(config, dtype, each, True) for each in lengths) + state_bytes(config)
    return weight_bytes(weights, shares) / len(texts) + cached


def decode_reads(engine: EngineCore, texts: Sequence[list[int]]) -> dict[str, float]:
    """Return the bytes of weights that a decoded token reads, and the share of the blocks' weights that it skips.

    Both are means over the texts, which are decoded one at a time from their second id on.
    """
    counter, weights = _RowCounter(engine.model, engine.options), engine.model.weights
    by_text = zip(*((counter.shares([ids], len(ids) - 1), counter.row_shares()) for ids in texts), strict=True)
    shares, rows = ({matrix: mean(each[matrix] for each in found) for matrix in found[0]} for found in by_text)
    layers = zip(weights.layers, weights.manifest.layouts, strict=True)
    matrices = [getattr(layer, name) for layer, layouts in layers for name in layouts]
    read = sum(each.experts * each.inputs * each.outputs * rows.get(each, 1.0) for each in matrices)
    return {
        "bytes_per_token": weight_bytes(weights, shares),
        "blocks_skipped": 1 - read / block_weights(weights.manifest.config),
    }


def weight_bytes(weights: Weights, shares: dict[Matrix, float]) -> float:
    """Return the bytes of weights that a step reads. A matrix that is not in `shares` is read whole."""
    return sum(matrix.weight.nbytes * shares.get(matrix, 1.0) for matrix in weights.matrices())


def shares_read(
    model: LoadedModel, options: RuntimeOptions, texts: Sequence[list[int]], decoded: int, skips: bool = True
) -> dict[Matrix, float]:
    """Return the share of each matrix's bytes that a step reads: the rows and planes that any token needs.

    Unless the backend `skips` zeros, a token needs everything but the experts that it is not routed to.
    """
    return _RowCounter(model, options, skips).shares(texts, decoded)


class _GreedyReplay(Scoring):
    """Replays fixed ids and reads the LM head as greedy decoding does, through the approximate head if there is one."""

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        super().__init__(ids, prompt_length, prompt_length - 1)

    @property
    def use_approximate_head(self) -> bool:
        return True

    def take(self, logits: torch.Tensor, picks: list[Pick], draft: tuple[int, ...]) -> None:
        super().take(logits[:, :0], picks, draft)


class _Reads:
    """How deep any text reads each row of one matrix, by step and expert.

    A format without planes has a depth of 0 or 1. A dense matrix counts as one expert.
    """

    def __init__(self) -> None:
        self.rows, self.step, self.steps = dict[tuple[int, int], torch.Tensor](), 0, 0

    def add(self, experts: torch.Tensor, needed: torch.Tensor) -> None:
        """Record the next tokens. `experts` is [tokens, experts per token], and `needed` has a row for each."""
        for place, (expert, rows) in enumerate(zip(experts.flatten().tolist(), needed.cpu(), strict=True)):
            key = self.step + place // experts.shape[1], expert
            self.rows[key] = rows.maximum(self.rows.get(key, rows))
        self.step += len(experts)
        self.steps = max(self.steps, self.step)


class _RowCounter:
    """Decodes texts and records the rows of each matrix that each decoded token needs."""

    def __init__(self, model: LoadedModel, options: RuntimeOptions, skips: bool = True) -> None:
        self._skips, self._reads = skips, defaultdict[Matrix, _Reads](_Reads)
        self._engine = traced_engine(model, options, self._record)

    def shares(self, texts: Sequence[list[int]], decoded: int) -> dict[Matrix, float]:
        """Return the shares for the last `decoded` ids of the texts, as if they were decoded as one batch."""
        self._reads.clear()
        for ids in texts:
            self._engine.wait([self._engine.add(_GreedyReplay(ids, len(ids) - decoded))])
            for reads in self._reads.values():
                reads.step = 0
        return self._shares(lambda matrix, depths: int(depths.sum()) / (matrix.planes or 1))

    def row_shares(self) -> dict[Matrix, float]:
        """Return the shares of the rows that the latest texts read at all."""
        return self._shares(lambda _, depths: int(depths.count_nonzero()))

    def _shares(self, count: Callable[[Matrix, torch.Tensor], float]) -> dict[Matrix, float]:
        return {
            matrix: sum(count(matrix, rows) for rows in reads.rows.values()) / (reads.steps * len(matrix.weight))
            for matrix, reads in self._reads.items()
        }

    def _record(self, matmul: Matmul) -> None:
        matrix, x = matmul.matrix, matmul.inputs
        needed = matmul.needed
        if needed is None or not self._skips:
            if matrix.experts == 1:
                return
            needed = torch.full((len(x), matrix.height), matrix.planes or 1, dtype=torch.uint8)
        experts = matmul.routing.chosen if matmul.routing else torch.zeros(len(x), 1, dtype=torch.int64)
        # The LM head and the approximate head get no batch, and only the rows that need logits.
        rows = matmul.batch.decoding if matmul.batch else len(x)
        self._reads[matrix].add(experts[: rows // experts.shape[1]], needed[:rows])


class Bandwidth:
    """Measures memory bandwidth by summing a tensor that is far larger than the caches."""

    def __init__(self, device: torch.device) -> None:
        self._block = torch.empty(1 << 28, device=device)
        if device.type == "cpu":
            prefer_huge_pages([self._block])
        self._block.uniform_()  # A hypervisor may deduplicate identical pages.
        self.gb_per_s()

    def gb_per_s(self) -> float:
        started = perf_counter()
        for _ in range(2):
            self._block.sum().item()
        return 2 * self._block.nbytes / (perf_counter() - started) / 1e9
