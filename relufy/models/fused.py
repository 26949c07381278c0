"""Projections that transformers keeps fused, a gate and `up` or all experts: apart in memory, and fused in files."""

from typing import Any

import torch
from torch import nn

from relufy.models.experts import linear_of
from relufy.models.families.table import family_of
from relufy.models.mixture import on_saving, replace_mixture


class GateAndUp(nn.Module):
    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.gate, self.up = map(linear_of, fused.weight.data.chunk(2))
        self.register_state_dict_post_hook(_on_saving)
        self.register_load_state_dict_pre_hook(_on_loading)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.gate(x), self.up(x)], -1)


def part_fused(model: Any) -> None:
    family = family_of(model.config)
    for block in family.blocks_of(model):
        if path := family.fused_gate_up:
            block.set_submodule(path, GateAndUp(block.get_submodule(path)))
        if family.mixture:
            replace_mixture(family, family.mixture, block)
            model.config.output_router_logits = False  # transformers would look for them in its own routers.


def rejoined(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """From weights by their names in `model` to those of a file."""
    weights, family = dict(weights), family_of(model.config)
    blocks = set(family.blocks_of(model))
    for name, module in model.named_modules():
        if isinstance(module, GateAndUp):
            _on_saving(module, weights, f"{name}.")
        elif family.mixture and module in blocks:
            on_saving(family, family.mixture, module, weights, f"{name}.")
    return weights


def _on_saving(module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    names = f"{prefix}gate.weight", f"{prefix}up.weight"
    if all(name in weights for name in names):  # not under LoRA's wrappers
        weights[f"{prefix}weight"] = torch.cat([weights.pop(name) for name in names])


def _on_loading(module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in weights:
        weights[f"{prefix}gate.weight"], weights[f"{prefix}up.weight"] = weights.pop(f"{prefix}weight").chunk(2)
