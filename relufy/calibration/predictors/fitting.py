"""A layer's predictors: copies of the matrix that tells which units matter, in fewer bits or of lower rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch

from relufy.calibration.pipeline.gram import damped_root
from relufy.calibration.predictors.cutoffs import Verdict, find_biases, judge
from relufy.calibration.predictors.evidence import HELD_OUT, TUNE, Evidence, LayerEvidence, Sample
from relufy.calibration.quantization.codebook import CODEBOOK
from relufy.calibration.quantization.gptq import Gptq, to_int8
from relufy.formats.packing import GROUP, Packing, count_groups
from relufy.models.cost import site_weights
from relufy.models.families.family import Family
from relufy.models.predictors import FIRING, HEADS, NEURONS, Form, LayerPredictors, bytes_read

RANK_SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2  # of the width
DAMPING = 0.01
# A call, and rows that are scattered, take the time of reading about this share of the gate.
OVERHEAD = 0.2


@dataclass(frozen=True)
class Aim:
    recall: float
    weight_bytes: float  # in the export that the predictors are for
    ahead: bool


@dataclass(frozen=True)
class _Candidate:
    rank: int
    matrices: dict[str, tuple[torch.Tensor, Packing]]  # in the order of their products

    def estimates(self, sample: Sample) -> torch.Tensor:
        *first, last = (packing.unpack(rows).to(sample.inputs.device) for rows, packing in self.matrices.values())
        return sample.routing.product(reduce(torch.nn.functional.linear, first, sample.inputs), last)

    def tensors(self, kind: str, biases: torch.Tensor) -> dict[str, torch.Tensor]:
        tensors = {f"{kind}.last.bias": biases.cpu()}
        for name, (rows, packing) in self.matrices.items():
            tensors[f"{kind}.{name}"] = rows
            if packing.codebook is not None:
                tensors[f"{kind}.{name}.levels"] = packing.codebook.clone()
        return tensors


def fit_layer(family: Family, layer: LayerEvidence, aim: Aim) -> tuple[LayerPredictors, dict[str, Verdict]]:
    """Of each kind, the candidate with which a token reads least, if that is less than without one.

    The verdicts are on held-out tokens, which had no say in the choice.
    """
    found, verdicts = LayerPredictors({FIRING: layer.kinds[NEURONS].firing().cpu()}, {}, {}), {}
    for kind, evidence in layer.kinds.items():
        tune, held_out, best, most = evidence.sample(TUNE), evidence.sample(HELD_OUT), None, 0.0
        for candidate in _candidates(kind, evidence):
            estimates = candidate.estimates(tune)
            biases = find_biases(estimates, tune, evidence.importance(), aim.recall)
            skipped = _weights_skipped(family, kind, layer, judge(estimates > -tune.routing.of_passed(biases), tune))
            if skipped * aim.weight_bytes <= most:  # those to come are coarser, so they would skip less still
                break
            saving = skipped * aim.weight_bytes - bytes_read(candidate.tensors(kind, biases), family.config)
            if saving > most:
                best, most = (candidate, biases, skipped), saving
        if best:
            candidate, biases, found.skipped[kind] = best
            found.forms[kind] = Form(candidate.rank, aim.ahead and kind == NEURONS)
            found.tensors.update(candidate.tensors(kind, biases))
            verdicts[kind] = judge(candidate.estimates(held_out) > -held_out.routing.of_passed(biases), held_out)
    return found, verdicts


def factors(evidence: Evidence) -> tuple[torch.Tensor, torch.Tensor]:
    """Two matrices whose product is the evidence's. Cut to any rank, they lose the least worth on the text.

    The first one's outputs are uncorrelated, and of equal size.
    """
    covariance = evidence.scatter.double() / evidence.tokens
    root = damped_root(covariance, DAMPING * covariance.diagonal().mean().item() + 1e-12)
    whitened = evidence.matrix @ root.float()
    weights = evidence.importance() * evidence.visits
    weighed = whitened * (weights / weights.mean()).sqrt()[:, None]
    directions = torch.linalg.eigh(weighed.T @ weighed).eigenvectors.flip(1)
    first = torch.linalg.solve_triangular(root, directions.T.double(), upper=False, left=False)
    return first.float(), whitened @ directions


def _candidates(kind: str, evidence: Evidence) -> Iterator[_Candidate]:
    """The largest comes first."""
    matrix = evidence.matrix
    width = matrix.shape[1]
    if kind == HEADS:  # a row for each group is too little to be worth shrinking
        yield _Candidate(0, {"last": (to_int8(matrix.cpu()), Packing(width))})
        return
    rounded = Gptq(evidence.scatter, evidence.tokens).to_int4(matrix.cpu(), in_out=False)
    yield _Candidate(0, {"last": (rounded, Packing(width, CODEBOOK))})
    first, last = (each.cpu() for each in factors(evidence))
    ranks = {min(width, count_groups(round(share * width)) * GROUP) for share in RANK_SHARES}
    for rank in sorted(ranks, reverse=True):
        rounded = Gptq(torch.eye(rank), evidence.tokens).to_int4(last[:, :rank], in_out=False)
        yield _Candidate(
            rank, {"first": (to_int8(first[:rank]), Packing(width)), "last": (rounded, Packing(rank, CODEBOOK))}
        )


def _weights_skipped(family: Family, kind: str, layer: LayerEvidence, verdict: Verdict) -> float:
    """A predicted matrix is stored by output, so at stage 2 it no longer skips its zero inputs."""
    weights = site_weights(family)
    if kind == HEADS:
        # The queries have as many weights as `o`. Keys and values are computed whatever is chosen.
        return weights["qkv"] * (layer.density["qkv"] - 1) + 2 * weights["o"] * (1 - verdict.chosen)
    after_gate = (verdict.firing if family.up else 0) + layer.density["down"]
    of_gate = (1 - OVERHEAD) * layer.density["up"] - verdict.chosen
    return weights["down"] * (of_gate + (1 - verdict.firing_recall) * after_gate)
