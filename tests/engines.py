"""Driving an engine, and a backend without one."""

from unittest.mock import patch

import torch

import relufy
from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.loading import LoadedModel
from relufy.engine.model_runner import ModelRunner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sequence import Chunk, Scoring


def engine_for(weights, backend, cold=None, **options):
    context = weights.manifest.config.context
    model = LoadedModel(weights, backend, torch.float32, context, 4 * context, cold)
    return relufy.Engine("tiny", model, RuntimeOptions(**options))


def decoded(engine, ids, prompt_length=1):
    """The logits from the prompt's last token on. The later ids take a step each, as they do in generation."""
    engine.reset_prefix_cache()
    sequence, budget = engine.add_scoring(ids, prompt_length - 1, prompt=True), engine.scheduler.step_tokens
    engine.run_until(lambda: sequence.finish_reason or sequence.computed == prompt_length)
    engine.scheduler.step_tokens = 1
    engine.wait([sequence])
    engine.scheduler.step_tokens = budget
    return sequence.logits


def greedy_logits(engine, ids):
    """The logits that plain greedy decoding gets after each of the ids."""
    rows, run = [], engine.runner.run
    with patch.object(engine.runner, "run", lambda *given: rows.append(run(*given).clone()) or rows[-1]):
        for length in range(len(ids)):
            engine.generate(ids[: length + 1], 1)
    return torch.cat(rows).cpu()


def batch_at(weights, *positions, dtype=torch.float32):
    """A batch with a sequence for each list of positions, its rotary tables, and an empty cache with blocks for it."""
    config, chunks = weights.manifest.config, []
    cache, runner = (
        KVCache(config, len(positions) * (config.context + 16), dtype, weights.device),
        ModelRunner(weights, None),
    )
    for each in positions:
        cache.start(sequence := Scoring(config.context * [0], 1, 0), 0)
        chunks.append(Chunk(sequence, list(each)))
    for tokens in range(1, max(map(max, positions)) + 2):  # so that the sequences' blocks alternate
        for chunk in chunks:
            cache.reserve(chunk.sequence, tokens)
    batch = runner.batch_of(chunks).to(weights.device)
    return batch, runner.rotaries(batch.positions), cache
