"""The weights and KV cache that decoding one token reads, for `measure-sparsity`, `bench` and the allocator."""

from collections.abc import Sequence
from typing import Any

import torch

from relufy.models.families.table import family_of
from relufy.models.plan import Plan, Rule, has_relu, input_site
from relufy.models.spec import PER_LAYER_MATRICES, SIDE_MATRICES, SITES, ModelConfig, site_of

Sparsity = Sequence[dict[str, float]]  # Each layer's share of zeros, by site.
ADDED_MATRICES = "bypass", "rotation"  # The original model has neither. Both are square.


def matrix_weights(config: ModelConfig, layer: int) -> dict[str, int]:
    """Return the number of weights in each of a layer's matrices. In a mixture, only a token's active experts count."""
    spec, size = config.specs[layer], config.hidden_size
    widths = dict(zip(("qkv", "o"), config.mixer_widths(layer), strict=True)) | dict.fromkeys(ADDED_MATRICES, size)
    widths |= dict.fromkeys(PER_LAYER_MATRICES, config.per_layer_size) | dict.fromkeys(
        SIDE_MATRICES, spec.mlp.side_size
    )
    return {name: size * widths.get(name, spec.mlp.intermediate_size) for name in spec.matrices}


def site_weights(config: ModelConfig, layer: int) -> dict[str, int]:
    """Return how many of a layer's weights read each site."""
    weights = matrix_weights(config, layer)
    return {site: sum(count for name, count in weights.items() if site_of(name) == site) for site in SITES}


def sparsity_site(matrix: str, rules: dict[str, Rule]) -> str | None:
    """Return the site whose zeros let a matrix skip rows. After a ReLU, `up` is read only for active neurons."""
    return "down" if matrix == "up" and has_relu(rules) else input_site(matrix, rules)


def weights_read(config: ModelConfig, plan: Plan, sparsity: Sparsity) -> float:
    """Return how many of the blocks' weights a token reads. A site without a rule is read whole."""
    total = 0.0
    for layer, (rules, zeros) in enumerate(zip(plan.layers, sparsity, strict=True)):
        for name, count in matrix_weights(config, layer).items():
            site = sparsity_site(name, rules)
            # Under dReLU, `up` adds zeros of its own after it was read, so the gate's are counted separately.
            key = "gate" if name == "up" and "gate" in zeros else site
            total += count * (1 - zeros[key] if key and site in rules else 1)
    return total


def block_weights(config: ModelConfig) -> int:
    """Return how many of the blocks' weights a token of the original model reads."""
    return sum(sum(matrix_weights(config, layer).values()) for layer in range(config.layers)) - added_weights(config)


def added_weights(config: ModelConfig, matrices: Sequence[str] = ADDED_MATRICES) -> int:
    return sum(name in matrices for spec in config.specs for name in spec.matrices) * config.hidden_size**2


def blocks_skipped(config: ModelConfig, plan: Plan, sparsity: Sparsity) -> float:
    """Return the share of the blocks' weights that a token does not read, net of bypasses and rotations."""
    return 1 - weights_read(config, plan, sparsity) / block_weights(config)


def multiply_adds(config: ModelConfig, read: float) -> float:
    """Return a token's multiply-adds if it reads that many of the blocks' weights, and the whole LM head."""
    return read + config.vocab * config.hidden_size


def dense_multiply_adds(config: ModelConfig) -> int:
    return round(multiply_adds(config, block_weights(config)))


def cache_bytes(config: ModelConfig, dtype: torch.dtype, tokens: int, attended: bool = False) -> int:
    """Return the bytes of that many tokens' keys and values, or of those among them that the last one attends to."""
    scale, total = torch.float32.itemsize if dtype == torch.int8 else 0, 0
    for mixer in (each for each in config.attentions.values() if attended or each.kv_source is None):
        own, kept = config.for_window(mixer.window), min(tokens, (attended and mixer.window) or tokens)
        total += 2 * own.kv_heads * (own.head_size * dtype.itemsize + scale) * kept
    return total


def state_bytes(config: ModelConfig) -> int:
    """Return the bytes of one sequence's recurrent states."""
    return (
        len(config.recurrent_layers) * config.recurrent.state_size * torch.float32.itemsize if config.recurrent else 0
    )


def count_weights(config: Any) -> int:
    """Return the weights in a transformers model's matrices, which leaves out only norms, biases and routers."""
    family = family_of(config)
    sizes, tied = family.config, config.tie_word_embeddings and not family.project_in
    lookups = (0 if tied else sizes.vocab) + (sizes.context if family.positions else 0)
    per_layer = sizes.layers * sizes.per_layer_size * (sizes.vocab + sizes.hidden_size)
    inactive_rows = sum((2 + mlp.gated) * (mlp.all_neurons - mlp.intermediate_size) for mlp in sizes.mlps)
    return dense_multiply_adds(sizes) + added_weights(sizes) + per_layer + (lookups + inactive_rows) * sizes.hidden_size
