"""What can be known of a model without reading its weights: its shape, and the memory that running it takes."""

from dataclasses import dataclass
from pathlib import Path

import torch

from relufy.errors import UserError
from relufy.models.cost import count_weights
from relufy.models.families import family_of
from relufy.models.family import Shape
from relufy.models.history import History, history_of
from relufy.models.location import MANIFEST, is_export
from relufy.runtime.backends.reference import GPU_SLAB
from relufy.runtime.cache import RECENT
from relufy.runtime.decoder import PREFILL_TOKENS
from relufy.runtime.manifest import Manifest
from relufy.runtime.storage import stored_dtype

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Outline:
    shape: Shape
    history: History
    dtype: torch.dtype
    weight_bytes: int
    lazy: bool = False

    def slots(self, max_context: int | None) -> int:
        """How many tokens the cache will hold."""
        most = self.shape.context
        if max_context is not None and not 0 < max_context <= most:
            raise UserError(f"--max-context is {max_context}, and the model's context is {most}. Give 1 to {most}.")
        return max_context or min(most, DEFAULT_CONTEXT)

    def activations(self, device: torch.device) -> torch.dtype:
        """The default. Beside packed weights, a cache in fp32 would soon be most of what a token reads."""
        if self.dtype == torch.uint8:
            return torch.bfloat16
        return self.dtype if device.type == "cuda" else torch.float32

    def needs(self, slots: int, activations: torch.dtype) -> dict[str, int]:
        """Return the bytes that a GPU must have, by purpose."""
        shape, chunk = self.shape, min(slots, PREFILL_TOKENS)
        cache = 2 * shape.layers * shape.kv_heads * slots * shape.head_size * activations.itemsize
        qkv = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        # Two copies of the scores cover capped attention, and a fused kernel's mask. No fused kernel takes heads whose
        # size is not a multiple of 8, and torch's plain attention holds more.
        copies = 4 if shape.head_size % 8 else 2
        attention = chunk * ((copies * shape.heads + 1) * slots + 3 * qkv) + 2 * slots * shape.heads * shape.head_size
        slab = min(GPU_SLAB, shape.width * max(qkv, shape.neurons, shape.vocab))
        # About what is alive at once, in fp32: the residual stream, with attention or with a product.
        prefill = 4 * (4 * chunk * shape.width + max(attention, 3 * chunk * max(qkv, shape.neurons) + slab))
        if self.lazy:  # every prompt token's hidden state, and one layer's keys in fp32
            prefill += 4 * slots * (shape.width + 2 * shape.kv_heads * shape.head_size)
        return {"the weights": self.weight_bytes, f"a cache of {slots} tokens": cache, "prefill": prefill}

    def working_bytes(self, slots: int, activations: torch.dtype) -> int:
        """All but the weights, with room for the rotary table and the kernels' vectors."""
        shape, needs = self.shape, self.needs(slots, activations)
        widest = max(shape.neurons, 3 * shape.heads * shape.head_size)
        rotary = slots * shape.head_size * (2 if any(shape.windows) else 1)
        vectors = rotary + shape.layers * (RECENT * shape.width + slots) + 48 * widest + 2 * shape.vocab
        return sum(needs.values()) - self.weight_bytes + 4 * vectors


def outline_of(name: str) -> Outline:
    if is_export(name):
        manifest = Manifest.read(Path(name) / MANIFEST)
        size = sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
        return Outline(manifest.shape, manifest.history, stored_dtype(Path(name)), size)

    from relufy.models.checkpoint import load_config

    config = load_config(name)
    dtype = config.dtype or torch.float32
    return Outline(family_of(config).shape, history_of(config), dtype, count_weights(config) * dtype.itemsize)
