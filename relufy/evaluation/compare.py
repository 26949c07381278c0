"""Perplexity, and how far a model is from a baseline on the same text."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

from relufy.errors import NotFinite
from relufy.evaluation.loss import CHUNK_TOKENS, perplexity
from relufy.evaluation.scorers import Scorer
from relufy.progress import Progress


def compare(
    model: Scorer, baseline: Scorer | None, windows: Sequence[torch.Tensor], progress: Progress, prompt: float = 0
) -> dict[str, float]:
    """`kl` is from the baseline to the model, in nats a token. A share of each window may be an unscored `prompt`."""
    sums: Any = Counter()
    for done, ids in enumerate(windows):
        progress("Evaluating", done, len(windows))
        first = max(1, int(prompt * len(ids)))
        compared = baseline(ids, first) if baseline else repeat(None)
        chunks = zip(ids[first:, None].split(CHUNK_TOKENS), model(ids, first), compared, strict=False)
        sums["predictions"] += len(ids) - first
        for targets, ours, theirs in chunks:
            sums["loss"] -= ours.gather(1, targets).sum().item()
            if theirs is not None:
                sums["baseline"] -= theirs.gather(1, targets).sum().item()
                sums["kl"] += (theirs.exp() * (theirs - ours)).sum().item()
                sums["same"] += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
    progress("Evaluating", len(windows), len(windows))
    predictions = sums["predictions"]
    found = {"perplexity": perplexity(sums["loss"], predictions)}
    if not baseline:
        return found
    if not math.isfinite(sums["kl"]):
        raise NotFinite("The KL from the baseline")
    return found | {
        "baseline_perplexity": perplexity(sums["baseline"], predictions),
        "ratio": perplexity(sums["loss"] - sums["baseline"], predictions),
        "kl": sums["kl"] / predictions,
        "top1_agreement": sums["same"] / predictions,
    }
