"""The memory that running a model takes on a GPU."""

import torch

from relufy.engine.decoder import PREFILL_TOKENS
from relufy.kernels.cache import RECENT
from relufy.kernels.reference import GPU_SLAB
from relufy.models.metadata import Metadata


def needs(model: Metadata, slots: int, activations: torch.dtype, lazy: bool = False) -> dict[str, int]:
    """Return the bytes that a GPU must have, by purpose."""
    config, chunk = model.config, min(slots, PREFILL_TOKENS)
    cache = 2 * config.layers * config.kv_heads * slots * config.head_size * activations.itemsize
    qkv = (config.heads + 2 * config.kv_heads) * config.head_size
    # Two copies of the scores cover capped attention, and a fused kernel's mask. No fused kernel takes heads whose
    # size is not a multiple of 8, and torch's plain attention holds more.
    copies = 4 if config.head_size % 8 else 2
    attention = chunk * ((copies * config.heads + 1) * slots + 3 * qkv) + 2 * slots * config.heads * config.head_size
    slab = min(GPU_SLAB, config.hidden_size * max(qkv, config.intermediate_size, config.vocab))
    # About what is alive at once, in fp32: the residual stream, with attention or with a product.
    prefill = 4 * (
        4 * chunk * config.hidden_size + max(attention, 3 * chunk * max(qkv, config.intermediate_size) + slab)
    )
    if lazy:  # every prompt token's hidden state, and one layer's keys in fp32
        prefill += 4 * slots * (config.hidden_size + 2 * config.kv_heads * config.head_size)
    return {"the weights": model.weight_bytes, f"a cache of {slots} tokens": cache, "prefill": prefill}


def working_bytes(model: Metadata, slots: int, activations: torch.dtype, lazy: bool = False) -> int:
    """Return the bytes of all but the weights, with room for the rotary table and the kernels' vectors."""
    config, parts = model.config, needs(model, slots, activations, lazy)
    widest = max(config.intermediate_size, 3 * config.heads * config.head_size)
    rotary = slots * config.head_size * (2 if any(config.windows) else 1)
    vectors = rotary + config.layers * (RECENT * config.hidden_size + slots) + 48 * widest + 2 * config.vocab
    return sum(parts.values()) - model.weight_bytes + 4 * vectors
