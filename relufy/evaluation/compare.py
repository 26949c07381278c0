"""Perplexity, and a model's divergence from a baseline on the same text."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
    """`kl` is KL(baseline || model) in nats per token. `prompt` is the leading fraction of a window left unscored."""
    return _metrics(_window_sums(model, baseline, windows, progress, prompt))


def compare_by_domain(
    model: Scorer, baseline: Scorer, text: Mapping[str, Sequence[torch.Tensor]], progress: Progress
) -> dict[str, Any]:
    """Return the metrics of `compare` over all the text, except that `kl` is that of the worst domain."""
    sums = _window_sums(model, baseline, [window for windows in text.values() for window in windows], progress, 0)
    remaining = iter(sums)
    kls = {domain: _metrics([next(remaining) for _ in windows])["kl"] for domain, windows in text.items()}
    overall, worst = _metrics(sums), max(kls, key=kls.__getitem__)
    return overall | {"kl": kls[worst], "worst_domain": worst, "mean_kl": overall["kl"], "kl_by_domain": kls}


def _window_sums(
    model: Scorer, baseline: Scorer | None, windows: Sequence[torch.Tensor], progress: Progress, prompt: float
) -> list[dict[str, float]]:
    found: list[dict[str, float]] = []
    for done, ids in enumerate(windows):
        progress("Evaluating", done, len(windows))
        found.append(sums := defaultdict[str, float](float))
        first = max(1, int(prompt * len(ids)))
        compared = baseline(ids, first) if baseline else repeat(None)
        chunks = zip(ids[first:, None].split(CHUNK_TOKENS), model(ids, first), compared, strict=False)
        sums["predictions"] += len(ids) - first
        for targets, ours, theirs in chunks:
            device = theirs.device if theirs is not None and theirs.is_cuda else ours.device
            targets, ours = targets.to(device), ours.to(device)
            sums["loss"] -= ours.gather(1, targets).sum().item()
            if theirs is not None:
                theirs = theirs.to(device)
                sums["baseline"] -= theirs.gather(1, targets).sum().item()
                sums["kl"] += (theirs.exp() * (theirs - ours)).sum().item()
                sums["same"] += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
    progress("Evaluating", len(windows), len(windows))
    return found


def _metrics(window_sums: Sequence[dict[str, float]]) -> dict[str, float]:
    sums = {key: sum(each[key] for each in window_sums) for key in window_sums[0]}
    predictions = int(sums["predictions"])
    found = {"perplexity": perplexity(sums["loss"], predictions)}
    if "kl" not in sums:
        return found
    if not math.isfinite(sums["kl"]):
        raise NotFinite("The KL from the baseline")
    return found | {
        "baseline_perplexity": perplexity(sums["baseline"], predictions),
        "ratio": perplexity(sums["loss"] - sums["baseline"], predictions),
        "kl": sums["kl"] / predictions,
        "top1_agreement": sums["same"] / predictions,
    }
