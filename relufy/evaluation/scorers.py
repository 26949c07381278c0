"""A model's logits for given text: through transformers, or as the runtime's decoding gives them."""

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
        """The log-odds of the ids from `first` on, [tokens, vocab], in chunks of CHUNK_TOKENS."""


def through_transformers(model: Any, compute: Compute) -> Scorer:
    def log_odds(ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
        chunks = logits_in_chunks(model, ids[None].to(compute.device), first)
        for _ in range(first, len(ids), CHUNK_TOKENS):
            with computing_on(model, compute):  # never across a yield, since it switches gradients off
                logits, _ = next(chunks)
            yield finite(logits).log_softmax(-1).cpu()

    return log_odds


def through_runtime(engine: Engine) -> Scorer:
    def log_odds(ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
        logits = engine.logits(ids[:-1].tolist(), first - 1, prompt=True)
        return (chunk.log_softmax(-1) for chunk in logits.split(CHUNK_TOKENS))

    return log_odds
