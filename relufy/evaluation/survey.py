"""One pass over some text that measures a model's perplexity and activation sparsity."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from relufy.data.windows import batches, count_tokens
from relufy.engine.loading import load
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.batched import Pick
from relufy.engine.sequence import Scoring
from relufy.evaluation.activations import Observer, observing
from relufy.evaluation.loss import perplexity, summed_loss
from relufy.evaluation.sparsity import ZeroCounter
from relufy.evaluation.tracing import ActivationRecorder, Matmul, traced_engine
from relufy.hardware import Compute
from relufy.models.block import blocks_of
from relufy.models.history import history_of
from relufy.models.offload import computing_on
from relufy.progress import Progress

BATCH_TOKENS = 1024
TASK = "Measuring"


@dataclass(frozen=True)
class Survey:
    perplexity: float
    zeros: ZeroCounter
    # Of the blocks, per token. Only an export counts them, since bit planes at one site skip different rows.
    weights_read: float | None = None


def survey(
    model: Any,
    windows: Sequence[torch.Tensor],
    compute: Compute,
    progress: Progress,
    task: str = TASK,
    spans: tuple[int, ...] = (),
    observers: Sequence[Observer] = (),
) -> Survey:
    """Measure a transformers model."""
    zeros, blocks = ZeroCounter(history_of(model.config).plan, spans), blocks_of(model)

    def loss_of(batch: torch.Tensor) -> float:
        with ExitStack() as hooks:
            for observer in (zeros, *observers):
                hooks.enter_context(observing(blocks, observer, batch.shape[1]))
            return summed_loss(model, batch.to(compute.device))

    with computing_on(model, compute):
        return Survey(_perplexity(loss_of, batches(windows, BATCH_TOKENS), windows, progress, task), zeros)


def survey_export(
    name: str,
    windows: Sequence[torch.Tensor],
    options: RuntimeOptions,
    progress: Progress,
    spans: tuple[int, ...] = (),
    observers: Sequence[Observer] = (),
) -> Survey:
    """Measure an export through the runtime, with every token treated as decoded.

    Thresholds therefore apply even if the export's prefill is dense, and only an attention sink stays dense.

    Predictors and the approximate LM head are off, as they are when a checkpoint is measured. The figures are those of
    the model's own activations: they include neither the neurons and heads that predictors would skip, nor the
    predictors' weights and errors. `bench` counts the bytes read with predictors, and `evaluate` includes their errors.
    """
    context = max(map(len, windows))
    options = replace(options, predictors=False, max_context=context, cache_tokens=context)
    model = load(name, options)
    zeros = ZeroCounter(model.weights.manifest.history.plan, spans)
    recorder = ActivationRecorder(model.weights, (zeros, *observers), math.lcm(*spans))
    layers = zip(model.weights.layers, model.weights.manifest.layouts, strict=True)
    read = {getattr(layer, matrix): 0 for layer, layouts in layers for matrix in layouts}

    def observe(matmul: Matmul) -> None:
        recorder(matmul)
        if matmul.matrix in read:
            read[matmul.matrix] += matmul.multiply_adds

    engine = traced_engine(model, options, observe)

    def loss_of(window: torch.Tensor) -> float:
        sequence = engine.add(_LossScoring(engine.checked(window.tolist())))
        sequence.dense = b""  # The first token is a prompt, which dense prefill would exempt from thresholds.
        engine.wait([sequence])
        recorder.flush()
        return sequence.loss

    found = _perplexity(loss_of, windows, windows, progress, TASK)
    return Survey(found, zeros, sum(read.values()) / count_tokens(windows))


class _LossScoring(Scoring):
    """Sums the cross-entropy of a fixed sequence, without keeping its logits."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids, 1, 0)
        self.loss = 0.0

    def take(self, logits: torch.Tensor, picks: list[Pick], draft: tuple[int, ...]) -> None:
        first = self.next_logit + 1
        targets = torch.tensor(self.ids[first : first + len(logits)], dtype=torch.int64, device=logits.device)
        self.loss += functional.cross_entropy(logits[: len(targets)], targets, reduction="sum").item()
        super().take(logits[:, :0], picks, draft)


def _perplexity(
    loss_of: Callable[[torch.Tensor], float],
    inputs: Iterable[torch.Tensor],
    windows: Sequence[torch.Tensor],
    progress: Progress,
    task: str,
) -> float:
    """`inputs` are the windows, batched as `loss_of` takes them."""
    loss, done, total = 0.0, 0, count_tokens(windows)
    progress(task, 0, total)
    for ids in inputs:
        loss += loss_of(ids)
        perplexity(loss, total)  # Fail as soon as the loss is not finite.
        done += ids.numel()
        progress(task, done, total)
    return perplexity(loss, total - len(windows))
