"""Sizing the KV cache, and estimating the GPU memory that a model needs."""

import logging
from bisect import bisect

import torch

from relufy.engine.cache.hybrid_cache import SNAPSHOT_SLOTS
from relufy.engine.cache.kv_cache import count_blocks
from relufy.engine.graph import SIZES
from relufy.engine.options import RuntimeOptions
from relufy.hardware import free_memory
from relufy.kernels.batch import BLOCK_SIZE, GPU_SLAB, GPU_STEP_TOKENS, MAX_LOGIT_ROWS
from relufy.kernels.reference import SCORES
from relufy.models.cost import cache_bytes, state_bytes
from relufy.models.metadata import Metadata
from relufy.models.offload import USABLE_SHARE

CPU_CACHE_BYTES = 4 << 30  # The KV cache limit on a CPU, unless one full context needs more.
SHORT_CONTEXT = 4096  # The default context length is never reduced below this to fit a GPU.
log = logging.getLogger(__name__)


def cache_dtype(options: RuntimeOptions, dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if options.kv_cache else dtype


def size_cache(model: Metadata, options: RuntimeOptions, dtype: torch.dtype, device: torch.device) -> tuple[int, int]:
    """Return the context length, and the KV cache's capacity in tokens over all sequences."""
    context, token = model.context(options.max_context), cache_bytes(model.config, cache_dtype(options, dtype), 1)
    shortest = context if options.max_context else min(context, SHORT_CONTEXT)
    if options.cache_tokens:
        return min(context, options.cache_tokens), options.cache_tokens
    if options.gpu_budget is not None:  # Memory that is reserved for the cache cannot hold neurons.
        return shortest, shortest
    if device.type != "cuda":
        return context, max(context, min(options.max_sequences * context, CPU_CACHE_BYTES // token))
    room = model.weight_bytes + USABLE_SHARE * (free_memory(device) - model.weight_bytes)
    sizes = range(BLOCK_SIZE, options.max_sequences * context + BLOCK_SIZE, BLOCK_SIZE)
    blocks = bisect(sizes, room, key=lambda size: sum(needs(model, options, dtype, min(context, size), size).values()))
    tokens = max(shortest, blocks * BLOCK_SIZE)
    if tokens < context:
        log.warning(f"The context is {tokens:,} tokens, since {device} has no room for the model's {context:,}.")
    return min(context, tokens), tokens


def needs(
    model: Metadata, options: RuntimeOptions, dtype: torch.dtype, context: int, cache_tokens: int
) -> dict[str, int]:
    """Return the GPU memory that is needed, in bytes by purpose."""
    config, tokens = model.config, min(max(GPU_STEP_TOKENS, options.max_sequences), max(context, cache_tokens))
    qkv = config.widest_qkv
    # A mixture repeats a token for each of its active experts.
    widest = max(max(qkv, mlp.intermediate_size, mlp.experts_per_token * config.hidden_size) for mlp in config.mlps)
    # Four copies of the scores cover the reference backend's attention.
    scores = max(config.heads * context, min(SCORES, tokens * config.heads * context))
    attention = (
        4 * scores + 3 * tokens * qkv + 3 * context * config.kv_heads * max(config.head_size, config.full_head_size)
    )
    logits = min(tokens, max(MAX_LOGIT_ROWS, options.max_sequences)) * config.vocab
    matmul = 3 * max(tokens * widest, logits) + min(GPU_SLAB, config.hidden_size * max(widest, config.vocab))
    # The approximate peak of fp32 activations: the residual stream, plus either attention or a matmul.
    step = 4 * tokens * config.hidden_size + max(attention, matmul)
    # CUDA graphs
    step += sum(size for size in SIZES if size < 2 * options.max_sequences) * (3 * config.vocab + 8 * widest)
    if options.lazy:  # Lazy prefill keeps the hidden state of every prompt token.
        step += max(context, cache_tokens) * config.hidden_size
    # While the cache grows, one of its layers is held twice.
    cache = cache_bytes(config, cache_dtype(options, dtype), count_blocks(cache_tokens) * BLOCK_SIZE)
    cache += cache // len(config.attentions) + (options.max_sequences + SNAPSHOT_SLOTS) * state_bytes(config)
    return {"the weights": model.weight_bytes, f"a cache of {cache_tokens} tokens": cache, "a step": 4 * step}
