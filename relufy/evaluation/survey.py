"""One pass over some text that gives a model's perplexity and its zeros."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from relufy.data.windows import batches, count_tokens
from relufy.evaluation.loss import perplexity, summed_loss
from relufy.evaluation.sparsity import ZeroCounter
from relufy.hardware import Compute
from relufy.models.offload import computing_on
from relufy.progress import Progress

BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Survey:
    perplexity: float
    zeros: ZeroCounter


def survey(
    model: Any,
    windows: Sequence[torch.Tensor],
    compute: Compute,
    progress: Progress,
    task: str = "Measuring",
    spans: tuple[int, ...] = (),
) -> Survey:
    zeros, loss, done, total = ZeroCounter(model, spans), 0.0, 0, count_tokens(windows)
    progress(task, 0, total)
    with computing_on(model, compute):
        for batch in batches(windows, BATCH_TOKENS):
            with zeros.watching(batch.shape[1]):
                loss += summed_loss(model, batch.to(compute.device))
            perplexity(loss, total)  # A loss that is not finite is an error at once.
            done += batch.numel()
            progress(task, done, total)
    return Survey(perplexity(loss, total - len(windows)), zeros)
