"""What decoding one token reads: the one count behind `measure-sparsity`, `bench`, thresholds and the memory check."""

from collections.abc import Sequence
from typing import Any

import torch

from relufy.models.families.family import SITES, Family, ModelConfig
from relufy.models.families.table import family_of
from relufy.models.plan import Plan

ByMatrix = dict[str, float]  # one layer's, by the names that an export gives its matrices


def site_weights(family: Family) -> dict[str, int]:
    """Return how many weights of one block read each site. Of a mixture, only the experts that a token passes count."""
    config = family.config
    return {
        "qkv": config.hidden_size * (config.heads + 2 * config.kv_heads) * config.head_size,
        "o": config.hidden_size * config.heads * config.head_size,
        "up": config.hidden_size * config.intermediate_size * (2 if family.up else 1),
        "down": config.hidden_size * config.intermediate_size,
    }


def bytes_read(sizes: Sequence[ByMatrix], shares: Sequence[ByMatrix], head: float) -> float:
    """Return the bytes of weights that a token reads: a share of each of the layers' matrices, and `head`."""
    return head + sum(
        size * read[name] for each, read in zip(sizes, shares, strict=True) for name, size in each.items()
    )


def cache_bytes(config: ModelConfig, dtype: torch.dtype, tokens: int, attended: bool = False) -> int:
    """Return the bytes of that many tokens' keys and values, or of those among them that the last one attends to."""
    kept = (min(tokens, (attended and config.window(layer)) or tokens) for layer in range(config.layers))
    scale = torch.float32.itemsize if dtype == torch.int8 else 0
    return 2 * config.kv_heads * (config.head_size * dtype.itemsize + scale) * sum(kept)


def bytes_by_plan(family: Family, plan: Plan, zeros: Sequence[dict[str, float]], block: float, head: float) -> float:
    """Return `bytes_read` for the zeros at each site, where a weight of the blocks and of the head has those sizes."""
    sizes, shares = {site: count * block for site, count in site_weights(family).items()}, []
    if family.up:
        sizes["gate"] = sizes["up"] = sizes["up"] / 2
    for rules, found in zip(plan.layers, zeros, strict=True):
        live = {site: 1 - found[site] if site in rules else 1 for site in SITES}
        # The gate comes first, so `up` is read by live neuron, whatever its inputs are.
        up = 1 - found.get("gate", found["down"]) if family.up and plan.stage else live["up"]
        shares.append(live | {"gate": live["up"], "up": up})
    return bytes_read(len(shares) * [sizes], shares, family.config.vocab * family.config.hidden_size * head)


def multiply_adds(family: Family, plan: Plan, zeros: Sequence[dict[str, float]]) -> float:
    """For one token, each is also one weight read."""
    return bytes_by_plan(family, plan, zeros, 1, 1)


def blocks_skipped(family: Family, plan: Plan, zeros: Sequence[dict[str, float]]) -> float:
    """The share of the blocks' weights that a token leaves unread."""
    saved = dense_multiply_adds(family) - multiply_adds(family, plan, zeros)
    return saved / (family.config.layers * sum(site_weights(family).values()))


def dense_multiply_adds(family: Family) -> float:
    layers = family.config.layers
    return multiply_adds(family, Plan.for_stage(0, layers), [{}] * layers)


def count_weights(config: Any) -> int:
    """In the model's matrices, which leaves out only norms, biases and routers."""
    family = family_of(config)
    tied = config.tie_word_embeddings and not family.project_in
    lookups = (0 if tied else family.config.vocab) + (family.config.context if family.positions else 0)
    sizes = family.config
    other_experts = 3 * sizes.layers * (sizes.all_experts - sizes.experts_passed) * sizes.expert_size
    return round(dense_multiply_adds(family)) + (lookups + other_experts) * sizes.hidden_size
