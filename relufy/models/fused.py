"""Projections that transformers fuses (gate and `up`, or all experts) are split in memory and fused in files."""

from typing import Any

import torch
from torch import nn

from relufy.models.block import Block, blocks_of
from relufy.models.experts import linear_of
from relufy.models.mixture import on_saving, replace_mixture


class GateAndUp(nn.Module):
    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.gate, self.up = map(linear_of, fused.weight.data.chunk(2))
        self.register_state_dict_post_hook(_on_saving)
        self.register_load_state_dict_pre_hook(_on_loading)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.gate(x), self.up(x)], -1)


def split_fused(block: Block) -> None:
    family = block.family
    if family.mixture and block.mlp.experts:
        replace_mixture(block, family.mixture)
    elif path := family.fused_gate_up:
        block.module.set_submodule(path, GateAndUp(block.module.get_submodule(path)))


def fused_again(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert weights that are keyed by `model`'s parameter names to its state dict."""
    weights, mixtures = dict(weights), {block.module: block for block in blocks_of(model) if block.mixture}
    for name, module in model.named_modules():
        if isinstance(module, GateAndUp):
            _on_saving(module, weights, f"{name}.")
        elif (block := mixtures.get(module)) and block.family.mixture:
            on_saving(block.mlp, block.family.mixture, module, weights, f"{name}.")
    return weights


def _on_saving(module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    names = f"{prefix}gate.weight", f"{prefix}up.weight"
    if all(name in weights for name in names):  # LoRA's wrappers have other names.
        weights[f"{prefix}weight"] = torch.cat([weights.pop(name) for name in names])


def _on_loading(module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in weights:
        weights[f"{prefix}gate.weight"], weights[f"{prefix}up.weight"] = weights.pop(f"{prefix}weight").chunk(2)
