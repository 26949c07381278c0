"""A model's logits for given text: from transformers or from the runtime's decode path."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch

from relufy.engine.engine import Engine
from relufy.errors import finite
from relufy.evaluation.loss import CHUNK_TOKENS, logits_in_chunks
from relufy.hardware import Compute
from relufy.models.offload import computing_on


class Scorer(Protocol):
    def __call__(self, ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
        """Yield the log-probabilities for the positions from `first` on, [tokens, vocab], in chunks of CHUNK_TOKENS.

        They may be on any device.
        """


def through_transformers(model: Any, compute: Compute) -> Scorer:
    def log_probs(ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
        chunks = logits_in_chunks(model, ids[None].to(compute.device), first)
        for _ in range(first, len(ids), CHUNK_TOKENS):
            with computing_on(model, compute):  # This disables gradients, so it must not span a yield.
                logits, _ = next(chunks)
            yield finite(logits).log_softmax(-1)

    return log_probs


def through_runtime(engine: Engine) -> Scorer:
    def log_probs(ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
        logits = engine.logits(ids[:-1].tolist(), first - 1, prompt=True)
        return (chunk.log_softmax(-1) for chunk in logits.split(CHUNK_TOKENS))

    return log_probs
