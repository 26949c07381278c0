"""The memory that running a model takes on a GPU."""

import torch

from relufy.engine.decoder import PREFILL_TOKENS
from relufy.kernels.cache import RECENT
from relufy.kernels.reference import GPU_SLAB
from relufy.models.metadata import Metadata


def needs(model: Metadata, slots: int, activations: torch.dtype, lazy: bool = False) -> dict[str, int]:
    """Return the bytes that a GPU must have, by purpose."""
    shape, chunk = model.shape, min(slots, PREFILL_TOKENS)
    cache = 2 * shape.layers * shape.kv_heads * slots * shape.head_size * activations.itemsize
    qkv = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    # Two copies of the scores cover capped attention, and a fused kernel's mask. No fused kernel takes heads whose
    # size is not a multiple of 8, and torch's plain attention holds more.
    copies = 4 if shape.head_size % 8 else 2
    attention = chunk * ((copies * shape.heads + 1) * slots + 3 * qkv) + 2 * slots * shape.heads * shape.head_size
    slab = min(GPU_SLAB, shape.width * max(qkv, shape.neurons, shape.vocab))
    # About what is alive at once, in fp32: the residual stream, with attention or with a product.
    prefill = 4 * (4 * chunk * shape.width + max(attention, 3 * chunk * max(qkv, shape.neurons) + slab))
    if lazy:  # every prompt token's hidden state, and one layer's keys in fp32
        prefill += 4 * slots * (shape.width + 2 * shape.kv_heads * shape.head_size)
    return {"the weights": model.weight_bytes, f"a cache of {slots} tokens": cache, "prefill": prefill}


def working_bytes(model: Metadata, slots: int, activations: torch.dtype, lazy: bool = False) -> int:
    """Return the bytes of all but the weights, with room for the rotary table and the kernels' vectors."""
    shape, parts = model.shape, needs(model, slots, activations, lazy)
    widest = max(shape.neurons, 3 * shape.heads * shape.head_size)
    rotary = slots * shape.head_size * (2 if any(shape.windows) else 1)
    vectors = rotary + shape.layers * (RECENT * shape.width + slots) + 48 * widest + 2 * shape.vocab
    return sum(parts.values()) - model.weight_bytes + 4 * vectors
