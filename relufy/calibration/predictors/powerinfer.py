"""A predictor in PowerInfer's form: `fc2(relu(fc1(x)))` against zero, without biases, on the stream before the norm.

`fc1` is a low-rank map and its negative, so the ReLU loses nothing. The norm's scale changes no sign and is left out. A
sum of the hidden values that grows as that scale does carries the biases.
"""

import torch

from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.predictors.cutoffs import evaluate, find_biases
from relufy.calibration.predictors.fitting import factors
from relufy.calibration.predictors.statistics import FIRST, HELD_OUT, TUNE, LayerStatistics
from relufy.calibration.ridge import Ridge
from relufy.models.block import Block
from relufy.models.cost import site_weights
from relufy.models.predictors import NEURONS

RECALL = 0.998  # Below that of train-predictors, since low-rank predictors choose many more neurons.
SIZE = 0.1  # Of a block's weights, as in the paper.
HEADROOM = 16  # The hidden values pass through fp16, and a first token has massive activations.
# PowerInfer predicts for a sequence's first token too. A few neurons make that token the attention sink, so those that
# ever have this much contribution there are always chosen.
SINK_CONTRIBUTION = 1e-3


def fit_predictor(block: Block, layer: LayerStatistics) -> Result:
    """Return fc1 and fc2, the neurons' firing counts, and the predictor's metrics on held-out tokens."""
    config, norm, statistics = block.config, block.norm("up"), layer.kinds[NEURONS]
    tune, held_out = statistics.sample(TUNE), statistics.sample(HELD_OUT)
    weights = SIZE * sum(site_weights(config, block.layer).values())
    rank = max(1, int(weights / (2 * (config.hidden_size + block.mlp.intermediate_size))))
    first, last = factors(statistics)
    first, last = torch.cat([first[:rank], -first[:rank]]), torch.cat([last[:, :rank], -last[:, :rank]], dim=1)
    shift = 0 if config.rms_norm else norm.bias.data.to(first)
    hidden = ((tune.inputs - shift) @ first.T).relu()

    ridge, ones = Ridge(2 * rank, 1, first.device), hidden.new_ones(len(hidden), 1)
    ridge.add(hidden, ones, ones)
    carrier = ridge.solve(torch.ones_like(hidden[:1]) / hidden.sum(1).mean())
    estimates = hidden @ last.T / (hidden @ carrier.T).clamp(min=1e-3)
    last += find_biases(estimates, tune, statistics.importance(), RECALL)[:, None] * carrier
    last[statistics.sample(FIRST).contribution.amax(0) > SINK_CONTRIBUTION] = 1
    last /= last.abs().amax(1, keepdim=True).clamp(min=1e-30)
    metrics = evaluate(((held_out.inputs - shift) @ first.T).relu() @ last.T >= 0, held_out)

    first = first * norm.weight.data.to(first) / HEADROOM
    return {
        "fc1.weight": (first if config.rms_norm else first - first.mean(1, keepdim=True)).cpu(),
        "fc2.weight": last.cpu(),
        "counts": (statistics.firing() * statistics.tokens).round().to("cpu", torch.int32),
        "metrics": {"recall": metrics.recall, "predicted_active": metrics.chosen},
    }
