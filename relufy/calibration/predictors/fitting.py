"""Fitting a layer's predictors: quantized or low-rank copies of the matrix that decides which units are active."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import torch

from relufy.calibration.gram import damped_cholesky
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.predictors.cutoffs import Metrics, evaluate, find_biases
from relufy.calibration.predictors.statistics import HELD_OUT, TUNE, LayerStatistics, Sample, Statistics
from relufy.calibration.quantization.gptq import Gptq
from relufy.formats.groups import Tensors, flatten, to_int8
from relufy.formats.weight_formats import GROUP, count_groups
from relufy.formats.weights import Matrix
from relufy.models.block import Block
from relufy.models.cost import site_weights
from relufy.models.predictors import FIRING, HEADS, NEURONS, Form, LayerPredictors, bytes_read

RANK_SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2  # Of the hidden size.
DAMPING = 0.01
OVERHEAD = 0.2  # An extra kernel call and scattered rows take as long as reading this share of the gate.


@dataclass(frozen=True)
class Target:
    recall: float
    weight_bytes: float  # Of a weight in the export that the predictors are for.
    ahead: bool


@dataclass(frozen=True)
class _Candidate:
    rank: int
    matrices: dict[str, Matrix]  # In the order of their matmuls.

    def estimates(self, sample: Sample) -> torch.Tensor:
        *first, last = (each.dequantize().to(sample.inputs.device) for each in self.matrices.values())
        return sample.routing.matmul(reduce(torch.nn.functional.linear, first, sample.inputs), last)

    def tensors(self, kind: str, biases: torch.Tensor) -> Tensors:
        return {f"{kind}.{name}": each for name, each in flatten({**self.matrices, "last.bias": biases.cpu()}).items()}


def fit_layer(target: Target, block: Block, layer: LayerStatistics) -> Result:
    """Of each kind, choose the candidate that saves a token the most bytes, if any saves some. See `read_layer`."""
    found: dict[str, Any] = {FIRING: layer.kinds[NEURONS].firing().cpu(), "chosen": {}}
    for kind, statistics in layer.kinds.items():
        tune, best, most = statistics.sample(TUNE), None, 0.0
        for candidate in _candidates(kind, statistics):
            estimates = candidate.estimates(tune)
            biases = find_biases(estimates, tune, statistics.importance(), target.recall)
            skipped = _weights_skipped(block, kind, layer, evaluate(estimates > -tune.routing.gather(biases), tune))
            if skipped * target.weight_bytes <= most:  # Later candidates are coarser, so they would skip less still.
                break
            saving = skipped * target.weight_bytes - bytes_read(candidate.tensors(kind, biases), block.mlp)
            if saving > most:
                best, most = (candidate, biases, skipped), saving
        if best:
            (candidate, biases, skipped), held_out = best, statistics.sample(HELD_OUT)
            metrics = evaluate(candidate.estimates(held_out) > -held_out.routing.gather(biases), held_out)
            found |= candidate.tensors(kind, biases)
            found["chosen"][kind] = candidate.rank, target.ahead and kind == NEURONS, skipped, asdict(metrics)
    return found


def read_layer(result: Result) -> tuple[LayerPredictors, dict[str, Metrics]]:
    """Return the predictors that `fit_layer` chose, and their metrics on held-out tokens."""
    predictors, metrics = LayerPredictors({key: result[key] for key in result if key != "chosen"}, {}, {}), {}
    for kind, (rank, ahead, skipped, values) in result["chosen"].items():
        predictors.forms[kind], predictors.skipped[kind], metrics[kind] = Form(rank, ahead), skipped, Metrics(**values)
    return predictors, metrics


def factors(statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
    """Factorize the statistics' matrix, so that truncating it to any rank loses the least contribution on the text.

    The first one's outputs are whitened.
    """
    covariance = statistics.scatter.double() / statistics.tokens
    root = damped_cholesky(covariance, DAMPING * covariance.diagonal().mean().item() + 1e-12)
    whitened = statistics.matrix @ root.float()
    weights = statistics.importance() * statistics.visits
    weighted = whitened * (weights / weights.mean()).sqrt()[:, None]
    directions = torch.linalg.eigh(weighted.T @ weighted).eigenvectors.flip(1)
    first = torch.linalg.solve_triangular(root, directions.T.double(), upper=False, left=False)
    return first.float(), whitened @ directions


def _candidates(kind: str, statistics: Statistics) -> Iterator[_Candidate]:
    """Yield the candidates from the largest to the smallest."""
    matrix = statistics.matrix.cpu()
    if kind == HEADS:  # One row for each KV head is too small to be worth shrinking.
        yield _Candidate(0, {"last": to_int8(matrix)})
        return
    yield _Candidate(0, {"last": Gptq(statistics.scatter, statistics.tokens).to_int4(matrix, in_out=False)})
    (first, last), width = (each.cpu() for each in factors(statistics)), matrix.shape[1]
    for rank in sorted({min(width, count_groups(round(share * width)) * GROUP) for share in RANK_SHARES}, reverse=True):
        quantized = Gptq(torch.eye(rank), statistics.tokens).to_int4(last[:, :rank], in_out=False)
        yield _Candidate(rank, {"first": to_int8(first[:rank]), "last": quantized})


def _weights_skipped(block: Block, kind: str, layer: LayerStatistics, metrics: Metrics) -> float:
    """A predicted matrix is stored as [out, in], so at stage 2 it no longer skips its zero inputs."""
    weights = site_weights(block.config, block.layer)
    if kind == HEADS:
        # The queries have as many weights as `o`. Keys and values are computed whatever is chosen.
        return weights["qkv"] * (layer.density["qkv"] - 1) + 2 * weights["o"] * (1 - metrics.chosen)
    after_gate = (metrics.firing if block.mlp.gated else 0) + layer.density["down"]
    of_gate = (1 - OVERHEAD) * layer.density["up"] - metrics.chosen
    return weights["down"] * (of_gate + (1 - metrics.firing_recall) * after_gate)
