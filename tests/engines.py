"""Helpers for driving an engine, or a backend without an engine."""

from unittest.mock import patch

import torch
from transformers import AutoConfig

import relufy
from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.extras.placement import Placement
from relufy.engine.loading import LoadedModel
from relufy.engine.model_runner import ModelRunner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sequence import Chunk, Scoring
from relufy.formats.weight_formats import Packed
from relufy.models.history import History, history_of
from relufy.models.plan import Plan


def engine_for(weights, backend, cold=None, **options):
    """With `cold`, the two sets of weights are the partitions that `split` returns."""
    config, placement = weights.manifest.config, None
    if cold:
        hot = [each.down.inputs * mlp.experts_per_token for each, mlp in zip(weights.layers, config.mlps, strict=True)]
        placement = Placement(hot, max(mlp.intermediate_size for mlp in config.mlps), 0.0, 0)
    model = LoadedModel(weights, backend, torch.float32, config.context, 4 * config.context, cold, placement)
    return relufy.Engine("tiny", model, RuntimeOptions(**options))


def float_matmuls():
    """Make the CPU backends that are built inside this context multiply quantized weights in fp32, not in integers.

    Integer matmuls round their inputs to 16 bits. That can flip a threshold's or a predictor's decision, and so change
    the logits by far more than the rounding itself. Tests of those decisions use this to keep a tight tolerance.
    """
    return patch.object(Packed, "integer", False)


def with_plan(folder, *layers):
    """Write a plan with those rules for each layer into a checkpoint's config.json, and return the folder."""
    config, plan = AutoConfig.from_pretrained(folder), Plan(layers)
    History(plan, "tiny", "relu" if plan.stage else history_of(config).activation).write_to(config)
    config.save_pretrained(folder)
    return folder


def decoded(engine, ids, prompt_length=1):
    """Return the logits from the prompt's last token on. Each later id takes one decode step, as in generation."""
    engine.reset_prefix_cache()
    sequence, budget = engine.add_scoring(ids, prompt_length - 1, prompt=True), engine.scheduler.step_tokens
    engine.run_until(lambda: sequence.finish_reason or sequence.computed == prompt_length)
    engine.scheduler.step_tokens = 1
    engine.wait([sequence])
    engine.scheduler.step_tokens = budget
    return sequence.logits


def greedy_logits(engine, ids):
    """Return the logits that plain greedy decoding computes after each of the ids."""
    rows, run = [], engine.runner.run
    with patch.object(engine.runner, "run", lambda *given: rows.append(run(*given).clone()) or rows[-1]):
        for length in range(len(ids)):
            engine.generate(ids[: length + 1], 1)
    return torch.cat(rows).cpu()


def batch_at(weights, *positions, dtype=torch.float32):
    """Return a batch with a sequence for each list of positions, its RoPE tables, and an empty KV cache for it."""
    config, chunks = weights.manifest.config, []
    cache, runner = (
        KVCache(config, len(positions) * (config.context + 16), dtype, weights.device),
        ModelRunner(weights, None),
    )
    for each in positions:
        cache.start(sequence := Scoring(config.context * [0], 1, 0), 0)
        chunks.append(Chunk(sequence, list(each)))
    for tokens in range(1, max(map(max, positions)) + 2):  # This interleaves the sequences' blocks.
        for chunk in chunks:
            cache.reserve(chunk.sequence, tokens)
    batch = runner.batch_of(chunks).to(weights.device)
    return batch, runner.rotaries(batch.positions), cache
