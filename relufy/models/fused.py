"""Projections that files fuse (gate and `up`, all experts, or the bypass) are split in memory."""

from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.models.block import Block, blocks_of
from relufy.models.bypass import add_bypass, from_neurons, to_neurons
from relufy.models.experts import linear_of
from relufy.models.families.family import Family
from relufy.models.mixture import on_saving


class GateAndUp(nn.Module):
    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.gate, self.up = map(linear_of, fused.weight.data.chunk(2))
        self.register_state_dict_post_hook(_on_saving)
        self.register_load_state_dict_pre_hook(_on_loading)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.gate(x), self.up(x)], -1)


def split_gate_up(block: Block) -> None:
    if (path := block.family.fused_gate_up) and not block.mlp.experts:
        block.module.set_submodule(path, GateAndUp(block.module.get_submodule(path)))


def split_bypass(block: Block) -> None:
    _keep_neurons(block, block.mlp.intermediate_size)
    add_stored_bypass(block)


def add_stored_bypass(block: Block) -> None:
    """Give the block a bypass that its state dict holds as neurons."""
    add_bypass(block)
    block.module.register_state_dict_post_hook(partial(_on_saving_bypass, block.family))
    block.module.register_load_state_dict_pre_hook(partial(_on_loading_bypass, block.family))


def _keep_neurons(block: Block, count: int) -> None:
    gate, up, down = map(block.get, ("gate", "up", "down"))
    for projection in gate, up:
        projection.weight, projection.out_features = nn.Parameter(projection.weight.data[:count]), count
        if projection.bias is not None:
            projection.bias = nn.Parameter(projection.bias.data[:count])
    down.weight, down.in_features = nn.Parameter(down.weight.data[:, :count].contiguous()), count


def fused_again(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert weights that are keyed by `model`'s parameter names to its state dict."""
    weights, blocks = dict(weights), {block.module: block for block in blocks_of(model)}
    for name, module in model.named_modules():
        if isinstance(module, GateAndUp):
            _on_saving(module, weights, f"{name}.")
        elif (block := blocks.get(module)) and block.mixture and block.family.mixture:
            on_saving(block.mlp, block.family.mixture, module, weights, f"{name}.")
        elif block and block.mlp.bypass:
            to_neurons(block.family, weights, f"{name}.")
    return weights


def _on_saving_bypass(
    family: Family, module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any
) -> None:
    # The hook of a `GateAndUp` has already run, so it is undone first. In other families, no key has this prefix.
    fused = f"{prefix}{family.fused_gate_up}."
    _on_loading(module, weights, fused)
    to_neurons(family, weights, prefix)
    _on_saving(module, weights, fused)


def _on_loading_bypass(
    family: Family, module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any
) -> None:
    _on_loading(module, weights, f"{prefix}{family.fused_gate_up}.")
    from_neurons(family, weights, prefix)


def _on_saving(module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    names = f"{prefix}gate.weight", f"{prefix}up.weight"
    if all(name in weights for name in names):  # LoRA's wrappers have other names.
        weights[f"{prefix}weight"] = torch.cat([weights.pop(name) for name in names])


def _on_loading(module: nn.Module, weights: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in weights:
        weights[f"{prefix}gate.weight"], weights[f"{prefix}up.weight"] = weights.pop(f"{prefix}weight").chunk(2)
