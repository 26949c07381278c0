"""The memory and disk that a fine-tuning run will need, from the model's config alone."""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.models.families.table import family_of
from relufy.models.fused import part_fused
from relufy.training.settings import Settings


def estimate(
    config: Any, settings: Settings, seq_len: int, compute_dtype: torch.dtype, shards: int = 1, clustered: bool = False
) -> dict[str, int]:
    """Memory is for each process, and leaves out the libraries' own. `shards` is the number of processes under FSDP."""
    family, stored_dtype = family_of(config), config.dtype or torch.float32
    sizes, blank = family.config, copy.deepcopy(config)
    setattr(blank, family.activation_key, "relu")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(blank)
    part_fused(model)
    parameters, block = model.num_parameters(), family.blocks_of(model)[0]
    readers = [reader for site in settings.sites for reader in family.readers(block, site)]
    if settings.lora:
        trainable = sizes.layers * settings.lora_rank * sum(sum(family.matrix(reader).shape) for reader in readers)
    elif settings.train == "all":
        trainable = parameters
    else:
        modules = [block] if settings.train == "blocks" else readers
        trainable = sizes.layers * sum(weight.numel() for module in modules for weight in module.parameters())
    if not settings.lora and settings.train != "mlp":  # Routers do not learn.
        trainable -= sizes.layers * (sizes.experts + sizes.shared_gate) * sizes.hidden_size
    frozen = parameters if settings.lora else parameters - trainable
    frozen_size = stored_dtype.itemsize if stored_dtype == compute_dtype else 4
    weights = frozen * frozen_size
    weights += 16 * trainable  # each in fp32, with its gradient and Adam's two moments
    if settings.taught:
        weights += parameters * compute_dtype.itemsize
    weights //= shards
    in_block = sum(weight.numel() for weight in block.parameters())
    outside = parameters - sizes.layers * in_block  # the embeddings and the head
    learning_outside = outside if settings.train == "all" and not settings.lora else 0
    learning_in_block = (trainable - learning_outside) // sizes.layers
    if shards > 1:
        # FSDP gathers the block in use and the next, and what lies outside the blocks. Their gradients are whole too.
        weights += 2 * in_block * compute_dtype.itemsize + learning_in_block * (4 + compute_dtype.itemsize)
        weights += 8 * outside if learning_outside else frozen_size * outside
        weights += outside * compute_dtype.itemsize if settings.taught else 0
    if compute_dtype != torch.float32:
        # Autocast copies each fp32 weight that it multiplies by. It caches the copies of those that learn, and
        # autograd keeps the others' until their block's backward pass. FSDP gathers copies instead.
        casts = sizes.vocab * sizes.hidden_size if learning_outside or frozen_size == 4 else 0
        if shards == 1 or clustered:
            frozen_in_block = in_block if settings.lora else in_block - learning_in_block
            held_blocks = 1 if settings.gradient_checkpointing else sizes.layers
            casts += sizes.layers * learning_in_block + (held_blocks * frozen_in_block if frozen_size == 4 else 0)
        weights += casts * compute_dtype.itemsize

    batch = settings.step_tokens(seq_len)
    steps = math.ceil(settings.tokens / batch)
    tokens = min(batch, max(seq_len, settings.micro_batch_tokens))
    # About what autograd keeps of one block for one token.
    each = (10 * sizes.hidden_size + (3 if family.up else 1) * sizes.intermediate_size) * compute_dtype.itemsize
    kept = each + 4 * sizes.layers * sizes.hidden_size if settings.gradient_checkpointing else sizes.layers * each
    kept += 12 * sizes.layers * sizes.hidden_size if settings.match else 0
    logits = 3 * 4 * min(tokens, CHUNK_TOKENS) * sizes.vocab

    checkpoint = parameters * stored_dtype.itemsize
    saves = min((steps - 1) // settings.save_every, settings.keep + 1)  # the oldest goes once the newest is whole
    return {
        "parameters": parameters,
        "trainable_parameters": trainable,
        "steps": steps,
        "batch_tokens": batch,
        "memory_bytes": weights + tokens * kept + logits,
        "disk_bytes": checkpoint + saves * (checkpoint + 12 * trainable),
    }
