"""What decoding one token costs the runtime, given the zeros that the plan makes."""

from collections.abc import Sequence
from typing import Any

from relufy.models.families import family_of
from relufy.models.family import SITES, Family
from relufy.models.plan import Plan


def site_weights(family: Family) -> dict[str, int]:
    """How many weights of one block read each site."""
    config = family.config
    return {
        "qkv": config.hidden_size * (config.heads + 2 * config.kv_heads) * config.head_size,
        "o": config.hidden_size * config.heads * config.head_size,
        "up": config.hidden_size * config.intermediate_size * (2 if family.up else 1),
        "down": config.hidden_size * config.intermediate_size,
    }


def multiply_adds(family: Family, plan: Plan, zeros: Sequence[dict[str, float]]) -> float:
    """With the weights of the blocks and the head. At batch 1, each is also one weight read."""
    total, weights = float(family.config.vocab * family.config.hidden_size), site_weights(family)
    for rules, shares in zip(plan.layers, zeros, strict=True):
        live = {site: 1 - shares[site] if site in rules else 1 for site in SITES}
        if family.up and plan.stage:  # gate first: the second matrix is read by live neuron, whatever its inputs
            live["up"] = (live["up"] + 1 - shares.get("gate", shares["down"])) / 2
        total += sum(live[site] * weights[site] for site in SITES)
    return total


def blocks_skipped(family: Family, plan: Plan, zeros: Sequence[dict[str, float]]) -> float:
    """The share of the blocks' weights that a token leaves unread."""
    saved = dense_multiply_adds(family) - multiply_adds(family, plan, zeros)
    return saved / (family.config.layers * sum(site_weights(family).values()))


def dense_multiply_adds(family: Family) -> float:
    layers = family.config.layers
    return multiply_adds(family, Plan.for_stage(0, layers), [{}] * layers)


def count_weights(config: Any) -> int:
    """In the model's matrices, which leaves out only norms and biases."""
    family = family_of(config)
    tied = config.tie_word_embeddings and not family.project_in
    lookups = (0 if tied else family.config.vocab) + (family.config.context if family.positions else 0)
    return round(dense_multiply_adds(family)) + lookups * family.config.hidden_size
