"""The changes to transformers' blocks that expose every site, and add the parameters of a repaired model."""

from collections.abc import Callable
from typing import Any

from relufy.models.biases import add_biases
from relufy.models.block import Block, blocks_of
from relufy.models.families.family import Family
from relufy.models.fused import split_bypass, split_gate_up
from relufy.models.mixture import replace_mixture
from relufy.models.plan import Plan
from relufy.models.recurrent import expose_activation, keep_mixer_unfused
from relufy.models.rotation import add_empty_rotation


def restructuring_steps(family: Family, plan: Plan) -> list[Callable[[Block], None]]:
    """Return those that the model needs, in order. Each block's state dict keeps the layout of its files."""
    needed: dict[Callable[[Block], None], object] = {
        expose_activation: not (family.activation_key or family.mixture),
        keep_mixer_unfused: family.recurrent,
        replace_mixture: family.mixture,
        split_gate_up: family.fused_gate_up,
        split_bypass: any(mlp.bypass for mlp in family.config.mlps),
        add_biases: plan.biased,
        add_empty_rotation: any(spec.rotation for spec in family.config.specs),
    }
    return [step for step, wanted in needed.items() if wanted]


def restructured_blocks(model: Any, plan: Plan) -> list[Block]:
    blocks = blocks_of(model)
    for step in restructuring_steps(blocks[0].family, plan):
        for block in blocks:
            step(block)
    return blocks
