"""The head's screen: an int4 copy of it, and what each way of using that costs in KL and in bytes."""

from dataclasses import replace
from itertools import product

import torch

from relufy.calibration.pipeline.sensitivity import sorted_sizes
from relufy.calibration.quantization.gptq import Gptq
from relufy.engine.model_runner import candidates
from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.formats.manifest import Screening
from relufy.formats.weights import Matrix, Weights, normed
from relufy.kernels.reference import ReferenceBackend
from relufy.models.families.family import capped

ZEROS = 0.0, 0.2, 0.4, 0.6  # among the screen's inputs
MARGINS = 4.0, 6.0, 8.0, 10.0


def make_screen(head: torch.Tensor, weights: Weights, states: torch.Tensor) -> torch.Tensor:
    """Return packed [hidden size, vocab] rows, rounded to suit the last block's outputs."""
    x = normed(states, weights.final_norm)
    return Gptq(x.T @ x, len(x)).to_int4(head.T, in_out=True)


def screenings(weights: Weights, states: torch.Tensor) -> list[Screening]:
    """Return the settings to choose from."""
    sizes = sorted_sizes(normed(states, weights.final_norm))
    thresholds = [sizes[int(share * len(sizes))].item() if share else 0.0 for share in ZEROS]
    return [Screening(*each) for each in product(thresholds, MARGINS)]


def screen_costs(weights: Weights, screen: Matrix, settings: list[Screening], states: torch.Tensor) -> torch.Tensor:
    """Return [settings, 3]: the KL from the whole head, the bytes read, and how often the likeliest id stays.

    The KL is of a softmax with the screen's logits for the other ids. Only greedy decoding uses a screen, so the KL is
    just a smooth proxy for the risk of missing the likeliest id.
    """
    backend, manifest, sums = ReferenceBackend(weights), weights.manifest, torch.zeros(len(settings), 3)
    for x in normed(states, weights.final_norm).split(CHUNK_TOKENS):
        exact, threshold = capped(backend.linear(x, None, weights.head), manifest.config.logit_cap), None
        log_odds = exact.log_softmax(1)
        odds, best = log_odds.exp(), exact.argmax(1)
        for total, setting in zip(sums, settings, strict=True):
            if threshold != (threshold := setting.threshold):
                rough = capped(backend.linear(x, None, replace(screen, threshold=threshold)), manifest.config.logit_cap)
            wanted = candidates(rough, manifest.usable_ids, setting.margin)
            logits, live = exact.where(wanted, rough), (x.abs() >= threshold).float().mean(1).sum()
            total[0] += (odds * (log_odds - logits.log_softmax(1))).sum()
            total[1] += live * screen.weight.nbytes + wanted.sum() * weights.head.format.row_bytes
            total[2] += (exact.where(wanted, -torch.inf).argmax(1) == best).sum()
    return sums.double() / len(states)
