"""The approximate LM head: an int4 copy that picks the candidates for the full head, and the cost of its settings."""

from dataclasses import replace
from itertools import product

import torch

from relufy.calibration.pipeline.sensitivity import sorted_magnitudes
from relufy.calibration.quantization.gptq import Gptq
from relufy.engine.model_runner import candidates
from relufy.formats.manifest import Screening
from relufy.formats.weights import Matrix, Weights, normed
from relufy.kernels import make_backend
from relufy.models.spec import soft_cap

SPARSITIES = 0.0, 0.2, 0.4, 0.6  # Of its inputs.
MARGINS = 4.0, 6.0, 8.0, 10.0
CHUNK_TOKENS = 32


def quantize_head(head: torch.Tensor, weights: Weights, states: torch.Tensor) -> Matrix:
    """Return the head as [hidden size, vocab] in int4, calibrated on the last block's outputs."""
    x = normed(states, weights.final_norm)
    return Gptq(x.T @ x, len(x)).to_int4(head.T, in_out=True)


def head_settings(weights: Weights, states: torch.Tensor) -> list[Screening]:
    magnitudes = sorted_magnitudes(normed(states, weights.final_norm))
    thresholds = [magnitudes[int(share * len(magnitudes))].item() if share else 0.0 for share in SPARSITIES]
    return [Screening(*each) for each in product(thresholds, MARGINS)]


def head_costs(weights: Weights, head: Matrix, settings: list[Screening], states: torch.Tensor) -> torch.Tensor:
    """Return [settings, 3]: the KL from the full head, the bytes read, and the top-1 agreement.

    The KL is that of a softmax with approximate logits for all but the candidates. Only greedy decoding uses this head,
    so the KL is just a smooth proxy for the risk of missing the top token.
    """
    head, manifest, sums = replace(head, in_out=True), weights.manifest, torch.zeros(len(settings), 3)
    backend = make_backend("cpu", replace(weights, approximate_head=head), torch.float32)
    by_threshold = {each.threshold: replace(head, threshold=each.threshold) for each in settings}
    for x in normed(states, weights.final_norm).split(CHUNK_TOKENS):
        exact = soft_cap(backend.linear(x, None, weights.head), manifest.config.logit_cap)
        log_probs = exact.log_softmax(1)
        probs, best = log_probs.exp(), exact.argmax(1)
        for threshold, matrix in by_threshold.items():
            rough = soft_cap(backend.linear(x, None, matrix), manifest.config.logit_cap)
            density = (x.abs() >= threshold).float().mean(1).sum()
            for total, setting in zip(sums, settings, strict=True):
                if setting.threshold == threshold:
                    wanted = candidates(rough, manifest.usable_ids, setting.margin)
                    total[0] += (probs * (log_probs - exact.where(wanted, rough).log_softmax(1))).sum()
                    total[1] += density * head.weight.nbytes + wanted.sum() * weights.head.format.row_bytes
                    total[2] += (exact.where(wanted, -torch.inf).argmax(1) == best).sum()
    return sums.double() / len(states)
