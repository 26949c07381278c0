"""A predictor in PowerInfer's form: `fc2(relu(fc1(x)))` against zero, without biases, on the stream before the norm.

`fc1` is a low-rank map and its negative, so the ReLU loses nothing. The norm's scale changes no sign and is left out. A
sum of the hidden values that grows as that scale does carries the biases.
"""

from typing import Any

import torch

from relufy.calibration.pipeline.ridge import Ridge
from relufy.calibration.predictors.cutoffs import Verdict, find_biases, judge
from relufy.calibration.predictors.evidence import FIRST, HELD_OUT, TUNE, Evidence
from relufy.calibration.predictors.fitting import factors
from relufy.models.cost import site_weights
from relufy.models.families.family import Family

SIZE = 0.1  # of a block's weights, as in the paper
HEADROOM = 16  # the hidden values pass through fp16, and a first token's stream is huge
# PowerInfer predicts for a text's first token too. A few neurons give that token the values that all later ones attend
# to, so those that ever have this much worth there are always chosen.
VITAL_WORTH = 1e-3


def fit_predictor(
    family: Family, norm: Any, evidence: Evidence, recall: float
) -> tuple[torch.Tensor, torch.Tensor, Verdict]:
    """fc1, fc2, and how they do on held-out tokens."""
    config, tune, held_out = family.config, evidence.sample(TUNE), evidence.sample(HELD_OUT)
    rank = max(
        1, int(SIZE * sum(site_weights(family).values()) / (2 * (config.hidden_size + config.intermediate_size)))
    )
    first, last = factors(evidence)
    first, last = torch.cat([first[:rank], -first[:rank]]), torch.cat([last[:, :rank], -last[:, :rank]], dim=1)
    shift = 0 if config.rms_norm else norm.bias.data.to(first)
    hidden = ((tune.inputs - shift) @ first.T).relu()

    ridge, ones = Ridge(2 * rank, 1, first.device), hidden.new_ones(len(hidden), 1)
    ridge.add(hidden, ones, ones)
    carrier = ridge.solve(torch.ones_like(hidden[:1]) / hidden.sum(1).mean())
    estimates = hidden @ last.T / (hidden @ carrier.T).clamp(min=1e-3)
    last += find_biases(estimates, tune, evidence.importance(), recall)[:, None] * carrier
    last[evidence.sample(FIRST).worth.amax(0) > VITAL_WORTH] = 1
    last /= last.abs().amax(1, keepdim=True).clamp(min=1e-30)
    verdict = judge(((held_out.inputs - shift) @ first.T).relu() @ last.T >= 0, held_out)

    first = first * norm.weight.data.to(first) / HEADROOM
    return (first if config.rms_norm else first - first.mean(1, keepdim=True)).cpu(), last.cpu(), verdict
