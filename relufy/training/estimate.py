"""The memory and disk that a fine-tuning run will need, from the model's config alone."""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.models.block import Block, blocks_of
from relufy.models.families.table import family_of
from relufy.models.fused import split_fused
from relufy.training.settings import Settings


def estimate(
    config: Any, settings: Settings, seq_len: int, compute_dtype: torch.dtype, shards: int = 1, clustered: bool = False
) -> dict[str, int]:
    """Memory is per process and excludes library overhead. `shards` is the number of processes under FSDP."""
    family, stored_dtype = family_of(config), config.dtype or torch.float32
    sizes, blank = family.config, copy.deepcopy(config)
    setattr(blank, family.activation_key, "relu")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(blank)
    for block in (blocks := blocks_of(model)):
        split_fused(block)
    parameters, in_blocks = model.num_parameters(), [_count_parameters(block.module) for block in blocks]
    outside = parameters - sum(in_blocks)  # The embeddings and the LM head.
    trainable_in_blocks = [_count_trainable(block, settings) for block in blocks]
    trainable_outside = outside if settings.train == "all" and not settings.lora else 0
    trainable = sum(trainable_in_blocks) + trainable_outside
    frozen = parameters if settings.lora else parameters - trainable
    frozen_size = stored_dtype.itemsize if stored_dtype == compute_dtype else 4
    weights = frozen * frozen_size
    weights += 16 * trainable  # The weight, its gradient and Adam's two moments, all in fp32.
    if settings.has_teacher:
        weights += parameters * compute_dtype.itemsize
    weights //= shards
    if shards > 1:
        # FSDP gathers the current and next blocks and the parameters outside the blocks, with unsharded gradients.
        weights += 2 * max(in_blocks) * compute_dtype.itemsize + max(trainable_in_blocks) * (4 + compute_dtype.itemsize)
        weights += 8 * outside if trainable_outside else frozen_size * outside
        weights += outside * compute_dtype.itemsize if settings.has_teacher else 0
    if compute_dtype != torch.float32:
        # Autocast copies each fp32 weight of a matmul. It caches the copies of trainable weights, and
        # autograd keeps the others' until their block's backward pass. FSDP gathers copies instead.
        casts = sizes.vocab * sizes.hidden_size if trainable_outside or frozen_size == 4 else 0
        if shards == 1 or clustered:
            pairs = zip(in_blocks, trainable_in_blocks, strict=True)
            frozen_in_blocks = in_blocks if settings.lora else [total - trained for total, trained in pairs]
            held = max(frozen_in_blocks) if settings.gradient_checkpointing else sum(frozen_in_blocks)
            casts += sum(trainable_in_blocks) + (held if frozen_size == 4 else 0)
        weights += casts * compute_dtype.itemsize

    batch = settings.step_tokens(seq_len)
    steps = math.ceil(settings.tokens / batch)
    tokens = min(batch, max(seq_len, settings.micro_batch_tokens))
    # Roughly the bytes of activations that autograd saves for one token, in each block.
    saved = [
        (10 * sizes.hidden_size + (3 if mlp.gated else 1) * mlp.intermediate_size) * compute_dtype.itemsize
        for mlp in sizes.mlps
    ]
    kept = max(saved) + 4 * sizes.layers * sizes.hidden_size if settings.gradient_checkpointing else sum(saved)
    kept += 12 * sizes.layers * sizes.hidden_size if settings.match else 0
    logits = 3 * 4 * min(tokens, CHUNK_TOKENS) * sizes.vocab

    checkpoint = parameters * stored_dtype.itemsize
    kept_checkpoints = min((steps - 1) // settings.save_every, settings.keep + 1)  # The oldest is deleted last.
    return {
        "parameters": parameters,
        "trainable_parameters": trainable,
        "steps": steps,
        "batch_tokens": batch,
        "memory_bytes": weights + tokens * kept + logits,
        "disk_bytes": checkpoint + kept_checkpoints * (checkpoint + 12 * trainable),
    }


def _count_trainable(block: Block, settings: Settings) -> int:
    projections = [each for site in settings.sites for each in block.readers(site)]
    if settings.lora:
        return settings.lora_rank * sum(sum(block.weight(each).shape) for each in projections)
    if settings.train == "mlp":
        return sum(map(_count_parameters, projections))
    frozen_router = _count_parameters(block.mixture.router) if block.mixture else 0
    return _count_parameters(block.module) - frozen_router


def _count_parameters(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
